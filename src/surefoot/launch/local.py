"""Workers on this machine, started by torch's elastic launcher. They meet through a file and listen on loopback."""

import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from subprocess import Popen
from typing import Any

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from surefoot.launch.failures import GRACE_SECONDS, Report, diagnose, with_restarts
from surefoot.launch.job import Job, StopSignal


def run_locally(job: Job, count: int, stop: StopSignal) -> Any:
    pickled = job.pickled()

    def attempt() -> Any:
        with tempfile.TemporaryDirectory(prefix="surefoot-") as scratch:
            folder = Path(scratch)
            (folder / "job").write_bytes(pickled)
            codes = _wait(_start(folder, count), stop)
            files = {rank: folder / f"outcome-{rank}" for rank in range(count)}
            outcomes = {rank: pickle.loads(file.read_bytes()) for rank, file in files.items() if file.exists()}
        if all(code == 0 for code in codes):
            return outcomes[0]
        raise diagnose(
            {rank: outcome for rank, outcome in outcomes.items() if isinstance(outcome, Report)},
            {rank: _ending(code) for rank, code in enumerate(codes) if code is not None and rank not in outcomes},
            [rank for rank, code in enumerate(codes) if code is None and rank not in outcomes],
            job.config.parallel.timeout,
        )

    return with_restarts(attempt, job.config.parallel.restarts, stop)


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    hint = " (often the system running out of memory)" if code == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"


def _start(folder: Path, count: int) -> list[Popen[Any]]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    shared = {
        "WORLD_SIZE": str(count),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, torch.get_num_threads() // count)),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
    }
    ours = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)}
    context: Any = start_processes(
        "surefoot",
        sys.executable,
        dict.fromkeys(range(count), ("-P", "-m", "surefoot.launch", str(folder), str(os.getpid()))),
        {rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)},
        DefaultLogsSpecs(str(folder / "logs")),
    )
    # The launcher's own handlers would end the workers before they can save.
    for number, handler in ours.items() if threading.current_thread() is threading.main_thread() else ():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)
    return [context.subprocess_handlers[rank].proc for rank in range(count)]


def _wait(processes: list[Popen[Any]], stop: StopSignal) -> list[int | None]:
    """Exit codes, with None for a worker that had to be ended. None is running afterwards."""
    deadline, forwarded = float("inf"), False
    try:
        while None in (codes := [process.poll() for process in processes]) and time.monotonic() < deadline:
            if any(codes):
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            if stop() and not forwarded:
                forwarded = True
                for process in processes:
                    process.terminate()
            time.sleep(0.05)
        return codes
    finally:
        for process in processes:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()
