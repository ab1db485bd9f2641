"""Parses a command's words into flags with typed values."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from surefoot.errors import InputError
from surefoot.importers.files import check_aliases, find_beside
from surefoot.importers.shell import as_written, is_known

_OPTION = re.compile(r"--([\w-]+)(?:=(.*))?", re.DOTALL)
_OVERRIDE = re.compile(r"\+{0,2}([a-z_]\w*(?:\.[\w@-]+)*)=(.*)", re.DOTALL)
_TAKE_PYTHON_FILES = ("external_plugins", "custom_register_path")
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}


def read_options(words: Sequence[str]) -> dict[str, Any]:
    """Parses argparse's `--name value ...`, `--name=value` and a bare `--name` into flags."""
    texts: dict[str, list[str]] = {}
    open_flag = None  # The flag that the next words are values of.
    for word in words:
        option = _OPTION.fullmatch(word)
        if option:
            open_flag = option[1].replace("-", "_")
            texts[open_flag] = []
            if option[2] is not None:
                texts[open_flag].append(option[2])
                open_flag = None
        elif word == "-m" or (word.endswith(".py") and open_flag not in _TAKE_PYTHON_FILES):
            open_flag = None  # The program, after its launcher's own flags.
        elif open_flag and word:
            texts[open_flag].append(word)

    flags: dict[str, Any] = {}
    for name, values in texts.items():
        if not values:
            flags[name] = True
        elif len(values) == 1:
            flags[name] = parse_value(values[0])
        else:
            flags[name] = [parse_value(value) for value in values]
    return flags


def read_overrides(words: Sequence[str]) -> dict[str, Any]:
    """Parses Hydra's `section.name=value` overrides, with or without `+`, into flags."""
    flags = {}
    for word in words:
        override = _OVERRIDE.fullmatch(word)
        if override:
            flags[override[1]] = parse_value(override[2])
    return flattened(flags)


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flags: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            flags |= flattened(value, f"{prefix}{name}.")
        else:
            flags[f"{prefix}{name}"] = value
    return flags


def typed(value: Any) -> Any:
    """Parses the numbers and constants that YAML leaves as text, such as 1e-6, throughout a value."""
    if isinstance(value, list):
        return [typed(item) for item in value]
    if isinstance(value, dict):
        return {name: typed(item) for name, item in value.items()}
    if isinstance(value, str):
        return _parse_scalar(value)
    return value


def parse_value(text: str) -> Any:
    if text.startswith(("[", "{")) and is_known(text):
        spaced = re.sub(r"([{,]\s*\w+):(?![ /])", r"\1: ", text)  # Hydra needs no space after a key's colon.
        try:
            check_aliases(spaced, f"The value {text[:40]}")
            return typed(yaml.load(spaced, yaml.BaseLoader))
        except (yaml.YAMLError, RecursionError):
            return text
    return _parse_scalar(text.strip("'\""))


def _parse_scalar(text: str) -> Any:
    if re.fullmatch(r"-?\d{1,18}", text):
        return int(text)
    if re.fullmatch(r"-?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text, re.IGNORECASE):
        return float(text)
    if text == "none":  # A choice of many flags, unlike Python's None.
        return text
    return _CONSTANTS.get(text.lower(), text)


def required_file(what: str, name: str, script: Path) -> Path:
    """Finds a file that an imported launch script depends on, or raises InputError if it is missing."""
    file = find_beside(name, script)
    if file is None:
        raise InputError(f"The script's {what} {as_written(name)} is not here. Import it from where it is run.")
    return file
