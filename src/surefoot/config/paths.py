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
    """Names that are no file here, such as Hub names, stay as they are."""

    def located(specs: list[DataSpec]) -> list[DataSpec]:
        return [_changed(spec, name=_absolute(spec.name)) for spec in specs]

    return _changed(
        with_code_at(config, lambda file: file),
        model=_absolute(config.model),
        output=os.path.abspath(os.path.expanduser(config.output or "")),
        data=located(config.data),
        eval=_changed(config.eval, data=located(config.eval.data)),
        pretrain=_changed(config.pretrain, data=located(config.pretrain.data)),
    )


def with_code_at(config: Config, place: Callable[[Path], Path]) -> Config:
    """Points each `file.py:name` to `place(its absolute path)`, and each reward model to its absolute path."""

    def moved(reference: Any) -> Any:
        if not isinstance(reference, str):
            return reference
        file, ending, name = reference.rpartition(".py")
        if ending and name[:1] in ("", ":") and os.path.isfile(_absolute(file + ending)):
            return f"{place(Path(_absolute(file + ending)))}{name}"
        # A bare word may be a built-in reward, which wins over a folder of that name.
        return _absolute(reference) if reference and not reference.isalpha() else reference

    return _changed(
        config,
        rewards=[_changed(spec, name=moved(spec.name)) for spec in config.rewards],
        algorithm_class=moved(config.algorithm_class),
        tools=[moved(tool) for tool in config.tools],
        environment=moved(config.environment),
        advantage=_changed(config.advantage, function=moved(config.advantage.function)),
        loss=_changed(config.loss, function=moved(config.loss.function)),
    )


def _changed(section: S, **changes: object) -> S:
    return section.model_copy(update=changes)


def _absolute(name: str) -> str:
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) or glob.glob(path) else name
