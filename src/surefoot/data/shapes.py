"""Recognises a row's shape and turns it into an `Example`. Each row is read as it would be alone."""

import base64
import difflib
import math
import os
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from surefoot.data import messages as chat
from surefoot.data.messages import Unusable
from surefoot.data.text import column_key
from surefoot.errors import InputError
from surefoot.groups import Example, Message, Reply

Purpose = Literal["prompts", "demonstrations", "preferences"]
PURPOSES: dict[str, Purpose] = {
    "prompt": "prompts",
    "demonstration": "demonstrations",
    "preference": "preferences",
    "comparison": "preferences",
}
"""What a row must have for each of the encoder's methods."""
Content = str | list[Message]
Fields = dict[str, Any]
"""A row's values by role, without the blank ones."""

_PROMPTS = ("question", "problem", "query", "instruction", "input")
_COMPLETIONS = ("response", "output")
_RIVALS = {
    "prompt": (*_PROMPTS, "messages", "text"),
    "messages": ("prompt", *_PROMPTS, "text"),
    "text": ("prompt", *_PROMPTS, "messages", "chosen", "rejected"),
    "completion": (*_COMPLETIONS, "answers", "chosen"),
    "response": ("completion", "output", "answers", "chosen"),
}
"""The columns that are no longer looked at once the user has said where a role is."""
ROLES = (*_RIVALS, "chosen", "rejected", "answer", "tests", "system", "history", "input", "label", "tools", "images")
_ALIASES = {
    **dict.fromkeys(["conversations", "conversation"], "messages"),
    **dict.fromkeys(["rejected_response", "rejected_messages"], "rejected"),
    "image": "images",
    "system_prompt": "system",
}
COLUMN_NAMES = frozenset({*ROLES, *_PROMPTS, *_COMPLETIONS, *_ALIASES, "q", "answers", "solution"})
"""A table's header is known by these."""
_LAST_LINE_ANSWER = re.compile(r"####[ \t]*([^\s#][^\n#]{0,200})\Z")


class Ambiguous(Exception):
    """The row can be read in two ways, and only the user knows which is meant."""


class _Exchange(NamedTuple):
    prompt: Content | None
    replies: list[Reply]
    is_conversation: bool = False
    """Whether prompt and reply came as one list of turns."""
    prefilled: bool = False


def check_roles(columns: Mapping[str, str]) -> None:
    for role, column in columns.items():
        if role not in ROLES:
            nearest = difflib.get_close_matches(role, ROLES, n=1)
            guess = f"Did you mean columns.{nearest[0]}? " if nearest else ""
            raise InputError(f"columns.{role}={column}: no such role. {guess}The roles are {', '.join(ROLES)}.")


def understand(
    row: Mapping[str, Any], file: str, line: int, columns: Mapping[str, str], purpose: Purpose | None, name: str
) -> Example:
    fields = _fields(row, columns)
    inline: list[Any] = []
    prompt, replies, is_conversation, prefilled = _exchange(fields, purpose, inline)
    gold = _gold(fields, replies if purpose == "prompts" else [])
    if purpose != "prompts":
        replies = _labelled(fields, replies or _worked_answer(fields, prompt), purpose)
    _check(prompt, replies, purpose, may_lack_prompt="rejected" in fields)
    return Example(
        prompt=prompt,
        replies=() if purpose == "prompts" else tuple(replies),
        gold=gold,
        row=row,
        source=str(fields.get("data_source", name)),
        file=file,
        line=line,
        tools=chat.tool_schemas(fields["tools"]) if "tools" in fields else None,
        images=_images(fields.get("images", inline), file),
        train_history=is_conversation or "history" in fields,
        prefilled=prefilled,
        template_variables=_template_variables(fields),
    )


