"""Takes the answers out of a row before a command agent sees it, as the model could find them there."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from surefoot.data.readers.text import column_key
from surefoot.data.rows import messages as chat
from surefoot.data.rows.shapes import roles_by_column

_ANSWERS = {"answer", "answers", "ground_truth", "gold", "solution", "canonical_solution", "reward_model"}
"""The answer columns, also withheld inside other columns, where verl's and reasoning-gym's rows repeat them."""
_TESTS = {"tests", "test", "test_list", "challenge_test_list", "input_output"}
_REPLIES = {"completion", "response", "output", "chosen", "label"}


def without_gold(row: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    withheld = _ANSWERS | _TESTS | _REPLIES
    if "test_list" in row:
        withheld = withheld | {"code"}  # It is MBPP's solution.
    roles = roles_by_column(row, columns)
    kept = {}
    for name, value in row.items():
        role = roles.get(name, column_key(name))
        if role == "messages":
            kept[name] = _without_last_reply(value)
        elif role not in withheld:
            kept[name] = _without_answers(value)
    return kept


def _without_answers(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {key: _without_answers(item) for key, item in value.items() if column_key(key) not in _ANSWERS}


def _without_last_reply(conversation: Any) -> Any:
    with suppress(chat.UnusableRow):
        turns = chat.as_list(chat.structure(conversation, "the conversation"))
        if turns and chat.turns(turns[-1:], [])[0]["role"] == "assistant":
            return turns[:-1]
    return conversation
