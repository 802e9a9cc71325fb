"""`hotseat-engine`: serve, size and selftest."""

import argparse
import gc
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from hotseat_engine.config.options import Options, add_flags, with_dashes
from hotseat_engine.config.vllm_flags import add_idle_flags, refusal
from hotseat_engine.contract import PROTOCOL, Sizing
from hotseat_engine.errors import Unservable
from hotseat_shared import logs

log = logging.getLogger(__name__)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


class _Version(argparse.Action):
    """Looks the version up only when asked. argparse's action would search the packages at every start."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib.metadata import version

        print(parser.prog, version("hotseat"))
        parser.exit()


def main() -> None:
    parser = _Parser(prog="hotseat-engine", description="Hotseat's inference engine.", allow_abbrev=False)
    parser.add_argument(
        "--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="show the version and exit"
    )
    commands = parser.add_subparsers(dest="command", metavar="{serve,size,selftest}", required=True)
    serve = commands.add_parser("serve", help="serve a model over the OpenAI API", allow_abbrev=False)
    size = commands.add_parser("size", help="print a model's footprint, as JSON", allow_abbrev=False)
    for command in (serve, size):
        add_flags(command)
        add_idle_flags(command)
    size.add_argument("--output", type=Path, help="also write the JSON to this file")
    selftest = commands.add_parser("selftest", help="check and time this machine's device")
    selftest.add_argument("--device", help="cuda:N, a GPU's UUID or cpu (default: cuda:0, else the CPU)")

    parsed, unknown = parser.parse_known_args(with_dashes(sys.argv[1:]))
    if unknown:
        parser.error(refusal(unknown))
    arguments = vars(parsed)
    logs.configure()
    try:
        match arguments.pop("command"):
            case "serve":
                _serve(_options(parser, arguments))
            case "size":
                _size(arguments.pop("output"), _options(parser, arguments))
            case _:
                _selftest(arguments["device"])
    except Unservable as error:
        sys.exit(f"hotseat-engine: error: {error}")


def _options(parser: argparse.ArgumentParser, arguments: dict[str, Any]) -> Options:
    models = list(filter(None, (arguments.pop("model"), arguments.pop("named_model"))))
    if len(models) != 1:
        parser.error("name one model: as MODEL, before any flag that takes several values, or with --model")
    for note in arguments.pop("notes"):
        log.info("%s", note)
    if not arguments["api_key"] and (key := os.environ.get("VLLM_API_KEY")):
        arguments["api_key"] = [key.strip()]
    return Options(model=models[0], **arguments)


def _serve(options: Options) -> None:
    # A container's first process ignores the signal until it has a handler, and the imports take seconds.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    with _needing_the_extra(), _importing_without_torch():
        from hotseat_engine.front.http.server import serve

    serve(options)


def _size(output: Path | None, options: Options) -> None:
    try:
        with _needing_the_extra(), _importing_without_torch():
            from hotseat_engine.config.sizing import checkpoint_of, model_size

        sizing = Sizing(PROTOCOL, size=model_size(checkpoint_of(options), options))
    except Unservable as error:
        sizing = Sizing(PROTOCOL, problem=error.problem)
    encoded = msgspec.json.encode(sizing)
    print(msgspec.json.format(encoded).decode())
    if output:
        output.write_bytes(encoded)
    if sizing.problem:
        sys.exit(f"hotseat-engine: error: {sizing.problem.message}")


def _selftest(device: str | None) -> None:
    with _needing_the_extra():
        from hotseat_engine.selftest import selftest

    sys.exit(0 if selftest("cpu" if device and device.startswith("cpu") else device) else 1)


@contextmanager
def _needing_the_extra() -> Iterator[None]:
    """Turns a missing import into an error that says to install the `engine` extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise Unservable(
            "NotInstalled",
            f"the engine needs {error.name}, which is not installed. "
            "Install Hotseat with the extra [engine]: in a checkout, pip install '.[engine]'",
        ) from error


@contextmanager
def _importing_without_torch() -> Iterator[None]:
    """Hides torch, which transformers imports when it can. That saves the front seconds and memory."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Modules are never garbage, and the collector would spend a quarter of the start looking through them.
    gc.disable()
    yield
    gc.freeze()
    gc.enable()
