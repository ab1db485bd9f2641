"""Gives one of transformers' modules other functions to call, without changing its class or its file."""

import inspect
from collections.abc import Callable
from functools import update_wrapper
from types import CellType, FunctionType
from typing import Any


def globals_used(forward: Any) -> dict[str, Any]:
    """Returns the globals that a method uses, by name."""
    inner = inspect.unwrap(forward)
    if not isinstance(inner, FunctionType):
        return {}
    return {name: inner.__globals__[name] for name in inner.__code__.co_names if name in inner.__globals__}


def rebound(forward: Any, replacements: dict[str, Any]) -> Callable[..., Any] | None:
    """Returns a copy of a method with some globals replaced, or None if a decorator hides its function."""
    return _with_globals(forward, inspect.unwrap(forward).__globals__ | replacements)


def _with_globals(function: Any, names: dict[str, Any]) -> Callable[..., Any] | None:
    """Returns a copy of a function, and of its decorators, with other globals."""
    if not isinstance(function, FunctionType):
        return None
    closure = function.__closure__ or ()
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is not None:
        inner_cell = CellType(_with_globals(wrapped, names))
        cells = list(closure)
        for index, cell in enumerate(closure):
            if cell != CellType() and cell.cell_contents is wrapped:  # An empty cell has no contents to read.
                cells[index] = inner_cell
        if inner_cell.cell_contents is None or not any(cell is inner_cell for cell in cells):
            return None
        closure = tuple(cells)
        names = function.__globals__
    duplicate = FunctionType(function.__code__, names, function.__name__, function.__defaults__, closure)
    duplicate.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(duplicate, function)
