"""Reads tool calls that are written key by key, as XML tags or as a function call, from a template's own delimiters."""

import ast
import json
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from surefoot.data.template.discover import TAG
from surefoot.data.template.json_calls import WriteCalls, malformed
from surefoot.data.template.render import Tools
from surefoot.data.template.schemas import JSON_TYPES, alternatives
from surefoot.internals import parse_json_dialect
from surefoot.replies import ToolCall

MOST_TRIES = 1000
"""The most places at which a value may end that are tried, since each try reads the value again."""
_NAME = r"[\w.\-/]+"
_KEY = r"""[^\s<>=:,(){}\[\]"'][^\n<>=:,(){}\[\]"']{0,200}?"""


@dataclass(frozen=True)
class Delimiters:
    """The text around one kind of value."""

    after_key: str
    before_next_key: str
    before_next_call: str | None
    end: str


@dataclass(frozen=True)
class KeyedCalls:
    start: str
    before_first_key: str
    strings: Delimiters
    others: Delimiters
    no_arguments: Delimiters
    escapes: bool
    """Whether strings are escaped as in JSON."""
    example: str

    def parse(self, text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
        """Splits a reply into the text before its tool calls, and those calls."""
        tag = TAG.match(self.start)
        trigger = tag[0] if tag else self.start
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools or ()}
        calls: list[ToolCall] = []
        position = text.find(trigger)
        while position >= 0:
            try:
                position = self._read_calls(text, position, schemas, calls)
            except ValueError:
                calls.append(malformed(f"the tool call cannot be read. Write it as in {self.example}"))
                position += len(trigger)
            position = text.find(trigger, position)
        return text.partition(trigger)[0], calls

    def _read_calls(self, text: str, position: int, schemas: dict[str, Any], calls: list[ToolCall]) -> int:
        """Parses the key-value tool calls at `position` of a reply into `calls`, and returns where they end."""
        position = _expect(_loose(self.start), text, position).end()
        while True:
            name = _expect(rf"\s*({_NAME})", text, position)
            arguments = {}
            first_key = f"(?P<key>{_loose(self.before_first_key)})(?={self._key_pattern})"
            delimiter = _expect(f"{first_key}|{self._call_end_pattern(self.no_arguments)}", text, name.end())
            while delimiter.lastgroup == "key":
                key = _expect(f"({self._key_pattern})", text, delimiter.end())
                types = _types_of(key[1].strip(), schemas.get(name[1]))
                arguments[key[1].strip()], delimiter = self._read_value(text, key.end(), types)
            calls.append(ToolCall(name[1], arguments))
            position = delimiter.end()
            if delimiter.lastgroup == "end":
                return position

    def _read_value(self, text: str, position: int, types: set[str]) -> tuple[Any, re.Match[str]]:
        """Reads a tool call's argument up to the first delimiter before which it is well-formed, as it may hold one."""
        for kind in dict.fromkeys((self.strings, self.others)):
            opening = re.compile(_before_value(kind.after_key)).match(text, position)
            if opening is None:
                continue
            next_key = f"(?P<key>{_after_value(kind.before_next_key)})(?={self._key_pattern})"
            ends = re.compile(f"{next_key}|{self._call_end_pattern(kind)}").finditer(text, opening.end())
            for end in islice(ends, MOST_TRIES):
                with suppress(ValueError):
                    return self._decode(text[opening.end() : end.start()], kind, types), end
        raise ValueError("the value does not end")

    def _decode(self, text: str, kind: Delimiters, types: set[str]) -> Any:
        if self.strings == self.others:
            return self._by_schema(text, types)
        if kind == self.others:
            return self._literal(text)
        if self.escapes:
            return json.loads(f'"{text}"', strict=False)
        return text

    def _by_schema(self, text: str, allowed: set[str]) -> Any:
        """Decodes a tool call's unquoted argument by the tool's schema, which tells the number 7 from the text "7"."""
        with suppress(ValueError):
            value = self._literal(text)
            if not isinstance(value, str) and ("string" not in allowed or JSON_TYPES[type(value)] in allowed):
                return value
        return text

    def _literal(self, text: str) -> Any:
        quotes = [self.strings.after_key.removeprefix(self.others.after_key)]
        quotes.append(self.strings.end.removesuffix(self.others.end))
        dialect = {"unquoted_keys": True, "string_delims": [quotes] if all(quotes) else []}
        with suppress(ValueError, RecursionError):
            return json.loads(text, strict=False)
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return json.loads(json.dumps(ast.literal_eval(text.strip())))
        if all(quotes):  # Templates that print other values as they are give Python's None.
            quoted = ".*?".join(map(re.escape, quotes))
            text = re.sub(rf"({quoted})|\bNone\b", lambda match: match[1] or "null", text, flags=re.DOTALL)
        with suppress(RecursionError):
            return parse_json_dialect(text, dialect)
        raise ValueError("the value is nested too deeply")

    @property
    def _key_pattern(self) -> str:
        return rf"\s*{_KEY}(?={_loose(self.strings.after_key)}|{_loose(self.others.after_key)})"

    def _call_end_pattern(self, kind: Delimiters) -> str:
        end = f"(?P<end>{_after_value(kind.end)})"
        if kind.before_next_call is None:
            return end
        after_name = f"{_loose(self.before_first_key)}|{_loose(self.no_arguments.end)}"
        return rf"(?P<call>{_after_value(kind.before_next_call)})(?=\s*{_NAME}(?:{after_name}))|{end}"


