"""Gives messages to a chat template in the form that it takes, and returns its text."""

import datetime
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import Any

from surefoot.data.messages import REASONING_KEYS, UnusableRow
from surefoot.errors import first_line
from surefoot.groups import Message

Tools = list[dict[str, Any]] | None
IMAGE = "\ufdd0"
"""Stands for an image in a message's text. Unicode keeps this character for programs' own use."""

# transformers drops keys whose value is None, and some templates write calls only where the content is None.
_RESTORE_NULL_CONTENT = (
    "{% set restored = namespace(messages=[]) %}{% for message in messages %}"
    "{% set restored.messages = restored.messages + [dict(message, content=message.get('content'))] %}"
    "{% endfor %}{% set messages = restored.messages %}\n"
)


@dataclass(frozen=True)
class ToolStyle:
    """What a template does with tools. What it leaves out is written as text, in the Hermes convention."""

    offers_tools: bool = False
    writes_calls: bool = False
    writes_results: bool = False
    parallel_calls: bool = True
    string_arguments: bool = False
    """It takes a call's arguments as JSON text."""
    null_content: bool = False
    """It writes calls only for a turn whose content is None."""
    any_call_id: bool = True
    """If not, ids must be nine letters or digits."""
    takes_system: bool = True
    """If not, tools that are offered as text go into the first user turn."""
    alternates: bool = False
    """It refuses two user turns in a row, so results that are written as text share one."""


@dataclass(frozen=True)
class Renderer:
    tokenizer: Any
    variables: Mapping[str, Any] = field(default_factory=dict)
    date: datetime.date | None = None
    image_tag: str = ""
    takes_parts: bool = False
    """Whether content is a list of typed parts, as vision-language templates have it."""
    style: ToolStyle = ToolStyle()

    def render(self, messages: list[Message], tools: Tools = None, ask: bool = False) -> str:
        """With `ask`, the text ends in the generation prompt."""
        messages = with_call_ids(messages, self.style.any_call_id)
        if self.style.alternates and not self.style.writes_results:
            messages = _with_results_joined(messages)
        messages = [self._adapted(message) for message in messages]
        if tools and self.style.offers_tools:
            tools = [tool | {"function": _with_description(tool["function"])} for tool in tools]
        elif tools:
            messages = _with_tools_as_text(messages, tools, self.style.takes_system)
            tools = None
        messages = [message | {"content": self._content(message["content"])} for message in messages]
        try:
            source = _with_prelude(self.tokenizer.get_chat_template(tools=tools), self.date, self.style.null_content)
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=source, add_generation_prompt=ask, tokenize=False, **self.variables
            )
        except Exception as error:
            raise UnusableRow(f"the chat template refuses it ({first_line(error)})") from None

    def _adapted(self, message: Message) -> Message:
        if message["role"] == "tool" and not self.style.writes_results:
            return {"role": "user", "content": _tagged("tool_response", message["content"])}
        if message.get("reasoning_content"):
            message = message | dict.fromkeys(REASONING_KEYS, message["reasoning_content"])
        if message.get("tool_calls"):
            return self._adapted_calls(message)
        return message

    def _adapted_calls(self, message: Message) -> Message:
        message = dict(message)
        calls = message.pop("tool_calls")
        if not self.style.writes_calls:
            written = [_tagged("tool_call", call["function"]) for call in calls]
            return message | {"content": "\n".join(filter(None, [message["content"], *written]))}
        if self.style.string_arguments:
            calls = [call | {"function": _with_string_arguments(call["function"])} for call in calls]
        if self.style.null_content:
            message["content"] = None
        return message | {"tool_calls": calls}

    def _content(self, text: str | None) -> str | list[dict[str, str]] | None:
        if text is None:
            return None
        if not self.takes_parts:
            return text.replace(IMAGE, self.image_tag)
        pieces = filter(None, re.split(f"({IMAGE})", text))
        parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
        return parts or [{"type": "text", "text": ""}]


def with_call_ids(messages: list[Message], any_call_id: bool) -> list[Message]:
    """Gives each call an id, and each result the id and name of its call, since some templates need them."""
    linked = []
    unanswered: list[tuple[Any, Message]] = []  # Each call of the last turn, with the id that the row gave it.
    count = 0
    for message in messages:
        if message.get("tool_calls"):
            unanswered = []
            for call in message["tool_calls"]:
                count += 1
                call_id = call.get("id")
                if not (call_id and (any_call_id or re.fullmatch("[A-Za-z0-9]{9}", str(call_id)))):
                    call_id = f"call{count:05d}"
                unanswered.append((call.get("id"), {"type": "function", **call, "id": call_id}))
            message = message | {"tool_calls": [call for _, call in unanswered]}
        elif message["role"] == "tool" and unanswered:
            given_ids = [given for given, _ in unanswered]
            wanted = message.get("tool_call_id")
            _, call = unanswered.pop(given_ids.index(wanted) if wanted in given_ids else 0)
            message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
        linked.append(message)
    return linked


def _with_description(function: dict[str, Any]) -> dict[str, Any]:
    """Templates that join it to other text fail without one."""
    return function if "description" in function else function | {"description": ""}


def _with_string_arguments(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]], takes_system: bool) -> list[Message]:
    offer = _tagged("tools", tools)
    if not takes_system:
        return [messages[0] | {"content": f"{offer}\n\n{messages[0]['content']}"}, *messages[1:]]
    if messages and messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{messages[0]['content']}\n\n{offer}"}, *messages[1:]]
    return [{"role": "system", "content": offer}, *messages]


def _with_results_joined(messages: list[Message]) -> list[Message]:
    joined: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = [_tagged("tool_response", message["content"]) for message in run]
            joined.append({"role": "user", "content": "\n".join(results)})
        else:
            joined += run
    return joined


def _tagged(tag: str, value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"<{tag}>\n{text}\n</{tag}>"


@lru_cache(maxsize=64)
def _with_prelude(source: str, date: datetime.date | None, null_content: bool) -> str:
    prelude = _RESTORE_NULL_CONTENT if null_content else ""
    if date and "strftime_now" in source:
        # transformers passes no functions to a template, so a macro takes the place of its clock.
        directives = sorted(set(re.findall(r"%-?[A-Za-z]", source)))
        filters = "".join(f"|replace({json.dumps(each)}, {json.dumps(date.strftime(each))})" for each in directives)
        prelude += "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"
    return prelude + source
