"""Makes a config mean the same from any working directory, or on another machine."""

import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from surefoot.config.parse import value_of
from surefoot.config.schema import Config

CODE_SETTINGS = ("algorithm_class", "environment", "agent", "advantage.function", "loss.function")
"""The settings that each name one piece of the user's code."""
BUILT_IN_NAMES = ("math", "code", "exact", "format", "cosine", "repetition", "judge", "reasoning_gym", "python")
"""The built-in rewards and the built-in tool, which win over a folder of the same name."""


def with_absolute_paths(config: Config) -> Config:
    """Makes the config's paths absolute. Names that are no file here, such as Hub names, stay as they are."""
    changes: dict[str, Any] = {"output": os.path.abspath(os.path.expanduser(config.output or ""))}
    changes["model"] = _absolute(config.model)
    if config.resume_from:
        changes["resume_from"] = _absolute(config.resume_from)
    if config.teacher and config.teacher != "self":
        changes["teacher"] = _absolute(config.teacher)
    for name in ("data", "eval.data", "pretrain.data"):
        changes[name] = [spec.updated({"name": _absolute(spec.name)}) for spec in value_of(config, name)]
    return with_code_at(config, lambda file: file).updated(changes)


def with_code_at(config: Config, place: Callable[[Path], Path]) -> Config:
    """Points a config's `file.py:name` references to `place(absolute path)`, and makes reward model paths absolute."""

    def relocate(reference: Any) -> Any:
        if not isinstance(reference, str):
            return reference
        stem, extension, name_suffix = reference.rpartition(".py")
        if extension and name_suffix[:1] in ("", ":"):
            file = _absolute(stem + extension)
            if os.path.isfile(file):
                return f"{place(Path(file))}{name_suffix}"
        if not reference or reference in BUILT_IN_NAMES:
            return reference
        return _absolute(reference)

    changes = {name: relocate(value_of(config, name)) for name in CODE_SETTINGS}
    changes["rewards"] = [spec.updated({"name": relocate(spec.name)}) for spec in config.rewards]
    changes["tools"] = [relocate(tool) for tool in config.tools]
    return config.updated(changes)


def _absolute(name: str) -> str:
    path = os.path.expanduser(name)
    if os.path.exists(path) or glob.glob(path):
        return os.path.abspath(path)
    return name
