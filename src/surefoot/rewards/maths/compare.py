"""Decide whether two tidied answers are the same. Lists are taken apart here, so that algebra sees single values."""

import re
from fractions import Fraction
from itertools import permutations
from types import ModuleType

from surefoot.rewards.maths.notation import bracketed, plain_number, quantity, split

_REGION = re.compile(r"[<>]|\\(?:le|ge|ne|cup|setminus)(?![a-z])|\\mathbb ?\{?R")
_NAME = re.compile(r"(?:\\?[A-Za-z]+|\\text\{[^{}]*\}|\\angle \w+)(?:_\w|_\{[^{}]*\})?'*(?:\([\w, ]*\))?")
_EQUALS = r"=|\\in(?![a-z])"
_PERCENT = frozenset({("percent", 1)})


def same_answer(gold: str, answer: str) -> bool:
    if not answer or len(answer) > 2 * len(gold) + 1000:
        return False
    if _squash(gold) == _squash(answer):
        return True
    golds, answers = _items(gold), _items(answer)
    if _REGION.search(gold) or _REGION.search(answer):
        return bool(_algebra().same_region(tuple(golds), tuple(answers)))
    point, other = _point(golds), _point(answers)
    # Against "x=2, y=5" or "(2,5,1)", a bare list has only its order to go by. "(2,5)" alone may be an interval.
    ordered = len(golds) == 1 and (other or len(split(answer, ",")) > 2) and len(_coordinates(golds)) > 1
    if ordered or (point and not other):
        return _same_order(_coordinates(golds), _coordinates(answers))
    if len(set(golds)) < len(golds):  # The gold counts repeated roots.
        counts = [sum(_same_item(one, given) for given in answers) for one in golds]
        return len(golds) == len(answers) and counts == [golds.count(one) for one in golds]
    return all(any(_same_item(one, given) for one in golds) for given in answers) and all(
        len(golds) == 1 == len(answers) or any(_same_item(one, given) for given in answers) for one in golds
    )


def _algebra() -> ModuleType:
    from surefoot.rewards.maths import algebra  # Takes a second, which plain numbers never pay.

    return algebra


def _squash(text: str) -> str:
    text = re.sub(r"\\text\{([^{}]*)\}", r"\1", text)
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"_\{(\d+)\}", r"_\1", text))


def _items(text: str) -> list[str]:
    """The members of a list or set, with `\\pm` expanded and "k=3,4" read as "k=3", "k=4"."""
    items, name = [], ""
    for part in split(text, ","):
        *left, value = split(part, _EQUALS)
        inner, names = bracketed(value), bracketed(left[0]) if left else None
        if left:
            name = re.sub(r"^x_\{?\d\}?=", "x=", "=".join(left) + "=")  # Numbered roots come in any order.
        if inner and names and len(inner[1]) == len(names[1]) and inner[0] == "()" and len(split(text, ",")) == 1:
            return [f"{one}={entry}" for one, entry in zip(names[1], inner[1], strict=True)]
        if builder := re.fullmatch(r"\\\{ ?[a-z](?: ?\\in ?\\mathbb\{R\})? ?(?:\||:|\\mid)(.*)\\\}", value):
            items += _items(builder[1].strip())
            continue
        for member in inner[1] if inner and inner[0] == "{}" and inner[1] else [value]:
            item = (name if left or not _REGION.search(member) else "") + member
            signed = re.search(r"\\(?:pm|mp)(?![a-z])", item)
            for plus, minus in ("+-", "-+") if signed else ("+-",):
                items.append(re.sub(r"\\pm(?![a-z]) ?", plus, re.sub(r"\\mp(?![a-z]) ?", minus, item)))
    return items


def _point(items: list[str]) -> list[str]:
    """The items, if they give values to several different variables."""
    names = [[side for side in split(item, "=")[:-1] if _NAME.fullmatch(side)] for item in items]
    return items if all(names) and len({name[0] for name in names}) == len(items) > 1 else []


def _coordinates(items: list[str]) -> list[str]:
    inner = bracketed(split(items[0], "=")[-1]) if len(items) == 1 else None
    return inner[1] if inner and inner[0] == "()" else items


def _same_order(golds: list[str], answers: list[str]) -> bool:
    return len(golds) == len(answers) and all(map(same_answer, golds, answers))


def _same_item(gold: str, answer: str) -> bool:
    (*gold_left, gold_value), (*left, value) = split(gold, "="), split(answer, "=")
    if len({plain_number(side) for side in [*left, value]} - {None}) > 1:  # "x=5=6" is a hedge.
        return False
    if gold_left and left:
        if len({re.sub(r"^f\(x\)$", "y", _squash(sides[0])) for sides in (gold_left, left)}) == 1:
            return _same_value(gold_value, value)
        return not (bracketed(gold_value) or bracketed(value)) and bool(_algebra().same_region((gold,), (answer,)))
    if gold_left and not (_NAME.fullmatch(gold_left[0]) or bracketed(gold_left[0])):
        return False
    # "a+b=7" and "3+4=7" state a value, but "2x-y=0" is a line.
    has_terms = left and re.search(r"(?<![\\a-z])[a-z](?![a-z])", left[0]) and re.search(r".[-+]", left[0])
    if has_terms and len(left) == 1 and (value == "0" or re.search(r"(?<![_{\d])\d ?[a-z]", left[0])):
        return False
    return _same_value(gold_value, value)


