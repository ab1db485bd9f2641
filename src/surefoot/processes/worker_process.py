"""The trainer's side of one worker process: its calls, its time and memory limits, and its end."""

import asyncio
import os
import pickle
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from surefoot.errors import first_line, log
from surefoot.processes import usage
from surefoot.processes.calls import Failure
from surefoot.processes.fork_server import GRACE_SECONDS, kill_all
from surefoot.processes.server_process import ForkServer, ProcessHandle
from surefoot.processes.worker import HEADER, CloseFailure, TimeoutExtension, framed


class WorkerProcess(ProcessHandle):
    def __init__(self, on_close_failure: Callable[[str], None] = log.debug) -> None:
        super().__init__()
        self.memory_limit = float("inf")
        self.ends_children = False
        self._answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._extended_seconds = 0.0
        self._on_close_failure = on_close_failure
        self._descendants: dict[int, psutil.Process] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._reading: asyncio.Task[None] | None = None
        self._ending: asyncio.Task[None] | None = None

    async def start(self, server: ForkServer) -> None:
        self._server_pid = server.process.pid
        ours, theirs = socket.socketpair()
        with theirs:
            reader, self._writer = await asyncio.open_unix_connection(sock=ours)
            server.fork(self, theirs)
        self._reading = asyncio.create_task(self._read(reader))

    def is_usable(self) -> bool:
        """Whether the process is still there, and within its memory limit."""
        is_connected = self._reading is not None and not self._reading.done()
        return is_connected and not self.exited.done() and self.resident_bytes() <= self.memory_limit

    def resident_bytes(self) -> int:
        """Returns a worker process's resident bytes, or its fork server's if more, as a new fork undercounts."""
        return max(usage.resident_bytes(self.pid or self._server_pid), usage.resident_bytes(self._server_pid))

    def send(self, request: bytes) -> None:
        assert self._writer
        self._answer = asyncio.get_running_loop().create_future()
        self._extended_seconds = 0.0
        self._writer.write(framed(request))

    async def answer(
        self,
        seconds: float,
        slowest_poll: float,
        on_idle: Callable[[], None] | None = None,
        last_active: Callable[[], float] | None = None,
        setting: str = "",
    ) -> Any:
        """Waits for a worker process's answer, or raises a Failure if it is lost. Calls `on_idle` once it idles."""
        started = time.monotonic()
        deadline = started + seconds
        poll = 0.002
        while True:
            wait = min(poll, deadline - time.monotonic())
            await asyncio.wait([self._answer, self.exited], timeout=wait, return_when=asyncio.FIRST_COMPLETED)
            if self._answer.done():
                return self._answer.result()
            if self.exited.done():
                raise Failure(f"The process died ({self.exited.result()})", fatal=True)
            seconds = max(seconds, self._extended_seconds)
            deadline = max(started, last_active() if last_active else 0) + seconds
            if time.monotonic() >= deadline:
                raise Failure(f"No result in {seconds:g} s{setting}", timed_out=True, fatal=True)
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
        """Ends a worker process, allowing it `seconds` to clean up. Only the first call counts."""
        if self._ending is None:
            self._ending = asyncio.create_task(self._end(seconds, interrupts))
        return self._ending

    async def _end(self, seconds: float, interrupts: bool) -> None:
        if self._writer is None:
            return
        if self._reading is not None:
            if self.ends_children and self.pid and not self.exited.done():
                self._tree()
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
            if (interrupts or self.ends_children) and self.pid:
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
                elif isinstance(message, TimeoutExtension):
                    self._extended_seconds = message.seconds
                elif not self._answer.done():
                    self._answer.set_result(message)
