"""Reads the option that a reply picks in a multiple-choice question."""

import re
from typing import NamedTuple

from surefoot.rewards.maths.extract import answer_element, marked_answer
from surefoot.rewards.maths.notation import to_half_width

_WINDOW = 2000
_STATEMENT = re.compile(
    r"(?:(?:answer|(?:correct|best|right) (?:option|choice))(?: is| should be|:)|答案应?该?[是为:]|故选)[\s:]*", re.I
)
_VERDICT = re.compile(
    r"(?:^|[.,] |\b(?:so|thus|hence|therefore) )(?:option |choice )?\(?((?-i:[A-J]))\)? is "
    r"(?:correct|right|the (?:correct |right |best )?(?:answer|option|choice))",
    re.I | re.M,
)
_LABEL = re.compile(
    r"(?:[Oo]ption|[Cc]hoice|选项)? ?(?:[(\[]?(?P<closed>[A-Ja-j])[)\]][.:]?"
    r"|(?P<open>[A-J])(?P<mark>[.:,]| -(?= [A-Za-z]{2})| (?=\(|because|since)|(?=[一-鿿])|$))(?P<text>.*)"
)
_IS_DISMISSED = r"(?!\)? (?:is|are|was|does|would|fails|can))"


class Choice(NamedTuple):
    letter: str
    """The option's letter in upper case, or empty if several options are named."""
    text: str


def read_choice(text: str) -> Choice | None:
    """Returns the multiple-choice option that the text begins with, as in `C) plum`, or None if there is none."""
    first, *later = _undecorated(text).strip().split("\n")
    label = _LABEL.fullmatch(first.strip())
    if not label or re.match(r"[\^_]| ?[-+*/=(]\W*\w\W*$", label["text"]):  # Such as "(a) + b".
        return None
    following = next((line.strip() for line in later if line.strip()), "")
    if _names_another(label, following):
        return Choice("", "")
    return Choice((label["closed"] or label["open"]).upper(), label["text"].strip().rstrip("."))


def final_choice(reply: str) -> Choice | None:
    """Returns the multiple-choice option that a reply boxes, or else states last, or else has on its last line."""
    reply = answer_element(reply)
    marked = marked_answer(reply)
    if marked is not None:
        return read_choice(marked)
    tail = _undecorated(reply[-_WINDOW:])
    statements = list(_STATEMENT.finditer(tail))
    if statements:
        return read_choice(tail[statements[-1].end() :])
    verdicts = set(_VERDICT.findall(tail))
    if len(verdicts) == 1:
        return Choice(verdicts.pop(), "")
    labelled = [line for line in tail.strip().split("\n") if _LABEL.fullmatch(line.strip())]
    if len(labelled) == 1 and labelled[0] in (tail.strip().split("\n")[0], tail.strip().split("\n")[-1]):
        return read_choice(labelled[0])
    return None


def _undecorated(text: str) -> str:
    text = re.sub(r"\\(?:text(?:bf|rm|it)?|math(?:rm|bf))\{([^{}]*)\}", r"\1", to_half_width(text[:_WINDOW]))
    return re.sub(r" +", " ", re.sub(r"\\[ ,;]|\\q?quad|~", " ", re.sub(r"\*\*|[$`]|\\[()]", "", text)))


def _names_another(label: re.Match[str], following_line: str) -> bool:
    """Whether a multiple-choice answer hedges, by offering a second option beside the first."""
    letter = label["closed"] or label["open"]
    letters = "A-J"
    if letter.islower():
        letters = "a-j"
    other = rf"(?!{letter})[{letters}]{_IS_DISMISSED}"
    patterns = [
        rf"(?<![\w(])\(?{other}\)",
        rf"(?:\b(?:or|maybe|perhaps) |或者?|^ ?/ ?)(?:option )?{other}(?![A-Za-z']| [a-z])",
    ]
    if label["mark"] in (",", "") or not label["text"].strip(" ,").removeprefix("and").strip(" .")[1:]:
        patterns.append(rf"^[ ,]*(?:and |和)?{other}(?![A-Za-z']| [a-z])")
    if label["mark"] in (".", ":"):
        patterns.append(rf"\S {other}{re.escape(label['mark'])} ?\S")
    sentence = re.split(r"(?<=[a-z\d])\. (?=[A-Z][a-z ])", label["text"])[0]
    return bool(re.search("|".join(patterns), sentence) or re.match(rf"\(?{other}[.):] ?\S{{1,30}}$", following_line))
