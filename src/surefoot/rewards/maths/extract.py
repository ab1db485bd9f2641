"""Find the final answer in a reply. The gold plays no part, so listing many candidates earns nothing."""

import re
from itertools import pairwise

from surefoot.rewards.maths.notation import UNIT_WORD, narrow

_WINDOW = 2000  # How much prose is searched for a value.
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_OR = r"(?:\bor\b|或者?是?|也可能[是为]|还是)(?: (?:maybe|perhaps|possibly|(?:it )?(?:may|might|could) be))?"
_JOINS_BOXES = re.compile(rf"^[^.]*(?:\band\b|[和与及])|\b(?:maybe|perhaps)\b|{_OR}|^(?:\\[a-z]+|\w+\W*=|\W)*$", re.I)
_MOVES_ON = re.compile(
    r"\b(?:but|wait|actually|final\w*|correct\w*|instead|so|thus|hence|therefore|error|mistake|wrong)\b"
    r"|但|最终|所以|因此|不对|重新",
    re.I,
)
_STATEMENT = re.compile(
    r"(?:(?P<firm>final answer(?: is)?|answer (?:is|should be)|答案应?该?[是为]|最终答案|故选)"
    r"|answer:|答案?:)[\s:]*",
    re.I,
)
_HASHES = re.compile(r"^(?:.* )?#### *(?=\$?-?[\d.])(?!\d+\. \w)(.*)$", re.M)  # Not a Markdown heading.
_ATOM = (
    r"(?:-?\\?[$€£¥]?-?(?:\d{1,3}(?:(?:[, ]|\{,\})\d{3}(?!\d))+|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?: \d+/\d+)?"
    r"|-?\\(?:[dt]?frac|sqrt|pi)(?:\{(?:[^{}]|\{[^{}]*\})*\})*|[π√])"
)
_VALUE = re.compile(
    r"\$\$[^$]+\$\$|\\\[.+?\\\]|\\\(.+?\\\)"
    r"|(?<!\\)\$(?:\\[a-zA-Z]+\{[a-z ]+\}|\\[a-zA-Z]+\b|\\\$|(?![a-z]{3})[^$\n])++\$(?!\d)"  # Not two prices.
    rf"|(?<![A-Za-z\d])(?:{_ATOM}(?: ?[-+*/^×÷=] ?|:|\^\{{-?\d+\}})?)*{_ATOM}(?:\^\{{-?\d+\}}|!(?=\S))?"
    rf"(?: ?(?:[ap]\.?m\b|(?:{UNIT_WORD})(?:[ /]?(?:{UNIT_WORD}))*)(?:\^?[23²³](?!\d))?|[a-z]\b)?",
    re.S,
)
_JOINS_VALUES = re.compile(rf"(?: [a-z]+(?= or))?,? ?(?:,|and|和|{_OR}) ?(?:[a-z] ?= ?)?")
_OPENING = re.compile(r"(?:^|[.\n] ?|, )(?:after|at|by|during|for|in|on|with) (?:[a-z]+ )?$", re.I)
_CONTEXT = re.compile(
    r"(?!.*\b(?:so|and|or|but|then|which|is|are|equals?|gets?|gives?|leav\w+|total)\b)"
    r"(?: [a-z]+){0,8} (?:after|for|from|in|of|per|to [a-z]+)(?: the| last){0,2} "
)
_SUMS = re.compile(r"(?=.*=)(?:[^A-Za-z\\]|(?<=\d )x(?= \d)|\band\b)+")
_PROSE = re.compile(r"(?<![\\A-Za-z{])(?!(?:or|and|sqrt|pi|sin|cos|tan|log|ln)\b)[A-Za-z]{2,}\b|[一-鿿]|\n")


def final_answer(text: str) -> str:
    """The answer as a reply wrote it, or an empty string. `text` has no reasoning."""
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    marked = marked_answer(text)
    return _unmarked_answer(_undecorated(text).strip()) if marked is None else marked


def marked_answer(text: str) -> str | None:
    """What is boxed, or follows `####`. None if there is neither."""
    starts = list(_BOX.finditer(text))[-50:]
    if not starts:
        lines = _HASHES.findall(narrow(text[-_WINDOW:]).replace("**", "")) if "####" in text else []
        return lines[-1] if lines else None
    answer, end = _box(text, starts[-1].end(), len(text))
    after = _undecorated(text[end : end + _WINDOW])
    if revised := re.search(r"(?:final answer(?: is)?|最终答案[是为]?)[\s:]*(?=-?\d|\$|\\\()", after, re.I):
        return _unmarked_answer(after[revised.start() :])
    if re.match(r"\$? ?\\?%", after) and re.fullmatch(r"[1-9][\d.]*", answer):
        answer += "%"
    if other := re.match(rf"(?:\$|\\\))?,? ?{_OR} ?\$?(-?\d+(?:[./]\d+)?)\$?(?:[.,](?!\d)|$)", after):
        answer += f", {other[1]}"
    listed = [_named(text, starts[-1].start(), answer)]
    for start, following in reversed(list(pairwise(starts))):
        earlier, end = _box(text, start.end(), following.start())
        gap = narrow(text[end : following.start()])
        if not (answer and earlier) or len(gap) > 60 or _MOVES_ON.search(gap) or not _JOINS_BOXES.search(gap):
            break
        listed.insert(0, _named(text, start.start(), earlier))
    return ", ".join(listed) if len(listed) > 1 else answer  # Boxes side by side are several roots, or a hedge.


