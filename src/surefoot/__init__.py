"""Post-training for language models. Only the names in `__all__` are public."""

from typing import TYPE_CHECKING, Any

from surefoot.errors import InputError, RunError

if TYPE_CHECKING:
    from surefoot.api import Run, evaluate, train

__all__ = ["InputError", "Run", "RunError", "evaluate", "train"]


def __getattr__(name: str) -> Any:
    # Reward processes and `--help` import this package, and must start quickly.
    if name in __all__:
        from surefoot import api

        return getattr(api, name)
    raise AttributeError(f"module 'surefoot' has no attribute {name!r}")
