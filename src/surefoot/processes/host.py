"""Runs a service's worker processes from a thread of its own, so that a caller's busy loop causes no timeout."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from surefoot.errors import STOPPED, first_line
from surefoot.processes.calls import Failure
from surefoot.processes.fork_server import ForkService
from surefoot.processes.server_process import LOAD_SECONDS, ForkServer, start_fork_server
from surefoot.processes.worker_process import WorkerProcess

T = TypeVar("T")


class ProcessHost:
    """Owns the fork server, and the event loop on which its processes are watched."""

    def __init__(self, service: ForkService, timeout: float, memory_gb: float) -> None:
        self.timeout = timeout
        self.closing = threading.Event()
        self._service = service
        self._memory_bytes = memory_gb * 2**30
        self._restarting = asyncio.Lock()
        self._server: ForkServer | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="surefoot-processes", daemon=True)
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def close(self) -> None:
        """Ends every worker process that runs the user's code, with all that it has started."""
        if self.closing.is_set():
            return
        self.closing.set()
        self.run(self._shut_down()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _shut_down(self) -> None:
        async with self._restarting:
            if self._server:
                self._server.disconnect("the run has ended")
                self._server.kill(grace=self._service.grace + 1)
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        if tasks:
            await asyncio.wait(tasks, timeout=1)

    async def running_server(self) -> ForkServer:
        async with self._restarting:
            if self.closing.is_set():
                raise Failure(STOPPED, fatal=True)
            if self._server is None or not self._server.is_alive:
                if self._server:
                    self._server.kill()
                self._server = await asyncio.to_thread(start_fork_server, self._service, self.closing)
                self._server.listen()
            return self._server

    async def load(self, process: WorkerProcess, slowest_poll: float) -> None:
        """Starts a worker process and waits until it has loaded the user's code. Raises a Failure if it cannot."""
        try:
            await process.start(await self.running_server())
            if load_failure := await process.answer(LOAD_SECONDS, slowest_poll):
                raise load_failure
        except Failure as failure:
            raise Failure(failure.detail, failure.timed_out, began=False) from None
        except OSError as error:
            raise Failure(f"The process could not start ({first_line(error)})", began=False) from None
        process.memory_limit = self._memory_bytes + process.resident_bytes()
