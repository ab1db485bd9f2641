"""When one worker fails, the others fail too. This finds the cause among their reports, and whether to try again."""

import re
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from surefoot.errors import RESUMES, STOPPED, InputError, RunError, ServerLost, first_line, log
from surefoot.launch.progress import Progress

GRACE_SECONDS = 3.0
"""How long the other workers get to report, after one has failed."""

Kind = Literal["input", "run", "stopped", "bug", "memory", "device", "timeout", "contact"]
_ERROR_PATTERNS: dict[Kind, str] = {
    "timeout": r"Timed out waiting|[Ww]ait timeout|collective operation timeout|Timeout waiting",
    "device": r"AcceleratorError|CUDA error|CUBLAS_|CUDNN_|ncclUnhandledCudaError|ncclInvalid|unhandled cuda error",
    # NCCL's other errors are also what a worker sees when another has died.
    "contact": r"gloo|Gloo|NCCL|Connection (closed|reset)|Dist(Backend|Network|Store)?Error",
}
_SHARED_MEMORY = r"Error while creating shared memory segment|failed to extend /dev/shm"
_SHARED_MEMORY_ADVICE = (
    "NCCL cannot get shared memory. Make /dev/shm larger (Docker's --shm-size=1g or --ipc=host), or set "
    "NCCL_SHM_DISABLE=1."
)
_NCCL_MEMORY_ADVICE = (
    "Out of memory for NCCL's buffers. Lower batch.tokens, rollout.cache_gb or vllm.memory, and check that no other "
    "process uses the GPU."
)
_MEMORY_ADVICE = (
    "Out of memory for the weights and the optimizer. Try parallel.shard=full on more workers, lora.rank=16, "
    "optim.name=adafactor or parallel.offload=true, and check that no other process uses the device."
)
WAITED_SHARE = 0.8
"""The share of the timeout after which a worker that dies in one collective is taken to have timed out."""


@dataclass(frozen=True)
class FailureReport:
    """A worker's report of why it ended."""

    kind: Kind
    message: str
    timestamp: float = field(default_factory=time.time)

    @classmethod
    def of(cls, error: BaseException) -> Self:
        if isinstance(error, InputError):
            return cls("input", str(error))
        if isinstance(error, ServerLost):
            return cls("device", str(error))
        if isinstance(error, RunError):
            return cls("run", str(error))
        if isinstance(error, KeyboardInterrupt):
            return cls("stopped", STOPPED)
        if type(error).__name__ == "OutOfMemoryInCollective":
            return cls("memory", str(error))
        advice = _advice_on_memory(error)
        if advice:
            return cls("run", f"{advice} ({first_line(error)})")
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            return cls("run", f"{error}. {RESUMES}")
        for kind, pattern in _ERROR_PATTERNS.items():
            if re.search(pattern, f"{type(error).__name__}: {error}"):
                return cls(kind, first_line(error))
        return cls("bug", "".join(traceback.format_exception(error)).rstrip())


def _advice_on_memory(error: BaseException) -> str | None:
    """Returns advice for an out-of-memory error, which a restart would only meet again, or None for other errors."""
    from surefoot.device import is_out_of_memory  # It imports torch, which a worker does only once it can be stopped.

    if re.search(_SHARED_MEMORY, str(error)):
        return _SHARED_MEMORY_ADVICE
    if not is_out_of_memory(error):
        return None
    if "NCCL" in str(error):
        return _NCCL_MEMORY_ADVICE
    return _MEMORY_ADVICE


class WorkersLost(Exception):
    """Raised when the workers ended for a reason that a restart may cure."""

    def __init__(self, cause: str, uses_restart: bool = True) -> None:
        super().__init__(cause)
        self.uses_restart = uses_restart
        """Whether the restart counts against `parallel.restarts`."""


class _WorkerReport(NamedTuple):
    rank: int
    kind: Kind
    message: str


