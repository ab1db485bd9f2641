"""Gives messages to a chat template in the form that it takes, and returns its text."""

import datetime
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import Any

from surefoot.data.rows.messages import REASONING_KEYS, UnusableRow
from surefoot.data.template import arrange
from surefoot.data.template.spelling import MARK, Spellings
from surefoot.errors import first_line
from surefoot.groups import Message

Tools = list[dict[str, Any]] | None
IMAGE = "\ufdd0"
"""Stands for an image in a message's text. Unicode keeps this character for programs' own use."""
_ESCAPED_MARK = ascii(MARK).strip("'")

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
    """Whether the template takes a call's arguments as JSON text."""
    null_content: bool = False
    """Whether the template writes calls only for a turn whose content is None."""
    any_call_id: bool = True
    """Whether the template takes any call id. If not, ids must be nine letters or digits."""
    needs_descriptions: bool = False
    """Whether the template fails on a tool that has no description."""
    alternates: bool = False
    """Whether the template refuses two user turns in a row, so that results written as text must share one."""


@dataclass(frozen=True)
class SystemStyle:
    """Where a template takes system messages. Those that it would drop or refuse are merged into an earlier turn."""

    first: bool = True
    second: bool = True
    later: bool = True
    """Whether the template writes a system message in its place when it follows the user's first turn."""


@dataclass(frozen=True)
class ControlTokens:
    """The tokens whose spellings stay text, by where they stand."""

    in_messages: Spellings = field(default_factory=Spellings)
    """The tokens that stay text in a message: those that frame turns or stop the sampler, and no others."""
    in_raw_replies: Spellings = field(default_factory=Spellings)
    """The tokens that stay text in the reply to a prompt which is already in the template's own form."""
    in_tool_text: Spellings = field(default_factory=Spellings)
    """The tokens that stay text in tools' schemas, arguments and results, where no marker belongs."""
    closers: tuple[str, ...] = ()
    """The end tokens with which a row may close its reply."""

    def without_own_end(self, reply: str) -> str:
        stripped = reply.rstrip()
        for token in self.closers:
            if stripped.endswith(token):
                return stripped.removesuffix(token)
        return reply

    def as_text(self, message: Message) -> Message:
        """Escapes text in a chat message that spells control tokens, and drops the end token that the template adds."""
        content = message["content"]
        spellings = self.in_tool_text if message["role"] == "tool" else self.in_messages
        if len(message) == 2 and not spellings.occur_in(content):
            return message
        if message["role"] == "assistant":
            content = self.without_own_end(content)
        marked = spellings.marked(message | {"content": content})
        if "tool_calls" in message:
            marked["tool_calls"] = self.in_tool_text.marked(message["tool_calls"])
        return marked


@dataclass(frozen=True)
class Renderer:
    tokenizer: Any
    variables: Mapping[str, Any] = field(default_factory=dict)
    date: datetime.date | None = None
    image_tag: str = ""
    takes_parts: bool = False
    """Whether content is a list of typed parts, as vision-language templates have it."""
    style: ToolStyle = ToolStyle()
    system: SystemStyle = SystemStyle()
    control: ControlTokens = ControlTokens()

    def render(self, messages: list[Message], tools: Tools = None, ask: bool = False) -> str:
        """Renders a chat, with control tokens in messages escaped. With `ask`, it ends in the generation prompt."""
        messages = [self.control.as_text(message) for message in messages]
        tools = self.control.in_tool_text.marked(tools)
        variables = self.control.in_messages.marked(self.variables)
        if tools and not self.style.offers_tools:
            messages = _with_tools_as_text(messages, tools)
            tools = None
        if tools and self.style.needs_descriptions:
            tools = [tool | {"function": _with_description(tool["function"])} for tool in tools]
        messages = self.arranged(messages)
        if self.style.alternates and not self.style.writes_results:
            messages = _with_results_joined(messages)
        messages = [self._adapted(message) for message in messages]
        messages = [message | {"content": self.content(message["content"])} for message in messages]
        try:
            source = _with_prelude(self.tokenizer.get_chat_template(tools=tools), self.date, self.style.null_content)
            text = self.tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=source, add_generation_prompt=ask, tokenize=False, **variables
            )
        except Exception as error:
            raise UnusableRow(f"the chat template refuses it ({first_line(error)})") from None
        # Some templates print values as Python or as ASCII JSON does, which escapes the marks.
        if _ESCAPED_MARK in text and MARK in json.dumps([messages, tools], ensure_ascii=False, default=str):
            return text.replace(_ESCAPED_MARK, MARK)
        return text

    def arranged(self, messages: list[Message]) -> list[Message]:
        """Reorders, splits or merges tool calls and system messages into the form that the chat template accepts."""
        messages = self.with_calls_arranged(messages)
        places = [index for index, message in enumerate(messages) if message["role"] == "system"]
        if not places:
            return messages
        has_later = places[-1] >= len(places)
        if (has_later and not self.system.later) or (len(places) > 1 and not self.system.second):
            messages = arrange.with_one_system_message(messages)
        if not self.system.first and messages[0]["role"] == "system":
            messages = arrange.with_system_as_user(messages)
        return messages

    def with_calls_arranged(self, messages: list[Message]) -> list[Message]:
        messages = arrange.with_call_ids(messages, self.style.any_call_id)
        if self.style.parallel_calls:
            return messages
        return arrange.with_single_calls(messages)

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

    def content(self, text: str | None) -> str | list[dict[str, str]] | None:
        """Returns a message's content as the chat template takes it: a string, or a list of text and image parts."""
        if text is None:
            return None
        if not self.takes_parts:
            return text.replace(IMAGE, self.image_tag)
        pieces = filter(None, re.split(f"({IMAGE})", text))
        parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
        return parts or [{"type": "text", "text": ""}]


def _with_description(function: dict[str, Any]) -> dict[str, Any]:
    return function if "description" in function else function | {"description": ""}


def _with_string_arguments(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    offer = _tagged("tools", tools)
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
