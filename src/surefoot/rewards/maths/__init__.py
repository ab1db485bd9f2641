"""The `math` reward: is a reply's final answer the gold answer?"""

import logging
from typing import Any

from surefoot.groups import Score

logging.getLogger("math_verify").setLevel(logging.CRITICAL)


def check_gold(gold: Any) -> str | None:
    """Why this gold answer cannot be graded against, or None if it can."""
    return "the gold answer is empty" if gold is None or gold == [] or not str(gold).strip() else None


def grade(completion: str, gold: Any) -> Score:
    if reason := check_gold(gold):
        return Score(None, "error", reason)
    from math_verify import parse, verify

    answer = parse(completion.rpartition("</think>")[2][-2000:], parsing_timeout=0)
    golds = [
        parse(f"${str(one).rpartition('####')[2]}$", parsing_timeout=0)
        for one in (gold if isinstance(gold, list) else [gold])
    ]
    return Score(float(any(verify(one, answer, timeout_seconds=None) for one in golds)))
