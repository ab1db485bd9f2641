"""Marks, inside a word, the parts whose value only a shell could tell. The marks are Unicode's non-characters."""

import re

_COMPUTED = "\ufdd0"
_UNSET = "\ufdd1"
_UNSET_VARIABLE = re.compile(rf"{_UNSET}\$\{{(\w+)\}}")


def computed(source: str) -> str:
    """Returns a one-word placeholder for a shell expression whose value is unknown, such as a command's output."""
    return _COMPUTED + re.sub(r"\s+", "\xa0", source)


def unset(name: str) -> str:
    """Returns a placeholder for a variable that a shell script expects from its environment."""
    return f"{_UNSET}${{{name}}}"


def is_known(text: str) -> bool:
    return _COMPUTED not in text and _UNSET not in text


def unset_names(text: str) -> list[str]:
    return _UNSET_VARIABLE.findall(text)


def in_empty_environment(text: str) -> str:
    """Removes the placeholders of unset variables from a shell word, as conditions and defaults see them as empty."""
    return _UNSET_VARIABLE.sub("", text)


def as_written(text: str) -> str:
    return text.replace(_COMPUTED, "").replace(_UNSET, "").replace("\xa0", " ")
