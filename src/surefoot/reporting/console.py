"""Progress and warnings on stderr: a live bar in a terminal, plain lines anywhere else."""

import logging
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from statistics import fmean
from typing import Any

from surefoot.errors import log
from surefoot.redaction import hide_in_message

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Shows control characters as escapes, so that text from a file or a model cannot drive the terminal."""
    return _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = ""
        if record.levelno >= logging.WARNING:
            prefix = "warning: "
        with suppress(OSError):  # The terminal or the pipe is gone, and the run has yet to save.
            # Ray Train makes `print` write twice.
            sys.stderr.write(f"{prefix}{printable(hide_in_message(record.getMessage()))}\n")
            sys.stderr.flush()


@contextmanager
def messages_to_stderr(enabled: bool = True) -> Iterator[None]:
    """Sends the log to stderr, or drops it unless `enabled`. All workers log the same, so one is enough."""
    previous_handlers = log.handlers
    previous_level = log.level
    previous_propagate = log.propagate
    if enabled:
        log.handlers = [_StderrHandler()]
    else:
        log.handlers = [logging.NullHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.handlers = previous_handlers
        log.propagate = previous_propagate
        log.setLevel(previous_level)


def _each_reward(metrics: Mapping[str, Any]) -> str:
    names = [name for name in metrics if re.fullmatch("reward/[^/]+", name)]
    if len(names) < 2:
        return ""
    parts = [f"{name.removeprefix('reward/')} {metrics[name]:.3f}" for name in names]
    return printable(f" ({', '.join(parts)})")


class Progress:
    def __init__(self, done: int, steps: int, enabled: bool) -> None:
        self.steps = steps
        self.recent_seconds: deque[float] = deque(maxlen=10)
        self.bar = None
        if enabled and sys.stderr.isatty():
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
            with suppress(OSError):
                self.bar.stop()

    def show(self, metrics: Mapping[str, Any]) -> None:
        self.recent_seconds.append(metrics["seconds"])
        parts = [f"step {metrics['step']}/{self.steps}"]
        shown = ["loss", "accuracy"]
        if "reward" in metrics:
            shown = ["reward", "kl", "teacher_kl", "entropy"]
        for name in shown:
            if metrics.get(name) is not None:
                parts.append(f"{name} {metrics[name]:.3f}{_each_reward(metrics) if name == 'reward' else ''}")
        if metrics.get("sampled"):
            parts.append(f"length {metrics['length']:.0f}")
            parts.append(f"truncated {metrics['truncated']:.0%}")
        if metrics.get("failed"):
            parts.append(f"failed {metrics['failed']} of {metrics['sampled']}")
        tokens = metrics["completion_tokens" if "sampled" in metrics else "tokens_computed"]
        parts.append(f"{tokens / metrics['seconds']:,.0f} tokens/s")
        seconds_left = fmean(self.recent_seconds) * (self.steps - metrics["step"])
        parts.append(f"{timedelta(seconds=round(seconds_left))} left")
        if metrics.get("skipped"):
            parts.append(f"no update ({metrics['skipped']})")
        if self.bar:
            self.bar.update(self.task, completed=metrics["step"], description="  ".join(parts))
        else:
            log.info("  ".join(parts))
