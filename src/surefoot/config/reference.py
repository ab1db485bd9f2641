"""Writes the settings reference: python -m surefoot.config.reference > docs/settings.md"""

import json
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from surefoot.config.presets import AGENT_PRESET, PRESETS
from surefoot.config.schema import Config

_INTRODUCTION = """# Settings

The names are the same in YAML, on the command line (`rollout.samples=4`) and in Python (`rollout={"samples": 4}`). On
the command line a list is one bare item or `[a,b]`, and `null` restores an empty default.

This page is generated: `python -m surefoot.config.reference > docs/settings.md`.
"""


def reference() -> str:
    parts = [_INTRODUCTION, _table(Config(), "")]
    for name, field in Config.model_fields.items():
        if isinstance(field.default, BaseModel):
            table = _table(field.default, f"{name}.")
            parts.append(f"## {name}\n\n{table}")
    parts.append(f"## Defaults that depend on the algorithm\n\n{_presets_table()}")
    return "\n".join(parts)


def _presets_table() -> str:
    rows = ["| `algorithm` | Changes |", "| --- | --- |"]
    for algorithm, preset in PRESETS.items():
        if preset:
            rows.append(f"| `{algorithm}` | {_changes(preset)} |")
    return "\n".join(rows) + f"\n\nWith `agent`, the defaults are {_changes(AGENT_PRESET)}.\n"


def _changes(preset: dict[str, Any]) -> str:
    changes = []
    for section, settings in preset.items():
        for key, value in settings.items():
            changes.append(f"`{section}.{key}={_format_value(value)}`")
    return ", ".join(changes)


def _table(section: BaseModel, prefix: str) -> str:
    rows = ["| Setting | Default | Meaning |", "| --- | --- | --- |"]
    for name, field in type(section).model_fields.items():
        default = getattr(section, name)
        if isinstance(default, BaseModel):
            continue
        shown_default = ""
        if default not in (None, "", [], {}):
            shown_default = f"`{_format_value(default)}`"
        meaning = " ".join((field.description or "").split())
        if get_origin(field.annotation) is Literal:
            choices = ", ".join(f"`{choice}`" for choice in get_args(field.annotation))
            meaning += f" One of {choices}."
        rows.append(f"| `{prefix}{field.alias or name}` | {shown_default} | {meaning} |")
    return "\n".join(rows) + "\n"


def _format_value(value: object) -> str:
    return json.dumps(value, separators=(",", ":")).strip('"')


if __name__ == "__main__":
    print(reference(), end="")
