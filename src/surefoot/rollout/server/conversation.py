"""A request's messages and tools, in the form that chat templates take."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from surefoot.data.rows import messages as chat
from surefoot.data.template import Template
from surefoot.data.template.render import Tools
from surefoot.groups import Message
from surefoot.rollout.server.protocol import ApiError, ChatRequest, Json


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: Tools
    variables: Json
    """The variables that are passed to the chat template."""

    @classmethod
    def of(cls, request: ChatRequest, template: Template) -> "Conversation":
        try:
            messages = [_as_text(read_message(message), template) for message in request.messages]
            tools = chat.tool_schemas(request.tools or [])
        except chat.UnusableRow as reason:
            raise ApiError(400, f"The request cannot be read: {reason}.", "invalid_value", "messages") from None
        variables = {name: value for name, value in request.template_variables.items() if template.reads(name)}
        return cls(messages, tools, variables)

    def followed_by(self, message: Message) -> "Conversation":
        return replace(self, messages=[*self.messages, message])

    @cached_property
    def digests(self) -> list[bytes]:
        """A hash of each prefix of the conversation, which is equal for conversations that say the same up to there."""
        running = hashlib.blake2b(_encoded([self.tools, self.variables]), digest_size=16)
        digests = []
        for message in self.messages:
            running.update(_encoded(meaning(message)))
            digests.append(running.digest())
        return digests


def read_message(message: Json) -> Message:
    images: list[Any] = []
    if message.get("content") is None:
        message = message | {"content": ""}
    (turn,) = chat.turns([message], images)
    if images:
        raise chat.UnusableRow("it has an image, and this server takes only text")
    return turn


def meaning(message: Message) -> Json:
    """Returns a chat message without what clients change on resending it: ids, JSON spacing and outer white space."""
    if message["role"] != "assistant":
        return {"role": message["role"], "text": message["content"]}
    return {
        "role": "assistant",
        "text": message["content"].strip(),
        "reasoning": message.get("reasoning_content", "").strip(),
        "tool calls": [call["function"] for call in message.get("tool_calls", ())],
    }


def _as_text(message: Message, template: Template) -> Message:
    if message["role"] == "assistant":
        return message
    return message | {"content": template.sanitized(message["content"])}


def _encoded(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, default=str).encode()
