"""The Responses API, without stored state, as a translation to and from chat completions.

The OpenAI Agents SDK speaks it unless it is told otherwise.
"""

import time
import uuid
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ConfigDict

from surefoot.rollout.server.chat import Call
from surefoot.rollout.server.protocol import ApiError, ChatRequest, Json, parse_body, server_sent_event

_NEED_STATE = ("previous_response_id", "conversation", "prompt", "background")


class ResponsesRequest(BaseModel):
    """A request to the Responses API. Parameters that are not named here mean what they do in a chat request."""

    model_config = ConfigDict(extra="allow")

    input: str | list[Json]
    instructions: str | None = None
    tools: list[Json] | None = None
    max_output_tokens: int | None = None
    reasoning: Json | None = None
    text: Json | None = None
    include: list[str] | None = None
    truncation: str | None = None
    """A prompt that is too long is refused, whatever this says."""

    def as_chat(self) -> ChatRequest:
        parameters = dict(self.model_extra or {})
        for name in _NEED_STATE:
            if parameters.get(name):
                message = f"This server stores nothing, so it cannot use {name}. Send the whole input each time."
                raise ApiError(400, message, "unsupported_parameter", name)
        parameters["messages"] = self._messages()
        parameters["tools"] = list(map(_chat_tool, self.tools or ()))
        parameters["max_tokens"] = self.max_output_tokens
        parameters["reasoning_effort"] = (self.reasoning or {}).get("effort")
        parameters["response_format"] = (self.text or {}).get("format")
        parameters["verbosity"] = (self.text or {}).get("verbosity")
        parameters["n"] = 1
        return parse_body(ChatRequest, parameters)

    def _messages(self) -> list[Json]:
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for item in self.input:
            message = _chat_message(item)
            # A reply comes as several items: its reasoning, then its text, then its calls.
            last = messages[-1] if messages else {}
            is_same_turn = message["role"] == last.get("role") == "assistant"
            if is_same_turn and "tool_calls" in message:
                last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
            elif is_same_turn and "content" in message and last.keys() == {"role", "reasoning_content"}:
                last |= message
            else:
                messages.append(message)
        return messages


def _chat_message(item: Json) -> Json:
    kind = item.get("type", "message")
    if kind == "message":
        return {"role": item.get("role"), "content": item.get("content")}
    if kind == "function_call":
        function = {"name": item.get("name"), "arguments": item.get("arguments")}
        return {"role": "assistant", "tool_calls": [{"id": item.get("call_id"), "function": function}]}
    if kind == "function_call_output":
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
    parts = item.get("content") or []
    if kind == "reasoning" and isinstance(parts, list) and all(isinstance(part, dict) for part in parts):
        return {"role": "assistant", "reasoning_content": "".join(str(part.get("text", "")) for part in parts)}
    raise ApiError(400, f"An input item of type {str(kind)[:40]!r} cannot be read.", "invalid_value", "input")


def _chat_tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        message = f"This server runs no tools itself, so it cannot offer {str(tool.get('type'))[:40]!r}."
        raise ApiError(400, message, "invalid_value", "tools")
    return {"type": "function", "function": {name: value for name, value in tool.items() if name != "type"}}


def response(request: ChatRequest, call: Call) -> Json:
    (choice,) = call.choices
    input_tokens = len(call.prompt.tokens)
    output_tokens = len(choice.generation.tokens)
    body = {
        "id": _new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": request.model,
        "status": "completed",
        "output": list(_output_items(choice.message)),
        "parallel_tool_calls": request.parallel_tool_calls is not False,
        "tool_choice": request.tool_choice or "auto",
        "tools": [{"type": "function", **tool["function"]} for tool in request.tools or ()],
        "usage": {
            "input_tokens": input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": input_tokens + output_tokens,
        },
    }
    if choice.finish_reason == "length":
        body |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    return body


def _output_items(message: Json) -> Iterator[Json]:
    if "reasoning_content" in message:
        content = [{"type": "reasoning_text", "text": message["reasoning_content"]}]
        yield {"type": "reasoning", "id": _new_id("rs"), "summary": [], "content": content}
    if message["content"] is not None:
        content = [{"type": "output_text", "text": message["content"], "annotations": []}]
        yield {"type": "message", "id": _new_id("msg"), "role": "assistant", "status": "completed", "content": content}
    for call in message.get("tool_calls", ()):
        yield {"type": "function_call", "id": _new_id("fc"), "call_id": call["id"], **call["function"]}


def response_events(body: Json) -> str:
    """Formats a finished response of OpenAI's Responses API as a stream of server-sent events."""
    events: list[tuple[str, Json]] = [("created", {"response": body | {"status": "in_progress", "output": []}})]
    for index, item in enumerate(body["output"]):
        events += [(kind, {"output_index": index, **fields}) for kind, fields in _item_events(item)]
    events.append((body["status"], {"response": body}))
    lines = []
    for number, (kind, fields) in enumerate(events):
        lines.append(f"event: response.{kind}\n")
        lines.append(server_sent_event({"type": f"response.{kind}", "sequence_number": number, **fields}))
    return "".join(lines)


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    place: dict[str, Any] = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"arguments": ""}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"arguments": item["arguments"]}
    else:
        (part,) = item["content"]
        place["content_index"] = 0
        yield "output_item.added", {"item": item | {"content": []}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
