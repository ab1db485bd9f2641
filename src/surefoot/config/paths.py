"""Makes a config mean the same from any working directory, or on another machine."""

import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from surefoot.config.schema import Config
from surefoot.config.specs import DataSpec, Section

S = TypeVar("S", bound=Section)


def with_absolute_paths(config: Config) -> Config:
    """Makes the config's paths absolute. Names that are no file here, such as Hub names, stay as they are."""

    def absolute_specs(specs: list[DataSpec]) -> list[DataSpec]:
        return [_replace(spec, name=_absolute(spec.name)) for spec in specs]

    teacher = config.teacher
    if teacher and teacher != "self":
        teacher = _absolute(teacher)
    return _replace(
        with_code_at(config, lambda file: file),
        model=_absolute(config.model),
        resume_from=config.resume_from and _absolute(config.resume_from),
        teacher=teacher,
        output=os.path.abspath(os.path.expanduser(config.output or "")),
        data=absolute_specs(config.data),
        eval=_replace(config.eval, data=absolute_specs(config.eval.data)),
        pretrain=_replace(config.pretrain, data=absolute_specs(config.pretrain.data)),
    )


def with_code_at(config: Config, place: Callable[[Path], Path]) -> Config:
    """Points each `file.py:name` to `place(its absolute path)`, and each reward model to its absolute path."""

    def relocate(reference: Any) -> Any:
        if not isinstance(reference, str):
            return reference
        stem, extension, name_suffix = reference.rpartition(".py")
        if extension and name_suffix[:1] in ("", ":"):
            file = _absolute(stem + extension)
            if os.path.isfile(file):
                return f"{place(Path(file))}{name_suffix}"
        # A bare word may be a built-in reward, which wins over a folder of that name.
        if not reference or reference.isalpha() or reference == "reasoning_gym":
            return reference
        return _absolute(reference)

    return _replace(
        config,
        rewards=[_replace(spec, name=relocate(spec.name)) for spec in config.rewards],
        algorithm_class=relocate(config.algorithm_class),
        tools=[relocate(tool) for tool in config.tools],
        environment=relocate(config.environment),
        agent=relocate(config.agent),
        advantage=_replace(config.advantage, function=relocate(config.advantage.function)),
        loss=_replace(config.loss, function=relocate(config.loss.function)),
    )


def _replace(section: S, **changes: object) -> S:
    return section.model_copy(update=changes)


def _absolute(name: str) -> str:
    path = os.path.expanduser(name)
    if os.path.exists(path) or glob.glob(path):
        return os.path.abspath(path)
    return name
