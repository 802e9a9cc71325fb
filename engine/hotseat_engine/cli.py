"""`hotseat-engine`: serve, size and selftest."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from hotseat_engine.config.command_line import UsageError, options_of, parse
from hotseat_engine.config.options import Options
from hotseat_engine.contract import PROTOCOL, Sizing
from hotseat_engine.errors import Unservable
from hotseat_shared import logs

log = logging.getLogger(__name__)


def main() -> None:
    try:
        settings = parse(sys.argv[1:])
        logs.configure()
        for note in settings.get("notes", []):
            log.info("%s", note)
        match settings["command"]:
            case "serve":
                _serve(options_of(settings))
            case "size":
                _size(settings["output"], options_of(settings))
            case _:
                _selftest(settings["device"])
    except UsageError as error:
        print(f"hotseat-engine: error: {error}", file=sys.stderr)
        sys.exit(2)
    except Unservable as error:
        sys.exit(f"hotseat-engine: error: {error}")


def _serve(options: Options) -> None:
    # A container's first process ignores the signal until it has a handler, and the imports take seconds.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    with _needing_the_extra(), _importing_without_torch():
        from hotseat_engine.front.http.server import serve

    serve(options)


def _size(output: Path | None, options: Options) -> None:
    try:
        with _needing_the_extra(), _importing_without_torch():
            from hotseat_engine.config.sizing import checkpoint_of
            from hotseat_engine.config.text_only import whole_size

        sizing = Sizing(PROTOCOL, size=whole_size(checkpoint_of(options), options))
    except Unservable as error:
        sizing = Sizing(PROTOCOL, problem=error.problem)
    encoded = msgspec.json.encode(sizing)
    print(msgspec.json.format(encoded).decode())
    if output:
        # It is written in place, since a Pod's termination log cannot be replaced.
        try:
            output.write_bytes(encoded)
        except OSError as error:
            sys.exit(f"hotseat-engine: error: cannot write --output {output}: {error.strerror}")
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
