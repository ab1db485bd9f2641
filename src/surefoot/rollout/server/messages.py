"""Anthropic's Messages API, as a translation to and from chat completions."""

import json
import uuid
from collections.abc import AsyncIterator, Iterator
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from surefoot.rollout.server.protocol import ApiError, ChatRequest, Json, parse_body, server_sent_event

_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}


class MessagesRequest(BaseModel):
    """A request to the Messages API. Parameters that are not named here mean what they do in a chat request."""

    model_config = ConfigDict(extra="allow")

    messages: list[Json] = Field(min_length=1)
    system: str | list[Json] | None = None
    tools: list[Json] | None = None
    tool_choice: Json | None = None
    stop_sequences: list[str] | None = None
    thinking: Json | None = None
    output_config: Json | None = None
    output_format: Json | None = None

    def as_chat(self) -> ChatRequest:
        parameters = dict(self.model_extra or {})
        try:
            parameters["messages"] = self._messages()
            parameters["tools"] = list(map(_chat_tool, self.tools or ()))
            parameters |= self._forced()
        except (KeyError, TypeError, AttributeError) as error:
            message = f"A part of the request lacks a field, or has one of another type ({error!r:.80})."
            raise ApiError(400, message, "invalid_value") from None
        parameters["stop"] = self.stop_sequences
        parameters["reasoning_effort"] = (self.output_config or {}).get("effort")
        if self.thinking:
            parameters["chat_template_kwargs"] = {"enable_thinking": self.thinking.get("type") != "disabled"}
        return parse_body(ChatRequest, parameters | {"n": 1, "stream_options": {"include_usage": True}})

    def _messages(self) -> list[Json]:
        messages = [{"role": "system", "content": _parts(self.system)}] if self.system else []
        for message in self.messages:
            messages += _chat_messages(message["role"], message["content"])
        if messages[-1]["role"] == "assistant":
            raise ApiError(400, "The last message must be the user's: no reply can be prefilled.", "invalid_value")
        return messages

    def _forced(self) -> Json:
        parameters: Json = {}
        if choice := self.tool_choice:
            named = {"type": "function", "function": {"name": choice.get("name")}}
            parameters["tool_choice"] = _TOOL_CHOICES.get(choice["type"], named)
            parameters["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
        if form := (self.output_config or {}).get("format") or self.output_format:
            parameters["response_format"] = {"type": form["type"], "json_schema": {"schema": form["schema"]}}
        return parameters


def _chat_messages(role: str, content: str | list[Json]) -> Iterator[Json]:
    """Yields a message as chat messages. Each of its tool results is one."""
    if isinstance(content, str):
        yield {"role": role, "content": content}
        return
    others = []
    calls = []
    for block in content:
        if block["type"] == "tool_result":
            parts = _parts(block.get("content") or "")
            prefix = [{"type": "text", "text": "Error: "}] if block.get("is_error") else []
            yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": prefix + parts}
        elif block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": json.dumps(block["input"])}
            calls.append({"id": block["id"], "function": function})
        elif block["type"] != "redacted_thinking":
            others.append(block)
    if others or calls or not content:
        yield {"role": role, "content": _parts(others), "tool_calls": calls}


def _parts(content: str | list[Json]) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    parts: list[Json] = []
    for block in content:
        if block["type"] == "image":
            source = block["source"]
            url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
            block = {"type": "image_url", "image_url": {"url": url}}
        elif block["type"] == "text" and parts and parts[-1]["type"] == "text":
            block = block | {"text": f"\n{block['text']}"}  # Blocks are paragraphs, and parts are simply joined.
        parts.append(block)
    return parts


def _chat_tool(tool: Json) -> Json:
    if "input_schema" not in tool:
        message = f"This server knows no built-in tool such as {str(tool.get('type'))[:40]!r}. Give its input_schema."
        raise ApiError(400, message, "invalid_value", "tools")
    function = {"name": tool["name"], "description": tool.get("description"), "parameters": tool["input_schema"]}
    return {"type": "function", "function": function}


def message_of(completion: Json) -> Json:
    """Returns a chat completion as a message."""
    (choice,) = completion["choices"]
    blocks = [block for block, _ in _blocks(choice["message"])]
    return _envelope(completion["model"]) | _ending(choice) | {"content": blocks, "usage": _usage(completion)}


async def message_events(model: str, chunks: AsyncIterator[Json]) -> AsyncIterator[str]:
    """Formats a chat completion's chunks as the events of a message."""
    yield _event("message_start", message=_envelope(model))
    index = -1
    open_type = None
    ending: Json = {}
    async for chunk in chunks:
        if "error" in chunk:
            yield _event("error", **error_body(ApiError(500, chunk["error"]["message"])))
            return
        for choice in chunk["choices"]:
            ending = choice["finish_reason"] and _ending(choice)
            for block, delta in _blocks(choice["delta"]):
                if block["type"] != open_type or open_type == "tool_use":
                    if open_type:
                        yield _event("content_block_stop", index=index)
                    index += 1
                    open_type = block["type"]
                    empty: Json = {"input": {}} if open_type == "tool_use" else {open_type: ""}
                    yield _event("content_block_start", index=index, content_block=block | empty)
                yield _event("content_block_delta", index=index, delta=delta)
        if "usage" in chunk:
            if open_type:
                yield _event("content_block_stop", index=index)
            yield _event("message_delta", delta=ending, usage=_usage(chunk))
    yield _event("message_stop")


def _blocks(message: Json) -> Iterator[tuple[Json, Json]]:
    """Yields each content block of a chat message, or of a part of one, and the same as a stream's delta."""
    if thinking := message.get("reasoning_content"):
        block = {"type": "thinking", "thinking": thinking, "signature": ""}
        yield block, {"type": "thinking_delta", "thinking": thinking}
    if text := message.get("content"):
        yield {"type": "text", "text": text}, {"type": "text_delta", "text": text}
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        block = {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": json.loads(arguments)}
        yield block, {"type": "input_json_delta", "partial_json": arguments}


def _envelope(model: str) -> Json:
    fields = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model, "content": []}
    return fields | {"stop_reason": None, "stop_sequence": None, "usage": {"input_tokens": 0, "output_tokens": 0}}


def _ending(choice: Json) -> Json:
    if choice["stop_reason"] and choice["finish_reason"] == "stop":
        return {"stop_reason": "stop_sequence", "stop_sequence": choice["stop_reason"]}
    return {"stop_reason": _STOP_REASONS[choice["finish_reason"]], "stop_sequence": None}


def _usage(completion: Json) -> Json:
    usage = completion["usage"]
    return {"input_tokens": usage["prompt_tokens"], "output_tokens": usage["completion_tokens"]}


def _event(kind: str, /, **fields: Any) -> str:
    return f"event: {kind}\n{server_sent_event(fields | {'type': kind})}"


def error_body(error: ApiError) -> Json:
    message = str(error)
    if error.code == "context_length_exceeded":  # Agents shorten their history on these words.
        message = f"prompt is too long. {message}"
    return {
        "type": "error",
        "error": {"type": _ERROR_TYPES.get(error.status, "invalid_request_error"), "message": message},
    }
