"""The script that a sandboxed interpreter starts with: it gives up its rights for good, then runs the source.

It runs once per test, so it imports as little as it can, and nothing from surefoot.
"""

import ctypes
import marshal
import os
import resource
import site
import struct
import sys

_SIGKILL, _SIGXFSZ = 9, 25
_PR_SET_PDEATHSIG, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 1, 22, 38
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # Landlock's calls, the same on every machine.
_WRITE_FILE, _READ_FILE, _READ_DIR = 2, 4, 8
_CAP_DAC_READ_SEARCH = 4
_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: object) -> int:
    result = getattr(_libc, name)(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}({arguments[0]}): {os.strerror(ctypes.get_errno())}")
    return result


def _restrict_files(readable: list[str]) -> None:
    version = _call("syscall", _CREATE_RULESET, 0, 0, 1)
    every_right = (1 << {1: 13, 2: 14}.get(version, 15)) - 1
    ruleset = _call("syscall", _CREATE_RULESET, struct.pack("Q", every_right), 8, 0)
    grants = {path: _READ_FILE | (_READ_DIR if os.path.isdir(path) else 0) for path in readable}
    for path, rights in {**grants, os.devnull: _READ_FILE | _WRITE_FILE}.items():
        handle = os.open(path, os.O_PATH)
        _call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, handle), 0)
        os.close(handle)
    _call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _drop_capabilities() -> None:
    """Root could raise its limits again. It may still pass through folders of other owners to reach Python."""
    header, held = struct.pack("Ii", 0x20080522, 0), ctypes.create_string_buffer(24)
    _call("capget", header, held)
    kept = struct.unpack("6I", held.raw)[0] & _CAP_DAC_READ_SEARCH
    _call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))


def _confine(request: dict) -> None:
    if sys.platform == "linux":
        _call("prctl", _PR_SET_PDEATHSIG, _SIGKILL, 0, 0, 0)
    if os.getppid() != request["parent"]:  # It died before the line above.
        os._exit(1)
    _libc.signal(_SIGXFSZ, None)  # Python ignores this signal; it must end a program that prints too much.
    for name, wanted in request["limits"].items():
        hard = resource.getrlimit(getattr(resource, name))[1]
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        # Contest solutions often raise the stack limit themselves, and the memory limit covers the stack.
        resource.setrlimit(getattr(resource, name), (limit, hard if name == "RLIMIT_STACK" else limit))
    if program := request["filter"]:
        _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _restrict_files(request["readable"])
        _drop_capabilities()
        steps = ctypes.create_string_buffer(program)
        _call("prctl", _PR_SET_SECCOMP, 2, struct.pack("HP", len(program) // 8, ctypes.addressof(steps)), 0, 0)


def _main() -> None:
    with open(int(sys.argv[1]), "rb") as file, open(int(sys.argv[2]), "wb") as ready:
        request = marshal.loads(file.read())
        _confine(request)
        ready.write(b"1")  # Closed before the source runs, so the source cannot pose as a broken sandbox.
    os.environ.pop("LD_LIBRARY_PATH", None)
    sys.argv[:] = ["main.py"]
    sys.path += request["packages"]
    site.setquit()
    module = sys.modules["__main__"] = type(sys)("__main__")
    exec(compile(request["source"], "main.py", "exec"), vars(module))


if __name__ == "__main__":
    _main()