def example_for_grading(row: Mapping[str, Any], file: str, line: int, columns: Mapping[str, str]) -> Example:
    """The prompt and gold answer of a row whose response is to be graded, and so is never taken for the gold."""
    check_roles(columns)
    fields = _fields(row, columns)
    fields.pop("response" if "response" in fields else "completion", None)
    try:
        exchange = _exchange(fields, "prompts", [])
    except (Unusable, Ambiguous):
        exchange = _Exchange("", [])
    try:
        gold = _gold(fields, exchange.replies)
        variables = _template_variables(fields)
    except (Unusable, Ambiguous) as problem:
        raise InputError(f"{file}:{line}: {problem}.") from None
    return Example(
        exchange.prompt or "",
        gold=gold,
        row=row,
        source=str(fields.get("data_source", "")),
        file=file,
        line=line,
        template_variables=variables,
    )


def roles_by_column(row: Mapping[str, Any], columns: Mapping[str, str]) -> dict[Any, str]:
    """A column that has no role keeps its own name, and one that a `columns` setting overrules is left out."""
    return {key: role for role, key in reversed(_layout(tuple(row), tuple(columns.items())))}


@lru_cache(maxsize=256)
def _layout(keys: tuple[Any, ...], mapping: tuple[tuple[str, str], ...]) -> list[tuple[str, Any]]:
    """(role, column) for a row with these columns. Of two columns for one role, the later wins unless it is blank."""
    by_name = {column_key(key): key for key in keys}
    mapped = {role: name if name in keys else by_name.get(column_key(name)) for role, name in mapping}
    mapped = {role: key for role, key in mapped.items() if key is not None}
    overruled = {*mapped, *(rival for role in mapped for rival in _RIVALS.get(role, ()))}
    aliases = _ALIASES | ({"q": "question", "a": "answer"} if "q" in by_name else {})  # A lone "A" is an option.
    natural = [(aliases[name], key) for name, key in by_name.items() if name in aliases]
    natural += [(column_key(key), key) for key in keys]
    layout = [(role, key) for role, key in natural if role not in overruled and key not in mapped.values()]
    renamed = {"input": "suffix", "label": "desirable"}  # Mapped, these two have one meaning each.
    return layout + [(renamed.get(role, role), key) for role, key in mapped.items()]


def _fields(row: Mapping[str, Any], columns: Mapping[str, str]) -> Fields:
    return {role: row[key] for role, key in _layout(tuple(row), tuple(columns.items())) if not _is_blank(row[key])}


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value)) or (type(value) is list and not value)


def _has_completion(fields: Fields) -> bool:
    return not fields.keys().isdisjoint(("completion", *_COMPLETIONS))


def _one_of(fields: Fields, role: str, names: tuple[str, ...]) -> Any:
    if role in fields:
        return fields[role]
    found = [name for name in names if name in fields]
    if len({str(fields[name]) for name in found}) > 1:
        settings = " or ".join(f"columns.{role}={name}" for name in found)
        raise Ambiguous(f"the {role} could be {' or '.join(found)}. Say which with {settings}")
    return fields[found[0]] if found else None


def _exchange(fields: Fields, purpose: Purpose | None, images: list[Any]) -> _Exchange:
    if "loss_mask" in fields and purpose != "prompts" and (messages := _masked_messages(fields)):
        fields = fields | {"messages": messages}
    prompt = _prompt(fields, images)
    last: list[Reply] = []
    prefilled = isinstance(prompt, list) and _is_prefilled(prompt, purpose, fields)
    if isinstance(prompt, list) and not prefilled:
        prompt, last = _without_last_reply(prompt, purpose, fields)
    if "chosen" in fields or "rejected" in fields:
        given = prompt
        prompt, replies = _pair(fields, prompt, last, purpose, images)
        prefilled = prefilled and prompt is given
    elif prompt is None and "text" in fields:
        return _Exchange(None, [Reply(chat.as_text(fields["text"], "the text"))])
    else:
        replies = last or _supplied(fields, purpose)
    if prompt is None:
        raise Unusable("no prompt", "prompt", "messages", *(() if purpose in ("prompts", "preferences") else ["text"]))
    before = chat.history_turns(fields["history"], images) if "history" in fields else []
    if "system" in fields and not (prompt and isinstance(prompt, list) and prompt[0]["role"] == "system"):
        before.insert(0, {"role": "system", "content": chat.as_text(fields["system"], "the system prompt")})
    if before:
        prompt = before + (prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}])
    return _Exchange(prompt, replies, bool(last) and "chosen" not in fields and "rejected" not in fields, prefilled)


