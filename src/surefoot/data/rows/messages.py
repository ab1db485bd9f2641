"""Chat turns and tools in the many forms that files have, brought to the one form that chat templates take."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from surefoot.groups import Message

Content = str | list[Message]
"""A prompt or a reply: plain text, or chat turns."""

_ROLE_ALIASES = {
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "bot", "model", "chatgpt"], "assistant"),
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["tool", "observation", "function", "tool_response", "ipython"], "tool"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_KEPT_KEYS = ("name", "tool_call_id")
_TRAIN_KEYS = ("weight", "loss", "train", "training", "trainable", "loss_mask", "step_loss_mask", "loss_scale")
_TRANSCRIPT_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_SERIALIZED_TURNS = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


class UnusableRow(Exception):
    """Raised for a row that cannot be used. All rows with one fault give the same reason, to be counted together."""

    def __init__(self, reason: str, *roles: str) -> None:
        super().__init__(reason)
        self.roles = roles
        """The `columns` settings that might supply what is missing."""


def without_nulls(value: Any) -> Any:
    """Drops the null keys that parquet adds to a row from other rows, and turns data frames' arrays into lists."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [without_nulls(item) for item in value]
    if hasattr(value, "tolist"):
        return without_nulls(value.tolist())
    return value


def with_null_arguments_kept(value: list[Any], is_from_json: bool) -> list[Any]:
    """Converts chat turns' tool call arguments to JSON text, so that their nulls stay, unless a table added them."""
    turns = [turn for turn in value if isinstance(turn, dict)]
    # A table gives every turn the same keys, and every call the arguments of all calls.
    has_same_keys = all(turn.keys() == turns[0].keys() for turn in turns)
    if has_same_keys and (len(turns) > 1 or not is_from_json):
        return value
    return [_with_arguments_as_text(turn) for turn in value]


def _with_arguments_as_text(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_arguments_as_text(item) for item in value]
    if not isinstance(value, dict):
        return value
    inner = {key: _with_arguments_as_text(value[key]) for key in ("tool_calls", "function") if key in value}
    if isinstance(value.get("arguments"), dict):
        with suppress(TypeError, ValueError):
            inner["arguments"] = json.dumps(value["arguments"], ensure_ascii=False)
    return value | inner


def structure(value: Any, what: str) -> Any:
    """Returns a cell as a list or dict, parsing it if it is JSON text or a Python literal."""
    if not isinstance(value, str):
        return without_nulls(value)
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return parse(value)
    raise UnusableRow(f"{what} is not valid JSON")


def as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value]


def is_plain_list(value: Any) -> bool:
    """Whether a data cell is a list with no dicts in it, and so holds neither chat turns nor scored replies."""
    return isinstance(value, list) and not any(isinstance(item, dict) for item in value)


