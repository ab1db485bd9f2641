"""The inside of a pool's process: it loads one service, and then answers calls of its methods, one at a time."""

import os
import signal
import sysconfig
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

from surefoot.errors import InputError, first_line

_LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    sysconfig.get_path("platlib"),
    str(Path(__file__).parents[1]),
    "<frozen",
)
_connection: Connection | None = None


class Service(Protocol):
    """An object that is copied to each process of a pool."""

    def load(self) -> Any:
        """Does the slow imports, which no call's time limit should pay for."""


class Failure(Exception):
    """A call got no result."""

    def __init__(self, detail: str, timed_out: bool = False, fatal: bool = False, began: bool = True) -> None:
        super().__init__(detail, timed_out, fatal, began)
        self.detail = detail
        self.timed_out = timed_out
        self.fatal = fatal
        """Whether a session's process ended with it, as opposed to raising an exception."""
        self.began = began
        """Whether a process had taken the call. If none had, its arguments are not to blame."""


@dataclass(frozen=True)
class TimeoutExtension:
    seconds: float


def extend_timeout(seconds: float) -> None:
    """Tells the pool that the call under way may take this long."""
    if _connection is not None:
        _connection.send(TimeoutExtension(seconds))


def connection_to_pool() -> Connection:
    """Returns this process's connection to the pool, for a call that takes over the messaging."""
    assert _connection
    return _connection


def describe_error(error: BaseException) -> str:
    """Describes the error, and the last line of the user's own code on the way to it."""
    if isinstance(error, InputError):
        return str(error)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(_LIBRARY_FOLDERS):
            return f"{first_line(error)} [at {frame.filename}:{frame.lineno}: {frame.line or frame.name}]"
    return first_line(error)


def serve(descriptor: int) -> None:
    """Loads the service in the first message, and answers each later one: a method's name and its arguments."""
    global _connection
    os.set_inheritable(descriptor, False)
    with suppress(OSError):  # If the machine runs out of memory first, the kernel should pick us, not the trainer.
        Path("/proc/self/oom_score_adj").write_text("1000")
    for number in (signal.SIGTERM, signal.SIGHUP):  # A scheduler sends them to every process. The pool ends this one.
        signal.signal(number, lambda *_: None)
    _connection = connection = Connection(descriptor)
    service: Any = None
    pid = os.getpid()
    with suppress(EOFError, OSError):  # The pool has closed.
        while True:
            connection.poll(None)
            try:
                if service is None:
                    service = connection.recv()
                    result = service.load()
                else:
                    method, *arguments = connection.recv()
                    result = getattr(service, method)(*arguments) if method else None
            except BaseException as error:  # Users' code calls sys.exit, too. After the pool closes, `send` raises.
                result = Failure(describe_error(error))
            if os.getpid() != pid:  # The user's code forked, and the copy must not answer as well.
                os._exit(0)
            connection.send(result)
