"""The job that is handed to workers, and the signals that ask them to stop."""

import os
import select
import signal
import stat
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import cloudpickle

from surefoot.config import Config
from surefoot.errors import InputError, first_line

STDERR = 2


@dataclass(frozen=True)
class Job:
    kind: Literal["train", "evaluate", "sample", "check", "replay"]
    """The name of the function in the `jobs` package to run."""
    config: Config
    options: dict[str, Any] = field(default_factory=dict)
    """The keyword arguments for the job's function."""

    def pickled(self) -> bytes:
        try:
            return cloudpickle.dumps(self)
        except Exception as error:
            raise InputError(
                f"The data, rewards or callbacks passed from Python cannot be sent to workers ({first_line(error)}). "
                "Give rows as a list or a file, and rewards as file.py:name."
            ) from None


def is_under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def is_main_thread() -> bool:
    """Whether this is the main thread, the only one that may set signal handlers."""
    return threading.current_thread() is threading.main_thread()


def restore_signal_handlers(handlers: Mapping[int, Any]) -> None:
    for number, handler in handlers.items():
        if handler is None:  # It was not set from Python.
            handler = signal.SIG_DFL
        signal.signal(number, handler)


class StopSignal:
    """Turns Ctrl-C, SIGTERM, SIGHUP and a closed pipe on stderr into a request that the loop reads between updates.

    Until it is first read there is no work to save, so a signal stops at once. So does a second Ctrl-C.
    """

    def __init__(self) -> None:
        self.requested = False
        self.is_read = False
        self.is_detached = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        """Whether SIGHUP was ignored at the start, as under `nohup`."""
        self.previous_handlers: dict[int, Any] = {}

    def __call__(self) -> bool:
        self.is_read = True
        if not self.is_detached and _has_lost_its_reader(STDERR):
            self.requested = True
        return self.requested

    def __enter__(self) -> Self:
        self.listen()
        return self

    def listen(self) -> None:
        if not is_main_thread():
            return
        numbers = [signal.SIGINT, signal.SIGTERM]
        if not self.is_detached:
            numbers.append(signal.SIGHUP)
        for number in numbers:
            previous = signal.signal(number, self._handle)
            self.previous_handlers.setdefault(number, previous)

    def __exit__(self, *_: object) -> None:
        restore_signal_handlers(self.previous_handlers)

    def _handle(self, number: int, frame: object) -> None:
        is_second_ctrl_c = self.requested and number == signal.SIGINT
        self.requested = True
        if not self.is_read or is_second_ctrl_c:
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            with suppress(OSError):
                os.write(STDERR, b"\nSaving before it stops. Press Ctrl-C again to stop without saving.\n")


def _has_lost_its_reader(descriptor: int) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLERR)
    has_error = any(events & select.POLLERR for _, events in poller.poll(0))
    return has_error and stat.S_ISFIFO(os.fstat(descriptor).st_mode)