def _earliest(reports: Mapping[int, FailureReport], *kinds: Kind) -> _WorkerReport | None:
    ranks = [rank for rank, report in reports.items() if report.kind in kinds]
    if not ranks:
        return None
    rank = min(ranks, key=lambda rank: reports[rank].timestamp)
    return _WorkerReport(rank, reports[rank].kind, reports[rank].message)


def _furthest_behind(ranks: Sequence[int], progress: Mapping[int, Progress]) -> list[int]:
    counts = {rank: progress.get(rank, Progress(0, 0.0)).collectives for rank in ranks}
    return [rank for rank in ranks if counts[rank] == min(counts.values())]


def _died_waiting(rank: int, behind: Sequence[int], progress: Mapping[int, Progress], timeout: float) -> bool:
    """Whether a worker died waiting for others in a collective, where NCCL's watchdog aborts it with no report."""
    if rank not in progress or progress[rank].idle_seconds < WAITED_SHARE * timeout:
        return False
    return bool(behind) and rank not in _furthest_behind([rank, *behind], progress)


def diagnose(
    reports: Mapping[int, FailureReport],
    dead: Mapping[int, str],
    silent: Sequence[int],
    timeout: float,
    otherwise: str = "",
    progress: Mapping[int, Progress] | None = None,
) -> Exception:
    """Returns the root cause of a failed run. Of workers with no report, `dead` ones ended and `silent` ones ran on."""
    cause = _earliest(reports, "input", "run") or _earliest(reports, "stopped")
    if cause:
        if cause.kind == "input":
            return InputError(cause.message)
        return RunError(cause.message)

    cause = _earliest(reports, "memory", "device")
    if cause:
        # Halving the budget ends by itself, so it needs no bound on restarts.
        return WorkersLost(f"Worker {cause.rank} failed: {cause.message}", uses_restart=cause.kind == "device")

    # A worker that is still running may itself be waiting, having entered the collective later than the others.
    progress = progress or {}
    behind = _furthest_behind(silent, progress)
    crashed = {rank: how for rank, how in dead.items() if not _died_waiting(rank, behind, progress, timeout)}
    if crashed:
        return WorkersLost("; ".join(f"Worker {rank} {how}" for rank, how in list(crashed.items())[:3]))

    cause = _earliest(reports, "bug")
    if cause:
        return RunError(f"Worker {cause.rank} failed with an unexpected error:\n{cause.message}")

    if behind and (dead or _earliest(reports, "timeout")):
        return WorkersLost(f"Worker {', '.join(map(str, behind))} hung: no answer in {timeout:g} s (parallel.timeout)")

    cause = _earliest(reports, "timeout", "contact")
    if cause:
        missing = "the others"
        if behind:
            missing = f"worker {', '.join(map(str, behind[:8]))}"
        return WorkersLost(f"Worker {cause.rank} lost contact with {missing} ({cause.message})")
    return WorkersLost(f"The workers could not be started or reached ({otherwise})")


@contextmanager
def naming_lost_contact(rank: int) -> Iterator[None]:
    """Explains a failed collective in a worker that has no launcher of ours to report to, as under torchrun."""
    try:
        yield
    except Exception as error:
        report = FailureReport.of(error)
        if report.kind not in ("contact", "timeout"):
            raise
        raise RunError(f"Worker {rank} lost contact with the others ({report.message}). {RESUMES}") from None


def with_restarts(attempt: Callable[[], Any], restarts: int, stop_requested: Callable[[], bool]) -> Any:
    used = 0
    while True:
        try:
            return attempt()
        except WorkersLost as failure:
            if stop_requested():
                raise RunError(STOPPED) from None
            tally = ""
            if failure.uses_restart:
                used += 1
                tally = f" ({used} of {restarts})"
            if used > restarts:
                raise RunError(f"{failure}. No restart is left (parallel.restarts={restarts}). {RESUMES}") from None
            log.warning(f"{failure}. Restarting from the last checkpoint{tally}.")
