"""The state folder of `hotseat up`: the store, a lock and a record for each GPU, and each run's scratch."""

import contextlib
import fcntl
import itertools
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hotseat_operator.local.errors import CannotStart
from hotseat_shared.stored import OtherFormat, open_state_folder

log = logging.getLogger(__name__)

FORMAT = 1


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "hotseat" / "up"


@contextlib.contextmanager
def run_folder(state_dir: Path, gpus: list[str]) -> Iterator[Path]:
    """Holds these GPUs' locks, since two arbiters on one GPU would each deal out all of it."""
    with contextlib.ExitStack() as stack:
        try:
            state_dir.mkdir(parents=True, exist_ok=True)
            # The state folder is locked meanwhile, so that no run removes another's folder before its lock.
            with contextlib.ExitStack() as setting_up:
                _lock(state_dir, setting_up, wait=True)
                open_state_folder(state_dir, FORMAT)
                for gpu in gpus:
                    (state_dir / f"{gpu}.lock").touch()
                    if not _lock(state_dir / f"{gpu}.lock", stack):
                        raise CannotStart(f"another `hotseat up` is using {gpu}")
                for abandoned in state_dir.glob("hotseat-run-*"):
                    if _lock(abandoned, setting_up):
                        shutil.rmtree(abandoned, ignore_errors=True)
                folder = Path(tempfile.mkdtemp(prefix="hotseat-run-", dir=state_dir))
                _lock(folder, stack)
        except OtherFormat as error:
            raise CannotStart(str(error)) from None
        except OSError as error:
            raise CannotStart(f"cannot use state folder {state_dir}: {error}. Try --state-dir.") from None
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


@contextlib.contextmanager
def store_file(state_dir: Path) -> Iterator[Path]:
    """Holds the first store that no other run has, since a run must not take another's batches."""
    with contextlib.ExitStack() as held:
        for number in itertools.count(1):
            folder = state_dir / ("store" if number == 1 else f"store-{number}")
            try:
                folder.mkdir(mode=0o700, exist_ok=True)
            except OSError as error:
                raise CannotStart(f"cannot use state folder {state_dir}: {error}. Try --state-dir.") from None
            if _lock(folder, held):
                break
        if number > 1:
            log.warning(
                "another `hotseat up` has the usual store, so this one's is %s. See --state-dir.", folder
            )
        yield folder / "hotseat.sqlite"


def is_in_use(engine_folder: Path) -> bool:
    """Whether any process of an engine is left. They all inherit a lock in its folder."""
    with contextlib.ExitStack() as held:
        return not all(_lock(file, held) for file in engine_folder.glob("*.lock"))


def _lock(path: Path, stack: contextlib.ExitStack, *, wait: bool = False) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, FileNotFoundError):
        return False
    return True
