"""The two ways a run ends badly, and the logger for everything short of that."""

import importlib
import logging
from typing import Any

log = logging.getLogger("surefoot")

RESUMES = "The same command resumes from the last checkpoint, or starts again if there is none."
STOPPED = f"Stopped on request. {RESUMES}"


class InputError(ValueError):
    """The input is wrong. The message names the setting, or the file and line, and the fix. Exit status 2."""


class RunError(RuntimeError):
    """The run could not go on. The message is the diagnosis; the last good checkpoint is intact. Exit status 1."""


class Stopped(RunError):
    """The run was asked to stop, and has saved."""


class ServerLost(RunError):
    """vLLM has lost weights that only all workers together can send, so they must start again."""


class Diagnosis(RunError):
    """A failure that all workers found in one step's batch, so that the step can be replayed."""


class Overflow(Diagnosis):
    """The model's outputs are not finite, so its weights may be spoiled."""


class CallbackError(InputError):
    """A callback has raised an exception. All workers learn of it."""


def import_extra(module: str, extra: str, setting: str) -> Any:
    """Imports an optional dependency, or raises InputError that names the pip extra which `setting` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{setting} needs the {extra} extra: pip install '.[{extra}]'. ({error})") from None


def first_line(error: BaseException) -> str:
    """Returns an exception's type and first line, short enough to quote inside one of our messages."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    summary = f"{type(error).__name__}: {lines[0][:300]}"
    if "Last error:" in lines[:-1]:  # NCCL's first line is the same for many causes.
        summary += f". Last error: {lines[lines.index('Last error:') + 1][:300]}"
    return summary
