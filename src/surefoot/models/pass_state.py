"""Holds the thread-local state that belongs to the current pass and to no module, such as its adapter."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

_VARIABLES: list[ContextVar[Any]] = []


def pass_variable(name: str) -> ContextVar[Any]:
    """Registers a context variable for per-pass state, which is None outside a pass that sets it."""
    variable: ContextVar[Any] = ContextVar(name, default=None)
    _VARIABLES.append(variable)
    return variable


def current_state() -> dict[ContextVar[Any], Any]:
    """Returns the values of our context variables for the current forward pass, such as its LoRA adapter."""
    return {variable: variable.get() for variable in _VARIABLES}


@contextmanager
def holding(state: Mapping[ContextVar[Any], Any]) -> Iterator[None]:
    with ExitStack() as undo:
        for variable, value in state.items():
            undo.callback(variable.reset, variable.set(value))
        yield
