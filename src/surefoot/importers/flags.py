"""Parses a command's words into flags with typed values."""

import re
from typing import Any

import yaml

from surefoot.importers.shell import UNKNOWN


def read_flags(words: list[str]) -> dict[str, Any]:
    """`--name value ...`, `--name=value`, a bare `--name`, and Hydra's `section.name=value`."""
    flags: dict[str, Any] = {}
    for name, texts in _texts_by_flag(words).items():
        values = [_parse_value(text) for text in texts]
        if not values:
            flags[name] = True
        elif len(values) == 1:
            flags[name] = values[0]
        else:
            flags[name] = values
    return flags


def _texts_by_flag(words: list[str]) -> dict[str, list[str]]:
    texts: dict[str, list[str]] = {}
    open_flag = None  # The flag that the next words are values of.
    for word in words:
        match = re.fullmatch(r"--([\w-]+)(?:=(.*))?|\+*(\w+(?:\.\w+)+)=(.*)", word, re.DOTALL)
        if match:
            if match[1]:
                name = match[1].replace("-", "_")
                value = match[2]
            else:
                name = match[3]
                value = match[4]
            if value is None:
                texts[name] = []
                open_flag = name
            else:
                texts[name] = [value]
                open_flag = None
        elif word.endswith(".py") and open_flag != "external_plugins":  # The program, after its launcher's own flags.
            open_flag = None
        elif open_flag and word and word != "-m":
            texts[open_flag].append(word)
    return texts


def _parse_value(text: str) -> Any:
    if re.fullmatch(r"-?\d{1,18}", text):
        return int(text)
    if re.fullmatch(r"-?(\d+\.?\d*|\.\d+)(e-?\d+)?", text, re.IGNORECASE):
        return float(text)
    if text.startswith("[") and UNKNOWN not in text:
        try:
            return yaml.load(text, yaml.BaseLoader)
        except yaml.YAMLError:
            return text
    return {"true": True, "false": False, "null": None}.get(text.lower(), text.strip("'\""))
