"""The answers that a gold value accepts, in the containers that data sets put them in."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from surefoot.replies import THINK

_ANSWER_KEYS = ("target", "targets", "answer", "answers", "ground_truth", "gold", "text", "value", "aliases")
UNREADABLE = f"the gold answer is an object with none of the keys {', '.join(_ANSWER_KEYS)}"


def unwrap(gold: Any) -> list[Any]:
    """Returns the answers in a gold value, flattening lists and reading the answer keys of objects."""
    if hasattr(gold, "tolist"):  # NumPy values, from data frames.
        gold = gold.tolist()
    if isinstance(gold, list | tuple):
        if gold and isinstance(gold[-1], Mapping) and gold[-1].get("role") == "assistant":
            return unwrap(gold[-1].get("content"))
        items = gold
    elif isinstance(gold, Mapping):
        items = [gold.get(key) for key in _ANSWER_KEYS]
    elif isinstance(gold, str) and THINK.close in gold:
        return [THINK.parse(gold).answer]
    elif gold is None or isinstance(gold, bytes):
        return []
    else:
        return [gold]
    answers = []
    for item in items:
        answers += unwrap(item)
    return answers


def in_json(gold: Any) -> list[Any]:
    """Returns the accepted answers in a gold value that is JSON text for an object or a list of strings, or else []."""
    if isinstance(gold, str) and gold.lstrip().startswith(('["', '{"')):
        with suppress(ValueError, RecursionError):
            return unwrap(json.loads(gold))
    return []
