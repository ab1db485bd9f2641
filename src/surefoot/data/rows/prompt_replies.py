"""Splits a row into its prompt and its replies."""

from typing import Any, NamedTuple

from surefoot.data.rows import messages as chat
from surefoot.data.rows.columns import PROMPT_COLUMNS, Fields, Purpose, field_for_role, has_completion
from surefoot.data.rows.completions import completion_replies, make_reply, read_pair
from surefoot.data.rows.messages import Content, UnusableRow
from surefoot.groups import Message, Reply


class PromptAndReplies(NamedTuple):
    prompt: Content | None
    replies: list[Reply]
    is_conversation: bool = False
    """Whether prompt and reply came as one list of turns."""
    prefilled: bool = False


def read_exchange(fields: Fields, purpose: Purpose | None, images: list[Any]) -> PromptAndReplies:
    """Splits a row into its prompt and replies. Images that are given inside the turns are added to `images`."""
    if "loss_mask" in fields and purpose != "prompts":
        messages = _masked_messages(fields)
        if messages:
            fields = fields | {"messages": messages}
    prompt = _read_prompt(fields, images)
    last_reply: list[Reply] = []
    prefilled = False
    if isinstance(prompt, list):
        prefilled = _is_prefilled(prompt, purpose, fields)
        if not prefilled:
            prompt, last_reply = _split_last_reply(prompt, purpose, fields)

    is_pair = "chosen" in fields or "rejected" in fields
    if is_pair:
        original_prompt = prompt
        prompt, replies = read_pair(fields, prompt, last_reply, purpose, images)
        prefilled = prefilled and prompt is original_prompt
    elif prompt is None and "text" in fields:
        return PromptAndReplies(None, [Reply(chat.as_text(fields["text"], "the text"))])
    else:
        replies = last_reply or completion_replies(fields, purpose)

    if prompt is None:
        roles = ["prompt", "messages"]
        if purpose not in ("prompts", "preferences"):
            roles.append("text")
        raise UnusableRow("no prompt", *roles)
    if "history" in fields or "system" in fields:
        prompt = _with_earlier_turns(prompt, fields, images)
    is_conversation = bool(last_reply) and not is_pair
    return PromptAndReplies(prompt, replies, is_conversation, prefilled)


def _with_earlier_turns(prompt: Content, fields: Fields, images: list[Any]) -> Content:
    """Puts the system prompt and the history before the prompt."""
    earlier: list[Message] = []
    if "history" in fields:
        earlier = chat.history_turns(fields["history"], images)
    has_system_turn = prompt and isinstance(prompt, list) and prompt[0]["role"] == "system"
    if "system" in fields and not has_system_turn:
        earlier.insert(0, {"role": "system", "content": chat.as_text(fields["system"], "the system prompt")})
    if not earlier:
        return prompt
    if isinstance(prompt, list):
        return earlier + prompt
    return [*earlier, {"role": "user", "content": prompt}]


def _read_prompt(fields: Fields, images: list[Any]) -> Content | None:
    if "messages" in fields:
        return _with_inputs(chat.turns(fields["messages"], images), [fields.get("suffix")])
    is_alpaca = "instruction" in fields and "prompt" not in fields
    candidates: tuple[str, ...] = PROMPT_COLUMNS
    if is_alpaca:
        candidates = PROMPT_COLUMNS[:-1]  # Its `input` is added to the instruction below.
    value = field_for_role(fields, "prompt", candidates)
    if value is None and "test_list" in fields:
        value = fields.get("text")
    if value is None:
        return None
    prompt = chat.text_or_turns(value, "the prompt", images)
    inputs = [fields.get("suffix")]
    if is_alpaca:
        inputs.append(fields.get("input"))
    if isinstance(prompt, str) and "answers" in fields:
        inputs.append(fields.get("prefix"))
    prompt = _with_inputs(prompt, inputs)
    if isinstance(prompt, str) and "test_list" in fields:
        tests = chat.as_list(chat.structure(fields["test_list"], "test_list"))
        if tests:
            prompt += f"\nYour code should pass this test:\n{tests[0]}"  # Nothing else gives the function's name.
    return prompt


def _with_inputs(prompt: Content, inputs: list[Any]) -> Content:
    """Appends each of a data row's input columns on a new line to the prompt, or to its last user turn."""
    added = ""
    for value in inputs:
        if value is not None:
            added += "\n" + chat.as_prompt_text(value)
    if isinstance(prompt, str):
        return prompt + added
    for turn in reversed(prompt):
        if turn["role"] == "user":
            turn["content"] += added
            break
    return prompt


def _is_prefilled(turns: list[Message], purpose: Purpose | None, fields: Fields) -> bool:
    """Whether a prompt column ends in the start of a reply, whose rest is sampled or stands in another column."""
    if "messages" in fields or len(turns) < 2 or turns[-1]["role"] != "assistant" or "tool_calls" in turns[-1]:
        return False
    return purpose == "prompts" or has_completion(fields) or "chosen" in fields


def _split_last_reply(
    turns: list[Message], purpose: Purpose | None, fields: Fields
) -> tuple[list[Message], list[Reply]]:
    assistant_indices = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    is_answered = has_completion(fields) or "chosen" in fields
    if is_answered and "messages" not in fields and purpose != "prompts":
        return turns, []
    # SFT can use a conversation that ends on a question nobody answered: up to the last answer.
    may_trim = purpose == "demonstrations" and not (is_answered or "answer" in fields or "solution" in fields)
    if assistant_indices and (assistant_indices[-1] == len(turns) - 1 or may_trim):
        return turns[: assistant_indices[-1]], [make_reply([turns[assistant_indices[-1]]])]
    return turns, []


def _masked_messages(fields: Fields) -> list[Any]:
    """Returns the messages marked by the row's `loss_mask`, which covers all messages or only the assistant's."""
    mask = chat.as_list(chat.structure(fields["loss_mask"], "loss_mask"))
    messages = chat.as_list(chat.structure(fields.get("messages", []), "the conversation"))
    marked = []
    for item in messages:
        turn = chat.turns([item], [])[0]
        if len(mask) == len(messages) or turn["role"] == "assistant":
            marked.append(item)
    if len(mask) != len(marked) and not all(map(chat.is_trained, mask)):
        raise UnusableRow("its loss_mask has neither one mark for each message nor one for each of the assistant's")
    for item, mark in zip(marked, mask, strict=False):
        if not chat.is_trained(mark):
            item["train"] = False
    return messages
