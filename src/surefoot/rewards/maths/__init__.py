"""The `math` reward: is a reply's final answer the gold answer?"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from surefoot.groups import Score
from surefoot.rewards import golds
from surefoot.rewards.maths.compare import same_answer
from surefoot.rewards.maths.extract import final_answer, marked_answer
from surefoot.rewards.maths.notation import tidy

_CUT_SHORT = re.compile(
    r"(?:[=^_/\\]|[\d})] ?[-+]|\\(?:sqrt|times|cdot)|\\frac(?:\{[^{}]*\})?)$"
    r"|\\(?:sqrt|frac(?:\{[^{}]*\})?)\{\}|\([^)\]\[]*$|\\begin(?!.*\\end)"
)


def grade(completion: str, gold: Any) -> Score:
    """1 if the final answer is right and 0 if it is wrong or missing. No value if the gold cannot be read."""
    if reason := check_gold(gold):
        return Score(None, "error", reason)
    answer = final_answer(completion)
    try:
        return Score(float(any(_matches(one, answer) for one in _accepted(gold) if not _flaw(one))))
    except TimeoutError:
        return Score(0.0, "timeout", "comparing the answer with the gold took too long")
    except RecursionError:  # Hundreds of nested brackets.
        return Score(0.0)


def check_gold(gold: Any) -> str | None:
    """Why nothing can be graded against this gold answer, or None if it is usable."""
    if gold and isinstance(gold, Mapping) and not golds.unwrap(gold):
        return golds.UNREADABLE
    flaws = [_flaw(one) for one in _accepted(gold) or [""]]
    return f"the gold answer {flaws[0]}: {gold!r:.80}" if all(flaws) else None


def _matches(gold: str, answer: str) -> bool:
    if "," in gold and re.fullmatch(r"[\d,]+", answer):  # Against a list, "200,100" is two numbers.
        answer = answer.replace(",", ", ")
    return same_answer(gold, tidy(answer))


def _accepted(gold: Any) -> list[str]:
    return [answer for one in golds.unwrap(gold) for answer in _forms(one)]


def _forms(gold: Any) -> list[str]:
    if isinstance(gold, int | float | Decimal) and not isinstance(gold, bool):
        number = Decimal(f"{gold:.15g}" if isinstance(gold, float) else gold)
        return [] if number.is_nan() else [f"{number:f}".replace("Infinity", r"\infty")]
    if not isinstance(gold, str | bool):
        return []
    with suppress(ValueError, RecursionError):
        listed = json.loads(str(gold))
        # "[2,7]" is valid JSON too, but means an interval.
        if isinstance(listed, list) and (len(listed) < 2 or any(isinstance(one, str) for one in listed)):
            return _accepted(listed)
        if isinstance(listed, dict):
            return _accepted(listed)
    marked = marked_answer(str(gold))
    return [tidy(str(gold).rpartition("####")[2] if marked is None else marked)]


def _flaw(gold: str) -> str | None:
    if not re.search(r"[^\W_]|\\\{", gold) or gold.lower() in ("nan", "null", "n/a"):
        return "is empty, or holds no number or text"
    if gold.count("{") - gold.count(r"\{") != gold.count("}") - gold.count(r"\}") or _CUT_SHORT.search(gold):
        return "is incomplete LaTeX"
    if len(re.findall(r"(?<!\S)[A-Za-z]{2,}(?!\S)", gold)) > 12:
        return r"is prose with no \boxed{} or '#### ' answer"
    return None
