"""Reward processes as the trainer sees them: started on demand, watched, killed and replaced."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Pipe
from queue import Empty, LifoQueue
from typing import Any

import cloudpickle
import psutil

from surefoot.config.schema import Grading
from surefoot.errors import first_line
from surefoot.guard import Guard
from surefoot.rewards.base import Reward
from surefoot.rewards.worker import Failure, MoreTime

START = """
import sys
descriptor, sys.path[:], sys.argv[1:] = int(sys.argv[1]), sys.argv[2:], []
from surefoot.rewards.worker import serve
serve(descriptor)
"""
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "PYTHONHASHSEED": "0"}
LOAD_SECONDS = 600.0
POLL_SECONDS = 0.05


class Worker:
    """One process, in a group of its own."""

    def __init__(self, closing: threading.Event) -> None:
        self.closing = closing
        self.memory_limit = float("inf")
        self.guard = Guard()
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", START, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Our stdout carries results.
                pass_fds=[theirs.fileno()],
                env=ENVIRONMENT | dict(os.environ),
                process_group=self.guard.group,
            )
        self.watched = psutil.Process(self.process.pid)

    def ask(self, request: bytes, seconds: float) -> Any:
        """Returns the answer, which may be a Failure. Raises one if the process can no longer be used."""
        began = time.monotonic()
        children_seen = began
        try:
            self.connection.send_bytes(request)
            while True:
                if self.connection.poll(POLL_SECONDS):
                    answer = self.connection.recv()
                    if not isinstance(answer, MoreTime):
                        return answer
                    seconds = max(seconds, answer.seconds)
                    continue
                now = time.monotonic()
                if self.closing.is_set() or self.process.poll() is not None:
                    raise EOFError
                if now - began > seconds:
                    raise Failure(f"No result in {seconds:g} s (grading.timeout)", timed_out=True)
                # Finding children means reading every process on the machine, so it is done less often.
                with_children = now - children_seen > 0.5
                children_seen = now if with_children else children_seen
                if self.memory(with_children) > self.memory_limit:
                    raise Failure("The reward used more memory than grading.memory_gb allows")
        except (EOFError, OSError):
            self.kill(grace=0 if self.closing.is_set() else 1)
            code = self.process.returncode
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise Failure(f"The reward's process died ({cause})") from None

    def memory(self, with_children: bool = False) -> int:
        """Resident bytes of the largest process. A limit on address space would break torch and threads."""
        largest = 0
        for process in [self.watched, *(self._children() if with_children else [])]:
            with suppress(psutil.Error):
                largest = max(largest, process.memory_info().rss)
        return largest

    def kill(self, grace: float = 0) -> None:
        if self.guard.is_over:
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


class Pool:
    """Up to `size` workers that hold the same rewards. A thread waits on each busy one."""

    def __init__(self, rewards: Mapping[str, Reward], settings: Grading, size: int) -> None:
        self._load = cloudpickle.dumps(("load", dict(rewards)))
        self._settings = settings
        self._closing = threading.Event()
        self._idle: LifoQueue[Worker] = LifoQueue()
        self._threads = ThreadPoolExecutor(size, thread_name_prefix="surefoot-reward")

    def submit(self, *request: Any) -> Future[Any]:
        """Calls a method of `Server` in a worker. The future holds its result, or a Failure."""
        return self._threads.submit(self._run, request)

    def close(self) -> None:
        self._closing.set()
        self._threads.shutdown(cancel_futures=True)
        deadline = time.monotonic() + 2  # Time for rewards to flush their files.
        while not self._idle.empty():
            self._idle.get().kill(grace=max(0, deadline - time.monotonic()))

    def _run(self, request: tuple[Any, ...]) -> Any:
        worker = None
        try:
            message = cloudpickle.dumps(request)
            worker = self._take_idle()
            if worker is None:
                worker = Worker(self._closing)
                if failure := worker.ask(self._load, LOAD_SECONDS):
                    raise failure
                worker.memory_limit = worker.memory() + self._settings.memory_gb * 2**30
            answer = worker.ask(message, self._settings.timeout)
        except Exception as error:
            if worker:
                worker.kill()
            return error if isinstance(error, Failure) else Failure(first_line(error))
        self._idle.put(worker)
        return answer

    def _take_idle(self) -> Worker | None:
        with suppress(Empty):
            while worker := self._idle.get_nowait():
                # The next sample must not pay for a leak, or for a death between samples.
                if worker.process.poll() is None and worker.memory() <= worker.memory_limit:
                    return worker
                worker.kill()
        return None
