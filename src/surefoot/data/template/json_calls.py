"""Reads tool calls whose arguments are one JSON object, in the form that a template was seen to write."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from surefoot.data.template.discover import CALL, OTHER_CALL, TAG
from surefoot.data.template.render import Tools
from surefoot.replies import ToolCall

WriteCalls = Callable[..., str]
"""A function from tool calls to the text that the model would write for them."""

_DECODER = json.JSONDecoder(strict=False)
_BARE = re.compile(r'\s*(?:\[TOOL_CALLS\]|<\|python_tag\|>)?\s*(?=\[?\s*\{\s*"name"\s*:)')
_NAME_AND_LEAD = re.compile(r"\s*([\w.\-/]+)[^{]{0,200}")


def malformed(reason: str) -> ToolCall:
    return ToolCall("unknown", {}, error=f"Error: {reason}.")


@dataclass(frozen=True)
class JsonCalls:
    """Parses tool calls that are JSON objects with a name and arguments. Several may stand in a list."""

    open: str = "<tool_call>"
    close: str = "</tool_call>"
    name_key: str = "name"
    arguments_key: str = "arguments"

    def parse(self, text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
        """Splits a reply into its leading text and its JSON tool calls. Hermes tags and bare JSON are always read."""
        if self.open and self.open in text:
            return text.partition(self.open)[0], list(self._tagged_calls(text))
        if JsonCalls.open in text:
            return JsonCalls().parse(text, tools)
        if bare := _BARE.match(text):
            return "", self._read(text, bare.end())[0]
        return text, []

    def _tagged_calls(self, text: str) -> Iterator[ToolCall]:
        position = text.find(self.open)
        while position >= 0:
            calls, position = self._read(text, position + len(self.open))
            yield from calls
            position = text.find(self.open, position)

    def _read(self, text: str, start: int) -> tuple[list[ToolCall], int]:
        start = len(text) - len(text[start:].lstrip())
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            return [malformed(f"the tool call is not valid JSON ({error})")], start
        rest = text[end:].lstrip()
        if rest and not rest.startswith(tuple(filter(None, (self.close, self.open)))):
            return [malformed("the tool call is not valid JSON (more text follows it)")], end
        items = value if isinstance(value, list) and value else [value]
        return [self._call(item) for item in items], end

    def _call(self, item: Any) -> ToolCall:
        if isinstance(item, dict) and isinstance(item.get(self.name_key), str):
            keys = [key for key in (self.arguments_key, "arguments", "parameters") if key in item]
            arguments = _from_json_text(item[keys[0]]) if keys else {}
            call_id = item["id"] if isinstance(item.get("id"), str) else None
            if isinstance(arguments, dict):
                return ToolCall(item[self.name_key], arguments, call_id)
        return malformed(f'a tool call is an object with "{self.name_key}" and "{self.arguments_key}"')


@dataclass(frozen=True)
class NamedJsonCalls:
    """Parses tool calls whose name follows a marker, and whose arguments are the next JSON object."""

    first: str
    """The marker before the first call's name."""
    each: str
    """The marker before every call's name."""

    def parse(self, text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
        marker = self.each if self.first not in text and TAG.search(self.each) else self.first
        before, found, rest = text.partition(marker)
        calls = []
        while found:
            call, end = self._read(rest)
            calls.append(call)
            _, found, rest = rest[end:].partition(self.each)
        return before, calls

    def _read(self, text: str) -> tuple[ToolCall, int]:
        lead = _NAME_AND_LEAD.match(text.partition(self.each)[0] if TAG.search(self.each) else text)
        if lead is None:
            return malformed("the tool call has no name"), 0
        try:
            arguments, end = _DECODER.raw_decode(text, lead.end())
        except (ValueError, RecursionError) as error:
            return malformed(f"the tool call's arguments are not valid JSON ({error})"), lead.end()
        if not isinstance(arguments, dict):
            return malformed("the tool call's arguments are not an object"), end
        return ToolCall(lead[1], arguments), end


def learn_json_calls(write: WriteCalls, parallel: bool) -> JsonCalls | NamedJsonCalls | None:
    text = write(CALL)
    for brace in re.finditer(r"\{", text):
        try:
            value, end = _DECODER.raw_decode(text, brace.start())
        except ValueError:
            continue
        before = text[: brace.start()]
        if value == CALL.arguments and CALL.name in before:
            return _named(before.partition(CALL.name)[0].strip(), write, parallel)
        name_keys = [key for key, item in value.items() if item == CALL.name]
        arguments_keys = [key for key, item in value.items() if _from_json_text(item) == CALL.arguments]
        if name_keys and arguments_keys:
            opening = before.strip().removesuffix("[").strip()
            closing = text[end:].strip().removeprefix("]").strip()
            return JsonCalls(opening, closing, name_keys[0], arguments_keys[0])
    return None


def _named(first: str, write: WriteCalls, parallel: bool) -> NamedJsonCalls | None:
    if not first:
        return None
    if not parallel:
        return NamedJsonCalls(first, first)
    before_second = write(CALL, OTHER_CALL).partition(OTHER_CALL.name)[0].rstrip()
    shared = commonprefix([first[::-1], before_second[::-1]])[::-1]  # noqa: RUF071
    if tag := TAG.search(shared):
        shared = shared[tag.start() :]
    return NamedJsonCalls(first, shared or first)


def _from_json_text(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return _DECODER.decode(value)
    return value