def _same_value(gold: str, answer: str) -> bool:
    if _squash(gold) == _squash(answer):
        return bool(gold)
    gold_list, answer_list = bracketed(gold), bracketed(answer)
    if gold_list and answer_list:
        if gold_list[0] == answer_list[0] == "{}":
            return bool(gold_list[1] and answer_list[1]) and same_answer(gold, answer)
        return gold_list[0] == answer_list[0] and _same_order(gold_list[1], answer_list[1])
    if (gold_list or answer_list) and not all("matrix" in side for side in (gold, answer)):
        return False
    if choice := re.fullmatch(r"\(([A-E])\) ?([^()]+)|([A-E])[.):] ([^()]+)", answer):
        letter, rest = (part for part in choice.groups() if part)
        return _same_value(gold, letter if re.fullmatch(r"\(?[A-E]\)?", gold) else rest)
    gold_time, time = _clock(gold), _clock(answer)
    if gold_time and time:
        return gold_time[0] == time[0] or (gold_time[1] == time[1] and gold_time[2] != time[2])
    if gold_time or time:  # "1:20" may be a ratio, but is then not reduced like one.
        return re.findall(r"\d+|-", gold) == re.findall(r"\d+|-", answer) and bool(re.search("/|frac", gold + answer))
    if gold.count(":") > 1 or answer.count(":") > 1:
        return gold.count(":") == answer.count(":") and _same_order(gold.split(":"), answer.split(":"))
    return _same_quantity(gold, answer)


def _clock(text: str) -> tuple[int, int, bool] | None:
    """Minutes since midnight, the hour and minutes as written, and whether a.m. or p.m. was given."""
    match = re.fullmatch(r"([01]?\d|2[0-3])(?::([0-5]\d)|(?=[ap]\.?m))(?:([ap])\.?m\.?)?", _squash(text).lower())
    if not match:
        return None
    hour = int(match[1]) % 12 + 12 * (match[3] == "p") if match[3] else int(match[1])
    return 60 * hour + int(match[2] or 0), 60 * int(match[1]) + int(match[2] or 0), bool(match[3])


def _same_quantity(gold_text: str, answer_text: str) -> bool:
    """A unit may be left out, but two units must agree."""
    gold, answer = quantity(gold_text), quantity(answer_text)
    if gold.nouns and answer.nouns and not gold.nouns & answer.nouns:
        return False
    if any(one.dimensions and not two.dimensions and two.nouns - {"unit"} for one, two in permutations((gold, answer))):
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
        if (
            0 < abs(plain_number(gold.value) or Fraction(1)) < 1
        ):  # A gold of 35 may be a percentage; 0.35 is a proportion.
            return False
    return _same_number(gold.value, answer.value, scale)


def _same_number(gold: str, answer: str, scale: Fraction) -> bool:
    """Whether gold = answer * scale."""
    tolerance = max(_rounding(gold), _rounding(answer) * scale)
    gold_number, number = plain_number(gold), plain_number(answer)
    if gold_number is not None and number is not None:
        return abs(gold_number - number * scale) <= tolerance
    words = [_squash(side).strip("()").casefold() for side in (gold, answer)]
    if any(re.fullmatch(r"\\text\{[^{}]*\}|[A-Za-z ]{4,}|[一-鿿]+|\(?[A-E]\)?", side) for side in (gold, answer)):
        return words[0] == words[1]  # As algebra, "east" would equal "seat".
    if re.search(r"\d\}?_|\d \d", f"{gold},{answer}"):  # math-verify drops a number's base, and adds "1 2" up.
        return False
    has_euler = all(re.search(r"(?<![a-z\\])e(?![a-z])", side) for side in (gold, answer))  # Then "2e-1" is not 0.2.
    gold, answer = (
        side if value is None or has_euler else rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
        for side, value in ((gold, gold_number), (answer, number))
    )
    return bool(_algebra().same_expression(gold, answer, scale, tolerance))


def _rounding(text: str) -> Fraction:
    """A decimal given to six places and five significant digits may stand for any value that rounds to it."""
    match = re.fullmatch(r"-?(\d*)\.(\d{5,}[1-9])0*", text)
    precise = match and len((match[1] + match[2]).lstrip("0")) >= 5
    return Fraction(1, 2 * 10 ** len(match[2])) if match and precise else Fraction(0)