def _undecorated(prose: str) -> str:
    """Without emphasis, emoji or GSM8K's <<sums>>. An exclamation mark that ends a line is not a factorial."""
    prose = re.sub(r"(?<!\S)\*([^*\s]{1,40})\*", r"\1", narrow(prose).replace("**", "").replace("`", ""))
    prose = re.sub(r"<<[^<>]{1,80}>>|[\u2700-\u27bf\U0001f300-\U0001faff]", "", prose)
    return re.sub(r"!$", ".", prose, flags=re.M)


def _named(text: str, start: int, value: str) -> str:
    name = re.search(r"(?:^|[$(]|[,a-z] )([a-z]) ?= ?$", text[max(0, start - 8) : start])
    return f"{name[1]}={value}" if name else value


def _box(text: str, start: int, stop: int) -> tuple[str, int]:
    """A box's contents and where it ends. One that never closes is empty."""
    if not text.startswith("{", start):
        bare = re.match(r"[^\s$]*", text[start:stop])
        return (bare[0], start + bare.end()) if bare else ("", stop)
    depth = 0
    for brace in re.compile(r"\\.|[{}]").finditer(text, start, stop):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start + 1 : brace.start()].strip(), brace.end()
    return "", stop


def _unmarked_answer(text: str) -> str:
    """The value that follows the last "the answer is", or else the last value."""
    statements = list(_STATEMENT.finditer(text))
    stated = text[statements[-1].end() :][:_WINDOW] if statements else text[-_WINDOW:]
    stated = re.sub(r"(?:\\\[|\$\$).+?(?:\\\]|\$\$)", lambda shown: " ".join(shown[0].split()), stated, flags=re.S)
    sentence = re.split(r"\.\s|\n", stated)[0] if statements else stated
    # A bare "Answer:" often opens the working instead of closing it.
    settled = bool(statements) and (bool(statements[-1]["firm"]) or "=" not in stated[len(sentence) :])
    if settled or not statements:
        sentence = re.sub(r"^([\d.]+) to (?=\d)", r"\1 or ", sentence)  # A range is a hedge.
        formula = not _PROSE.search(sentence) and not _SUMS.fullmatch(sentence)
        if formula or re.fullmatch(r"[A-Za-z]+(?:-[a-z]+)?\.?|[一-鿿]+\.?", sentence.strip()):
            return sentence
        values = _values(sentence)
        if settled and values and re.fullmatch(r"(?:[a-z] ?= ?|about |approximately |约)?", sentence[: values[0][0]]):
            return values[-1 if "=" in re.split(r"[,(]|because|since", sentence)[0] else 0][1]
    tail = text[-_WINDOW:]
    start, value = (_values(tail) or [(0, "")])[-1]
    return "" if tail[:start].endswith(("not ", "n't ", "不是")) else value


def _values(text: str) -> list[tuple[int, str]]:
    """Each number or formula with its position. Neighbours such as "9 or 10" stay together."""
    values: list[tuple[int, str]] = []
    end, result = 0, False
    for match in _VALUE.finditer(text):
        # Of a sum only the result counts: its left side may be cut off, as in "25% of 200 = 50".
        value = match[0].rpartition("=")[2].strip() if re.match(r"-?\$?[\d.](?!.*\$$)", match[0]) else match[0]
        is_result = value != match[0] or text.endswith(("=", "= "), 0, match.start())
        if result and not is_result and _CONTEXT.fullmatch(text, end, match.start()):
            end = match.end()  # In "5+3 = 8 limbs after 15 days", the days are not the answer.
            continue
        joined = _JOINS_VALUES.fullmatch(text, end, match.start()) if values else None
        if joined and not re.search(_OR, joined[0]):
            start, before = values[-1]
            opening = joined[0] == ", " and ", " not in before and _OPENING.search(text[max(0, start - 30) : start])
            if opening or value != match[0]:  # "After 2 days, 7 are left" and "1+2=3, 3+4=7" list nothing.
                joined = None
        if joined:
            values[-1] = (values[-1][0], f"{values[-1][1]}, {value}")
        else:
            values.append((match.start(), value))
        end, result = match.end(), is_result
    return values
