"""When one worker fails, the others fail too. This finds the cause among their reports, and whether to try again."""

import re
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from surefoot.errors import STOPPED, InputError, RunError, first_line, log

GRACE_SECONDS = 3.0
"""After one worker has failed, the time that the others get to say what they saw."""

Kind = Literal["input", "run", "stopped", "bug", "memory", "device", "timeout", "contact"]
_SIGNS: dict[Kind, str] = {
    "timeout": r"Timed out waiting|[Ww]ait timeout|collective operation timeout|Timeout waiting",
    "contact": r"gloo|Gloo|Connection (closed|reset)|Dist(Backend|Network|Store)?Error",
    "device": r"AcceleratorError|CUDA error|CUBLAS_|CUDNN_|NCCL",
}


@dataclass(frozen=True)
class Report:
    """Why one worker ended."""

    kind: Kind
    message: str
    moment: float = field(default_factory=time.time)

    @classmethod
    def of(cls, error: BaseException) -> Self:
        if isinstance(error, InputError | RunError):
            return cls("input" if isinstance(error, InputError) else "run", str(error))
        if isinstance(error, KeyboardInterrupt):
            return cls("stopped", STOPPED)
        if type(error).__name__ == "OutOfMemoryInCollective":
            return cls("memory", str(error))
        if type(error).__name__ == "OutOfMemoryError" or isinstance(error, MemoryError):
            advice = (
                "Try parallel.shard=full on more workers, lora.rank=16, optim.name=adafactor or parallel.offload=true."
            )
            return cls("run", f"Out of memory for the weights and the optimizer. {advice} ({first_line(error)})")
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            return cls("run", f"{error}. The same command resumes from the last checkpoint.")
        for kind, pattern in _SIGNS.items():
            if re.search(pattern, f"{type(error).__name__}: {error}"):
                return cls(kind, first_line(error))
        return cls("bug", "".join(traceback.format_exception(error)).rstrip())


class Lost(Exception):
    """The workers ended for a reason that a restart may cure."""

    def __init__(self, cause: str, counts: bool = True) -> None:
        super().__init__(cause)
        self.counts = counts


def diagnose(
    reports: Mapping[int, Report], dead: Mapping[int, str], silent: Sequence[int], timeout: float, otherwise: str = ""
) -> Exception:
    """Of the workers that left no report, `dead` says how some ended, and the `silent` ones were still running."""

    def first(*kinds: Kind) -> tuple[int, Report] | None:
        matching = [(rank, report) for rank, report in reports.items() if report.kind in kinds]
        return min(matching, key=lambda item: item[1].moment, default=None)

    if found := first("input", "run") or first("stopped"):
        return (InputError if found[1].kind == "input" else RunError)(found[1].message)
    if found := first("memory", "device"):
        # Halving the budget ends by itself, so it needs no bound on restarts.
        return Lost(f"Worker {found[0]} failed: {found[1].message}", counts=found[1].kind == "device")
    if dead:
        return Lost("; ".join(f"Worker {rank} {how}" for rank, how in list(dead.items())[:3]))
    if found := first("bug"):
        return RunError(f"Worker {found[0]} failed with an unexpected error:\n{found[1].message}")
    if silent and first("timeout"):
        return Lost(f"Worker {', '.join(map(str, silent))} hung: no answer in {timeout:g} s (parallel.timeout)")
    if found := first("timeout", "contact"):
        missing = f"worker {', '.join(map(str, silent[:8]))}" if silent else "the others"
        return Lost(f"Worker {found[0]} lost contact with {missing}")
    return Lost(f"The workers could not be started or reached ({otherwise})")


def with_restarts(attempt: Callable[[], Any], restarts: int, stop_requested: Callable[[], bool]) -> Any:
    used = 0
    while True:
        try:
            return attempt()
        except Lost as loss:
            if stop_requested():
                raise RunError(STOPPED) from None
            used += loss.counts
            if used > restarts:
                raise RunError(
                    f"{loss}. No restart is left (parallel.restarts={restarts}). The last checkpoint is intact, and "
                    "the same command resumes from it."
                ) from None
            log.warning(f"{loss}. Restarting from the last checkpoint" + f" ({used} of {restarts})" * loss.counts + ".")
