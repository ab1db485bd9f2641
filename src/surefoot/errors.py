"""The two ways a run ends badly, and the logger for everything short of that."""

import logging

log = logging.getLogger("surefoot")

STOPPED = "Stopped on request. The same command resumes from the last checkpoint."


class InputError(ValueError):
    """The input is wrong. The message names the setting, or the file and line, and the fix. Exit status 2."""


class RunError(RuntimeError):
    """The run could not go on. The message is the diagnosis; the last good checkpoint is intact. Exit status 1."""


class Diagnosis(RunError):
    """All workers found it in one step's batch, so that step can be replayed."""


def first_line(error: BaseException) -> str:
    """A library's exception, short enough to quote inside one of our messages."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
