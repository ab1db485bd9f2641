"""Run untrusted Python in a new interpreter, under limits. `confine.py` is the side that runs in it."""

import marshal
import math
import os
import platform
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from typing import IO, Any, Literal

from surefoot.rewards.code.seccomp import MACHINES, build_filter

Isolation = Literal["landlock", "none"]
Status = Literal["ok", "failed", "timeout", "output_limit", "thread_limit"]
START_SECONDS = 10.0
"""How long the interpreter may take to start. The program's own clock starts after that."""
MAX_THREADS = 128
_MB = 2**20
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
_COMMAND = [sys.executable, "-SsPB", "-Xutf8", os.path.join(os.path.dirname(__file__), "confine.py")]


class SandboxError(RuntimeError):
    """Raised when the sandbox could not be set up, so that the source did not run."""


@dataclass(frozen=True)
class Limits:
    seconds: float = 6.0
    memory_mb: int = 2048
    output_mb: int = 16
    isolation: Isolation = "landlock"


@dataclass(frozen=True)
class Result:
    status: Status
    stdout: str
    stderr: str
    exit_code: int
    """The exit code, which is negative if a signal ended the process."""


def run_python(source: str, stdin: str = "", limits: Limits | None = None) -> Result:
    """Runs `source` as a sandboxed script. Its process is dead when this returns, and dies with the caller."""
    limits = limits or Limits()
    with ExitStack() as stack:
        request = stack.enter_context(_anonymous_file(marshal.dumps(confinement(limits) | {"source": source})))
        ready = stack.enter_context(_anonymous_file(b""))
        stdin_file = stack.enter_context(_anonymous_file(stdin.encode(errors="replace")))
        stdout_file = stack.enter_context(_anonymous_file(b""))
        stderr_file = stack.enter_context(_anonymous_file(b""))
        handles = (request.fileno(), ready.fileno())
        process = subprocess.Popen(
            [*_COMMAND, *map(str, handles)],
            stdin=stdin_file,
            stdout=stdout_file,
            stderr=stderr_file,
            pass_fds=handles,
            env=fixed_environment(),
            cwd="/",
            start_new_session=True,
        )
        try:
            status = _wait_for_exit(process, ready, limits.seconds)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        stdout = _read_text(stdout_file)
        stderr = _read_text(stderr_file)
        if not _size(ready):
            raise SandboxError(stderr.strip().rpartition("\n")[2] or f"Python did not start ({status})")
        if max(_size(stdout_file), _size(stderr_file)) >= limits.output_mb * _MB:
            status = "output_limit"
        return Result(status, stdout, stderr, process.returncode)


def _wait_for_exit(process: subprocess.Popen, ready: IO[bytes], seconds: float) -> Status:
    deadline = time.monotonic() + START_SECONDS
    started = False
    while True:
        with suppress(subprocess.TimeoutExpired):
            if process.wait(0.01) == 0:
                return "ok"
            return "failed"
        if not started and _size(ready):
            deadline = time.monotonic() + seconds
            started = True
        if time.monotonic() > deadline:
            return "timeout"
        # RLIMIT_NPROC would do this, but it does not bind root and it counts the user's other processes.
        with suppress(OSError):
            if os.stat(f"/proc/{process.pid}/task").st_nlink - 2 > MAX_THREADS:
                return "thread_limit"


def fixed_environment() -> dict[str, str]:
    """Returns the environment of a sandboxed interpreter, which holds none of the user's secrets."""
    environment = dict(_ENVIRONMENT)
    if "LD_LIBRARY_PATH" in os.environ:  # Some interpreters cannot start without their library path.
        environment["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
    return environment


def confinement(limits: Limits) -> dict[str, Any]:
    """Returns the resource limits and isolation settings that a sandboxed child process applies to itself."""
    resources = {
        "RLIMIT_FSIZE": limits.output_mb * _MB,
        "RLIMIT_CPU": math.ceil(limits.seconds * (os.cpu_count() or 1)) + 1,  # In case the caller is suspended.
        "RLIMIT_NOFILE": 64,
        "RLIMIT_CORE": 0,
    }
    if sys.platform == "linux":
        resources |= {"RLIMIT_AS": limits.memory_mb * _MB, "RLIMIT_STACK": limits.memory_mb * _MB}
    program = b""
    if limits.isolation != "none":
        program = _filter()
    return {"parent": os.getpid(), "limits": resources, "filter": program, **_paths()}


@cache
def _filter() -> bytes:
    if sys.platform != "linux" or platform.machine() not in MACHINES:
        raise SandboxError(f"isolation needs Linux on x86_64 or aarch64, not {sys.platform} on {platform.machine()}")
    return build_filter(platform.machine())


@cache
def _paths() -> dict[str, list[str]]:
    """Returns the paths that the sandbox may read. `.pth` files are not followed: they lead to the user's projects."""
    packages = site.getsitepackages()
    python = [sysconfig.get_path("stdlib"), os.path.join(sys.base_prefix, "lib"), *packages]
    system = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache", "/dev/urandom"]
    return {"packages": packages, "readable": [path for path in python + system if os.path.exists(path)]}


def _anonymous_file(data: bytes) -> IO[bytes]:
    """Returns a nameless file that holds `data`. Unlike a pipe, it cannot block, and RLIMIT_FSIZE and `fstat` apply."""
    file = _empty_anonymous_file()
    file.write(data)
    file.seek(0)
    return file


def _empty_anonymous_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("sandbox"), "w+b")
    return tempfile.TemporaryFile()


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def _read_text(file: IO[bytes]) -> str:
    return os.pread(file.fileno(), _size(file), 0).decode(errors="replace")