def as_text(value: Any, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise UnusableRow(f"{what} is a {type(value).__name__}, not text")
    text = str(value)
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise UnusableRow(f"{what} holds half of a character (a lone surrogate)")
    return text


def as_prompt_text(value: Any) -> str:
    """Formats a column's value as text for a prompt. A list gets one item per line."""
    value = without_nulls(value)
    if isinstance(value, list):
        return "\n".join(map(as_prompt_text, value))
    if isinstance(value, dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    if value is None or value != value:  # Data frames have NaN for an empty cell.
        return ""
    return as_text(value, "a column of the prompt")


def is_trained(mark: Any) -> bool:
    """Returns whether a chat turn's weight or flag marks it as trained. Refuses any weight other than 0 or 1."""
    text = str(mark).strip().lower()
    if text not in ("true", "1", "1.0", "false", "0", "0.0"):
        raise UnusableRow("a turn has a weight other than 0 or 1, and turns are only trained in full or not at all")
    return text in ("true", "1", "1.0")


def is_conversation(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_SERIALIZED_TURNS.match(value))
    return any(isinstance(item, dict) for item in as_list(without_nulls(value)))


def text_or_turns(value: Any, what: str, images: list[Any]) -> str | list[Message]:
    if isinstance(value, str) and _SERIALIZED_TURNS.match(value):
        with suppress(UnusableRow):
            return turns(value, images)
    value = without_nulls(value)
    if isinstance(value, list | dict):
        return turns(value, images)
    return as_text(value, what)


def turns(value: Any, images: list[Any]) -> list[Message]:
    """Parses a conversation into chat messages. Images that are given inside the turns are added to `images`."""
    result: list[Message] = []
    for item in as_list(structure(value, "the conversation")):
        turn = _parse_turn(item, images)
        only_calls = "tool_calls" in turn and not turn["content"] and "reasoning_content" not in turn
        if only_calls and result and result[-1]["role"] == "assistant" and result[-1].get("train") == turn.get("train"):
            result[-1].setdefault("tool_calls", []).extend(turn["tool_calls"])  # Parallel calls are one turn.
        else:
            result.append(turn)
    return result


def _parse_turn(item: Any, images: list[Any]) -> Message:
    if not isinstance(item, dict):
        raise UnusableRow("a turn is not an object with role and content")
    if "role" not in item or "content" not in item:
        item = {str(key).lower(): value for key, value in item.items()}
    speaker = str(item.get("role", item.get("from", ""))).strip().lower()
    if not speaker:
        raise UnusableRow("a turn has no role")
    if speaker not in _ROLE_ALIASES:
        raise UnusableRow(f"a turn has the unknown role {speaker[:20]!r}")
    role = _ROLE_ALIASES[speaker]
    content = item.get("content", item.get("value"))
    calls = item.get("tool_calls") or item.get("function_call")
    if role == "call":
        role = "assistant"
        calls = content
        content = None
    reasoning = ""
    if role == "assistant":
        reasoning = _reasoning(item, content)
    if content is None and not calls and not reasoning:
        raise UnusableRow("a turn has no content")
    if role == "tool" and not isinstance(content, str) and not _is_content_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    turn: Message = {"role": role, "content": ""}
    if content is not None:
        turn["content"] = _content_text(content, images)
    if calls:
        turn["tool_calls"] = [_parse_call(call) for call in as_list(structure(calls, "a tool call"))]
    if reasoning:
        turn["reasoning_content"] = reasoning
    if len(item) > 2:
        for key in _KEPT_KEYS:
            if item.get(key) not in (None, ""):
                turn[key] = item[key]
        if role == "assistant" and not _carries_loss(item):
            turn["train"] = False
    return turn


def _reasoning(item: dict[str, Any], content: Any) -> str:
    for key in REASONING_KEYS:
        if item.get(key):
            return as_text(item[key], "a turn's reasoning")
    if not _is_content_parts(content):
        return ""
    texts = []
    for part in content:
        if part["type"] in REASONING_KEYS:
            texts.append(as_text(part.get(part["type"], part.get("text", "")), "a turn's reasoning"))
    return "".join(texts)


def _carries_loss(item: dict[str, Any]) -> bool:
    if "masked" in item and is_trained(item["masked"]):
        return False
    return all(is_trained(item[key]) for key in _TRAIN_KEYS if item.get(key) not in (None, ""))


def _is_content_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _content_text(content: Any, images: list[Any]) -> str:
    if not _is_content_parts(content):
        return as_text(content, "a turn's content")
    texts = []
    for part in content:
        if part["type"] in ("text", "input_text", "output_text"):
            texts.append(as_text(part.get("text", ""), "a text part"))
        elif part["type"] in ("image", "image_url", "input_image"):
            texts.append("<image>")
            for key in ("image", "image_url", "url", "path"):
                if key in part:
                    images.append(part[key])
                    break
        elif part["type"] not in REASONING_KEYS:
            raise UnusableRow(f"a turn has a part of type {str(part['type'])[:20]!r}")
    return "".join(texts)


def _function(item: Any, what: str) -> dict[str, Any]:
    function = None
    if isinstance(item, dict):
        function = item.get("function", item)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UnusableRow(f"{what} has no name")
    return function


def _parse_call(call: Any) -> dict[str, Any]:
    function = _function(call, "a tool call")
    arguments = function.get("arguments") or function.get("parameters") or {}
    if isinstance(arguments, str):
        arguments = structure(arguments, "a tool call's argument text")
    if not isinstance(arguments, dict):
        raise UnusableRow("a tool call's arguments are not an object")
    parsed = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if "id" in call:
        return {"id": call["id"], **parsed}
    return parsed


def tool_schemas(value: Any) -> list[dict[str, Any]] | None:
    schemas = []
    for tool in as_list(structure(value, "tools")):
        if isinstance(tool, str):
            tool = structure(tool, "a tool")
        schemas.append({"type": "function", "function": _function(tool, "a tool")})
    return schemas or None


def history_turns(value: Any, images: list[Any]) -> list[Message]:
    pairs = as_list(structure(value, "history"))
    if all(isinstance(pair, dict) for pair in pairs):
        return turns(pairs, images)
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise UnusableRow("history is not a list of [user, assistant] pairs")
    messages: list[Message] = []
    for question, answer in pairs:
        messages.append({"role": "user", "content": as_text(question, "a turn of history")})
        messages.append({"role": "assistant", "content": as_text(answer, "a turn of history")})
    return messages


def transcript_turns(text: str) -> list[Message] | None:
    """Parses a "Human: ... Assistant: ..." transcript into turns. Returns None for any other text."""
    before, *parts = _TRANSCRIPT_TURN.split(text)
    if before or parts[:1] != ["Human"] or "Assistant" not in parts[::2]:
        return None
    messages: list[Message] = []
    for speaker, content in zip(parts[::2], parts[1::2], strict=True):
        messages.append({"role": _ROLE_ALIASES[speaker.lower()], "content": content.strip()})
    return messages
