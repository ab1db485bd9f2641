"""Makes a config mean the same from any working directory."""

import glob
import os
from typing import TypeVar

from surefoot.config.schema import Config
from surefoot.config.specs import DataSpec, RewardSpec, Section

S = TypeVar("S", bound=Section)
Spec = TypeVar("Spec", DataSpec, RewardSpec)


def with_absolute_paths(config: Config) -> Config:
    """Names that are no file here, such as Hub names and built-in rewards, stay as they are."""
    return _changed(
        config,
        model=_absolute(config.model),
        output=os.path.abspath(os.path.expanduser(config.output or "")),
        data=_located(config.data),
        rewards=[spec if spec.name in BUILT_IN_REWARDS else _located([spec])[0] for spec in config.rewards],
        eval=_changed(config.eval, data=_located(config.eval.data)),
        pretrain=_changed(config.pretrain, data=_located(config.pretrain.data)),
        advantage=_changed(
            config.advantage, function=config.advantage.function and _absolute(config.advantage.function)
        ),
        loss=_changed(config.loss, function=config.loss.function and _absolute(config.loss.function)),
    )


BUILT_IN_REWARDS = ("math", "code", "exact", "format", "cosine", "repetition", "judge")
"""These win over a folder of the same name."""


def _changed(section: S, **changes: object) -> S:
    return section.model_copy(update=changes)


def _located(specs: list[Spec]) -> list[Spec]:
    return [_changed(spec, name=_absolute(spec.name)) for spec in specs]


def _absolute(name: str) -> str:
    path = os.path.expanduser(name)
    is_here = os.path.exists(path) or os.path.isfile(path.rpartition(":")[0]) or glob.glob(path)
    return os.path.abspath(path) if is_here else name
