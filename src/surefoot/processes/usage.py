"""What processes use and what the machine has left, read cheaply enough to watch a thousand of them."""

import os
import resource
from contextlib import suppress
from pathlib import Path

import psutil

SPARE_DESCRIPTORS = 192
"""The file descriptors kept for the rest of the trainer: graders, the run folder, other workers."""
_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_MEMORY = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_inactive_file"),
)


def process_tree(pid: int) -> list[int]:
    """Returns the pids of a process and its descendants. psutil reads every process, so it is only the fallback."""
    tree = [pid]
    if not _LISTS_CHILDREN:
        with suppress(psutil.Error):
            tree += [child.pid for child in psutil.Process(pid).children(recursive=True)]
        return tree
    for member in tree:
        for thread in _threads(member):
            tree += map(int, _read(f"{thread}/children").split())
    return tree


def is_computing(pids: list[int]) -> bool:
    """Returns whether any thread of these processes wants a core or the disk, as opposed to sleeping."""
    # psutil tells only the main thread's state.
    for pid in pids:
        for thread in _threads(pid):
            if _read(f"{thread}/stat").rpartition(") ")[2].startswith(("R", "D")):
                return True
    return False


def resident_bytes(pid: int) -> int:
    with suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss
    return 0


def available_memory() -> int:
    """Returns the bytes available on the machine, or under the container's limit if that is less."""
    available = psutil.virtual_memory().available
    for limit, usage, statistics, reclaimable in _CGROUP_MEMORY:
        with suppress(ValueError, KeyError):  # There is no such file, or no limit.
            left = int(_read(_CGROUP / limit)) - int(_read(_CGROUP / usage))
            counts = dict(line.split() for line in _read(_CGROUP / statistics).splitlines())
            available = min(available, left + int(counts[reclaimable]))
    return available


def room_for(wanted: int, descriptors_each: int) -> int:
    """Returns how many of `wanted` concurrent episodes fit the open-file and process limits, raising the former."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    taken = psutil.Process().num_fds() + SPARE_DESCRIPTORS
    needed = taken + wanted * descriptors_each
    if soft < needed:
        soft = min(needed, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    room = min(wanted, (soft - taken) // descriptors_each)
    process_limits = [resource.getrlimit(resource.RLIMIT_NPROC)[0]]
    for file in ("pids.max", "pids/pids.max"):
        with suppress(ValueError):
            process_limits.append(int(_read(_CGROUP / file)))
    for limit in process_limits:
        if limit != resource.RLIM_INFINITY:
            room = min(room, limit // 4)  # Threads and the user's own subprocesses count against it too.
    return max(1, room)


def _threads(pid: int) -> list[str]:
    try:
        return [f"/proc/{pid}/task/{thread}" for thread in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def _read(path: str | Path) -> str:
    """Returns the text of a /proc or cgroup file, or "" if it is gone, as when its process has ended."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""
