"""Adapts environments that are written for Gymnasium to our interface."""

import inspect
import re
import sys
from typing import Any

from surefoot.errors import InputError, first_line, import_extra
from surefoot.plugins import GYMNASIUM


class RegisteredEnvironment:
    """A factory for the environment that Gymnasium has registered under an id."""

    def __init__(self, name: str) -> None:
        self.name = name
        setting = f"environment={GYMNASIUM}{name}"
        gymnasium = import_extra("gymnasium", "gymnasium", setting)
        try:
            with self() as environment:
                space = environment.action_space
        except Exception as error:
            raise InputError(f"{setting} cannot be made. {first_line(error)}") from None
        if not isinstance(space, gymnasium.spaces.Discrete | gymnasium.spaces.Text):
            raise InputError(
                f"{setting} takes actions from {space}, and a reply can only be text or one number. Write a class "
                "whose `step` turns the reply into an action, and give it as file.py:Name."
            )

    def __call__(self) -> Any:
        # The checker warns in each process anew, and of any reply with a character that a Text space does not list.
        return sys.modules["gymnasium"].make(self.name, disable_env_checker=True)


def follows_gymnasium(environment: Any) -> bool:
    """Returns whether an environment has `reset(*, seed, options)` in place of `reset(row)`."""
    first = next(iter(inspect.signature(environment.reset).parameters.values()), None)
    return first is not None and (first.name in ("seed", "options") or first.kind is first.VAR_KEYWORD)


def numbered_actions(environment: Any) -> range | None:
    """Returns the actions of an environment's Discrete space, or None if it has none."""
    gymnasium = sys.modules.get("gymnasium")
    space: Any = getattr(environment, "action_space", None)
    if gymnasium and isinstance(space, gymnasium.spaces.Discrete) and follows_gymnasium(environment):
        return range(space.start, space.start + space.n)
    return None


def last_number(reply: str) -> int | None:
    numbers = re.findall(r"-?\d{1,18}", reply)
    if not numbers:
        return None
    return int(numbers[-1])
