"""Names all of a command line's unknown flags at once, where typer would stop at the first."""

import difflib
import re
from collections.abc import Iterator
from typing import Any

from typer.core import TyperGroup

from hotseat_operator.cli.console import fail

_FLAG = re.compile(r"--[\w.-]+|-[A-Za-z][\w.-]*")


class CheckingGroup(TyperGroup):
    """The group of all commands. It looks through the whole line before any of them parses its part."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if faults := list(dict.fromkeys(_unknown_flags(self, ctx, iter(args)))):
            fail(*faults, status=2)
        return super().parse_args(ctx, args)


def _unknown_flags(command: Any, context: Any, arguments: Iterator[str]) -> Iterator[str]:
    options = {
        flag: option
        for option in command.get_params(context)
        for flag in (*option.opts, *option.secondary_opts)
        if flag.startswith("-")
    }
    for argument in arguments:
        if argument == "--":
            return
        if named := _FLAG.match(argument):
            # A short flag may be joined to its value, or to other short flags.
            flag = named[0] if argument.startswith("--") else argument[:2]
            if flag not in options:
                yield f"no such option: {named[0]}; {_advice(named[0], options)}"
            elif flag == argument and not options[flag].is_flag:
                next(arguments, None)
        elif isinstance(command, TyperGroup):
            if argument in command.commands:
                yield from _unknown_flags(command.commands[argument], context, arguments)
            return


def _advice(flag: str, options: dict[str, Any]) -> str:
    names = {known.lstrip("-"): known for known in options}
    close = difflib.get_close_matches(flag.lstrip("-").lower(), names, n=1)
    return f"did you mean {names[close[0]]}?" if close else "--help lists the options"
