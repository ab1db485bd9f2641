"""Reads a launch script, and the YAML or JSON files that hold a tool's settings."""

import io
import json
import os
from pathlib import Path
from typing import Any

import yaml

from surefoot.errors import InputError

MAX_BYTES = 2**20
MAX_YAML_SIZE = 4 * MAX_BYTES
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
            check_aliases(text, str(path))
            settings = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as settings: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold settings as `key: value` lines.")
    return {str(key): value for key, value in settings.items()}


def check_aliases(text: str, name: str) -> None:
    """Refuses YAML whose aliases make it stand for far more than it spells out, before any value is built."""
    sizes: dict[int, int] = {}

    def size_of(node: Any) -> int:
        if id(node) not in sizes:
            if isinstance(node, yaml.ScalarNode):
                sizes[id(node)] = 32 + len(node.value)
            else:  # A mapping's value is a list of pairs.
                sizes[id(node)] = 32 + sum(map(size_of, getattr(node, "value", node) or ()))
        return sizes[id(node)]

    if size_of(yaml.compose(text, yaml.SafeLoader)) > MAX_YAML_SIZE:
        raise InputError(f"{name} cannot be read as settings: it grows too much. Write it without nested aliases.")


def adapter_rank(folder: str) -> int | None:
    """Returns the LoRA rank of the adapter in `folder`, or None if no adapter is there."""
    try:
        return json.loads(Path(folder, "adapter_config.json").expanduser().read_bytes())["r"]
    except (OSError, ValueError, KeyError):
        return None


def find_beside(name: str, script: Path) -> Path | None:
    """Finds a file that a launch script names, in the working folder, the script's folder or one above it."""
    for folder in (Path(), *script.absolute().parents):
        path = folder / os.path.expanduser(name)
        if os.path.isfile(path):  # Unlike Path's, these never raise on an odd name.
            return path
    return None
