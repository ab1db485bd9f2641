"""Progress and warnings on stderr: a live bar in a terminal, plain lines anywhere else."""

import logging
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean
from typing import Any

from surefoot.errors import log

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Shows control characters as escapes, so that text from a file or a model cannot drive the terminal."""
    return _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        sys.stderr.write(f"{prefix}{printable(record.getMessage())}\n")  # Ray Train makes `print` write twice.
        sys.stderr.flush()


@contextmanager
def messages_to_stderr(speaks: bool = True) -> Iterator[None]:
    """Workers all come to the same conclusions, so only one of them `speaks`."""
    before = log.handlers, log.level, log.propagate
    log.handlers, log.propagate = [_ToStderr() if speaks else logging.NullHandler()], False
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.handlers, log.propagate = before[0], before[2]
        log.setLevel(before[1])


class Progress:
    def __init__(self, done: int, steps: int, speaks: bool) -> None:
        self.steps = steps
        self.recent: deque[float] = deque(maxlen=10)
        self.bar = None
        if speaks and sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            columns = (
                progress.SpinnerColumn(),
                progress.BarColumn(12),
                progress.TextColumn("{task.description}", markup=False),
            )
            self.bar = progress.Progress(
                *columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False
            )
            self.task = self.bar.add_task(f"step {done}/{steps}", total=steps, completed=done)

    def __enter__(self) -> "Progress":
        if self.bar:
            self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar:
            self.bar.stop()

    def show(self, metrics: Mapping[str, Any]) -> None:
        self.recent.append(metrics["seconds"])
        shown = ("reward", "kl") if "reward" in metrics else ("loss", "accuracy")
        tokens = metrics.get("completion_tokens") or metrics.get("trained_tokens", 0)
        parts = [
            f"step {metrics['step']}/{self.steps}",
            *(f"{name} {metrics[name]:.3f}" for name in shown if metrics.get(name) is not None),
            f"{tokens / metrics['seconds']:,.0f} tokens/s",
            f"{timedelta(seconds=round(fmean(self.recent) * (self.steps - metrics['step'])))} left",
            *([f"no update ({metrics['skipped']})"] if metrics.get("skipped") else []),
        ]
        if self.bar:
            self.bar.update(self.task, completed=metrics["step"], description="  ".join(parts))
        else:
            log.info("  ".join(parts))
