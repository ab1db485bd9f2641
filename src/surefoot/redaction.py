"""Hides keys, tokens and passwords in whatever leaves the process: stored settings, trackers and messages."""

import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "<hidden>"
SHORTEST_KNOWN = 8
"""The shortest secret that is also hidden where nothing names it. A shorter one may be an ordinary word."""
_USERS_TEXT = (
    "prompt",
    "system",
    "template",
    "chat_template_kwargs",
    "columns",
    "add_tokens",
    "stop",
    "pattern",
    "model_config",
)
"""These settings hold words for a model, so they are kept as they are."""
_SECRET_NAME = re.compile(
    r"(^|_)(api_?keys?|(access|private|secret|auth|license|subscription)_key|secrets?|passw(or)?d|pass(phrase)?|pwd"
    r"|credentials?|auth(orization)?|bearer|cookie|signature|sig)$"
)
_VOCABULARY = r"(^|_)(eos|bos|eot|pad|sep|unk|mask|end|start|stop|special|image|video|think|per|by|max|new)_token$"
_VALUE = r"""(?:(?:Bearer|Basic|Token)\s+)?("[^"\n]*"|'[^'\n]*'|[^\s"'&]+)"""
_NAMED_VALUES = (
    re.compile(r"(?<![\w-])--?([A-Za-z][\w.-]*)[ \t]+(?=(?!-)" + _VALUE + ")"),
    re.compile(r"""(?<![\w.])([A-Za-z][\w.-]{0,80})(?:=|["']:[ \t]*|:[ \t]+)(?=""" + _VALUE + ")"),
)
_SHAPES = re.compile(
    r"://[^/\s:@]*:([^/\s]+)@|://([^/\s:@]{16,})@|\bBearer\s+([\w.~+/=-]+)"
    r"|(?<![\w/-])((?:sk|gsk|xai|hf|ghp|gho|github_pat|glpat)[-_](?=[\w-]*[A-Z0-9])[\w-]{16,})"
)
_known: set[str] = set()
"""The secrets that settings have held. A library's error may quote one with no name beside it."""


def hide_secrets(value: Any, name: str = "") -> Any:
    """Returns text, or settings as plain data, with `HIDDEN` in place of each secret. `name` is the value's own."""
    if isinstance(value, Mapping):
        return {key: item if key in _USERS_TEXT else hide_secrets(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):  # It may be the words of a command.
        flags = [word if str(word).startswith("-") and "=" not in str(word) else name for word in ["", *value]]
        return [hide_secrets(item, str(flag)) for item, flag in zip(value, flags, strict=False)]
    if type(value) in (str, int) and _is_secret(name, str(value)):
        return _hidden(str(value))
    if isinstance(value, str):
        return _hide_in_text(value)
    return value


def hide_in_message(text: str) -> str:
    """Redacts keys and passwords in a log or error message, including any value that was a secret in the settings."""
    text = _hide_in_text(text)
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def _is_secret(name: str, value: str) -> bool:
    words = re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).lower().strip("_")
    if not value or value.startswith(("<", "$")) or value.lower() in ("true", "false", "none", "null"):
        return False
    if _SECRET_NAME.search(words):
        return words not in ("pwd", "pass") or not re.fullmatch(r"/.*|[\d.]{1,3}", value)
    if re.search(r"(^|_)token$", words):
        return not re.search(_VOCABULARY, words) and not value.startswith("[")
    # Most other keys name a column.
    return bool(re.search(r"(^|_)key$", words)) and not re.fullmatch(r"[A-Za-z_. ]{1,20}\d?|/.*", value)


def _hidden(secret: str) -> str:
    if len(secret) >= SHORTEST_KNOWN:
        _known.add(secret)
    return HIDDEN


def _hide_in_text(text: str) -> str:
    spans = [match.span(match.lastindex or 0) for match in _SHAPES.finditer(text)]
    for pattern in _NAMED_VALUES:
        for match in pattern.finditer(text):
            start, end = match.span(2)
            is_quoted = text[start] in "\"'"
            if _is_secret(match[1], text[start + is_quoted : end - is_quoted]):
                spans.append((start + is_quoted, end - is_quoted))
    pieces = []
    position = 0
    for start, end in sorted(spans):
        if start >= position:
            pieces += [text[position:start], _hidden(text[start:end])]
        position = max(position, end)
    text = "".join([*pieces, text[position:]])
    for variable, secret in os.environ.items():  # A shell may have put one anywhere in a command.
        if len(secret) >= SHORTEST_KNOWN and secret in text and _is_secret(variable, secret):
            text = text.replace(secret, HIDDEN)
    return text
