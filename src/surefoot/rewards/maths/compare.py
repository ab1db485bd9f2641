"""Decides whether two normalised answers are the same. Lists are taken apart, so that algebra sees single values."""

import re
from fractions import Fraction
from itertools import permutations
from types import ModuleType
from typing import NamedTuple

from surefoot.rewards.maths.notation import bracketed, plain_number, split
from surefoot.rewards.maths.units import quantity

_REGION = re.compile(r"[<>]|\\(?:le|ge|ne|cup|setminus)(?![a-z])|\\mathbb ?\{?R")
_NAME = re.compile(r"(?:\\?[A-Za-z]+|\\text\{[^{}]*\}|\\angle \w+)(?:_\w|_\{[^{}]*\})?'*(?:\([\w, ]*\))?")
_EQUALS = r"=|\\in(?![a-z])"
_EULER = re.compile(r"(?<![a-z\\])e(?![a-z])")
_PERCENT = frozenset({("percent", 1)})


def same_answer(gold: str, answer: str) -> bool:
    if not answer or len(answer) > 2 * len(gold) + 1000:
        return False
    if _compact(gold) == _compact(answer):
        return True
    golds = _items(gold)
    answers = _items(answer)
    if _REGION.search(gold) or _REGION.search(answer):
        return bool(_algebra().same_region(tuple(golds), tuple(answers)))
    gold_is_point = _is_point(golds)
    answer_is_point = _is_point(answers)
    # Against "x=2, y=5" or "(2,5,1)", a bare list has only its order to go by. "(2,5)" alone may be an interval.
    gold_is_tuple = (
        len(golds) == 1 and (answer_is_point or len(split(answer, ",")) > 2) and len(_coordinates(golds)) > 1
    )
    if gold_is_point and not answer_is_point and answer.startswith(r"\{"):  # A set has no order.
        return _same_order(_coordinates(golds), _coordinates(answers)) and len(answers) == 1
    if gold_is_tuple or (gold_is_point and not answer_is_point):
        return _same_order(_coordinates(golds), _coordinates(answers))
    if len(set(golds)) < len(golds):  # The gold counts repeated roots.
        return _same_multiset(golds, answers)
    return _same_set(golds, answers)


def _same_multiset(golds: list[str], answers: list[str]) -> bool:
    match_counts = []
    for gold in golds:
        match_counts.append(sum(_same_item(gold, answer) for answer in answers))
    gold_counts = [golds.count(gold) for gold in golds]
    return len(golds) == len(answers) and match_counts == gold_counts


def _same_set(golds: list[str], answers: list[str]) -> bool:
    for answer in answers:
        if not any(_same_item(gold, answer) for gold in golds):
            return False
    if len(golds) == 1 and len(answers) == 1:
        return True
    return all(_is_among(gold, answers) for gold in golds)


def _is_among(gold: str, answers: list[str]) -> bool:
    return any(_same_item(gold, answer) for answer in answers)


def _algebra() -> ModuleType:
    from surefoot.rewards.maths import algebra  # Imported late, as it takes a second.

    return algebra


def _compact(text: str) -> str:
    """Strips a LaTeX answer of `\\text`, the braces of numeric subscripts, and spaces except between digits."""
    text = re.sub(r"\\text\{([^{}]*)\}", r"\1", text)
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"_\{(\d+)\}", r"_\1", text))


def _items(text: str) -> list[str]:
    """Splits a maths answer that is a list or set into its members, expanding `\\pm`, and "k=3,4" to "k=3", "k=4"."""
    items = []
    prefix = ""  # The latest left side, such as "k=".
    parts = split(text, ",")
    for part in parts:
        *left, value = split(part, _EQUALS)
        collection = bracketed(value)
        if left:
            prefix = re.sub(r"^x_\{?\d\}?=", "x=", "=".join(left) + "=")  # Numbered roots come in any order.
        if left and len(parts) == 1 and collection and collection.brackets == "()":
            names = bracketed(left[0])
            if names and len(names.entries) == len(collection.entries):  # As in "(x,y)=(1,2)".
                return [f"{name}={entry}" for name, entry in zip(names.entries, collection.entries, strict=True)]
        set_builder = re.fullmatch(r"\\\{ ?[a-z](?: ?\\in ?\\mathbb\{R\})? ?(?:\||:|\\mid)(.*)\\\}", value)
        if set_builder:
            items += _items(set_builder[1].strip())
            continue
        members = [value]
        if collection and collection.brackets == "{}" and collection.entries:
            members = collection.entries
        for member in members:
            if left or not _REGION.search(member):
                member = prefix + member
            items += _expand_signs(member)
    return items


