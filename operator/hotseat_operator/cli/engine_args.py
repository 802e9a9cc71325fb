"""Judges a manifest's `args` for `hotseat validate`, with the engine's own parser."""

from hotseat_engine.config.command_line import UsageError, is_flag, parse
from hotseat_operator.api.engine_flags import size_flags
from hotseat_operator.api.model_deployment import Spec

_HELP = ("-h", "--help")


def judge_args(spec: Spec) -> tuple[list[str], list[str]]:
    """Returns what the engine would refuse, and what it would ignore."""
    faults = [f"{flag} would end the engine; leave it out" for flag in _HELP if flag in spec.args]
    # Only a Pod knows the value of a variable.
    judged = [arg for arg in spec.args if arg not in _HELP and not _takes_a_variable(arg)]
    try:
        return faults, parse(size_flags(spec.model_copy(update={"args": judged})))["notes"]
    except UsageError as error:
        return [*faults, *error.faults], []


def _takes_a_variable(arg: str) -> bool:
    flag, _, value = arg.partition("=")
    return "$(" in value and is_flag(flag)
