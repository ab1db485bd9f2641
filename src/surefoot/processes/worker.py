"""The inside of a worker process: it answers calls of the service's methods, and closes the service at the end."""

import asyncio
import atexit
import gc
import inspect
import io
import os
import pickle
import signal
import socket
import struct
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from surefoot.processes.calls import Failure, describe_error

HEADER = struct.Struct("!Q")
"""A message's header, which holds the length of the pickle that follows."""


@dataclass(frozen=True)
class CloseFailure:
    detail: str


@dataclass(frozen=True)
class TimeoutExtension:
    seconds: float


class _Interrupted(KeyboardInterrupt):
    """Raised on SIGTERM. It is a KeyboardInterrupt, which event loops and `except Exception` let through."""


class _EventLoop:
    """One loop and one task for all of a process's coroutines, so that what one opens the next can use and close."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.queue: asyncio.Queue[tuple[Awaitable[Any], asyncio.Future[Any]]] = asyncio.Queue()
        self.task = self.loop.create_task(self._serve())

    def run(self, awaitable: Awaitable[Any]) -> Any:
        outcome = self.loop.create_future()
        self.queue.put_nowait((awaitable, outcome))
        try:
            result, error = self.loop.run_until_complete(outcome)
        except _Interrupted:
            self.task.cancel()
            raise
        if error:
            raise error
        return result

    def run_until_readable(self, connection: socket.socket) -> None:
        """Runs the event loop until the next call arrives on `connection`, so that background tasks keep going."""
        readable = asyncio.Event()
        self.loop.add_reader(connection, readable.set)
        try:
            self.run(readable.wait())
        finally:
            self.loop.remove_reader(connection)

    async def _serve(self) -> None:
        while True:
            try:
                awaitable, outcome = await self.queue.get()
            except asyncio.CancelledError:
                continue
            try:
                outcome.set_result((await awaitable, None))
            except BaseException as error:
                outcome.set_result((None, error))


_event_loop: _EventLoop | None = None
_interrupted = False
_send: Callable[[Any], None] | None = None


def extend_timeout(seconds: float) -> None:
    """Tells the trainer, from a worker process, to allow the current call `seconds` before it times out."""
    if _send is not None:
        _send(TimeoutExtension(seconds))


def resolved(result: Any) -> Any:
    """Returns a user function's result, first running it on this process's event loop if it is awaitable."""
    global _event_loop
    if not inspect.isawaitable(result):
        return result
    if _event_loop is None:
        _event_loop = _EventLoop()
    return _event_loop.run(result)


def framed(pickled: bytes) -> bytes:
    return HEADER.pack(len(pickled)) + pickled


def serve_calls(connection: socket.socket, get_service: Callable[[], Any]) -> NoReturn:
    """Runs a worker process: loads its service object, and answers method calls until disconnection or SIGTERM."""
    global _send
    pid = os.getpid()
    service: Any = None
    atexit._clear()  # What the fork server registered is not ours to clean up.

    def send(answer: Any) -> None:
        if os.getpid() != pid:  # The user's code forked, and the copy must not answer as well.
            os._exit(0)
        connection.sendall(framed(pickle.dumps(answer)))

    _send = send
    try:
        try:
            signal.signal(signal.SIGTERM, _interrupt)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            service = get_service()
            send(None)
            _answer_calls(connection, service, send)
        except (Exception, SystemExit) as error:
            with suppress(OSError):
                send(Failure(describe_error(error)))
        finally:
            signal.signal(signal.SIGTERM, lambda *_: None)  # Not SIG_IGN, which subprocesses would inherit.
    finally:
        try:
            if hasattr(service, "close"):
                resolved(service.close())
        except BaseException as error:
            send(CloseFailure(describe_error(error)))
        finally:
            _exit()


def _answer_calls(connection: socket.socket, service: Any, send: Callable[[Any], None]) -> None:
    incoming = connection.makefile("rb")
    while True:
        if _event_loop:
            _event_loop.run_until_readable(connection)
        header = incoming.read(HEADER.size)
        if not header:
            return
        request = incoming.read(*HEADER.unpack(header))
        try:
            method, *arguments = pickle.loads(request)
            answer = resolved(getattr(service, method)(*arguments))
        except BaseException as error:  # Users' code calls sys.exit, too.
            answer = Failure(describe_error(error))
        if _interrupted:
            return
        send(answer)


def _interrupt(*_: object) -> None:
    global _interrupted
    if not _interrupted:
        _interrupted = True
        raise _Interrupted


def _exit() -> NoReturn:
    """Flushes and exits without Python's shutdown, which would copy every page shared with the fork server."""
    try:
        atexit._run_exitfuncs()
        # What the fork server made is frozen, and is not among these objects.
        files = [each for each in gc.get_objects() if type(each) in (io.TextIOWrapper, io.BufferedWriter)]
        for file in (*files, sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                file.flush()
    finally:
        os._exit(0)
