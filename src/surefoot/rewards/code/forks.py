"""Calls a function that is slow to import on untrusted text, each time in a new sandboxed process.

A server with a fixed environment imports the function once. It forks for each call, and only the fork sees what the
text does, so that one call cannot affect the next.
"""

import json
import os
import pickle
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from surefoot.errors import first_line
from surefoot.rewards.code import confine
from surefoot.rewards.code.sandbox import Limits, SandboxError, confinement, fixed_environment

_MAX_BYTES = 4096
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class Outcome(NamedTuple):
    """The outcome of one sandboxed call."""

    status: str
    """`ok`, `raised`, `timeout`, `failed` if the process gave no result, or `broken` if the call never began."""
    value: Any = None
    """What the function returned, as JSON keeps it, or else the error."""


class ForkServer:
    def __init__(self, limits: Limits, readable: list[str]) -> None:
        self._limits = limits
        self._readable = readable
        self._process: subprocess.Popen | None = None

    def call(self, make: Callable[..., Callable[..., Any]], trusted: tuple[Any, ...], *untrusted: Any) -> Outcome:
        """Returns the outcome of `make(*trusted)(*untrusted)` in a new sandbox. `make` runs in its fork server."""
        if self._process is None or self._process.poll() is not None:
            command = [sys.executable, "-PB", "-Xutf8", "-c", _START, *map(os.path.abspath, sys.path)]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=fixed_environment(), cwd="/")
        assert self._process.stdin and self._process.stdout
        request = pickle.dumps((make, trusted, untrusted, self._limits, self._readable))
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            outcome = Outcome(*json.loads(self._process.stdout.readline()))
        except (OSError, ValueError):
            raise SandboxError("its server has ended") from None
        if outcome.status == "broken":
            raise SandboxError(outcome.value)
        return outcome


def serve() -> None:
    """Runs the sandbox's fork server, which answers each request on stdin in a new sandboxed process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    requests = os.fdopen(os.dup(0), "rb")
    answers = os.fdopen(os.dup(1), "w")
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)
    with suppress(EOFError, BrokenPipeError):
        while True:
            request = pickle.load(requests)
            try:
                make, trusted, untrusted, limits, readable = pickle.loads(request)
                outcome = _call_in_fork(make(*trusted), untrusted, limits, readable)
            except Exception as error:
                outcome = Outcome("broken", first_line(error))
            print(json.dumps(outcome), file=answers, flush=True)


def _call_in_fork(function: Callable[..., Any], arguments: tuple, limits: Limits, readable: list[str]) -> Outcome:
    request = confinement(limits)
    request["readable"] = [*request["readable"], *readable]
    token = os.urandom(16).hex()
    reader, writer = os.pipe()
    pid = os.fork()
    if not pid:
        _run_fork(function, arguments, request, writer, token)
    os.close(writer)
    try:
        output = _read_until(reader, time.monotonic() + limits.seconds)
    finally:
        os.close(reader)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    if output is None:
        return Outcome("timeout")
    # The first line is written before the function runs, so the text cannot pose as a broken sandbox.
    first, _, last = output.decode(errors="replace").partition("\n")
    if first != "ready":
        return Outcome("broken", first)
    with suppress(ValueError, TypeError, RecursionError):
        proof, status, value = json.loads(last)
        if proof == token and status in ("ok", "raised"):
            return Outcome(status, value)
    return Outcome("failed")


def _run_fork(function: Callable[..., Any], arguments: tuple, request: dict, writer: int, token: str) -> NoReturn:
    try:
        os.dup2(writer, 3)
        os.closerange(4, 1024)
        try:
            confine.confine(request)
        except OSError as error:
            os.write(3, first_line(error).encode())
            raise
        os.write(3, b"ready\n")
        try:
            result = [token, "ok", function(*arguments)]
        except Exception as error:
            result = [token, "raised", first_line(error)[:200]]
        os.write(3, json.dumps(result).encode())
    finally:
        os._exit(0)


def _read_until(reader: int, deadline: float) -> bytes | None:
    """Returns the start of what is written to a pipe, or None if the pipe is still open at the deadline."""
    output = b""
    while len(output) < _MAX_BYTES:
        if not select.select([reader], [], [], max(0, deadline - time.monotonic()))[0]:
            return None
        chunk = os.read(reader, _MAX_BYTES)
        if not chunk:
            break
        output += chunk
    return output
