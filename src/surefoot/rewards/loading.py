"""Gets a user's function into a reward process: from a file or module, or as a pickle."""

import importlib.util
import inspect
import io
import logging
import marshal
import sys
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from surefoot.errors import InputError, first_line
from surefoot.plugins import load_module, split_reference

CONVENTIONAL_NAMES = ("compute_score", "reward_func", "reward")


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file name, which errors need to show the user's line.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickle_function(function: Callable[..., Any], name: str) -> bytes:
    module = inspect.getmodule(getattr(function, "func", function))
    by_value = module is not None and not _can_be_imported(module)
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        buffer = io.BytesIO()
        _Pickler(buffer).dump(function)
        return buffer.getvalue()
    except Exception as error:
        raise InputError(
            f"rewards: {name} cannot be copied to a reward process ({first_line(error)}). "
            "Create that object inside the function, or put both in a file and give file.py:name."
        ) from None
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)


def _can_be_imported(module: ModuleType) -> bool:
    """Returns whether a module can be imported by name. One that a test runner loaded from a path cannot."""
    file = getattr(module, "__file__", None)
    if file is None:
        return module.__name__ in sys.builtin_module_names
    path = Path(file).resolve()
    module_path = path.parent if path.stem == "__init__" else path.with_suffix("")
    return any(Path(folder, *module.__name__.split(".")).resolve() == module_path for folder in sys.path)


def find_function(reference: str) -> Any:
    """Returns the reward function or class that `file.py`, `file.py:name` or `module:name` refers to."""
    location, name = split_reference(reference)
    if "swift" not in sys.modules and importlib.util.find_spec("swift") is None:
        sys.meta_path.append(_SwiftStubImporter())
    module = load_module(location, "rewards")
    registered = dict(getattr(module, "orms", {}))
    if name:
        function = registered.get(name) or getattr(module, name, None)
        if callable(function):
            return function
    candidates = _candidate_rewards(module, registered)
    if name:
        problem = f"has no function {name!r}"
    else:
        for conventional in CONVENTIONAL_NAMES:
            if callable(getattr(module, conventional, None)):
                return getattr(module, conventional)
        if len(candidates) == 1:
            return next(iter(candidates.values()))
        problem = f"does not have just one function; write {location}:name"
    raise InputError(f"{location} {problem}. It defines: {', '.join(candidates) or 'none'}.")


def _candidate_rewards(module: ModuleType, registered: dict[str, Any]) -> dict[str, Any]:
    """Returns the rewards that the module defines and registers with ms-swift, or else all that it defines."""

    def is_defined_here(name: str, value: Any) -> bool:
        return not name.startswith("_") and getattr(value, "__module__", "") == module.__name__

    candidates = {name: value for name, value in registered.items() if is_defined_here(name, value)}
    if candidates:
        return candidates
    for name, value in vars(module).items():
        if not (is_defined_here(name, value) and callable(value)):
            continue
        if not inspect.isclass(value) or is_swift_reward(value):
            candidates[name] = value
    return candidates


def is_swift_reward(kind: type) -> bool:
    return any(base.__name__ in ("ORM", "AsyncORM") for base in kind.__mro__)


class ORM:
    """Stands in for the base class of ms-swift's rewards."""

    def __init__(self, args: Any = None, **_: Any) -> None:
        self.args = args


class _SwiftStubImporter(Loader):
    """An importer that answers for every `swift.*` module, so that an ms-swift plugin file loads without ms-swift."""

    def __init__(self) -> None:
        self.names: dict[str, Any] = {"ORM": ORM, "AsyncORM": ORM, "get_logger": lambda *_, **__: logging.getLogger()}
        # Plugin files also register things other than rewards.
        for registry in ("orms", "rm_plugins", "multi_turns", "envs", "context_managers"):
            self.names[registry] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "swift":
            return None
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self.names, __getattr__=self._placeholder)

    @staticmethod
    def _placeholder(name: str) -> type:
        """Returns a stub for a class of ms-swift, which is not installed. It can be subclassed, but not called."""

        def refuse(*_: Any, **__: Any) -> None:
            raise ImportError(f"{name} needs ms-swift itself. Install it: pip install ms-swift")

        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {"__init__": refuse})
