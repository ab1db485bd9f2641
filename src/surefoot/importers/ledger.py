"""Writes an imported config, with comments that account for every flag."""

import textwrap
from typing import Any

from surefoot.config.parse import dump_settings
from surefoot.importers.flag_mapper import FlagMapper

IMPORTED = "Imported from a launch script"
"""Starts the comments in what `surefoot import` prints."""


def as_yaml(settings: dict[str, Any], tool_name: str, mapper: FlagMapper) -> str:
    lines = [f"{IMPORTED} for {tool_name}."]
    for warning in mapper.warnings:
        lines.append(f"Check: {warning}")
    for difference in mapper.differences:
        lines.append(f"Differs: {difference}")
    for heading, entries in mapper.entries.items():
        if entries:
            lines += ["", f"{heading}:"]
        for flag, note in entries:
            lines.append(f"  {flag}: {note}")
    comments = textwrap.indent("\n".join(map(_blank_unprintable, lines)), "# ", lambda _: True)
    return dump_settings(settings) + f"\n{comments}\n".replace("# \n", "#\n")


def _blank_unprintable(line: str) -> str:
    """Replaces unprintable characters with spaces, so that text from a script cannot escape its YAML comment."""
    return "".join(character if character.isprintable() else " " for character in line)
