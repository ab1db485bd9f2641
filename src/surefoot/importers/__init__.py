"""Turns another tool's launch script into a config. The script is read, and never run."""

import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from surefoot.config import load_config
from surefoot.config.ignored import ignored_settings
from surefoot.config.parse import merge
from surefoot.config.refusals import IMPORTED
from surefoot.errors import InputError
from surefoot.importers import deepspeed_chat, llm_tuning, swift, verl
from surefoot.importers.flag_mapper import FlagMapper
from surefoot.importers.shell import read_commands

TOOLS = {"verl": verl, "ms-swift": swift, "LLM-Tuning": llm_tuning, "DeepSpeed-Chat": deepspeed_chat}


class ImportedScript(NamedTuple):
    config: str
    """As YAML, whose comments account for every flag."""
    warnings: list[str]


def import_script(path: Path) -> ImportedScript:
    """Converts the first training command in the script."""
    found = []
    for command in read_commands(path):
        for tool_name, tool in TOOLS.items():
            if tool.recognises(command):
                found.append((tool_name, command))
    if not found:
        raise InputError(f"{path} holds no training command of {', '.join(TOOLS)}. See docs/migrating.md.")
    tool_name, command = found[0]
    mapper = FlagMapper(command)
    TOOLS[tool_name].convert(mapper)
    mapper.close()
    settings = merge({}, mapper.settings)
    _drop_refused_settings(settings, mapper, path)

    warnings = [f"{flag} is unsupported: {why}" for flag, why in mapper.entries["Unsupported"]]
    warnings += mapper.warnings
    if len(found) > 1:
        warnings.append(f"The script has {len(found)} training commands; only the first was read.")
    body = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    config = f"{body}\n{_comments(tool_name, mapper)}\n".replace("# \n", "#\n")
    return ImportedScript(config, warnings)


def _drop_refused_settings(settings: dict[str, Any], mapper: FlagMapper, path: Path) -> None:
    """Removes the settings that training would refuse as ignored, and notes each in the ledger."""
    try:
        ignored = ignored_settings(load_config(settings))
    except InputError as error:
        raise InputError(f"{path} gives settings that are not valid: {error}") from None
    for setting, rule in ignored.items():
        if rule.fix:
            section, _, key = setting.partition(".")
            value = settings[section].pop(key)
            mapper.entries["Not needed"].append((f"the setting {setting}", f"{value} is left out, as {rule.reason}"))


def _comments(tool_name: str, mapper: FlagMapper) -> str:
    lines = [f"{IMPORTED} for {tool_name}."]
    for warning in mapper.warnings:
        lines.append(f"Check: {warning}")
    for heading, entries in mapper.entries.items():
        if entries:
            lines += ["", f"{heading}:"]
        for flag, note in entries:
            lines.append(f"  {flag}: {note}")
    text = "\n".join(map(_blank_unprintable, lines))
    return textwrap.indent(text, "# ", lambda _: True)


def _blank_unprintable(line: str) -> str:
    """So that whatever the script holds stays inside its comment."""
    return "".join(character if character.isprintable() else " " for character in line)
