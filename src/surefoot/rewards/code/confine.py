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

_SIGKILL = 9
_SIGXFSZ = 25
_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
# Landlock's calls, the same on every machine.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_WRITE_FILE = 2
_READ_FILE = 4
_READ_DIR = 8
_CAP_DAC_READ_SEARCH = 4
_libc = ctypes.CDLL(None, use_errno=True)


def _call_libc(name: str, *arguments: object) -> int:
    c_arguments = []
    for argument in arguments:
        if isinstance(argument, int):
            argument = ctypes.c_long(argument)
        c_arguments.append(argument)
    result = getattr(_libc, name)(*c_arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}({arguments[0]}): {os.strerror(ctypes.get_errno())}")
    return result


def _restrict_files(readable: list[str]) -> None:
    version = _call_libc("syscall", _CREATE_RULESET, 0, 0, 1)
    right_count = {1: 13, 2: 14}.get(version, 15)
    all_rights = (1 << right_count) - 1
    ruleset = _call_libc("syscall", _CREATE_RULESET, struct.pack("Q", all_rights), 8, 0)
    grants = {}
    for path in readable:
        grants[path] = _READ_FILE
        if os.path.isdir(path):
            grants[path] |= _READ_DIR
    grants[os.devnull] = _READ_FILE | _WRITE_FILE
    for path, rights in grants.items():
        handle = os.open(path, os.O_PATH)
        _call_libc("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, handle), 0)
        os.close(handle)
    _call_libc("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _drop_capabilities() -> None:
    """Drops root's capabilities, with which it could raise its limits, except the one it needs to reach Python."""
    header = struct.pack("Ii", 0x20080522, 0)
    capabilities = ctypes.create_string_buffer(24)
    _call_libc("capget", header, capabilities)
    kept = struct.unpack("6I", capabilities.raw)[0] & _CAP_DAC_READ_SEARCH
    _call_libc("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))


def confine(request: dict) -> None:
    """Applies the code sandbox's resource limits and isolation, as `request` describes them, to this process."""
    if sys.platform == "linux":
        _call_libc("prctl", _PR_SET_PDEATHSIG, _SIGKILL, 0, 0, 0)
    if os.getppid() != request["parent"]:  # The parent died before the line above.
        os._exit(1)
    _libc.signal(_SIGXFSZ, None)  # Python ignores this signal; it must end a program that prints too much.
    for name, limit in request["limits"].items():
        resource_id = getattr(resource, name)
        _, hard_limit = resource.getrlimit(resource_id)
        if hard_limit != resource.RLIM_INFINITY:
            limit = min(limit, hard_limit)
        # Contest solutions often raise the stack limit themselves, and the memory limit covers the stack.
        if name != "RLIMIT_STACK":
            hard_limit = limit
        resource.setrlimit(resource_id, (limit, hard_limit))
    program = request["filter"]
    if program:
        _call_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _restrict_files(request["readable"])
        _drop_capabilities()
        instructions = ctypes.create_string_buffer(program)
        _call_libc(
            "prctl", _PR_SET_SECCOMP, 2, struct.pack("HP", len(program) // 8, ctypes.addressof(instructions)), 0, 0
        )


def _main() -> None:
    with open(int(sys.argv[1]), "rb") as file, open(int(sys.argv[2]), "wb") as ready:
        request = marshal.loads(file.read())
        confine(request)
        ready.write(b"1")  # Closed before the source runs, so the source cannot pose as a broken sandbox.
    os.environ.pop("LD_LIBRARY_PATH", None)
    sys.argv[:] = ["main.py"]
    sys.path += request["packages"]
    site.setquit()
    module = type(sys)("__main__")
    sys.modules["__main__"] = module
    exec(compile(request["source"], "main.py", "exec"), vars(module))


if __name__ == "__main__":
    _main()
