"""Writes the settings reference: python -m surefoot.config.reference > docs/settings.md"""

import json
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from surefoot.config.schema import PRESETS, Config

_OPENING = """# Settings

The names are the same in YAML, on the command line (`rollout.samples=4`) and in Python (`rollout={"samples": 4}`). On
the command line a list is one bare item or `[a,b]`, and `null` restores an empty default.

This page is generated: `python -m surefoot.config.reference > docs/settings.md`.
"""


def reference() -> str:
    sections = {
        name: field.default for name, field in Config.model_fields.items() if isinstance(field.default, BaseModel)
    }
    parts = [_OPENING, _table(Config(), "")]
    parts += [f"## {name}\n\n{_table(section, f'{name}.')}" for name, section in sections.items()]
    presets = "".join(
        f"| `{name}` | "
        + ", ".join(f"`{part}.{key}={_shown(value)}`" for part, own in changes.items() for key, value in own.items())
        + " |\n"
        for name, changes in PRESETS.items()
        if changes
    )
    return "\n".join(
        [*parts, f"## Defaults that depend on the algorithm\n\n| `algorithm` | Changes |\n| --- | --- |\n{presets}"]
    )


def _table(section: BaseModel, prefix: str) -> str:
    rows = ["| Setting | Default | Meaning |", "| --- | --- | --- |"]
    for name, field in type(section).model_fields.items():
        if not isinstance(default := getattr(section, name), BaseModel):
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            meaning = " ".join((field.description or "").split())
            meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
            rows.append(
                f"| `{prefix}{name}` | {'' if default in (None, '', [], {}) else f'`{_shown(default)}`'} | {meaning} |"
            )
    return "\n".join(rows) + "\n"


def _shown(value: object) -> str:
    return json.dumps(value, separators=(",", ":")).strip('"')


if __name__ == "__main__":
    print(reference(), end="")
