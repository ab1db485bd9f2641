"""The grammar of one call of a tool, in the form that the chat template writes calls."""

import re
from collections.abc import Mapping
from os.path import commonprefix
from typing import Any

from surefoot.data.template import Template
from surefoot.data.template.discover import CALL, TAG, VALUE
from surefoot.data.template.keyed_calls import Delimiters, KeyedCalls
from surefoot.data.template.schemas import alternatives
from surefoot.rollout.server.lark import ANY_TEXT, Lark

_ARGUMENTS = re.compile(rf'\{{\s*"{next(iter(CALL.arguments))}"\s*:\s*"{VALUE}"\s*\}}')
_DEFINITIONS = ("$defs", "definitions")


def call_grammar(lark: Lark, template: Template, function: Mapping[str, Any], call_id: str) -> str:
    """Returns the expression for a call of this function. Raises ValueError if the template's form has none."""
    schema = {"type": "object"} | (function.get("parameters") or {"additionalProperties": False})
    parser = template.call_parser
    if isinstance(parser, KeyedCalls):
        head = lark.literal(parser.start + function["name"])
        arguments = (_keyed_arguments(lark, parser, option, schema) for option in alternatives(schema, schema))
        return f"{head} {lark.either(arguments)}"
    text = template.writer.calls_text(CALL._replace(name=function["name"], id=call_id)).strip()
    before, *after = _ARGUMENTS.split(text)
    if len(after) != 1:
        raise ValueError("the chat template does not write a call's arguments as JSON")
    return f"{lark.literal(before)} {lark.json(schema)} {lark.literal(after[0])}"


def _keyed_arguments(lark: Lark, parser: KeyedCalls, schema: Mapping[str, Any], root: Mapping[str, Any]) -> str:
    """Matches what follows a call's name: the keys in the schema's order, of which the optional ones may be missing."""
    properties = {key: {} for key in schema.get("required", ())} | schema.get("properties", {})
    following = ""  # Any key that may come next, with all that follows it.
    may_end = True
    for key in reversed(properties):
        values = []
        for option in alternatives(properties[key], root):
            value, kind, closing = _value(lark, parser, option, root)
            ends = [lark.literal(kind.end.removeprefix(closing))] * may_end
            if following:
                ends.append(f"{lark.literal(kind.before_next_key.removeprefix(closing))} {following}")
            values.append(f"{lark.literal(key + kind.after_key)} {value} {lark.either(ends)}")
        is_required = key in schema.get("required", ())
        if following and not is_required:
            values.append(following)
        following = lark.either(values)
        may_end = may_end and not is_required
    options = [lark.literal(parser.no_arguments.end)] * may_end
    if following:
        options.append(f"{lark.literal(parser.before_first_key)} {following}")
    return lark.either(options)


def _value(
    lark: Lark, parser: KeyedCalls, schema: Mapping[str, Any], root: Mapping[str, Any]
) -> tuple[str, Delimiters, str]:
    """Returns a value's expression, its delimiters, and the part of its closing delimiters that the expression has."""
    if schema.get("type", "string") != "string" or parser.escapes:
        return lark.json({**{key: root[key] for key in _DEFINITIONS if key in root}, **schema}), parser.others, ""
    kind = parser.strings
    if "enum" in schema:
        return lark.either(map(lark.literal, schema["enum"])), kind, ""
    closing = commonprefix([kind.before_next_key, kind.end])  # noqa: RUF071
    if tag := TAG.search(closing):
        closing = closing[: tag.end()]
    if "format" in schema or not closing.strip():
        raise ValueError("the chat template writes text without quotes, where a `format` cannot be enforced")
    patterns = [f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"]
    if "pattern" in schema:
        patterns.append(_anchored(schema["pattern"]))
    return lark.until(closing, *patterns), kind, closing


def _anchored(pattern: str) -> str:
    """Converts a JSON schema's pattern, which may match anywhere, to one for the whole text."""
    from llguidance import regex_to_lark

    before = "" if pattern.startswith("^") else ANY_TEXT
    after = "" if pattern.endswith("$") else ANY_TEXT
    return f"{before}(?:{regex_to_lark(pattern.removeprefix('^').removesuffix('$'), 'dw')}){after}"
