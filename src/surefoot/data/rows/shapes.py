"""Recognises a row's shape and turns it into an `Example`. Each row is read as it would be alone."""

import base64
import os
import re
from collections.abc import Mapping
from typing import Any

from surefoot.data.rows import messages as chat
from surefoot.data.rows.columns import (
    Ambiguous,
    Fields,
    Purpose,
    check_roles,
    column_roles,
    has_completion,
    is_blank,
    row_fields,
)
from surefoot.data.rows.gold import read_gold
from surefoot.data.rows.messages import Content, UnusableRow
from surefoot.data.rows.prompt_replies import PromptAndReplies, read_exchange
from surefoot.data.rows.task import NO_TASK, Task
from surefoot.errors import InputError
from surefoot.groups import Example, Reply

PURPOSES: dict[str, Purpose] = {
    "task": "tasks",
    "prompt": "prompts",
    "demonstration": "demonstrations",
    "prompt_and_reply": "demonstrations",
    "preference": "preferences",
    "comparison": "preferences",
    "rating": "ratings",
}
"""What a row must have for each of the encoder's methods."""


def parse_row(
    row: Mapping[str, Any],
    file: str,
    line: int,
    columns: Mapping[str, str],
    purpose: Purpose | None,
    name: str,
    task: Task = NO_TASK,
) -> Example:
    fields = row_fields(row, columns)
    if purpose == "tasks":
        return _task(fields, row, file, line, name)
    inline_images: list[Any] = []
    fields = task.with_prompt(fields, row)
    prompt, replies, is_conversation, prefilled = read_exchange(
        _with_null_arguments(fields, file), purpose, inline_images
    )
    if purpose == "prompts":
        gold = read_gold(fields, replies)
        replies = []
    elif purpose == "ratings":
        gold = None
        replies = _rated(fields, replies)
    else:
        gold = read_gold(fields, [])
        replies = _apply_label(fields, replies or _worked_answer(fields), purpose)
    _check_usable(prompt, replies, purpose, may_lack_prompt="rejected" in fields)
    tools = None
    if "tools" in fields:
        tools = chat.tool_schemas(fields["tools"])
    return Example(
        prompt=task.finish(prompt, fields, row),
        replies=tuple(replies),
        gold=gold,
        row=row,
        source=str(fields.get("data_source", name)),
        file=file,
        line=line,
        tools=tools,
        images=_images(fields.get("images", inline_images), file),
        train_history=is_conversation or "history" in fields,
        prefilled=prefilled,
        template_variables=_template_variables(fields),
    )


def _with_null_arguments(fields: Fields, file: str) -> Fields:
    for role, value in fields.items():
        if type(value) is list and any(type(turn) is dict and turn.get("tool_calls") for turn in value):
            is_from_json = file.endswith((".json", ".jsonl", ".json.gz", ".jsonl.gz"))
            fields = fields | {role: chat.with_null_arguments_kept(value, is_from_json)}
    return fields


def _task(fields: Fields, row: Mapping[str, Any], file: str, line: int, name: str) -> Example:
    """Reads a data row for an agent, which writes its own prompts. The row's prompt only serves rewards and reports."""
    try:
        exchange = read_exchange(fields, "prompts", [])
    except (UnusableRow, Ambiguous):
        exchange = PromptAndReplies(None, [])
    return Example(
        exchange.prompt,
        gold=read_gold(fields, exchange.replies),
        row=row,
        source=str(fields.get("data_source", name)),
        file=file,
        line=line,
        template_variables=_template_variables(fields),
    )


def example_for_grading(
    row: Mapping[str, Any], file: str, line: int, columns: Mapping[str, str], task: Task = NO_TASK
) -> Example:
    """Builds an example with the prompt and gold of a row to be graded. Its response is never taken for the gold."""
    check_roles(columns)
    fields = row_fields(row, columns)
    if "response" in fields:
        del fields["response"]
    else:
        fields.pop("completion", None)
    try:
        fields = task.with_prompt(fields, row)
        exchange = read_exchange(fields, "prompts", [])
    except (UnusableRow, Ambiguous):
        exchange = PromptAndReplies("", [])
    try:
        gold = read_gold(fields, exchange.replies)
        variables = _template_variables(fields)
    except (UnusableRow, Ambiguous) as problem:
        raise InputError(f"{file}:{line}: {problem}.") from None
    return Example(
        task.finish(exchange.prompt, fields, row) or "",
        gold=gold,
        row=row,
        source=str(fields.get("data_source", "")),
        file=file,
        line=line,
        template_variables=variables,
    )