def _prompt(fields: Fields, images: list[Any]) -> Content | None:
    if "messages" in fields:
        return _with_inputs(chat.turns(fields["messages"], images), [fields.get("suffix")])
    is_alpaca = "instruction" in fields and "prompt" not in fields
    value = _one_of(fields, "prompt", _PROMPTS[:-1] if is_alpaca else _PROMPTS)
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
        for test in chat.as_list(chat.structure(fields["test_list"], "test_list"))[:1]:
            prompt += f"\nYour code should pass this test:\n{test}"  # Nothing else gives the function's name.
    return prompt


def _with_inputs(prompt: Content, inputs: list[Any]) -> Content:
    """Each on a new line after the prompt, or after its last user turn."""
    added = "".join("\n" + chat.as_prompt_text(value) for value in inputs if value is not None)
    if isinstance(prompt, str):
        return prompt + added
    for turn in reversed(prompt):
        if turn["role"] == "user":
            turn["content"] += added
            break
    return prompt


def _is_prefilled(turns: list[Message], purpose: Purpose | None, fields: Fields) -> bool:
    """A prompt column that ends in the assistant's words, where the reply is sampled or stands in another column."""
    if "messages" in fields or len(turns) < 2 or turns[-1]["role"] != "assistant" or "tool_calls" in turns[-1]:
        return False
    return purpose == "prompts" or _has_completion(fields) or "chosen" in fields


def _without_last_reply(
    turns: list[Message], purpose: Purpose | None, fields: Fields
) -> tuple[list[Message], list[Reply]]:
    spoken = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    is_answered = _has_completion(fields) or "chosen" in fields
    if is_answered and "messages" not in fields and purpose != "prompts":
        return turns, []
    # SFT can use a conversation that ends on a question nobody answered: up to the last answer.
    may_trim = purpose == "demonstrations" and not (is_answered or "answer" in fields or "solution" in fields)
    if spoken and (spoken[-1] == len(turns) - 1 or may_trim):
        return turns[: spoken[-1]], [_reply([turns[spoken[-1]]])]
    return turns, []


def _masked_messages(fields: Fields) -> list[Any]:
    """A row's `loss_mask` has one mark for each of its messages, or for each of the assistant's."""
    mask = chat.as_list(chat.structure(fields["loss_mask"], "loss_mask"))
    messages = chat.as_list(chat.structure(fields.get("messages", []), "the conversation"))
    spoken = [item for item in messages if chat.turns([item], [])[0]["role"] == "assistant"]
    marked = messages if len(mask) == len(messages) else spoken
    if len(mask) != len(marked) and not all(map(chat.is_trained, mask)):
        raise Unusable("its loss_mask has neither one mark for each message nor one for each of the assistant's")
    for item, mark in zip(marked, mask, strict=False):
        if not chat.is_trained(mark):
            item["train"] = False
    return messages


