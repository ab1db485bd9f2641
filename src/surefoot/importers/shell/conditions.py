"""Decides the shell's tests. The answer is None where it depends on a file or on what a program prints."""

import operator
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from surefoot.importers.shell.unknown import in_empty_environment, is_known

_NUMBER_TESTS = {
    "-eq": operator.eq,
    "-ne": operator.ne,
    "-lt": operator.lt,
    "-le": operator.le,
    "-gt": operator.gt,
    "-ge": operator.ge,
}
_CONNECTIVES = ((("||", "-o"), True), (("&&", "-a"), False))
"""The shell's connectives, loosest first, each with the answer of one side that decides the whole."""


def decide(words: Sequence[str], is_here: Callable[[str], object]) -> bool | None:
    """Evaluates a shell `[ ... ]` test, or returns None if it cannot be decided, as for a file that is missing here."""
    for connectives, decisive in _CONNECTIVES:
        position = _find_outside_parentheses(words, connectives)
        if position:
            answers = (decide(words[:position], is_here), decide(words[position + 1 :], is_here))
            if decisive in answers:
                return decisive
            if None in answers:
                return None
            return not decisive
    match [in_empty_environment(word) for word in words]:
        case []:
            return False
        case [text] | ["-n", text]:
            return text != ""
        case ["-z", text]:
            return text == ""
        case ["-f" | "-e" | "-r", name] if is_here(name):
            return True
        case ["!", *rest]:
            return negate(decide(rest, is_here))
        case ["(", *inner, ")"]:
            return decide(inner, is_here)
        case [left, comparison, right] if is_known(left + right):
            return _compare(left, comparison, right)
    return None


def negate(answer: bool | None) -> bool | None:
    if answer is None:
        return None
    return not answer


def _find_outside_parentheses(words: Sequence[str], wanted: Sequence[str]) -> int | None:
    depth = 0
    for position, word in enumerate(words):
        if word == "(":
            depth += 1
        elif word == ")":
            depth -= 1
        elif word in wanted and not depth:
            return position
    return None


def _compare(left: str, comparison: str, right: str) -> bool | None:
    if comparison in ("=", "==", "!="):
        is_equal = left == right or fnmatchcase(left, right)
        return is_equal != (comparison == "!=")
    if comparison not in _NUMBER_TESTS:
        return None
    try:
        return bool(_NUMBER_TESTS[comparison](int(left), int(right)))
    except ValueError:
        return False  # The shell reports an error, and the test fails.
