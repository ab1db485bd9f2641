"""Finds the tool calls in what a model wrote."""

import json
import re
from typing import Any, NamedTuple

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_BARE = re.compile(r'\s*(?:\[TOOL_CALLS\]|<\|python_tag\|>)?\s*(\[?\s*\{\s*"name"\s*:.*)', re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def find_calls(text: str) -> list[Call | str]:
    """JSON in `<tool_call>` tags, or a turn that is nothing but JSON. A call that is malformed gives its fault."""
    text = text.rpartition("</think>")[2]
    bare = _BARE.match(text)
    calls: list[Call | str] = []
    for written in _TAGGED.findall(text) or ([bare[1]] if bare else []):
        try:
            value = json.loads(written, strict=False)
        except (ValueError, RecursionError) as error:
            calls.append(f"Error: the tool call is not valid JSON ({error}).")
        else:
            calls += map(_call, value if isinstance(value, list) and value else [value])
    return calls


def _call(value: Any) -> Call | str:
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = value.get("arguments", value.get("parameters", {}))
        if isinstance(arguments, dict):
            return Call(value["name"], arguments)
    return 'Error: a tool call is an object with "name" and "arguments".'
