"""The inside of the fork server: it imports the user's code once, and forks a process for each session."""

import gc
import importlib
import os
import pickle
import signal
import socket
import sys
import sysconfig
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from ctypes import CDLL
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NamedTuple

from surefoot.processes import worker
from surefoot.processes.session_worker import serve_session
from surefoot.processes.usage import process_tree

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


class ForkService:
    def __init__(self, pickled_service: bytes, libraries: Sequence[str] = (), preloads: bool = True) -> None:
        """Without `preloads`, the server imports only `libraries`, and each session loads the service itself."""
        self.pickled_service = pickled_service
        self.libraries = libraries
        self.preloads = preloads
        self.service: Any = None

    def load(self) -> Unforkable | None:
        os.environ["OMP_NUM_THREADS"] = "1"  # OpenMP hangs in a fork of a process that has used its threads.
        for name in self.libraries:
            with suppress(Exception):  # The user's own import will say what is wrong.
                importlib.import_module(name)
        if not self.preloads:
            return None
        threads = threading.active_count()
        descriptors = len(os.listdir("/proc/self/fd"))
        self._loaded_service()
        if threading.active_count() > threads:
            return Unforkable("starts a thread", _installed_modules())
        if len(os.listdir("/proc/self/fd")) > descriptors:
            return Unforkable("leaves a file or a connection open", _installed_modules())
        return None

    def _loaded_service(self) -> Any:
        if self.service is None:
            service = pickle.loads(self.pickled_service)
            service.load()
            self.service = service
        return self.service

    def serve(self) -> None:
        """Forks a session for each socket that arrives. When the trainer ends, even by SIGKILL, so do they all."""
        control = worker.connection_to_pool()
        os.setpgid(0, 0)  # The guard would kill us before the sessions have closed.
        CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # What a session leaves running becomes our child.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # Until a session has its handler.
        gc.freeze()  # Or each session's collector would touch, and so copy, all pages.
        sessions: set[int] = set()
        try:
            with suppress(EOFError, OSError):
                while True:
                    if control.poll(0.01 if sessions else 1):
                        control.send(self._fork(control, sessions))
                    for exited in _reap(sessions):
                        control.send(exited)
        finally:
            _end_all(sessions)

    def _fork(self, control: Connection, sessions: set[int]) -> Started | NotStarted:
        with socket.socket(fileno=recv_handle(control)) as connection:
            connection.set_inheritable(False)
            try:
                pid = os.fork()
            except OSError as error:
                return NotStarted(str(error))
            if pid == 0:
                control.close()
                os.setpgid(0, 0)
                serve_session(connection, self._loaded_service)
        sessions.add(pid)
        return Started(pid)


def kill_all(pids: Sequence[int], number: int = signal.SIGKILL) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _reap(sessions: set[int]) -> list[Exited]:
    exited = []
    with suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            if pid in sessions:
                sessions.remove(pid)
                exited.append(Exited(pid, os.waitstatus_to_exitcode(status)))
    return exited


def _end_all(sessions: set[int]) -> None:
    kill_all(list(sessions), signal.SIGTERM)
    deadline = time.monotonic() + GRACE_SECONDS
    while sessions and time.monotonic() < deadline:
        time.sleep(0.01)
        _reap(sessions)
    kill_all(process_tree(os.getpid())[1:])


def _installed_modules() -> list[str]:
    folders = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
    names = []
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(folders):
            names.append(name)
    return names
