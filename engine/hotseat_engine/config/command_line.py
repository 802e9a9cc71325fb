"""Parses the command line of `hotseat-engine`, and names all of its faults at once.

`hotseat validate` judges a manifest's `args` with it too, so it needs nothing from the `engine` extra.
"""

import argparse
import dataclasses
import os
import re
from pathlib import Path
from typing import Any, NoReturn

from hotseat_engine.config.adapter_flags import listing_fault
from hotseat_engine.config.options import Options, add_flags
from hotseat_engine.config.vllm_flags import add_ignored_flags, refusal

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_STRAY_VALUE = "a value has no flag before it: there is one MODEL, and a flag with = takes one value"


class UsageError(Exception):
    """Its message is one line with every fault. No fault repeats a value that may be a key."""

    def __init__(self, *faults: str) -> None:
        super().__init__(" ".join(fault if fault.endswith("?") else f"{fault}." for fault in faults))
        self.faults = faults


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


class _Version(argparse.Action):
    """Looks the version up only when asked. argparse's action would search the packages at every start."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib.metadata import version

        print(parser.prog, version("hotseat"))
        parser.exit()


def parse(arguments: list[str]) -> dict[str, Any]:
    """Returns the `command` and its settings. It reads no file, so any machine gives the same verdict."""
    parser, commands = _parsers()
    # vLLM takes a flag with underscores as well as with dashes.
    arguments = [re.sub(r"^--[\w-]*", lambda name: name[0].replace("_", "-"), each) for each in arguments]
    command = commands.get(arguments[0]) if arguments else None
    try:
        parsed, unknown = parser.parse_known_args(arguments)
        if unknown:
            raise UsageError(_STRAY_VALUE if command else f"begin with a command: {', '.join(commands)}")
    except UsageError as first:
        faults = _faults(command, arguments[1:]) if command else []
        raise UsageError(*(faults or first.faults)) from None
    settings = vars(parsed)
    if "model" in settings:
        models = list(filter(None, (settings["model"], settings.pop("named_model"))))
        if len(models) != 1:
            raise UsageError(
                "name one model: as MODEL, before any flag that takes several values, or with --model"
            )
        settings["model"] = models[0]
        if fault := listing_fault(settings["lora_modules"], settings["served_model_name"] or models):
            raise UsageError(fault)
    return settings


def options_of(settings: dict[str, Any]) -> Options:
    """Completes the settings of `serve` or `size` from this machine's files and variables."""
    options = Options(**{field.name: settings[field.name] for field in dataclasses.fields(Options)})
    if not options.api_key and (key := os.environ.get("VLLM_API_KEY")):
        options = dataclasses.replace(options, api_key=[key.strip()])
    if (template := options.chat_template) is not None and "{" not in template:
        try:
            options = dataclasses.replace(options, chat_template=Path(template).read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise UsageError(f"--chat-template is neither a template nor a file of one: {error}") from None
    return options


def is_flag(argument: str) -> bool:
    """Whether `serve` has a flag of this name."""
    return argument.replace("_", "-") in _parsers()[1]["serve"]._option_string_actions


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    """The whole command's parser, and that of each subcommand."""
    parser = _Parser(prog="hotseat-engine", description="Hotseat's inference engine.", allow_abbrev=False)
    parser.add_argument(
        "--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="show the version and exit"
    )
    commands = parser.add_subparsers(dest="command", metavar="{serve,size,selftest}", required=True)
    serve = commands.add_parser("serve", help="serve a model over the OpenAI API", allow_abbrev=False)
    size = commands.add_parser("size", help="print a model's footprint, as JSON", allow_abbrev=False)
    for command in (serve, size):
        add_flags(command)
        add_ignored_flags(command)
    size.add_argument("--output", type=Path, help="also write the JSON to this file")
    selftest = commands.add_parser("selftest", help="check and time this machine's device")
    selftest.add_argument("--device", help="cuda:N, a GPU's UUID or cpu (default: cuda:0, else the CPU)")
    return parser, commands.choices


def _faults(command: _Parser, arguments: list[str]) -> list[str]:
    """Judges each flag alone with its values, since argparse stops at the first fault."""
    known, faults = command._option_string_actions, []
    flags = {index: named[0] for index, each in enumerate(arguments) if (named := _FLAG.match(each))}
    for (start, flag), end in zip(flags.items(), [*flags, len(arguments)][1:], strict=True):
        if start and arguments[start - 1] in ("--api-key", "--hf-token") and not flag.startswith("--"):
            faults.append(f"a key that begins with - must be joined to its flag: {arguments[start - 1]}=KEY")
        elif flag not in known:
            faults.append(refusal(flag, known))
        elif arguments[start].removeprefix(flag)[:1].isspace():
            faults.append(f"{flag} and its value are one argument: write {flag}=VALUE")
        elif flag not in ("-h", "--help"):
            try:
                command.parse_known_args(arguments[start:end])
            except UsageError as error:
                faults += error.faults
    return list(dict.fromkeys(faults))
