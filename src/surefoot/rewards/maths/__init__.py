"""The `math` reward: is a reply's final answer the gold answer?"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from surefoot.groups import Score
from surefoot.rewards import golds
from surefoot.rewards.maths.choices import Choice, final_choice, read_choice
from surefoot.rewards.maths.compare import same_answer
from surefoot.rewards.maths.extract import final_answer, marked_answer
from surefoot.rewards.maths.notation import normalize

_TRUNCATED_LATEX = re.compile(
    r"(?:[=^_/\\]|[\d})] ?[-+]|\\(?:sqrt|times|cdot)|\\frac(?:\{[^{}]*\})?)$"
    r"|\\(?:sqrt|frac(?:\{[^{}]*\})?)\{\}|\([^)\]\[]*$|\\begin(?!.*\\end)"
)


def grade(completion: str, gold: Any) -> Score:
    """Scores a maths reply: 1 if its final answer is right, and 0 if not. An unreadable gold answer gives no value."""
    reason = check_gold(gold)
    if reason:
        return Score(None, "error", reason, excused=True)
    try:
        for accepted in _accepted_answers(gold):
            if not _gold_problem(accepted) and _is_right(completion, accepted):
                return Score(1.0)
        return Score(0.0)
    except TimeoutError:
        return Score(0.0, "timeout", "comparing the answer with the gold took too long")
    except RecursionError:  # Hundreds of nested brackets.
        return Score(0.0)


def check_gold(gold: Any) -> str | None:
    """Returns why nothing can be graded against this gold answer, or None if it is usable."""
    if isinstance(gold, Mapping) and gold and not golds.unwrap(gold):
        return golds.UNREADABLE
    problems = [_gold_problem(answer) for answer in _accepted_answers(gold) or [""]]
    if all(problems):
        return f"the gold answer {problems[0]}: {gold!r:.80}"
    return None


def _is_right(completion: str, gold: str) -> bool:
    option = _gold_option(gold)
    is_words = not option and bool(re.fullmatch(r"(?:\\text\{)?[A-Za-z ]{2,}\}?", gold))
    choice = None
    if option or is_words:
        choice = final_choice(completion)
    if option and choice:
        return choice.letter == option.letter
    if is_words and choice and _matches(gold, choice.text):
        return True
    answer = final_answer(completion)
    if option and option.text and _matches(option.text, answer):
        return True
    return _matches(gold, answer)


def _gold_option(gold: str) -> Choice | None:
    """Returns the multiple-choice option that a gold answer such as `C`, `(c)` or `C) plum` names, or None."""
    if re.fullmatch("[a-e]", gold):
        return Choice(gold.upper(), "")
    option = read_choice(gold)
    if not option or not option.letter:
        return None
    if option.text and not re.match(r"(?:\\text\{)?(?:\(?[A-J]\)|[A-J]\.) ", gold):
        return None
    return option


def _matches(gold: str, answer: str) -> bool:
    if "," in gold and re.fullmatch(r"[\d,]+", answer):  # Against a list, "200,100" is two numbers.
        answer = answer.replace(",", ", ")
    return same_answer(gold, normalize(answer))


def _accepted_answers(gold: Any) -> list[str]:
    answers = []
    for value in golds.unwrap(gold):
        answers += _answer_texts(value)
    return answers


def _answer_texts(gold: Any) -> list[str]:
    if isinstance(gold, int | float | Decimal) and not isinstance(gold, bool):
        if isinstance(gold, float):
            gold = f"{gold:.15g}"
        number = Decimal(gold)
        if number.is_nan():
            return []
        return [f"{number:f}".replace("Infinity", r"\infty")]
    if not isinstance(gold, str | bool):
        return []
    with suppress(ValueError, RecursionError):
        parsed = json.loads(str(gold))
        # "[2,7]" is valid JSON too, but means an interval.
        if isinstance(parsed, list) and (len(parsed) < 2 or any(isinstance(item, str) for item in parsed)):
            return _accepted_answers(parsed)
        if isinstance(parsed, dict):
            return _accepted_answers(parsed)
    answer = marked_answer(str(gold))
    if answer is None:
        answer = str(gold).rpartition("####")[2]
    return [normalize(answer)]


def _gold_problem(gold: str) -> str | None:
    if not re.search(r"[^\W_]|\\\{", gold) or gold.lower() in ("nan", "null", "n/a"):
        return "is empty, or holds no number or text"
    opening_braces = gold.count("{") - gold.count(r"\{")
    closing_braces = gold.count("}") - gold.count(r"\}")
    if opening_braces != closing_braces or _TRUNCATED_LATEX.search(gold):
        return "is incomplete LaTeX"
    if len(re.findall(r"(?<!\S)[A-Za-z]{2,}(?!\S)", gold)) > 12:
        return r"is prose with no \boxed{} or '#### ' answer"
    return None