def _template_variables(fields: Fields) -> dict[str, Any] | None:
    if "chat_template_kwargs" not in fields:
        return None
    variables = chat.structure(fields["chat_template_kwargs"], "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise Unusable("chat_template_kwargs is not an object")
    return variables


def _reply(content: Content, score: float = 0.0) -> Reply:
    if isinstance(content, list):
        if not content or content[0]["role"] != "assistant":
            raise Unusable("a reply does not begin with an assistant turn")
        if len(content) == 1 and len(content[0]) == 2:
            return Reply(content[0]["content"], score)
    return Reply(content, score)


def _supplied(fields: Fields, purpose: Purpose | None) -> list[Reply]:
    """The replies in a completion column: one, a ranked list, or a scored list."""
    try:
        value = _one_of(fields, "completion", (*_COMPLETIONS, "answers"))
    except Ambiguous:
        if purpose == "prompts":
            return []
        raise
    if value is None:
        return []
    value = chat.without_nulls(value)
    if isinstance(value, str) and re.match(r"""\[\s*\{\s*["'](answer|score)["']""", value) and "answers" in fields:
        value = chat.structure(value, "answers")
    if isinstance(value, list) and value and all(isinstance(item, dict) and "score" in item for item in value):
        return sorted(map(_scored, value), key=lambda reply: -reply.score)
    if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
        if purpose == "preferences" and not _has_completion(fields):
            raise Ambiguous("answers has no scores. If it is ranked, best first, set columns.completion=answers")
        return [Reply(chat.as_text(item, "a reply"), len(value) - rank - 1.0) for rank, item in enumerate(value)]
    try:
        return [_reply(chat.text_or_turns(value, "the reply", []))]
    except Unusable:
        if purpose == "prompts":  # Then it is just a column for the rewards.
            return []
        raise


def _scored(item: dict[str, Any]) -> Reply:
    try:
        score = float(item["score"])
    except (TypeError, ValueError, OverflowError):
        score = math.nan
    if not math.isfinite(score):
        raise Unusable("a score is not a finite number")
    text = next((item[key] for key in ("answer", "response", "text", "content") if key in item), None)
    return Reply(chat.as_text(text, "a scored answer"), score)


def _pair(
    fields: Fields, prompt: Content | None, last: list[Reply], purpose: Purpose | None, images: list[Any]
) -> tuple[Content | None, list[Reply]]:
    found = {"chosen": images if prompt is None else [], "rejected": []}  # Both sides repeat the prompt's images.
    sides = [chat.text_or_turns(fields[role], role, found[role]) for role in found if role in fields]
    if "chosen" not in fields:
        if not (best := last or _supplied(fields, purpose)):
            raise Unusable("no chosen reply", "chosen")
        sides.insert(0, best[0].content)
    if prompt is None and all(isinstance(side, str) for side in sides):
        texts = [str(side) for side in sides]
        sides = [chat.transcript_turns(text) or text for text in texts]
        if any(isinstance(side, str) for side in sides):
            shared = _shared_words(texts[0], texts[-1]) if len(texts) == 2 else 0
            prompt, sides = texts[0][:shared], [text[shared:] for text in texts]
    whole = [side for side in sides if isinstance(side, list) and side and side[0]["role"] != "assistant"]
    if whole:  # These repeat the prompt.
        shared = _shared_turns(whole[0], whole[-1])
        prompt, sides = whole[0][:shared], [side[shared:] if side in whole else side for side in sides]
    return prompt, [_reply(side, score) for side, score in zip(sides, (1.0, 0.0), strict=False)]


def _shared_turns(one: list[Message], other: list[Message]) -> int:
    """How many leading turns are the same and are followed, on both sides, by the assistant."""
    shared = 0
    for index in range(1, min(len(one), len(other))):
        if one[index - 1] != other[index - 1]:
            break
        if one[index]["role"] == other[index]["role"] == "assistant" != one[index - 1]["role"]:
            shared = index
    if not shared:
        raise Unusable("chosen and rejected answer different prompts")
    return shared


def _shared_words(one: str, other: str) -> int:
    """The length of the common start, cut before a space or, in scripts without spaces, after any character."""
    last = min(len(one), len(other)) - 1
    for end in range(next((index for index in range(last) if one[index] != other[index]), last), 0, -1):
        at_space = one[end].isspace() and other[end].isspace() and not one[end - 1].isspace()
        if at_space or "\u3001" <= one[end - 1] <= "\u9fff" or "\uff01" <= one[end - 1] <= "\uff1f":
            return end
    return 0


def _worked_answer(fields: Fields, prompt: Content | None) -> list[Reply]:
    names = ["solution", "canonical_solution", *(["code"] if "test_list" in fields else []), "answer"]
    value = next((fields[name] for name in names if type(fields.get(name)) in (str, int, float)), None)
    return [] if value is None else [Reply(chat.as_text(value, "the answer"))]


def _labelled(fields: Fields, replies: list[Reply], purpose: Purpose | None) -> list[Reply]:
    """Unpaired preference rows say in `label` whether their one reply is good."""
    is_unpaired = len(replies) == 1 and _has_completion(fields)
    if not is_unpaired or purpose == "preferences":
        return replies
    label = str(fields.get("desirable", fields.get("label"))).strip().lower()
    if label in ("0", "1") and "desirable" not in fields:
        raise Ambiguous(
            "label could rate the reply or be the gold answer. Set columns.label=label or columns.answer=label"
        )
    if label in ("false", "0") and purpose == "demonstrations":
        raise Unusable("its label marks the reply as bad")
    return [Reply(replies[0].content, 1.0)] if label in ("true", "1") else replies


def _gold(fields: Fields, replies: list[Reply]) -> Any:
    gold = fields.get("answer")
    if gold is None and "reward_model" in fields:
        grading = chat.structure(fields["reward_model"], "reward_model")
        gold = grading.get("ground_truth") if isinstance(grading, dict) else None
    for candidate in (_tests(fields), *map(fields.get, ("solution", "ground_truth", "gold"))):
        gold = candidate if _is_blank(gold) else gold
    if gold is None and "label" in fields:
        rates_a_reply = _has_completion(fields) or "messages" in fields
        gold = None if rates_a_reply and str(fields["label"]).lower() in ("true", "false") else fields["label"]
    if gold is None and replies and "rejected" not in fields and str(fields.get("label")).lower() != "false":
        accepted = chat.without_nulls(fields.get("answers"))
        are_accepted = isinstance(accepted, list) and not any(isinstance(item, dict) for item in accepted)
        gold = accepted if are_accepted else replies[0].content
    if isinstance(gold, str) and "####" in gold and (marked := _LAST_LINE_ANSWER.search(gold.rstrip())):
        return marked[1]
    return chat.without_nulls(gold) if gold is not None else None


def _tests(fields: Fields) -> Any:
    if "test_list" in fields:
        setup = fields.get("test_setup_code") or "\n".join(map(str, chat.as_list(fields.get("test_imports", []))))
        return {"assert_case": chat.structure(fields["test_list"], "test_list"), "setup": setup}
    if "test" in fields and "entry_point" in fields:
        return {"test_code": fields["test"], "entry_point": fields["entry_point"], "prompt": fields.get("prompt", "")}
    return fields.get("tests", fields.get("input_output"))


def _check(prompt: Content | None, replies: list[Reply], purpose: Purpose | None, may_lack_prompt: bool) -> None:
    if isinstance(prompt, list):
        prompt = "".join(turn["content"] for turn in prompt if turn["role"] != "system").strip()
    is_text = prompt is None and purpose in (None, "demonstrations")
    if not (prompt or is_text or (may_lack_prompt and purpose != "prompts")):
        raise Unusable("no prompt", "prompt", "messages")
    if purpose == "demonstrations" and (not replies or _is_blank(replies[0].content)):
        raise Unusable("no reply to learn from", "completion")
    if purpose == "preferences":
        if len(replies) < 2:
            raise Unusable("fewer than two replies to compare", "chosen", "rejected")
        if replies[0].score == replies[-1].score:
            raise Unusable("all replies have the same score")
        if all(reply.content == replies[0].content for reply in replies):
            raise Unusable("the replies are identical")


def _images(value: Any, file: str) -> tuple[Any, ...]:
    if isinstance(value, str) and value.startswith("["):
        value = chat.structure(value, "images")
    return tuple(_image(item, file) for item in chat.as_list(chat.without_nulls(value)) if item is not None)


def _image(item: Any, file: str) -> Any:
    """A path, a URL, bytes, or an image object from Python."""
    if isinstance(item, dict):
        if isinstance(item.get("bytes"), str):
            try:
                return base64.b64decode(item["bytes"])
            except ValueError:
                raise Unusable("an image's bytes are not base64") from None
        item = next((item[key] for key in ("bytes", "path", "url", "image") if key in item), item)
    if isinstance(item, str) and not re.match(r"\w+://|data:", item):
        folder = os.path.dirname(file) if os.path.isfile(file) else ""
        return os.path.abspath(os.path.join(folder, os.path.expanduser(item)))
    return item