def _expand_signs(item: str) -> list[str]:
    """Returns both readings of a LaTeX answer that has `\\pm` or `\\mp`, and otherwise the answer alone."""
    if not re.search(r"\\(?:pm|mp)(?![a-z])", item):
        return [item]
    readings = []
    for pm_sign, mp_sign in (("+", "-"), ("-", "+")):
        reading = re.sub(r"\\mp(?![a-z]) ?", mp_sign, item)
        readings.append(re.sub(r"\\pm(?![a-z]) ?", pm_sign, reading))
    return readings


def _is_point(items: list[str]) -> bool:
    """Whether a maths answer's items assign values to several different variables, as in "x=1, y=2"."""
    variables = set()
    for item in items:
        names = [side for side in split(item, "=")[:-1] if _NAME.fullmatch(side)]
        if not names:
            return False
        variables.add(names[0])
    return len(items) > 1 and len(variables) == len(items)


def _coordinates(items: list[str]) -> list[str]:
    """Returns the entries of a maths answer that is a single tuple, such as "(1, 2)", and otherwise its items."""
    if len(items) == 1:
        collection = bracketed(split(items[0], "=")[-1])
        if collection and collection.brackets == "()":
            return collection.entries
    return items


def _same_order(golds: list[str], answers: list[str]) -> bool:
    return len(golds) == len(answers) and all(map(same_answer, golds, answers))


def _same_item(gold: str, answer: str) -> bool:
    *gold_left, gold_value = split(gold, "=")
    *left, value = split(answer, "=")
    stated_numbers = {plain_number(side) for side in [*left, value]} - {None}
    if len(stated_numbers) > 1:  # "x=5=6" is a hedge.
        return False
    if gold_left and left:
        if _left_side_key(gold_left[0]) == _left_side_key(left[0]):
            return _same_value(gold_value, value)
        if bracketed(gold_value) or bracketed(value):
            return False
        return bool(_algebra().same_region((gold,), (answer,)))
    if gold_left and not (_NAME.fullmatch(gold_left[0]) or bracketed(gold_left[0])):
        return False
    # "a+b=7" and "3+4=7" state a value, but "2x-y=0" is a line.
    has_terms = left and re.search(r"(?<![\\a-z])[a-z](?![a-z])", left[0]) and re.search(r".[-+]", left[0])
    if has_terms and len(left) == 1 and (value == "0" or re.search(r"(?<![_{\d])\d ?[a-z]", left[0])):
        return False
    return _same_value(gold_value, value)


def _left_side_key(side: str) -> str:
    return re.sub(r"^f\(x\)$", "y", _compact(side))


def _same_value(gold: str, answer: str) -> bool:
    if _compact(gold) == _compact(answer):
        return bool(gold)
    gold_list = bracketed(gold)
    answer_list = bracketed(answer)
    if gold_list and answer_list:
        if gold_list.brackets != answer_list.brackets:
            return False
        if gold_list.brackets == "{}":
            return bool(gold_list.entries and answer_list.entries) and same_answer(gold, answer)
        return _same_order(gold_list.entries, answer_list.entries)
    if (gold_list or answer_list) and not ("matrix" in gold and "matrix" in answer):
        return False
    choice = re.fullmatch(r"\(([A-E])\) ?([^()]+)|([A-E])[.):] ([^()]+)", answer)
    if choice:
        letter, option_text = filter(None, choice.groups())
        if re.fullmatch(r"\(?[A-E]\)?", gold):
            return _same_value(gold, letter)
        return _same_value(gold, option_text)
    gold_time = _clock_time(gold)
    answer_time = _clock_time(answer)
    if gold_time and answer_time:
        if gold_time.minutes == answer_time.minutes:
            return True
        only_one_has_am_pm = gold_time.has_am_pm != answer_time.has_am_pm
        return only_one_has_am_pm and gold_time.written_minutes == answer_time.written_minutes
    if gold_time or answer_time:  # "1:20" may be a ratio, but is then not reduced like one.
        same_digits = re.findall(r"\d+|-", gold) == re.findall(r"\d+|-", answer)
        return same_digits and bool(re.search("/|frac", gold + answer))
    if gold.count(":") > 1 or answer.count(":") > 1:
        return gold.count(":") == answer.count(":") and _same_order(gold.split(":"), answer.split(":"))
    return _same_quantity(gold, answer)


