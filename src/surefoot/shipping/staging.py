"""Keeps an unfinished export out of sight, and removes it however the export ends."""

import fcntl
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX = ".surefoot-export-"


@contextmanager
def interruptible() -> Iterator[None]:
    """Makes a request to end the process raise `KeyboardInterrupt`, as Ctrl-C does, so that it is cleaned up after."""
    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, signal.default_int_handler)
                    handlers.callback(signal.signal, number, signal.SIG_DFL)
        yield


def remove_leftovers(target: Path) -> None:
    """Removes the temporary folders near `target` that killed model exports have left behind."""
    for scratch in _nearest_folder(target).glob(f"{_PREFIX}*"):
        with _lock(scratch) as is_unused:
            if is_unused:
                shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def scratch_for(target: Path) -> Iterator[Path]:
    """Gives a temporary folder on the file system of `target`."""
    with tempfile.TemporaryDirectory(dir=_nearest_folder(target), prefix=_PREFIX) as scratch, _lock(Path(scratch)):
        yield Path(scratch)


def publish(draft: Path, target: Path) -> None:
    if not target.is_dir():
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.rename(target)
        return
    for child in draft.iterdir():  # A mount point or the working directory cannot be replaced.
        child.rename(target / child.name)


def _nearest_folder(target: Path) -> Path:
    return next(folder for folder in (target, *target.parents) if folder.is_dir())


@contextmanager
def _lock(folder: Path) -> Iterator[bool]:
    """Tries to lock an export's temporary folder, and yields False if another export has it or locks do not work."""
    with ExitStack() as held:
        is_taken = False
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_taken = True
        yield is_taken
