"""The inside of the fork server: it imports the user's code once, and forks each worker process."""

import gc
import importlib
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from ctypes import CDLL
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from surefoot.processes.calls import INSTALL_FOLDERS, Failure, describe_error
from surefoot.processes.usage import process_tree
from surefoot.processes.worker import serve_calls

GRACE_SECONDS = 5.0
"""The time that an interrupted process gets to close what it holds, before it is killed."""
_PR_SET_CHILD_SUBREAPER = 36


class Unforkable(NamedTuple):
    """A report that loading the user's code left a thread or open file, which forks would lose or share."""

    what: str
    libraries: list[str]
    """The installed modules that loading imported."""


class Started(NamedTuple):
    pid: int


class NotStarted(NamedTuple):
    reason: str


class Exited(NamedTuple):
    pid: int
    code: int


@dataclass
class ForkService:
    pickled_service: bytes
    libraries: Sequence[str] = ()
    preloads: bool = True
    """If false, the server imports only `libraries`, and each process loads the service itself."""
    grace: float = GRACE_SECONDS
    service: Any = None

    def load(self) -> Unforkable | None:
        if self.preloads or self.libraries:
            os.environ["OMP_NUM_THREADS"] = "1"  # OpenMP hangs in a fork of a process that has used its threads.
        for name in self.libraries:
            with suppress(Exception):  # The user's own import will say what is wrong.
                importlib.import_module(name)
        if not self.preloads:
            return None
        threads = threading.active_count()
        descriptors = psutil.Process().num_fds()
        self._loaded_service()
        if threading.active_count() > threads:
            return Unforkable("starts a thread", _installed_modules())
        if psutil.Process().num_fds() > descriptors:
            return Unforkable("leaves a file or a connection open", _installed_modules())
        return None

    def _loaded_service(self) -> Any:
        if self.service is None:
            service = pickle.loads(self.pickled_service)
            service.load()
            self.service = service
        return self.service

    def serve(self, control: Connection) -> None:
        """Runs the fork server's loop, forking a worker for each socket that arrives. All end when the trainer does."""
        os.setpgid(0, 0)  # The guard would kill us before the workers have closed.
        CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # What a worker leaves running becomes our child.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # Until a worker has its handler.
        gc.freeze()  # Or each worker's collector would touch, and so copy, all pages.
        workers: set[int] = set()
        try:
            with suppress(EOFError, OSError):
                while True:
                    if control.poll(0.01 if workers else 1):
                        control.send(self._fork(control, workers))
                    for exited in _reap(workers):
                        control.send(exited)
        finally:
            _end_all(workers, self.grace)

    def _fork(self, control: Connection, workers: set[int]) -> Started | NotStarted:
        with socket.socket(fileno=recv_handle(control)) as connection:
            connection.set_inheritable(False)
            try:
                pid = os.fork()
            except OSError as error:
                return NotStarted(str(error))
            if pid == 0:
                control.close()
                os.setpgid(0, 0)
                serve_calls(connection, self._loaded_service)
        workers.add(pid)
        return Started(pid)


def main(descriptor: int) -> None:
    """Runs the server process that imports the user's code once and forks workers, as told over `descriptor`."""
    os.set_inheritable(descriptor, False)
    with suppress(OSError):  # If the machine runs out of memory first, the kernel should pick us, not the trainer.
        Path("/proc/self/oom_score_adj").write_text("1000")
    for number in (signal.SIGTERM, signal.SIGHUP):  # A scheduler sends them to all. The trainer ends this process.
        signal.signal(number, lambda *_: None)
    control = Connection(descriptor)
    pid = os.getpid()
    problem: Unforkable | Failure | None
    try:
        service = control.recv()
        problem = service.load()
    except BaseException as error:  # Users' code calls sys.exit, too.
        problem = Failure(describe_error(error))
    if os.getpid() != pid:  # The user's code forked, and the copy must not answer as well.
        os._exit(0)
    with suppress(OSError):  # The trainer has gone.
        control.send(problem)
    if problem is None:
        service.serve(control)


def kill_all(pids: Sequence[int], number: int = signal.SIGKILL) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _reap(workers: set[int]) -> list[Exited]:
    exited = []
    with suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            if pid in workers:
                workers.remove(pid)
                exited.append(Exited(pid, os.waitstatus_to_exitcode(status)))
    return exited


def _end_all(workers: set[int], grace: float) -> None:
    kill_all(list(workers), signal.SIGTERM)
    deadline = time.monotonic() + grace
    while workers and time.monotonic() < deadline:
        time.sleep(0.01)
        _reap(workers)
    kill_all(process_tree(os.getpid())[1:])


def _installed_modules() -> list[str]:
    names = []
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(INSTALL_FOLDERS):
            names.append(name)
    return names
