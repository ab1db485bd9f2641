"""Makes the C library keep freed memory, which speeds PyTorch up on a CPU."""

import ctypes
import platform

# Parameters of glibc's `mallopt`.
_M_MXFAST = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """Stops glibc from returning freed blocks to the system, so that new tensors do not pay for page faults again.

    The largest blocks are still returned. If kept, they are soon split by small, lasting ones, and the heap grows.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # Never.
        # Aligning a tensor leaves a sliver beside it. In a fast bin that never merges again, and the freed block is
        # then too short for the next tensor of its size.
        libc.mallopt(_M_MXFAST, 0)
