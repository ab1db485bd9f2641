"""Works out which role each column of a row has: prompt, completion, answer and so on."""

import difflib
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

from surefoot.data.readers.text import column_key
from surefoot.errors import InputError

Purpose = Literal["tasks", "prompts", "demonstrations", "preferences", "ratings"]
"""What the rows are read for, which decides the roles that they need. An agent's tasks need none."""
Fields = dict[str, Any]
"""A row's values by role, without the blank ones."""
PROMPT_COLUMNS = ("question", "problem", "query", "instruction", "input")
COMPLETION_COLUMNS = ("response", "output")
_OVERRULED_COLUMNS = {
    "prompt": (*PROMPT_COLUMNS, "messages", "text"),
    "messages": ("prompt", *PROMPT_COLUMNS, "text"),
    "text": ("prompt", *PROMPT_COLUMNS, "messages", "chosen", "rejected"),
    "completion": (*COMPLETION_COLUMNS, "answers", "chosen"),
    "response": ("completion", "output", "answers", "chosen"),
}
"""For each role that the user maps, the columns that are then ignored."""
ROLES = (
    *_OVERRULED_COLUMNS,
    "chosen",
    "rejected",
    "answer",
    "tests",
    "system",
    "history",
    "input",
    "label",
    "tools",
    "images",
)
_ALIASES = {
    **dict.fromkeys(["conversations", "conversation"], "messages"),
    **dict.fromkeys(["rejected_response", "rejected_messages"], "rejected"),
    "image": "images",
    "system_prompt": "system",
}
COLUMN_NAMES = frozenset({*ROLES, *PROMPT_COLUMNS, *COMPLETION_COLUMNS, *_ALIASES, "q", "answers", "solution"})
"""The known column names, by which a table's header row is recognised."""


class Ambiguous(Exception):
    """Raised when a row can be read in two ways, and only the user knows which is meant."""


def check_roles(columns: Mapping[str, str]) -> None:
    for role, column in columns.items():
        if role not in ROLES:
            nearest = difflib.get_close_matches(role, ROLES, n=1)
            guess = ""
            if nearest:
                guess = f"Did you mean columns.{nearest[0]}? "
            raise InputError(f"columns.{role}={column}: no such role. {guess}The roles are {', '.join(ROLES)}.")


@lru_cache(maxsize=256)
def column_roles(keys: tuple[Any, ...], mapping: tuple[tuple[str, str], ...]) -> list[tuple[str, Any]]:
    """Pairs a data row's columns with roles such as prompt or answer. Of two for one role, the later non-blank wins."""
    by_name = {column_key(key): key for key in keys}
    mapped = {}
    overruled = set()
    for role, name in mapping:
        key: Any = name
        if name not in keys:
            key = by_name.get(column_key(name))
        if key is not None:
            mapped[role] = key
            overruled.add(role)
            overruled.update(_OVERRULED_COLUMNS.get(role, ()))

    aliases = dict(_ALIASES)
    if "q" in by_name:  # Without "Q", a column "A" is one option of a multiple-choice question.
        aliases.update(q="question", a="answer")
    inferred = [(aliases[name], key) for name, key in by_name.items() if name in aliases]
    for key in keys:
        inferred.append((column_key(key), key))

    pairs = []
    for role, key in inferred:
        if role not in overruled and key not in mapped.values():
            pairs.append((role, key))
    renamed = {"input": "suffix", "label": "desirable"}  # Mapped, these two have one meaning each.
    for role, key in mapped.items():
        pairs.append((renamed.get(role, role), key))
    return pairs


def row_fields(row: Mapping[str, Any], columns: Mapping[str, str]) -> Fields:
    pairs = column_roles(tuple(row), tuple(columns.items()))
    return {role: row[key] for role, key in pairs if not is_blank(row[key])}


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (type(value) is list and not value)


def has_completion(fields: Fields) -> bool:
    return not fields.keys().isdisjoint(("completion", *COMPLETION_COLUMNS))


def field_for_role(fields: Fields, role: str, names: tuple[str, ...]) -> Any:
    """Returns a data row's value for `role`, or else that of the columns in `names`, which must agree, or else None."""
    if role in fields:
        return fields[role]
    found = [name for name in names if name in fields]
    if not found:
        return None
    if len({str(fields[name]) for name in found}) > 1:
        settings = " or ".join(f"columns.{role}={name}" for name in found)
        raise Ambiguous(f"the {role} could be {' or '.join(found)}. Say which with {settings}")
    return fields[found[0]]
