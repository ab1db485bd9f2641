"""A pool of worker processes that each answer many calls. One that hangs, crashes or leaks is replaced."""

import asyncio
from concurrent.futures import Future
from typing import Any

import cloudpickle

from surefoot.errors import STOPPED, RunError, first_line
from surefoot.processes.calls import Failure, Service
from surefoot.processes.fork_server import ForkService
from surefoot.processes.host import ProcessHost
from surefoot.processes.worker_process import WorkerProcess

POLL_SECONDS = 0.05
FLUSH_SECONDS = 2.0
"""The time that a process gets to flush its files when the pool closes."""


class ProcessPool(ProcessHost):
    """Up to `size` processes that each load the service themselves, so it may hold threads, files or a GPU."""

    def __init__(self, service: Service, size: int, timeout: float, memory_gb: float) -> None:
        forked = ForkService(cloudpickle.dumps(service), preloads=False, grace=FLUSH_SECONDS)
        super().__init__(forked, timeout, memory_gb)
        self._places = asyncio.Semaphore(size)
        self._idle: list[WorkerProcess] = []

    def submit(self, method: str, *arguments: Any) -> Future[Any]:
        """Calls a method of the pool's service object in a worker process. The future holds its result or a Failure."""
        if self.closing.is_set():
            raise RunError(STOPPED)
        return self.run(self._call((method, *arguments)))

    def start(self) -> Failure | None:
        """Waits until one of the pool's worker processes has loaded the code that it is to run."""
        return self.run(self._call(None)).result()

    async def _call(self, request: tuple[Any, ...] | None) -> Any:
        async with self._places:
            idle = await self._take_idle()
            process = idle or WorkerProcess()
            answer = None
            try:
                if idle is None:
                    await self.load(process, POLL_SECONDS)
                if request:
                    process.send(_pickled(request))
                    answer = await process.answer(self.timeout, POLL_SECONDS, setting=" (grading.timeout)")
            except Failure as failure:
                await process.end(0, interrupts=True)
                return failure
            self._idle.append(process)
            return answer

    async def _take_idle(self) -> WorkerProcess | None:
        while self._idle:
            process = self._idle.pop()
            if process.is_usable():  # The next call must not pay for a leak, or for a death between calls.
                return process
            await process.end(0, interrupts=True)
        return None

    async def _shut_down(self) -> None:
        await super()._shut_down()
        await asyncio.gather(*[process.end(0) for process in self._idle])


def _pickled(request: tuple[Any, ...]) -> bytes:
    try:
        return cloudpickle.dumps(request)
    except Exception as error:
        raise Failure(first_line(error), began=False) from None
