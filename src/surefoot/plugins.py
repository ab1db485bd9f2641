"""Finds what `file.py:name` and `module:name` refer to. Reward and tool processes import this, so it stays light."""

import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from surefoot.errors import InputError, first_line

FROM_PYTHON = "<python>"
"""The prefix in the name of rows or a function that were passed as objects, and so have no path."""
COMMAND = "cmd:"
MCP = "mcp:"
GYMNASIUM = "gymnasium:"
OPENENV = "openenv:"
VERIFIERS = "verifiers:"


def is_mcp_server(tool: Any) -> bool:
    return isinstance(tool, str) and tool.startswith(MCP)


def load_module(place: str, setting: str) -> ModuleType:
    """Imports a user's plug-in by file path or module name. A file may import its neighbours."""
    path = Path(place).expanduser().resolve()
    if place.endswith(".py") and not path.is_file():
        raise InputError(f"{setting}: there is no file {place} (looked in {path.parent}). Check the path.")
    try:
        if place.endswith(".py"):
            return _run_file(path)
        return importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise InputError(f"{setting}: importing {place} failed with {first_line(error)}") from None


def _run_file(path: Path) -> ModuleType:
    digest = hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()
    name = f"surefoot_plugin_{path.stem}_{digest[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def split_reference(reference: str) -> tuple[str, str]:
    """Splits `file.py:name` or `module:name` at the colon. The name is empty if there is none."""
    place, colon, name = reference.rpartition(":")
    if colon and "/" not in name:
        return place, name
    return reference, ""


def load_function(reference: str, setting: str) -> Any:
    place, name = split_reference(reference)
    if place == FROM_PYTHON:
        raise InputError(f"{setting}: {name} was passed from Python, so it must be passed again, or put in a file.")
    if not (place and name):
        raise InputError(f"{setting}={reference} does not name a function. Write it as file.py:name.")
    module = load_module(place, setting)
    if not callable(getattr(module, name, None)):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise InputError(f"{setting}: {place} has no function {name!r}. It defines: {', '.join(defined) or 'none'}.")
    return getattr(module, name)


def name_of(code: Any) -> str:
    """Returns the name of a function or a class, or of a callable object's class."""
    return getattr(code, "__name__", type(code).__name__)
