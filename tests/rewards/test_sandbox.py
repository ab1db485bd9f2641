import os
import signal
import socket
import struct
import subprocess
import sys
import time

import psutil
import pytest

from surefoot.rewards.code import sandbox
from surefoot.rewards.code.sandbox import Limits, Result, SandboxError, run_python
from surefoot.rewards.code.seccomp import MACHINES, build_filter

OPEN = Limits(isolation="none")


def assert_refused(source):
    result = run_python(source)
    assert result.status == "failed"
    assert result.stderr.splitlines()[-1].startswith("PermissionError"), result.stderr


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def test_returns_both_streams_and_the_exit_code():
    source = "import sys\nprint(input()[::-1])\nprint('note', file=sys.stderr)\nexit(3)"
    assert run_python(source, "你好\n") == Result("failed", "好你\n", "note\n", 3)


@pytest.mark.parametrize(
    "source",
    [
        "print(open(0).read())",
        "print(open('/dev/stdin').read())",
        "import os\nprint(os.read(0, os.fstat(0).st_size).decode())",
        "import threading\nthreading.stack_size(1 << 28)\nthreading.Thread(target=lambda: print(input())).start()",
        "import resource as r\nr.setrlimit(r.RLIMIT_STACK, [r.getrlimit(r.RLIMIT_STACK)[1]] * 2)\nprint(input())",
        "import numpy\nprint(int(numpy.linalg.norm([int(input()), 0])))",
        "import asyncio\nprint(asyncio.run(asyncio.sleep(0, input())))",
        "import decimal, hashlib, random, os\nopen(os.devnull, 'w').write('x')\nprint(input())",
    ],
)
def test_what_contest_solutions_do_works(source):
    assert run_python(source, "42") == Result("ok", "42\n", "", 0)


@pytest.mark.parametrize(
    "action",
    [
        "open(path).read()",
        "open(path, 'a').write('x')",
        "open(path + '.new', 'w')",
        "os.listdir(os.path.dirname(path))",
        "os.remove(path)",
        "os.rename(path, path + '.new')",
        "os.truncate(path, 0)",
        "os.open(path, os.O_RDONLY | os.O_TRUNC)",
        "os.chmod(path, 0o777)",
        "os.utime(path, (0, 0))",
    ],
)
def test_the_users_files_are_out_of_reach(tmp_path, action):
    path = tmp_path / "notes"
    path.write_text("private")
    before = path.stat()
    assert_refused(f"import os\npath = {str(path)!r}\n{action}")
    assert (path.stat(), path.read_text(), list(tmp_path.iterdir())) == (before, "private", [path])


def test_the_environment_and_open_descriptors_are_not_inherited(monkeypatch, tmp_path):
    monkeypatch.setenv("SUREFOOT_PRIVATE", "x")
    with open(tmp_path / "notes", "w") as file:
        os.set_inheritable(file.fileno(), True)
        source = "import os\nprint('SUREFOOT_PRIVATE' in os.environ)\n"
        source += "print([n for n in range(256) if os.path.exists(f'/proc/self/fd/{n}')])"
        assert run_python(source).stdout == "False\n[0, 1, 2]\n"


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_no_network(tmp_path, family, kind):
    with socket.socket(family, kind) as server:
        server.bind(("127.0.0.1", 0) if family == socket.AF_INET else str(tmp_path / "s"))
        if kind == socket.SOCK_STREAM:
            server.listen()
        server.setblocking(False)
        receive = server.accept if kind == socket.SOCK_STREAM else lambda: server.recv(1)
        source = f"import socket\ns = socket.socket({family:d}, {kind:d})\n"
        source += f"s.connect({server.getsockname()!r})\ns.send(b'x')"
        assert_refused(source)
        with pytest.raises(BlockingIOError):
            receive()
        assert run_python(source, limits=OPEN).status == "ok"