def _expect(pattern: str, text: str, position: int) -> re.Match[str]:
    match = re.compile(pattern).match(text, position)
    if match is None:
        raise ValueError(f"expected {pattern}")
    return match


def _loose(delimiter: str) -> str:
    """Returns a pattern for a delimiter that accepts any white space in place of its own."""
    return r"\s*".join(map(re.escape, re.split(r"\s+", delimiter)))


def _before_value(delimiter: str) -> str:
    """Returns a regex for the delimiter before a tool call's argument, leaving extra white space to the value."""
    body = delimiter.rstrip()
    return f"{_loose(body)}(?:{re.escape(delimiter[len(body) :])})?"


def _after_value(delimiter: str) -> str:
    body = delimiter.lstrip()
    if not body:
        return re.escape(delimiter) or r"\Z"
    return f"(?:{re.escape(delimiter.removesuffix(body))})?{_loose(body)}"


def _types_of(key: str, parameters: Any) -> set[str]:
    """Returns the JSON types that a tool's schema allows for one of its arguments."""
    types = set()
    for option in alternatives(parameters, parameters):
        schema = (option.get("properties") or {}).get(key)
        types |= {each.get("type", "") for each in alternatives(schema, parameters)}
    return types | {"integer"} if "number" in types else types


def learn_keyed_calls(write: WriteCalls, parallel: bool) -> KeyedCalls | None:
    def between(values: list[Any]) -> tuple[list[str], Delimiters] | None:
        """Returns the delimiters that a chat template writes around a tool call's name, keys and these values."""
        call = ToolCall("zqfirst", dict(zip(("zqa", "zqb"), values, strict=False)))
        marks = [call.name]
        for key, value in call.arguments.items():
            marks += [key, str(value)]
        pattern = "(.*?)" + "(.*?)".join(marks)
        one = re.fullmatch(f"{pattern}(.*)", write(call), re.DOTALL)
        two = (
            re.match(f"{pattern}(.*?)zqsecond", write(call, ToolCall("zqsecond", {})), re.DOTALL) if parallel else None
        )
        if one is None:
            return None
        texts = list(one.groups())
        after_key, before_next_key = texts[2:4] if values else ("", "")
        return texts, Delimiters(after_key, before_next_key, two.groups()[-1] if two else None, texts[-1].rstrip())

    strings = between(["ZQONE", "ZQTWO"])
    others = between([70001, 70002])
    no_arguments = between([])
    if not (strings and others and no_arguments and strings[0][0].strip()):
        return None
    start, before_first_key = strings[0][:2]
    escapes = "ZQ\\nZQ" in write(ToolCall("zqfirst", {"zqa": "ZQ\nZQ"}))
    example = write(ToolCall("name", {"key": "value"})).strip()
    return KeyedCalls(start.strip(), before_first_key, strings[1], others[1], no_arguments[1], escapes, example)
