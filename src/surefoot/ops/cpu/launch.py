"""Compiles a kernel for the types of its arguments, caches the machine code, and runs it on PyTorch's threads."""

import ctypes
import hashlib
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch
from numba import types
from torch import Tensor

from surefoot.internals import torch_library
from surefoot.ops.cpu.simd import FEATURES, OPTIONS, helper

_TYPES = {
    int: types.int64,
    bool: types.int64,
    float: types.float64,
    torch.float32: types.CPointer(types.float32),
    torch.bfloat16: types.CPointer(types.uint16),
    torch.int8: types.CPointer(types.int8),
    torch.int32: types.CPointer(types.int32),
    torch.int64: types.CPointer(types.int64),
}
LEAST_WORK = 2**15
"""The fewest numbers that are worth waking another thread for."""

# It is part of PyTorch's stable C interface. Numba's own threads would compete with PyTorch's for the cores.
_parallel_for = ctypes.CDLL(torch_library()).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p]
_STEPS: ContextVar[list[Any] | None] = ContextVar("steps", default=None)


@contextmanager
def recording(steps: list[Any] | None) -> Iterator[None]:
    """Appends to `steps`, for each kernel that runs, a function that runs it again on the same memory."""
    token = _STEPS.set(steps)
    try:
        yield
    finally:
        _STEPS.reset(token)


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Allocates a tensor for a CPU kernel, whatever PyTorch's default device and type are."""
    return torch.empty(shape, dtype=dtype, device="cpu")


class Constant(int):
    """An argument that is compiled into the kernel, so that loops over it are unrolled."""


class Kernel:
    """A function whose first argument is one thread's range of tasks. It gets each tensor as a pointer."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.variants: dict[tuple[Any, ...], tuple[Any, struct.Struct]] = {}

    def __call__(self, tasks: int, work: int, *arguments: Tensor | int | float) -> None:
        """Runs the CPU kernel, each thread on consecutive tasks. Together the tasks read about `work` numbers."""
        self._launch(tasks, work, False, arguments)

    def dealt(self, tasks: int, work: int, *arguments: Tensor | int | float) -> None:
        """Runs the CPU kernel with its tasks dealt to the threads in turn, which balances tasks whose size drifts."""
        self._launch(tasks, work, True, arguments)

    def _launch(self, tasks: int, work: int, is_dealt: bool, arguments: tuple[Any, ...]) -> None:
        kinds = []
        values = []
        for argument in arguments:
            kind = type(argument)
            if kind is Constant:
                kind = argument
            elif kind not in _TYPES:
                if not argument.is_cpu:
                    raise ValueError(f"A CPU kernel was given a tensor on {argument.device}.")
                kind = argument.dtype
                argument = argument.data_ptr()
            kinds.append(kind)
            values.append(argument)
        compiled, layout = self.variants.get(tuple(kinds)) or self._compile(tuple(kinds))
        threads = min(torch.get_num_threads(), tasks, 1 + work // LEAST_WORK)
        launch = (0, threads, 1, compiled.address, layout.pack(tasks, threads, is_dealt, *values))
        _parallel_for(*launch)
        if (steps := _STEPS.get()) is not None:
            steps.append(partial(_parallel_for, *launch))

    def _compile(self, kinds: tuple[Any, ...]) -> tuple[Any, struct.Struct]:
        entry = FunctionType(_entry.__code__, {"__name__": __name__, "body": helper(self.function)})
        # Numba names its cache files after the function, and notices no change in the functions that it calls.
        digest = hashlib.sha256(repr((kinds, FEATURES, _sources())).encode()).hexdigest()[:16]
        entry.__qualname__ = f"{self.function.__name__}_{digest}"
        fields: tuple[Any, ...] = (int, int, bool, *kinds)
        arguments = types.CPointer(types.Tuple([_TYPES.get(kind) or types.literal(int(kind)) for kind in fields]))
        compiled = numba.cfunc(types.void(types.int64, types.int64, arguments), cache=True, **OPTIONS)(entry)
        layout = struct.Struct("qqq" + "".join("d" if kind is float else "q" for kind in kinds))
        return self.variants.setdefault(kinds, (compiled, layout))


def _entry(first: int, stop: int, arguments: Any) -> None:
    tasks, threads, is_dealt = arguments[0][:3]
    for thread in range(first, stop):
        own = range(thread * tasks // threads, (thread + 1) * tasks // threads)
        if is_dealt:
            own = range(thread, tasks, threads)
        body(own, *arguments[0][3:])  # type: ignore[name-defined]  # noqa: F821


@cache
def _sources() -> list[bytes]:
    return [hashlib.sha256(file.read_bytes()).digest() for file in sorted(Path(__file__).parent.glob("*.py"))]
