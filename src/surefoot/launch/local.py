"""Workers on this machine, started by torch's elastic launcher. They meet through a file and listen on loopback."""

import os
import pickle
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from subprocess import Popen
from typing import Any

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from surefoot.launch.failures import GRACE_SECONDS, FailureReport, diagnose, with_restarts
from surefoot.launch.job import Job, StopSignal, is_main_thread, restore_signal_handlers


def run_locally(job: Job, count: int, stop: StopSignal) -> Any:
    pickled = job.pickled()
    parallel = job.config.parallel
    return with_restarts(lambda: _attempt(pickled, count, stop, parallel.timeout), parallel.restarts, stop)


def _attempt(pickled_job: bytes, count: int, stop: StopSignal, timeout: float) -> Any:
    """Runs a job's local worker processes once. Returns rank 0's result, or raises the cause of their failure."""
    with tempfile.TemporaryDirectory(prefix="surefoot-") as scratch:
        folder = Path(scratch)
        (folder / "job").write_bytes(pickled_job)
        exit_codes = _wait(_start(folder, count), stop)
        outcomes = _read_by_rank(folder, "outcome", count)
        progress = _read_by_rank(folder, "progress", count)
    if all(code == 0 for code in exit_codes):
        return outcomes[0]

    reports = {}
    dead = {}
    silent = []
    for rank, code in enumerate(exit_codes):
        if rank in outcomes:
            if isinstance(outcomes[rank], FailureReport):
                reports[rank] = outcomes[rank]
        elif code is None:
            silent.append(rank)
        else:
            dead[rank] = _describe_exit(code)
    raise diagnose(reports, dead, silent, timeout, progress=progress)


def _read_by_rank(folder: Path, name: str, count: int) -> dict[int, Any]:
    items = {}
    for rank in range(count):
        file = folder / f"{name}-{rank}"
        if file.exists():
            items[rank] = pickle.loads(file.read_bytes())
    return items


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    description = f"was killed by {signal.Signals(-code).name}"
    if code == -signal.SIGKILL:
        description += " (often the system running out of memory)"
    if code == -signal.SIGABRT:
        description += " (a library gave up, as NCCL does after parallel.timeout; its own message is above)"
    return description


def _start(folder: Path, count: int) -> list[Popen[Any]]:
    loopback = "lo"
    if sys.platform == "darwin":
        loopback = "lo0"
    shared_env = {
        "WORLD_SIZE": str(count),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, torch.get_num_threads() // count)),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
    }
    args = {}
    envs = {}
    for rank in range(count):
        args[rank] = ("-P", "-m", "surefoot.launch", str(folder), str(os.getpid()))
        envs[rank] = shared_env | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
    our_handlers: dict[int, Any] = {}
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        our_handlers[number] = signal.getsignal(number)
    context: Any = start_processes("surefoot", sys.executable, args, envs, DefaultLogsSpecs(str(folder / "logs")))
    # The launcher's own handlers would end the workers before they can save.
    if is_main_thread():
        restore_signal_handlers(our_handlers)
    return [context.subprocess_handlers[rank].proc for rank in range(count)]


def _wait(processes: list[Popen[Any]], stop: StopSignal) -> list[int | None]:
    """Waits for the workers, and returns their exit codes. A worker that had to be killed gets None."""
    deadline = float("inf")
    forwarded = False
    try:
        while True:
            codes = [process.poll() for process in processes]
            if None not in codes or time.monotonic() >= deadline:
                return codes
            if any(codes):
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            if stop() and not forwarded:
                forwarded = True
                for process in processes:
                    process.terminate()
            time.sleep(0.05)
    finally:
        for process in processes:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()
