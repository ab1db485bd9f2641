"""The trainer's side of the fork server, and of each process that it forks. It runs on the session pool's loop."""

import asyncio
import os
import pickle
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.reduction import send_handle
from typing import Any

import psutil

from surefoot.errors import first_line, log
from surefoot.processes import usage
from surefoot.processes.fork_server import GRACE_SECONDS, Exited, ForkService, NotStarted, Started, kill_all
from surefoot.processes.pool import LOAD_SECONDS, WorkerProcess
from surefoot.processes.session_worker import HEADER, CloseFailure, framed
from surefoot.processes.worker import Failure


def start_fork_server(pickled_service: bytes, closing: threading.Event) -> WorkerProcess:
    """Starts a fork server and waits until it has loaded the service. Raises a Failure if it cannot."""
    service = ForkService(pickled_service)
    while True:
        server = WorkerProcess(closing)
        try:
            unforkable = server.ask(pickle.dumps(service), LOAD_SECONDS)
            if isinstance(unforkable, Failure):
                raise unforkable
        except BaseException:
            server.kill()
            raise
        if unforkable is None:
            server.connection.send(("serve",))
            return server
        server.kill(grace=1)
        # A library's own threads and files are not the user's doing, so it is first tried without counting those.
        preloads = not service.libraries
        service = ForkService(pickled_service, unforkable.libraries, preloads)
        if not preloads:
            log.warning(
                f"Importing your code {unforkable.what}, which episodes cannot share, so each imports it again. "
                "If that is slow, do it inside the function or `reset`, or lower turns.concurrency."
            )


class ForkServer:
    def __init__(self, server: WorkerProcess) -> None:
        self.server = server
        self.is_alive = True
        self._starting: deque[SessionProcess] = deque()
        self._running: dict[int, SessionProcess] = {}
        asyncio.get_running_loop().add_reader(server.connection, self._read_event)

    def fork(self, process: "SessionProcess", connection: socket.socket) -> None:
        send_handle(self.server.connection, connection.fileno(), 0)
        self._starting.append(process)

    def _read_event(self) -> None:
        try:
            event: Started | NotStarted | Exited = self.server.connection.recv()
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
        elif event.code < 0:
            self._running.pop(event.pid).exited.set_result(signal.strsignal(-event.code) or "")
        else:
            self._running.pop(event.pid).exited.set_result(f"exit status {event.code}")

    def disconnect(self, reason: str) -> None:
        if self.is_alive:
            self.is_alive = False
            asyncio.get_running_loop().remove_reader(self.server.connection)
            for process in (*self._starting, *self._running.values()):
                process.exited.set_result(reason)


class SessionProcess:
    def __init__(self, on_close_failure: Callable[[str], None]) -> None:
        loop = asyncio.get_running_loop()
        self.pid: int | None = None
        self.exited: asyncio.Future[str] = loop.create_future()
        """Resolves to a description of how the process ended."""
        self.memory_limit = float("inf")
        self._answer: asyncio.Future[Any] = loop.create_future()
        self._on_close_failure = on_close_failure
        self._descendants: dict[int, psutil.Process] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._reading: asyncio.Task[None] | None = None
        self._ending: asyncio.Task[None] | None = None

    async def start(self, server: ForkServer) -> None:
        self._server_pid = server.server.process.pid
        ours, theirs = socket.socketpair()
        with theirs:
            reader, self._writer = await asyncio.open_unix_connection(sock=ours)
            server.fork(self, theirs)
        self._reading = asyncio.create_task(self._read(reader))

    def resident_bytes(self) -> int:
        """Returns the resident bytes of the process or its server, if more: a new fork has not touched shared pages."""
        return max(usage.resident_bytes(self.pid or self._server_pid), usage.resident_bytes(self._server_pid))

    def send(self, request: bytes) -> None:
        assert self._writer
        self._answer = asyncio.get_running_loop().create_future()
        self._writer.write(framed(request))

    async def answer(
        self,
        seconds: float,
        slowest_poll: float,
        on_idle: Callable[[], None] | None = None,
        last_active: Callable[[], float] | None = None,
    ) -> Any:
        """Waits for the answer, or raises a Failure if the process is lost. Calls `on_idle` when it first idles."""
        deadline = time.monotonic() + seconds
        poll = 0.002
        while True:
            wait = min(poll, deadline - time.monotonic())
            await asyncio.wait([self._answer, self.exited], timeout=wait, return_when=asyncio.FIRST_COMPLETED)
            if self._answer.done():
                return self._answer.result()
            if self.exited.done():
                raise Failure(f"The process died ({self.exited.result()})", fatal=True)
            if last_active:
                deadline = max(deadline, last_active() + seconds)
            if time.monotonic() >= deadline:
                raise Failure(f"No result in {seconds:g} s", timed_out=True, fatal=True)
            if self.pid is None:
                continue
            tree = self._tree()
            if max(map(usage.resident_bytes, tree)) > self.memory_limit:
                kill_all(tree)  # At once, before it takes more.
                raise Failure("The process used more memory than grading.memory_gb allows", fatal=True)
            if on_idle and not usage.is_computing(tree):
                on_idle()
                on_idle = None
            if on_idle:
                poll = min(1.5 * poll, 0.05)
            else:
                poll = slowest_poll

    def end(self, seconds: float = GRACE_SECONDS, interrupts: bool = False) -> asyncio.Task[None]:
        """Ends the process, allowing it `seconds` to close its service. Only the first call counts."""
        if self._ending is None:
            self._ending = asyncio.create_task(self._end(seconds, interrupts))
        return self._ending

    async def _end(self, seconds: float, interrupts: bool) -> None:
        if self._writer is None:
            return
        if self._reading is not None:
            with suppress(OSError):
                self._writer.write_eof()
            interrupts = interrupts or self.exited.done()
            if interrupts:
                self._signal(signal.SIGTERM)
            await asyncio.wait([self.exited], timeout=seconds)
            if not self.exited.done():
                if not interrupts:
                    self._on_close_failure(f"It had not ended after {seconds:g} s")
                interrupts = True
                self._signal(signal.SIGKILL)
                await asyncio.wait([self.exited], timeout=GRACE_SECONDS)
            # After a clean end its subprocesses go on, since one may be a server that other episodes use.
            if interrupts and self.pid:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, signal.SIGKILL)
                for descendant in self._descendants.values():
                    with suppress(psutil.Error):
                        descendant.kill()
            await asyncio.wait([self._reading], timeout=0.1)  # Read its last message. A fork may hold the socket.
        self._writer.transport.abort()

    def _signal(self, number: int) -> None:
        if self.pid is None or self.exited.done():
            return
        tree = self._tree()
        if number == signal.SIGKILL:
            kill_all(tree)
        else:
            kill_all([self.pid], number)

    def _tree(self) -> list[int]:
        """Returns the pids of the process tree, and remembers descendants, which cannot be found once orphaned."""
        assert self.pid
        tree = usage.process_tree(self.pid)
        if tree[1:]:
            known = self._descendants
            self._descendants = {}
            for pid in tree[1:]:
                with suppress(psutil.Error):
                    self._descendants[pid] = known.get(pid) or psutil.Process(pid)
        return tree

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with suppress(EOFError, OSError):
            while True:
                (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
                pickled = await reader.readexactly(size)
                try:
                    message = pickle.loads(pickled)
                except Exception as error:
                    message = Failure(f"The result cannot be read: {first_line(error)}")
                if isinstance(message, CloseFailure):
                    self._on_close_failure(message.detail)
                elif not self._answer.done():
                    self._answer.set_result(message)
