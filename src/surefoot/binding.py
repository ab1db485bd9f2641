"""Calls a user's function with the values that its parameters name."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any


class ByName:
    """A function whose arguments are all given by name, even those that it takes only by position."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.parameters: dict[str, inspect.Parameter] = {}
        self.takes_kwargs = False
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                self.takes_kwargs = True
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                self.parameters[parameter.name] = parameter
        self.required = [name for name, each in self.parameters.items() if each.default is each.empty]

    def takes(self, name: str) -> bool:
        return self.takes_kwargs or name in self.parameters

    def __call__(self, offered: Mapping[str, Any]) -> Any:
        """Calls a user's function with the offered values that it names, and None for other required parameters."""
        keywords = dict.fromkeys(self.required) | {name: value for name, value in offered.items() if self.takes(name)}
        positional = []
        for name, parameter in self.parameters.items():
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(keywords.pop(name, parameter.default))
        return self.function(*positional, **keywords)
