"""Post-training for language models. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

from surefoot.errors import InputError, RunError
from surefoot.version import __version__ as __version__

if TYPE_CHECKING:
    from surefoot.algorithms import Algorithm, Term
    from surefoot.api import Run, evaluate, train
    from surefoot.groups import Group, Trajectory
    from surefoot.trainer import Trainer

__all__ = [
    "Algorithm",
    "Group",
    "InputError",
    "Run",
    "RunError",
    "Term",
    "Trainer",
    "Trajectory",
    "evaluate",
    "train",
]
_MODULES = {
    **dict.fromkeys(["Algorithm", "Term"], "algorithms"),
    **dict.fromkeys(["Run", "evaluate", "train"], "api"),
    **dict.fromkeys(["Group", "Trajectory"], "groups"),
    "Trainer": "trainer",
}


def __getattr__(name: str) -> Any:
    # Reward processes and `--help` import this package, and must start quickly.
    if name in _MODULES:
        return getattr(importlib.import_module(f"surefoot.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'surefoot' has no attribute {name!r}")