def roles_by_column(row: Mapping[str, Any], columns: Mapping[str, str]) -> dict[Any, str]:
    """Maps a data row's columns to roles such as prompt, or else to their names, omitting those `columns` overrules."""
    pairs = column_roles(tuple(row), tuple(columns.items()))
    return {key: role for role, key in reversed(pairs)}


def _template_variables(fields: Fields) -> dict[str, Any] | None:
    if "chat_template_kwargs" not in fields:
        return None
    variables = chat.structure(fields["chat_template_kwargs"], "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise UnusableRow("chat_template_kwargs is not an object")
    return variables


def _worked_answer(fields: Fields) -> list[Reply]:
    """Returns the solution or answer column as the reply, for a row that has no other."""
    names = ["solution", "canonical_solution"]
    if "test_list" in fields:
        names.append("code")
    names.append("answer")
    for name in names:
        if type(fields.get(name)) in (str, int, float):
            return [Reply(chat.as_text(fields[name], "the answer"))]
    return []


def _rated(fields: Fields, replies: list[Reply]) -> list[Reply]:
    """Returns a row's replies for KTO, scored 1 if desirable and 0 if not. A preference pair gives one of each."""
    if len(replies) > 1 and replies[0].score != replies[-1].score:
        return [Reply(replies[0].content, 1.0), Reply(replies[-1].content, 0.0)]
    if len(replies) != 1 or is_blank(replies[0].content):
        raise UnusableRow("no single reply to rate", "completion")
    label = str(fields.get("desirable", fields.get("label"))).strip().lower()
    if label not in ("true", "1", "1.0", "false", "0", "0.0"):
        raise UnusableRow("no label that is true or false", "label")
    return [Reply(replies[0].content, float(label in ("true", "1", "1.0")))]


def _apply_label(fields: Fields, replies: list[Reply], purpose: Purpose | None) -> list[Reply]:
    """Applies the `label` of an unpaired preference row, which says whether its one reply is good."""
    is_unpaired = len(replies) == 1 and has_completion(fields)
    if not is_unpaired or purpose == "preferences":
        return replies
    label = str(fields.get("desirable", fields.get("label"))).strip().lower()
    if label in ("0", "1") and "desirable" not in fields:
        raise Ambiguous(
            "label could rate the reply or be the gold answer. Set columns.label=label or columns.answer=label"
        )
    if label in ("false", "0") and purpose == "demonstrations":
        raise UnusableRow("its label marks the reply as bad")
    if label in ("true", "1"):
        return [Reply(replies[0].content, 1.0)]
    return replies


def _check_usable(prompt: Content | None, replies: list[Reply], purpose: Purpose | None, may_lack_prompt: bool) -> None:
    if isinstance(prompt, list):
        prompt = "".join(turn["content"] for turn in prompt if turn["role"] != "system").strip()
    is_text = prompt is None and purpose in (None, "demonstrations")
    if not (prompt or is_text or (may_lack_prompt and purpose != "prompts")):
        raise UnusableRow("no prompt", "prompt", "messages")
    if purpose == "demonstrations" and (not replies or is_blank(replies[0].content)):
        raise UnusableRow("no reply to learn from", "completion")
    if purpose == "preferences":
        if len(replies) < 2:
            raise UnusableRow("fewer than two replies to compare", "chosen", "rejected")
        if replies[0].score == replies[-1].score:
            raise UnusableRow("all replies have the same score")
        if all(reply.content == replies[0].content for reply in replies):
            raise UnusableRow("the replies are identical")


def _images(value: Any, file: str) -> tuple[Any, ...]:
    if isinstance(value, str) and value.startswith("["):
        value = chat.structure(value, "images")
    items = chat.as_list(chat.without_nulls(value))
    return tuple(_image(item, file) for item in items if item is not None)


def _image(item: Any, file: str) -> Any:
    """Returns an image's source as an absolute path, a URL, bytes, or an image object from Python."""
    if isinstance(item, dict):
        if isinstance(item.get("bytes"), str):
            try:
                return base64.b64decode(item["bytes"])
            except ValueError:
                raise UnusableRow("an image's bytes are not base64") from None
        for key in ("bytes", "path", "url", "image"):
            if key in item:
                item = item[key]
                break
    if isinstance(item, str) and not re.match(r"\w+://|data:", item):
        folder = ""
        if os.path.isfile(file):
            folder = os.path.dirname(file)
        return os.path.abspath(os.path.join(folder, os.path.expanduser(item)))
    return item
