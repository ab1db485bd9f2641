"""Reads a launch script, and the YAML or JSON files that hold a tool's settings."""

import io
import json
from pathlib import Path
from typing import Any

import yaml

from surefoot.errors import InputError

MAX_BYTES = 2**20
CONFIG_SUFFIXES = (".yaml", ".yml", ".json")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than 1 MB, so it is no launch script.")
    text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), "replace").read()
    return text.replace("\xa0", " ")  # As in a command copied from a web page.


def read_config(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        if path.suffix.lower() == ".json":
            settings = json.loads(text)
        else:
            settings = yaml.safe_load(text)
        _check_size(settings)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as settings: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold settings as `key: value` lines.")
    return {str(key): value for key, value in settings.items()}


def _check_size(settings: Any) -> None:
    """YAML's aliases let a small file stand for an endless one."""
    size = 0
    for piece in json.JSONEncoder(default=str, skipkeys=True).iterencode(settings):
        size += len(piece)
        if size > 8 * MAX_BYTES:
            raise ValueError("its aliases repeat too much")


def adapter_rank(folder: str) -> int | None:
    """None if no adapter is there."""
    try:
        return json.loads(Path(folder, "adapter_config.json").expanduser().read_bytes())["r"]
    except (OSError, ValueError, KeyError):
        return None


def find_beside(name: str, script: Path) -> Path | None:
    """A file that a script names: from here, or from the script's folder or one above it."""
    for folder in (Path(), *script.absolute().parents):
        path = folder / Path(name).expanduser()
        if path.is_file():
            return path
    return None
