"""The trainer's side of the fork server: it starts the server, asks it for processes, and hears when they end."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Pipe
from multiprocessing.reduction import send_handle
from typing import Any

from surefoot.errors import STOPPED, log
from surefoot.processes.calls import Failure
from surefoot.processes.fork_server import Exited, ForkService, NotStarted, Started, kill_all
from surefoot.processes.guard import Guard
from surefoot.processes.usage import process_tree

START_SCRIPT = """
import sys
descriptor, sys.path[:], sys.argv[1:] = int(sys.argv[1]), sys.argv[2:], []
from surefoot.processes.fork_server import main
main(descriptor)
"""
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "PYTHONHASHSEED": "0"}
LOAD_SECONDS = 600.0


class ProcessHandle:
    """What the fork server has told us of one process."""

    def __init__(self) -> None:
        self.pid: int | None = None
        self.exited: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Resolves to a description of how the process ended."""


class ForkServer:
    def __init__(self) -> None:
        self.is_alive = True
        self._starting: deque[ProcessHandle] = deque()
        self._running: dict[int, ProcessHandle] = {}
        self._guard = Guard()
        self._connection, child_connection = Pipe()
        with child_connection:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", START_SCRIPT, str(child_connection.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Our stdout carries results.
                pass_fds=[child_connection.fileno()],
                env=ENVIRONMENT | dict(os.environ),
                process_group=self._guard.group,
            )

    def load(self, service: ForkService, closing: threading.Event) -> Any:
        """Waits until the fork server has loaded the user's code. Returns None, an `Unforkable` or a `Failure`."""
        deadline = time.monotonic() + LOAD_SECONDS
        with suppress(EOFError, OSError):
            self._connection.send_bytes(pickle.dumps(service))
            while self.process.poll() is None or self._connection.poll():
                if self._connection.poll(0.05):
                    return self._connection.recv()
                if closing.is_set():
                    return Failure(STOPPED)
                if time.monotonic() > deadline:
                    return Failure(f"No result in {LOAD_SECONDS:g} s", timed_out=True)
        self.kill(grace=1)
        return Failure(f"The process died ({_describe_exit(self.process.returncode)})")

    def listen(self) -> None:
        asyncio.get_running_loop().add_reader(self._connection, self._read_event)

    def fork(self, process: ProcessHandle, connection: socket.socket) -> None:
        """Asks the fork server for a worker process that will answer on `connection`."""
        send_handle(self._connection, connection.fileno(), 0)
        self._starting.append(process)

    def _read_event(self) -> None:
        try:
            event: Started | NotStarted | Exited = self._connection.recv()
        except (EOFError, OSError):
            kill_all(list(self._running))
            self.disconnect("the fork server was killed")
            return
        if isinstance(event, Started):
            process = self._starting.popleft()
            process.pid = event.pid
            self._running[event.pid] = process
        elif isinstance(event, NotStarted):
            self._starting.popleft().exited.set_result(f"it could not start: {event.reason}; lower turns.concurrency")
        else:
            self._running.pop(event.pid).exited.set_result(_describe_exit(event.code))

    def disconnect(self, reason: str) -> None:
        if self.is_alive:
            self.is_alive = False
            asyncio.get_running_loop().remove_reader(self._connection)
            for process in (*self._starting, *self._running.values()):
                process.exited.set_result(reason)

    def kill(self, grace: float = 0) -> None:
        """Ends the fork server and all its processes, after `grace` seconds in which it may end by itself."""
        if self._guard.has_exited:
            return
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(grace)
        if self.process.poll() is None:
            kill_all(process_tree(self.process.pid))  # Some may have left the guard's group.
        self._guard.kill()
        self.process.wait()


def start_fork_server(service: ForkService, closing: threading.Event) -> ForkServer:
    """Starts a fork server and waits until it has loaded the user's code. Raises a Failure if it cannot."""
    while True:
        server = ForkServer()
        try:
            unforkable = server.load(service, closing)
            if isinstance(unforkable, Failure):
                raise unforkable
        except BaseException:
            server.kill()
            raise
        if unforkable is None:
            return server
        server.kill(grace=1)
        # A library's own threads and files are not the user's doing, so it is first tried without counting those.
        service = replace(service, libraries=unforkable.libraries, preloads=not service.libraries)
        if not service.preloads:
            log.warning(
                f"Importing your code {unforkable.what}, which episodes cannot share, so each imports it again. "
                "If that is slow, do it inside the function or `reset`, or lower turns.concurrency."
            )


def _describe_exit(code: int) -> str:
    if code < 0:
        return signal.strsignal(-code) or ""
    return f"exit status {code}"
