"""What is handed to workers, and how they are asked to stop."""

import os
import signal
import threading
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import cloudpickle

from surefoot.config import Config
from surefoot.errors import InputError, first_line


@dataclass(frozen=True)
class Job:
    kind: Literal["train", "evaluate", "check", "replay"]
    """A function of `training.jobs`."""
    config: Config
    options: dict[str, Any] = field(default_factory=dict)
    """That function's keywords."""

    def pickled(self) -> bytes:
        try:
            return cloudpickle.dumps(self)
        except Exception as error:
            raise InputError(
                f"The data or rewards passed from Python cannot be sent to workers ({first_line(error)}). Give rows "
                "as a list or a file, and rewards as file.py:name."
            ) from None


def is_under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


class StopSignal:
    """Turns Ctrl-C and SIGTERM into a request that the loop reads after each step.

    Until it is first read there is no work to save, so a signal stops at once. So does a second Ctrl-C.
    """

    def __init__(self) -> None:
        self.requested = self.is_read = False
        self.before: dict[int, Any] = {}

    def __call__(self) -> bool:
        self.is_read = True
        return self.requested

    def __enter__(self) -> Self:
        self.listen()
        return self

    def listen(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            self.before.setdefault(number, signal.signal(number, self._handle))

    def __exit__(self, *_: object) -> None:
        for number, handler in self.before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: object) -> None:
        again, self.requested = self.requested, True
        if not self.is_read or (again and number == signal.SIGINT):
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop without saving.\n")
