"""Find the final answer in a reply. The gold plays no part, so listing many candidates earns nothing."""

import re
from itertools import pairwise

from surefoot.rewards.maths.notation import UNIT_WORD, narrow

_WINDOW = 2000  # How much prose is searched for a value.
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_OR = r"(?:\bor\b|或者?是?)(?: (?:maybe|perhaps|possibly))?"
_JOINS_BOXES = re.compile(rf"\b(?:and|maybe|perhaps)\b|{_OR}|[和与及]|^(?:\\[a-z]+|\w+\W*=|\W)*$", re.I)
_MOVES_ON = re.compile(
    r"\b(?:but|wait|actually|final\w*|correct\w*|instead|so|thus|hence|therefore)\b|但|最终|所以|因此|不对", re.I
)
_STATEMENT = re.compile(
    r"(?:(?P<firm>final answer(?: is)?|answer (?:is|should be)|答案应?该?[是为]|最终答案)|answer\**:|答案?:)[\s:]*",
    re.I,
)
_HASHES = re.compile(r"^(?:.* )?#### *(?=\$?-?[\d.])(?!\d+\. \w)(.*)$", re.M)  # Not a Markdown heading.
_ATOM = (
    r"(?:-?\\?[$€£¥]?-?(?:\d{1,3}(?:(?:,|\{,\})\d{3}(?!\d))+|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?: \d+/\d+)?"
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
_PROSE = re.compile(r"(?<![\\A-Za-z{])(?!or\b|and\b|sqrt|pi\b|sin|cos|tan|log|ln)[A-Za-z]{2,}\b|[一-鿿]|\n")


def final_answer(reply: str) -> str:
    """The answer as the reply wrote it, or an empty string."""
    text = reply.rpartition("</think>")[2]
    if "<think>" in text:
        return ""
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    marked = marked_answer(text)
    return _unmarked_answer(narrow(text).replace("**", "").strip()) if marked is None else marked


def marked_answer(text: str) -> str | None:
    """What is boxed, or follows `####`. None if there is neither."""
    starts = list(_BOX.finditer(text))[-50:]
    if not starts:
        lines = _HASHES.findall(narrow(text[-_WINDOW:])) if "####" in text else []
        return lines[-1] if lines else None
    answer, end = _box(text, starts[-1].end(), len(text))
    after = narrow(text[end : end + _WINDOW]).replace("**", "")
    if revised := re.search(r"(?:final answer(?: is)?|最终答案[是为]?)[\s:]*(?=-?\d|\$|\\\()", after, re.I):
        return _unmarked_answer(after[revised.start() :])
    if re.match(r"\$? ?\\?%", after) and re.fullmatch(r"[1-9][\d.]*", answer):
        answer += "%"
    if other := re.match(rf"(?:\$|\\\))?,? ?{_OR} ?\$?(-?\d+(?:[./]\d+)?)\$?(?:[.,](?!\d)|$)", after):
        answer += f", {other[1]}"
    for start, following in reversed(list(pairwise(starts))):
        earlier, end = _box(text, start.end(), following.start())
        gap = narrow(text[end : following.start()])
        if not (answer and earlier) or len(gap) > 60 or _MOVES_ON.search(gap) or not _JOINS_BOXES.search(gap):
            break
        answer = f"{earlier}, {answer}"  # Boxes side by side are one answer: several roots, or a hedge.
    return answer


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
    sentence = re.split(r"\.\s|\n", stated)[0] if statements else stated
    # A bare "Answer:" often opens the working instead of closing it.
    settled = bool(statements) and (bool(statements[-1]["firm"]) or "=" not in stated[len(sentence) :])
    if settled or not statements:
        if not _PROSE.search(sentence) or re.fullmatch(r"[A-Za-z]+\.?|[一-鿿]+\.?", sentence.strip()):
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
    end = 0
    for match in _VALUE.finditer(text):
        if values and _JOINS_VALUES.fullmatch(text, end, match.start()):
            values[-1] = (values[-1][0], f"{values[-1][1]}, {match[0]}")
        else:
            values.append((match.start(), match[0]))
        end = match.end()
    return values
