"""Finds a row's gold answer, or the tests that stand for it."""

import re
from typing import Any

from surefoot.data.rows import messages as chat
from surefoot.data.rows.columns import Fields, has_completion, is_blank
from surefoot.groups import Reply

_LAST_LINE_ANSWER = re.compile(r"####[ \t]*([^\s#][^\n#]{0,200})\Z")


def read_gold(fields: Fields, replies: list[Reply]) -> Any:
    """Returns a row's gold answer: from the gold columns, else from `label`, else the first of `replies`."""
    gold = fields.get("answer")
    if gold is None and "reward_model" in fields:
        grading = chat.structure(fields["reward_model"], "reward_model")
        if isinstance(grading, dict):
            gold = grading.get("ground_truth")
    for candidate in (_read_tests(fields), fields.get("solution"), fields.get("ground_truth"), fields.get("gold")):
        if is_blank(gold):
            gold = candidate
    if gold is None and "label" in fields:
        has_reply = has_completion(fields) or "messages" in fields
        label_rates_reply = has_reply and str(fields["label"]).lower() in ("true", "false")
        if not label_rates_reply:
            gold = fields["label"]
    if gold is None and replies and "rejected" not in fields and str(fields.get("label")).lower() != "false":
        answers = chat.without_nulls(fields.get("answers"))
        gold = answers if chat.is_plain_list(answers) else replies[0].content
    if gold is None:
        return None
    if isinstance(gold, str) and "####" in gold:
        marked = _LAST_LINE_ANSWER.search(gold.rstrip())
        if marked:
            return marked[1]
    return chat.without_nulls(gold)


def _read_tests(fields: Fields) -> Any:
    if "test_list" in fields:
        setup = fields.get("test_setup_code") or "\n".join(map(str, chat.as_list(fields.get("test_imports", []))))
        return {"assert_case": chat.structure(fields["test_list"], "test_list"), "setup": setup}
    if "test" in fields and "entry_point" in fields:
        return {"test_code": fields["test"], "entry_point": fields["entry_point"], "prompt": fields.get("prompt", "")}
    return fields.get("tests", fields.get("input_output"))
