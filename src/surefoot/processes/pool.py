"""A pool of processes for users' code. They are started on demand, watched, killed and replaced."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Pipe
from queue import Empty, LifoQueue
from typing import Any

import cloudpickle
import psutil

from surefoot.errors import first_line
from surefoot.processes.guard import Guard
from surefoot.processes.worker import Failure, Service, TimeoutExtension

START_SCRIPT = """
import sys
descriptor, sys.path[:], sys.argv[1:] = int(sys.argv[1]), sys.argv[2:], []
from surefoot.processes.worker import serve
serve(descriptor)
"""
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "PYTHONHASHSEED": "0"}
LOAD_SECONDS = 600.0
POLL_SECONDS = 0.05


class WorkerProcess:
    """A child process that answers requests, in a process group of its own."""

    def __init__(self, closing: threading.Event) -> None:
        self.closing = closing
        self.memory_limit = float("inf")
        self.guard = Guard()
        self.connection, child_connection = Pipe()
        with child_connection:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", START_SCRIPT, str(child_connection.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Our stdout carries results.
                pass_fds=[child_connection.fileno()],
                env=ENVIRONMENT | dict(os.environ),
                process_group=self.guard.group,
            )
        self.watched = psutil.Process(self.process.pid)

    def ask(self, request: bytes, seconds: float) -> Any:
        """Returns the answer, which may be a Failure. Raises one if the process can no longer be used."""
        start_time = time.monotonic()
        children_checked_at = start_time
        try:
            self.connection.send_bytes(request)
            while True:
                if self.connection.poll(POLL_SECONDS):
                    answer = self.connection.recv()
                    if not isinstance(answer, TimeoutExtension):
                        return answer
                    seconds = max(seconds, answer.seconds)
                    continue
                now = time.monotonic()
                if self.closing.is_set() or self.process.poll() is not None:
                    raise EOFError
                if now - start_time > seconds:
                    raise Failure(f"No result in {seconds:g} s (grading.timeout)", timed_out=True)
                # Finding children means reading every process on the machine, so it is done less often.
                with_children = now - children_checked_at > 0.5
                if with_children:
                    children_checked_at = now
                if self.memory(with_children) > self.memory_limit:
                    raise Failure("The reward used more memory than grading.memory_gb allows")
        except (EOFError, OSError):
            if self.closing.is_set():
                self.kill()
            else:
                self.kill(grace=1)
            raise Failure(f"The reward's process died ({self._describe_exit()})") from None

    def _describe_exit(self) -> str | None:
        code = self.process.returncode
        if code < 0:
            return signal.strsignal(-code)
        return f"exit status {code}"

    def memory(self, with_children: bool = False) -> int:
        """Returns the largest process's resident bytes. A limit on address space would break torch and threads."""
        processes = [self.watched]
        if with_children:
            processes += self._children()
        largest = 0
        for process in processes:
            with suppress(psutil.Error):
                largest = max(largest, process.memory_info().rss)
        return largest

    def kill(self, grace: float = 0) -> None:
        if self.guard.has_exited:
            return
        children = self._children()  # Some may have left the group.
        self.connection.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(grace)
        self.guard.kill()
        self.process.kill()
        for child in children:
            with suppress(psutil.Error):
                child.kill()
        self.process.wait()

    def _children(self) -> list[psutil.Process]:
        try:
            return self.watched.children(recursive=True)
        except psutil.Error:
            return []


class ProcessPool:
    """Up to `size` processes that each hold a copy of one service. A thread waits on each busy one."""

    def __init__(self, service: Service, size: int, timeout: float, memory_gb: float) -> None:
        self._pickled_service = cloudpickle.dumps(service)
        self._timeout = timeout
        self._memory_gb = memory_gb
        self._closing = threading.Event()
        self._idle: LifoQueue[WorkerProcess] = LifoQueue()
        self._threads = ThreadPoolExecutor(size, thread_name_prefix="surefoot-reward")

    def submit(self, method: str, *arguments: Any) -> Future[Any]:
        """Calls a method of the service in some process. The future holds its result, or a Failure."""
        return self._threads.submit(self._run, (method, *arguments))

    def start(self) -> Failure | None:
        """Waits until one process has loaded the service."""
        return self.submit("").result()

    def close(self) -> None:
        self._closing.set()
        self._threads.shutdown(cancel_futures=True)
        deadline = time.monotonic() + 2  # Time for rewards to flush their files.
        while not self._idle.empty():
            self._idle.get().kill(grace=max(0, deadline - time.monotonic()))

    def _run(self, request: tuple[Any, ...]) -> Any:
        worker = None
        began = False
        try:
            message = cloudpickle.dumps(request)
            worker = self._take_idle()
            if worker is None:
                worker = WorkerProcess(self._closing)
                failure = worker.ask(self._pickled_service, LOAD_SECONDS)
                if failure:
                    raise failure
                worker.memory_limit = worker.memory() + self._memory_gb * 2**30
            began = True
            answer = worker.ask(message, self._timeout)
        except Exception as error:
            if worker:
                worker.kill()
            if isinstance(error, Failure):
                return Failure(error.detail, error.timed_out, began=began)
            return Failure(first_line(error), began=began)
        self._idle.put(worker)
        return answer

    def _take_idle(self) -> WorkerProcess | None:
        with suppress(Empty):
            while True:
                worker = self._idle.get_nowait()
                # The next sample must not pay for a leak, or for a death between samples.
                if worker.process.poll() is None and worker.memory() <= worker.memory_limit:
                    return worker
                worker.kill()
        return None
