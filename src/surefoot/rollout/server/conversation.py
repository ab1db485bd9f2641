"""A request's messages and tools, in the form that chat templates take."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

from surefoot.data.rows import messages as chat
from surefoot.data.template import Template
from surefoot.data.template.render import IMAGE, Tools
from surefoot.groups import Message
from surefoot.rollout.server.protocol import ApiError, ChatRequest, Json


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: Tools
    variables: Json
    """The variables that are passed to the chat template."""
    images: tuple[str, ...] = ()
    """The data URL of each image that stands in the messages' text."""

    @classmethod
    def of(cls, request: ChatRequest, template: Template) -> "Conversation":
        images: list[str] = []
        try:
            messages = [_read_safely(message, template, images) for message in request.messages]
            tools = chat.tool_schemas(json.dumps(request.tools or []))  # As text, a schema keeps its nulls.
        except chat.UnusableRow as reason:
            raise ApiError(400, f"The request cannot be read: {reason}.", "invalid_value", "messages") from None
        variables = {name: value for name, value in request.template_variables.items() if template.reads(name)}
        for tool in tools or ():
            tool["function"] = {name: value for name, value in tool["function"].items() if value is not None}
        return cls(messages, tools, variables, tuple(images))

    def followed_by(self, message: Message) -> "Conversation":
        return replace(self, messages=[*self.messages, message])

    @cached_property
    def digests(self) -> list[bytes]:
        """A hash of each prefix of the conversation, which is equal for conversations that say the same up to there."""
        running = hashlib.blake2b(_encoded([self.tools, self.variables]), digest_size=16)
        digests = []
        images = iter(self.images)
        for message in self.messages:
            running.update(_encoded([meaning(message), *islice(images, message["content"].count(IMAGE))]))
            digests.append(running.digest())
        return digests


def read_message(message: Json) -> Message:
    if message.get("content") is None:
        message = message | {"content": ""}
    (turn,) = chat.turns([message], [])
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


def _read_safely(message: Json, template: Template, images: list[str]) -> Message:
    """Reads a client's message, in whose text only its own images leave a mark. Those are added to `images`."""
    content = message.get("content")
    if not (isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)):
        turn = read_message(message)
        return turn | {"content": template.sanitized(turn["content"])}
    parts = []
    for part in content:
        if part["type"] in ("image", "image_url", "input_image"):
            images.append(_data_url(part, template))
            part = {"type": "text", "text": IMAGE}
        elif isinstance(part.get("text"), str):
            part = part | {"text": template.sanitized(part["text"])}
        parts.append(part)
    return read_message(message | {"content": parts})


def _data_url(part: Json, template: Template) -> str:
    if not template.image_processor:
        raise chat.UnusableRow("it has an image, and this model takes only text")
    url = part.get("image_url", part.get("image"))
    if isinstance(url, dict):
        url = url.get("url")
    if not (isinstance(url, str) and url.startswith("data:")):  # A client must not make us read files or fetch.
        raise chat.UnusableRow("an image must come as a data: URL, since this server opens no file or address")
    return url


def _encoded(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, default=str).encode()