class _ClockTime(NamedTuple):
    minutes: int
    """The minutes since midnight."""
    written_minutes: int
    """The minutes since midnight as written, ignoring a.m. and p.m."""
    has_am_pm: bool


def _clock_time(text: str) -> _ClockTime | None:
    match = re.fullmatch(r"([01]?\d|2[0-3])(?::([0-5]\d)|(?=[ap]\.?m))(?:([ap])\.?m\.?)?", _compact(text).lower())
    if not match:
        return None
    written_hour = int(match[1])
    minute = int(match[2] or 0)
    half_of_day = match[3]
    if half_of_day == "a":
        hour = written_hour % 12
    elif half_of_day == "p":
        hour = written_hour % 12 + 12
    else:
        hour = written_hour
    return _ClockTime(60 * hour + minute, 60 * written_hour + minute, bool(half_of_day))


def _same_quantity(gold_text: str, answer_text: str) -> bool:
    """Whether two values with units are equal. A unit may be left out, but two units must agree."""
    gold = quantity(gold_text)
    answer = quantity(answer_text)
    if gold.nouns and answer.nouns and not gold.nouns & answer.nouns:
        return False
    for first, second in permutations((gold, answer)):
        if first.dimensions and not second.dimensions and second.nouns - {"unit"}:  # A unit against a noun.
            return False
    scale = answer.multiplier / gold.multiplier
    if gold.dimensions and answer.dimensions:
        scale *= answer.size / gold.size
        return gold.dimensions == answer.dimensions and _same_number(gold.value, answer.value, scale)
    if gold.dimensions == _PERCENT and _same_number(gold.value, answer.value, scale * 100):
        return True
    if answer.dimensions == _PERCENT:
        if _same_number(gold.value, answer.value, scale / 100):
            return True
        gold_number = plain_number(gold.value)
        if gold_number and abs(gold_number) < 1:  # A gold of 35 may be a percentage; 0.35 is a proportion.
            return False
    return _same_number(gold.value, answer.value, scale)


def _same_number(gold: str, answer: str, scale: Fraction) -> bool:
    """Whether a gold maths answer equals the model's answer times `scale`, within a long decimal's rounding."""
    tolerance = max(_rounding_tolerance(gold), _rounding_tolerance(answer) * scale)
    gold_number = plain_number(gold)
    number = plain_number(answer)
    if gold_number is not None and number is not None:
        return abs(gold_number - number * scale) <= tolerance
    if _is_word(gold) or _is_word(answer):  # As algebra, "east" would equal "seat".
        return _compact(gold).strip("()").casefold() == _compact(answer).strip("()").casefold()
    if re.search(r"\d\}?_|\d \d", f"{gold},{answer}"):  # math-verify drops a number's base, and adds "1 2" up.
        return False
    has_euler = _EULER.search(gold) and _EULER.search(answer)  # Then "2e-1" is not 0.2.
    if not has_euler:
        if gold_number is not None:
            gold = _latex_fraction(gold_number)
        if number is not None:
            answer = _latex_fraction(number)
    return bool(_algebra().same_expression(gold, answer, scale, tolerance))


def _is_word(text: str) -> bool:
    """Whether a maths answer is words or a multiple-choice letter, as opposed to a formula."""
    return bool(re.fullmatch(r"\\text\{[^{}]*\}|[A-Za-z ]{4,}|[一-鿿]+|\(?[A-E]\)?", text))


def _latex_fraction(number: Fraction) -> str:
    return rf"\frac{{{number.numerator}}}{{{number.denominator}}}"


def _rounding_tolerance(text: str) -> Fraction:
    """Returns half the last place of a decimal with at least six places and five significant digits, or else 0."""
    match = re.fullmatch(r"-?(\d*)\.(\d{5,}[1-9])0*", text)
    if not match:
        return Fraction(0)
    whole, decimals = match.groups()
    significant_digits = len((whole + decimals).lstrip("0"))
    if significant_digits < 5:
        return Fraction(0)
    return Fraction(1, 2 * 10 ** len(decimals))
