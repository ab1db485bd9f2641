"""Find the final answer in a reply. The gold plays no part, so listing many candidates earns nothing."""

import re
from itertools import pairwise
from typing import NamedTuple

from surefoot.rewards.maths.notation import to_half_width
from surefoot.rewards.maths.units import UNIT_WORD

_WINDOW = 2000  # How much prose is searched for a value.
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_OR = r"(?:\bor\b|或者?是?|也可能[是为]|还是)(?: (?:maybe|perhaps|possibly|(?:it )?(?:may|might|could) be))?"
_JOINS_BOXES = re.compile(rf"^[^.]*(?:\band\b|[和与及])|\b(?:maybe|perhaps)\b|{_OR}|^(?:\\[a-z]+|\w+\W*=|\W)*$", re.I)
_REVISION = re.compile(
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
_INTRODUCTORY_PHRASE = re.compile(r"(?:^|[.\n] ?|, )(?:after|at|by|during|for|in|on|with) (?:[a-z]+ )?$", re.I)
_CONTEXT = re.compile(
    r"(?!.*\b(?:so|and|or|but|then|which|is|are|equals?|gets?|gives?|leav\w+|total)\b)"
    r"(?: [a-z]+){0,8} (?:after|for|from|in|of|per|to [a-z]+)(?: the| last){0,2} "
)
_SUMS = re.compile(r"(?=.*=)(?:[^A-Za-z\\]|(?<=\d )x(?= \d)|\band\b)+")
_PROSE = re.compile(r"(?<![\\A-Za-z{])(?!(?:or|and|sqrt|pi|sin|cos|tan|log|ln)\b)[A-Za-z]{2,}\b|[一-鿿]|\n")


class _Value(NamedTuple):
    """A number or formula in prose."""

    start: int
    text: str


def final_answer(text: str) -> str:
    """Extracts the final answer from a maths reply, as written, or returns "". `text` must not hold the reasoning."""
    text = answer_element(text)
    marked = marked_answer(text)
    if marked is not None:
        return marked
    return _unmarked_answer(_strip_decoration(text).strip())


def answer_element(text: str) -> str:
    """Returns what is in the last `<answer>` element, or all of the text if it has none."""
    if "<answer>" in text:
        return text.rpartition("<answer>")[2].partition("</answer>")[0]
    return text


def marked_answer(text: str) -> str | None:
    """Returns the answer that is boxed or follows `####`, or None if there is neither."""
    starts = list(_BOX.finditer(text))[-50:]
    if not starts:
        return _answer_after_hashes(text)
    answer, end = _read_box(text, starts[-1].end(), len(text))
    after = _strip_decoration(text[end : end + _WINDOW])
    revised = re.search(r"(?:final answer(?: is)?|最终答案[是为]?)[\s:]*(?=-?\d|\$|\\\()", after, re.I)
    if revised:
        return _unmarked_answer(after[revised.start() :])
    if re.match(r"\$? ?\\?%", after) and re.fullmatch(r"[1-9][\d.]*", answer):
        answer += "%"
    alternative = re.match(rf"(?:\$|\\\))?,? ?{_OR} ?\$?(-?\d+(?:[./]\d+)?)\$?(?:[.,](?!\d)|$)", after)
    if alternative:
        answer += f", {alternative[1]}"
    listed = [_with_variable(text, starts[-1].start(), answer)]
    for start, following in reversed(list(pairwise(starts))):
        earlier, end = _read_box(text, start.end(), following.start())
        gap = to_half_width(text[end : following.start()])
        if not (answer and earlier) or len(gap) > 60 or _REVISION.search(gap) or not _JOINS_BOXES.search(gap):
            break
        listed.insert(0, _with_variable(text, start.start(), earlier))
    if len(listed) > 1:  # Boxes side by side are several roots, or a hedge.
        return ", ".join(listed)
    return answer


def _answer_after_hashes(text: str) -> str | None:
    if "####" not in text:
        return None
    answers = _HASHES.findall(to_half_width(text[-_WINDOW:]).replace("**", ""))
    if not answers:
        return None
    return answers[-1]


def _strip_decoration(prose: str) -> str:
    """Removes emphasis, emoji and GSM8K's <<sums>>. An exclamation mark that ends a line becomes a full stop."""
    prose = re.sub(r"(?<!\S)\*([^*\s]{1,40})\*", r"\1", to_half_width(prose).replace("**", "").replace("`", ""))
    prose = re.sub(r"<<[^<>]{1,80}>>|[\u2700-\u27bf\U0001f300-\U0001faff]", "", prose)
    return re.sub(r"!$", ".", prose, flags=re.M)


def _with_variable(text: str, start: int, value: str) -> str:
    """Returns a value found in a maths reply as "x=value" if a variable and "=" stand just before it, at `start`."""
    name = re.search(r"(?:^|[$(]|[,a-z] )([a-z]) ?= ?$", text[max(0, start - 8) : start])
    if name:
        return f"{name[1]}={value}"
    return value


def _read_box(text: str, start: int, stop: int) -> tuple[str, int]:
    """Returns the contents of a LaTeX `\\boxed{}` and where it ends. A box that never closes is empty."""
    if not text.startswith("{", start):
        bare = re.match(r"[^\s$]*", text[start:stop])
        if not bare:
            return "", stop
        return bare[0], start + bare.end()
    depth = 0
    for brace in re.compile(r"\\.|[{}]").finditer(text, start, stop):
        if brace[0] == "{":
            depth += 1
        elif brace[0] == "}":
            depth -= 1
        if depth == 0:
            return text[start + 1 : brace.start()].strip(), brace.end()
    return "", stop


def _unmarked_answer(text: str) -> str:
    """Returns an unboxed maths reply's answer: the value after the last "the answer is", or else its last value."""
    statements = list(_STATEMENT.finditer(text))
    tail = text[-_WINDOW:]
    if statements:
        answer = _stated_answer(text, statements[-1])
        if answer is not None:
            return answer
    else:
        sentence = _range_as_hedge(_join_display_maths(tail))
        if _is_bare_answer(sentence):
            return sentence
    values = _find_values(tail)
    if not values:
        return ""
    last = values[-1]
    if tail[: last.start].endswith(("not ", "n't ", "不是")):
        return ""
    return last.text


def _stated_answer(text: str, statement: re.Match[str]) -> str | None:
    """Returns the maths answer in the sentence that a phrase like "the answer is" opens, or None if it gives none."""
    following = _join_display_maths(text[statement.end() :][:_WINDOW])
    sentence = re.split(r"\.\s|\n", following)[0]
    # A bare "Answer:" often opens the working instead of closing it.
    if not statement["firm"] and "=" in following[len(sentence) :]:
        return None
    sentence = _range_as_hedge(sentence)
    if _is_bare_answer(sentence):
        return sentence
    values = _find_values(sentence)
    if not values:
        return None
    lead_in = sentence[: values[0].start]
    if not re.fullmatch(r"(?:[a-z] ?= ?|about |approximately |约)?", lead_in):
        return None
    first_clause = re.split(r"[,(]|because|since", sentence)[0]
    if "=" in first_clause:
        return values[-1].text
    return values[0].text


def _join_display_maths(text: str) -> str:
    """Puts each LaTeX display formula in the text on one line."""
    return re.sub(r"(?:\\\[|\$\$).+?(?:\\\]|\$\$)", lambda formula: " ".join(formula[0].split()), text, flags=re.S)


def _range_as_hedge(sentence: str) -> str:
    """Rewrites a maths answer that starts with a range, "3 to 5", as "3 or 5", so that it counts as two guesses."""
    return re.sub(r"^([\d.]+) to (?=\d)", r"\1 or ", sentence)


def _is_bare_answer(sentence: str) -> bool:
    """Whether a sentence of a maths reply is only a formula or one word, and so can be taken whole as the answer."""
    is_formula = not _PROSE.search(sentence) and not _SUMS.fullmatch(sentence)
    return is_formula or bool(re.fullmatch(r"[A-Za-z]+(?:-[a-z]+)?\.?|[一-鿿]+\.?", sentence.strip()))


def _find_values(text: str) -> list[_Value]:
    """Returns each number or formula in a maths reply with its position. Neighbours such as "9 or 10" stay together."""
    values: list[_Value] = []
    previous_end = 0
    previous_is_result = False
    for match in _VALUE.finditer(text):
        value = match[0]
        # Of a sum only the result counts: its left side may be cut off, as in "25% of 200 = 50".
        if re.match(r"-?\$?[\d.](?!.*\$$)", value):
            value = value.rpartition("=")[2].strip()
        is_sum = value != match[0]
        is_result = is_sum or text.endswith(("=", "= "), 0, match.start())
        if previous_is_result and not is_result and _CONTEXT.fullmatch(text, previous_end, match.start()):
            previous_end = match.end()  # In "5+3 = 8 limbs after 15 days", the days are not the answer.
            continue
        if values and _continues_list(text, values[-1], previous_end, match.start(), is_sum):
            values[-1] = _Value(values[-1].start, f"{values[-1].text}, {value}")
        else:
            values.append(_Value(match.start(), value))
        previous_end = match.end()
        previous_is_result = is_result
    return values


def _continues_list(text: str, previous: _Value, gap_start: int, gap_end: int, is_sum: bool) -> bool:
    """Whether two neighbouring values in a maths reply form one list, judging by the words between them."""
    joiner = _JOINS_VALUES.fullmatch(text, gap_start, gap_end)
    if not joiner:
        return False
    if re.search(_OR, joiner[0]):
        return True
    if is_sum:  # "1+2=3, 3+4=7" lists nothing.
        return False
    if joiner[0] == ", " and ", " not in previous.text:  # Nor does "After 2 days, 7 are left".
        return not _INTRODUCTORY_PHRASE.search(text[max(0, previous.start - 30) : previous.start])
    return True