def test_other_processes_are_out_of_reach():
    with subprocess.Popen([sys.executable, "-Sc", "input()"], stdin=subprocess.PIPE) as other:
        assert_refused(f"import os\nos.kill({other.pid}, 15)")
        assert_refused(f"import fcntl\nfcntl.fcntl(0, fcntl.F_SETOWN, {other.pid})")
        assert_refused(f"import resource\nresource.prlimit({other.pid}, resource.RLIMIT_CORE, (0, 0))")
        assert_refused(f"open('/proc/{other.pid}/environ').read()")
        other.communicate(b"\n")
    assert other.returncode == 0


def test_no_new_processes_or_programs():
    assert_refused("import os\nos.fork()")
    assert_refused("import subprocess, sys\nsubprocess.run([sys.executable, '-V'])")
    assert_refused("import os, sys\nos.execv(sys.executable, ['python', '-V'])")


def test_memory_is_limited_and_the_limit_cannot_be_raised():
    limits = Limits(memory_mb=64)
    assert run_python("bytearray(100 << 20)", limits=limits).stderr.endswith("MemoryError\n")
    result = run_python("import resource\nresource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))", limits=limits)
    assert "not allowed to raise maximum limit" in result.stderr


@pytest.mark.parametrize("source", ["while True: pass", "import time\ntime.sleep(5)\nprint('woke')"])
def test_time_is_limited(source):
    result = run_python(f"print('begun', flush=True)\n{source}", limits=Limits(seconds=0.3))
    assert (result.status, result.stdout) == ("timeout", "begun\n")


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_output_is_limited(stream):
    result = run_python(f"import sys\nfor _ in range(9999): sys.{stream}.write('x' * 999)", limits=Limits(output_mb=1))
    assert (result.status, len(getattr(result, stream))) == ("output_limit", 2**20)


def test_threads_are_limited():
    source = "import threading, time\nthreading.stack_size(1 << 16)\n"
    source += "for _ in range(200): threading.Thread(target=time.sleep, args=[5]).start()"
    assert run_python(source).status == "thread_limit"


def test_the_program_dies_with_a_killed_caller():
    source = "import ctypes, threading, time\nctypes.CDLL(None).prctl(1, 0)\n"
    source += "threading.Thread(target=time.sleep, args=[20]).start()"
    caller = f"from surefoot.rewards.code.sandbox import *\nrun_python({source!r}, limits=Limits(seconds=20))"
    with subprocess.Popen([sys.executable, "-c", caller]) as worker:
        try:
            (program,) = wait_until(lambda: [p for p in psutil.Process(worker.pid).children() if p.num_threads() == 2])
        finally:
            worker.send_signal(signal.SIGKILL)

    def is_dead():
        try:
            return program.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(is_dead)


def test_nothing_runs_if_the_kernel_refuses_the_isolation(monkeypatch):
    monkeypatch.setattr(sandbox, "_filter", lambda: b"\xff" * 8)
    with pytest.raises(SandboxError, match="Invalid argument"):
        run_python("print('ran')")


def verdict(machine, number, first_argument=0, caller=None):
    """Evaluate a filter as the kernel would, so that the other machine's table is checked too."""
    words = {0: number, 4: MACHINES[caller or machine], 16: first_argument}
    steps, at, value = list(struct.iter_unpack("HBBI", build_filter(machine))), 0, 0
    while steps[at][0] != 0x06:
        operation, if_true, if_false, operand = steps[at]
        value = {0x20: words.get(operand, 0), 0x54: value & operand, 0x15: value}[operation]
        at += 1 + (if_true if value == operand else if_false)
    return {0x7FFF0000: "allow", 0x00050001: "deny", 0x80000000: "kill"}[steps[at][3]]


@pytest.mark.parametrize(
    ("machine", "read", "clone", "denied"),
    [("x86_64", 0, 56, [41, 57, 59, 62, 101, 157, 425]), ("aarch64", 63, 220, [198, 221, 129, 117, 167, 425])],
)
def test_the_filter_on_each_machine(machine, read, clone, denied):
    assert verdict(machine, read) == verdict(machine, clone, 0x3D0F00) == "allow"
    assert {verdict(machine, number) for number in [*denied, clone, read | 0x40000000]} == {"deny"}
    assert verdict(machine, read, caller=next(other for other in MACHINES if other != machine)) == "kill"
