"""Gives each episode processes of its own for the user's code, which last as long as the episode does."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Self, TypeVar

import cloudpickle

from surefoot.errors import STOPPED, RunError, log
from surefoot.processes import usage
from surefoot.processes.calls import Failure, Service
from surefoot.processes.fork_server import ForkService
from surefoot.processes.host import ProcessHost
from surefoot.processes.worker_process import WorkerProcess

T = TypeVar("T")

SPARE_MEMORY = 2**30
"""With less than this left, a new session waits for another to end."""
POLLS_PER_SECOND = 500
"""The total rate at which the memory of all waiting calls is polled."""


class SessionPool(ProcessHost):
    """Each process is a fork of a server that has loaded the service, so it starts in milliseconds and shares memory.

    The service's methods may be async. Its `close`, if it has one, runs whenever a process ends other than by a crash.
    """

    def __init__(
        self, service: Service, concurrency: int, cores: int, timeout: float, memory_gb: float, descriptors: int = 1
    ) -> None:
        """Gives episodes processes. At most `concurrency` sessions live and `cores` calls compute, so none is starved
        into a timeout. Any number may sleep or wait. `timeout` is for `close`, and for calls that name no other.
        `descriptors` is what a session takes in the trainer: one per process, and any connections that it makes here.
        """
        super().__init__(ForkService(cloudpickle.dumps(service)), timeout, memory_gb)
        self.concurrency = usage.room_for(concurrency, descriptors)
        self._places = asyncio.Semaphore(self.concurrency)
        self._cores = asyncio.Semaphore(max(2, cores))  # One call that spins must not hold up all the others.
        self._admitting = asyncio.Lock()
        self._live: set[Session] = set()
        self.ends_children = False
        """Whether what a session has started ends with it. A tool may start a server that other episodes use."""
        self.paused = 0
        """How many sessions wait for the next training step. No new session may wait for them to end."""
        self._has_warned = False

    def start(self) -> Failure | None:
        """Waits until the fork server for episodes' processes has loaded the user's code. Returns any Failure."""
        try:
            self.run(self.running_server()).result()
        except Failure as failure:
            return failure
        return None

    def session(self) -> "Session":
        """Returns an async context that holds one episode's worker processes. None starts until its first call."""
        return Session(self)

    async def _on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if self.closing.is_set():
            coroutine.close()
            raise RunError(STOPPED)
        return await asyncio.wrap_future(self.run(coroutine))

    async def _take_core(self, session: "Session") -> None:
        """Waits for a CPU core for an episode's process. New episodes are admitted one by one, as memory allows."""
        if session in self._live:
            await self._cores.acquire()
            return
        async with self._admitting:
            while len(self._live) - self.paused > 1 and usage.available_memory() < SPARE_MEMORY:
                await asyncio.sleep(0.05)
            await self._places.acquire()
            self._live.add(session)
            await self._cores.acquire()

    def _report_close_failure(self, detail: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(f"Closing an episode failed: {detail}\nIts reward stands; this is not shown again.")

    def _release_place(self, session: "Session") -> None:
        if session in self._live:
            self._live.remove(session)
            self._places.release()


class Session:
    """One episode's calls, one after the other."""

    def __init__(self, pool: SessionPool) -> None:
        self._pool = pool
        self._processes: dict[str, WorkerProcess] = {}
        self._turn = asyncio.Lock()
        self._is_used = False
        self._has_core = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._is_used and not self._pool.closing.is_set():
            await asyncio.shield(self._pool._on_loop(self._close()))

    async def call(
        self,
        method: str,
        *arguments: Any,
        timeout: float | None = None,
        process: str = "",
        last_active: Callable[[], float] | None = None,
    ) -> Any:
        """Calls a method in an episode's worker process, and returns its result or a Failure. Queueing is not timed.

        Calls that name the same `process` share it. After a `fatal` failure or a cancellation it has ended, and the
        next call gets a new one. The timeout begins again at each later `time.monotonic()` that `last_active` gives.
        """
        self._is_used = True
        request = cloudpickle.dumps((method, *arguments))
        return await self._pool._on_loop(self._call(process, request, timeout or self._pool.timeout, last_active))

    async def _call(self, name: str, request: bytes, timeout: float, last_active: Callable[[], float] | None) -> Any:
        async with self._turn:
            await self._pool._take_core(self)
            self._has_core = True
            try:
                return await self._ask(name, request, timeout, last_active)
            except BaseException as error:
                self._release_core()
                await self._interrupt(name)
                if isinstance(error, Failure):
                    return Failure(error.detail, error.timed_out, fatal=True, began=error.began)
                raise
            finally:
                self._release_core()

    async def _ask(self, name: str, request: bytes, timeout: float, last_active: Callable[[], float] | None) -> Any:
        pool = self._pool
        slowest_poll = max(0.05, len(pool._live) / POLLS_PER_SECOND)
        process = self._processes.get(name)
        if process is None:
            process = WorkerProcess(pool._report_close_failure)
            process.ends_children = pool.ends_children
            self._processes[name] = process
            await pool.load(process, slowest_poll)
        process.send(request)
        return await process.answer(timeout, slowest_poll, self._release_core, last_active)

    def _release_core(self) -> None:
        if self._has_core:
            self._has_core = False
            self._pool._cores.release()

    async def _interrupt(self, name: str) -> None:
        if name in self._processes:
            await asyncio.shield(self._processes[name].end(interrupts=True))
            del self._processes[name]

    async def _close(self) -> None:
        async with self._turn:
            try:
                await asyncio.gather(*[process.end(self._pool.timeout) for process in self._processes.values()])
            finally:
                self._pool._release_place(self)
