"""Tells apart functions and classes that were passed from Python, by their code and the values that it uses."""

import argparse
import dis
import hashlib
import re
import sys
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from enum import Enum
from functools import cached_property, partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from pydantic import BaseModel

from surefoot.config.source_code import is_installed

_VALUES = (str, bytes, Number, range, date, timedelta, PurePath, type(None))
_RECORDS = (SimpleNamespace, argparse.Namespace, BaseModel)
_FILLER = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "RESUME", "PRECALL", "COPY_FREE_VARS"}
"""Opcodes that are not hashed: they depend on line breaks, or on whether an import was in the same notebook cell."""
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_MISSING = object()


def object_digest(value: Any) -> str:
    """Hashes an object's code and values. The hash is stable across files and processes of one Python version."""
    walker = _Walker()
    try:
        walker.add(value)
    except RecursionError:
        return "too deep"
    return walker.digest.hexdigest()


def _is_users(module: str | None) -> bool:
    if module in sys.builtin_module_names:
        return False
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return module == "__main__" or file is None or not is_installed(file)


class _Walker:
    def __init__(self, open_objects: Sequence[int] = ()) -> None:
        self.digest = hashlib.blake2b(digest_size=6)
        self.open_objects = list(open_objects)
        self.functions: dict[FunctionType, int] = {}

    def write(self, text: str) -> None:
        self.digest.update(text.encode(errors="backslashreplace") + b"\0")

    def add(self, value: Any) -> None:
        if isinstance(value, _VALUES):
            self.write(repr(value))
        elif id(value) in self.open_objects:
            self.write("itself")
        else:
            self.open_objects.append(id(value))
            self._add_parts(value)
            self.open_objects.pop()

    def _add_parts(self, value: Any) -> None:
        if isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, ModuleType):
            self.write(value.__name__)
        elif isinstance(value, list | tuple):
            self.write(f"{len(value)} items")
            for item in value:
                self.add(item)
        elif isinstance(value, dict):
            self.add(list(value.items()))
        elif isinstance(value, set | frozenset):
            self.write(" ".join(sorted(map(self._apart, value))))  # Their order differs between processes.
        else:
            self.add(_parts_of(value))

    def _apart(self, value: Any) -> str:
        walker = _Walker(self.open_objects)
        walker.add(value)
        return walker.digest.hexdigest()

    def _add_class(self, kind: type) -> None:
        if not _is_users(kind.__module__):
            self.write(kind.__qualname__)
            return
        self.add(kind.__bases__)
        for name, member in sorted(vars(kind).items()):
            # Python, pickle, dataclasses and abc keep their own notes on a class.
            is_note = name.startswith("__") and not isinstance(member, FunctionType)
            if not is_note and name not in ("_abc_impl", "__repr__"):
                self.add((name, member))

    def _add_function(self, function: FunctionType) -> None:
        if function in self.functions:
            self.write(f"function {self.functions[function]}")
            return
        self.functions[function] = len(self.functions)
        cells = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            try:
                cells[name] = cell.cell_contents
            except ValueError:
                continue  # It has no value yet.
        if _is_users(function.__globals__.get("__name__")):
            self.add((function.__defaults__, function.__kwdefaults__))
            self._add_code(function.__code__, function.__globals__, cells)
        else:
            self.write(function.__qualname__)
            self.add(getattr(function, "__wrapped__", cells))

    def _add_code(self, code: CodeType, module: Mapping[str, Any], cells: Mapping[str, Any]) -> None:
        # Parameters are filled by name.
        self.add(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        instructions = [item for item in dis.get_instructions(code) if item.opname not in _FILLER]
        for index, instruction in enumerate(instructions):
            argument = instruction.argval
            self.write(instruction.opname.replace("LOAD_METHOD", "LOAD_ATTR"))
            if isinstance(argument, CodeType):
                self._add_code(argument, module, cells)
            elif instruction.opcode in dis.hasjrel:
                self.add(sum(other.offset < argument for other in instructions))
            else:
                self.add(argument)
            if instruction.opname in _LOADS:
                scope = module
                if instruction.opname == "LOAD_DEREF":
                    scope = cells
                if argument in scope:
                    self.add(_part_used(scope[argument], instructions[index + 1 :]))


def _part_used(value: Any, following: Sequence[dis.Instruction]) -> Any:
    """Returns the attribute or item of `value` that the next bytecode reads, as in `args.bonus`, to hash only that."""
    if len(following) < 2:
        return value
    key = following[0].argval
    if following[0].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        if isinstance(value, ModuleType) and not _is_users(value.__name__):
            return value
        part = getattr(value, "__dict__", {}).get(key, _MISSING)
        if part is not _MISSING and not isinstance(value, type):
            return _part_used(part, following[1:])
    is_lookup = following[1].opname == "BINARY_SUBSCR" or following[1].argrepr == "[]"
    if following[0].opname == "LOAD_CONST" and is_lookup and isinstance(value, dict) and key in value:
        return _part_used(value[key], following[2:])
    return value


def _parts_of(value: Any) -> Any:
    """Returns the parts of an object to hash. A library's object, such as a client or lock, counts only by type."""
    kind = type(value)
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, cached_property):
        return value.func
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, Enum):
        return value.name, value.value
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    attributes = getattr(value, "__dict__", {})
    if "__wrapped__" in attributes:  # Such as functools.cache, whose contents do not count.
        return attributes["__wrapped__"]
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray):
        return value.shape, value.ravel()[:: 1 + value.size // 4096].tolist()
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return tuple(value.shape), value.detach().flatten()[:: 1 + value.numel() // 4096].tolist()
    if torch and isinstance(value, torch.nn.Module):
        return kind, value.state_dict()
    if isinstance(value, _RECORDS) or _is_users(kind.__module__):
        slots = [getattr(value, name, None) for name in getattr(kind, "__slots__", ()) if not name.startswith("__")]
        return kind, sorted(attributes.items()), slots
    if kind.__name__ == "builtin_function_or_method":
        return value.__name__, value.__self__
    return kind.__qualname__
