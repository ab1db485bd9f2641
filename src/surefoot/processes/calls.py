"""What a worker process is given, and how a call to it fails."""

import sysconfig
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from surefoot.errors import InputError, first_line

INSTALL_FOLDERS = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_LIBRARY_FOLDERS = (*INSTALL_FOLDERS, str(Path(__file__).parents[1]), "<frozen")


class Service(Protocol):
    """An object that is copied to each process of a pool."""

    def load(self) -> Any:
        """Does a worker process's slow imports up front, so that they count against no call's time limit."""


@dataclass(eq=False)
class Failure(Exception):
    """A call got no result."""

    detail: str
    timed_out: bool = False
    fatal: bool = False
    """Whether a session's process ended with it, as opposed to raising an exception."""
    began: bool = True
    """Whether a process had taken the call. If none had, its arguments are not to blame."""


def describe_error(error: BaseException) -> str:
    """Describes the error, and the last line of the user's own code on the way to it."""
    if isinstance(error, InputError):
        return str(error)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(_LIBRARY_FOLDERS):
            return f"{first_line(error)} [at {frame.filename}:{frame.lineno}: {frame.line or frame.name}]"
    return first_line(error)
