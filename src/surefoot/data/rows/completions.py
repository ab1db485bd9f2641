"""Reads the replies that a row holds in columns of their own: a completion, a ranked list, or a preference pair."""

import math
import re
from os.path import commonprefix
from typing import Any

from surefoot.data.rows import messages as chat
from surefoot.data.rows.columns import COMPLETION_COLUMNS, Ambiguous, Fields, Purpose, field_for_role, has_completion
from surefoot.data.rows.messages import Content, UnusableRow
from surefoot.groups import Message, Reply


def make_reply(content: Content, score: float = 0.0) -> Reply:
    if isinstance(content, list):
        if not content or content[0]["role"] != "assistant":
            raise UnusableRow("a reply does not begin with an assistant turn")
        if len(content) == 1 and len(content[0]) == 2:
            return Reply(content[0]["content"], score)
    return Reply(content, score)


def completion_replies(fields: Fields, purpose: Purpose | None) -> list[Reply]:
    """Returns the replies in a completion column: one, a ranked list, or a scored list."""
    try:
        value = field_for_role(fields, "completion", (*COMPLETION_COLUMNS, "answers"))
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
        return sorted(map(_scored_reply, value), key=lambda reply: -reply.score)
    if chat.is_plain_list(value):
        if purpose == "preferences" and not has_completion(fields):
            raise Ambiguous("answers has no scores. If it is ranked, best first, set columns.completion=answers")
        replies = []
        for rank, item in enumerate(value):
            score = len(value) - rank - 1.0  # The last gets 0.
            replies.append(Reply(chat.as_text(item, "a reply"), score))
        return replies
    try:
        return [make_reply(chat.text_or_turns(value, "the reply", []))]
    except UnusableRow:
        if purpose == "prompts":  # Then it is just a column for the rewards.
            return []
        raise


def _scored_reply(item: dict[str, Any]) -> Reply:
    try:
        score = float(item["score"])
    except (TypeError, ValueError, OverflowError):
        score = math.nan
    if not math.isfinite(score):
        raise UnusableRow("a score is not a finite number")
    text = None
    for key in ("answer", "response", "text", "content"):
        if key in item:
            text = item[key]
            break
    return Reply(chat.as_text(text, "a scored answer"), score)


def read_pair(
    fields: Fields, prompt: Content | None, last_reply: list[Reply], purpose: Purpose | None, images: list[Any]
) -> tuple[Content | None, list[Reply]]:
    """Returns a preference row's prompt and chosen and rejected replies, splitting off a prompt that both repeat."""
    sides: list[Content] = []
    if "chosen" in fields:
        # Both sides repeat the prompt's images, so they are collected once at most.
        chosen_images = images if prompt is None else []
        sides.append(chat.text_or_turns(fields["chosen"], "chosen", chosen_images))
    if "rejected" in fields:
        sides.append(chat.text_or_turns(fields["rejected"], "rejected", []))
    if "chosen" not in fields:
        best = last_reply or completion_replies(fields, purpose)
        if not best:
            raise UnusableRow("no chosen reply", "chosen")
        sides.insert(0, best[0].content)

    if prompt is None and all(isinstance(side, str) for side in sides):
        texts = [str(side) for side in sides]
        sides = [chat.transcript_turns(text) or text for text in texts]
        if any(isinstance(side, str) for side in sides):
            shared = 0
            if len(texts) == 2:
                shared = _shared_prefix_length(texts[0], texts[1])
            prompt = texts[0][:shared]
            sides = [text[shared:] for text in texts]

    conversations = []  # The sides that repeat the prompt.
    for side in sides:
        if isinstance(side, list) and side and side[0]["role"] != "assistant":
            conversations.append(side)
    if conversations:
        shared = _shared_turn_count(conversations[0], conversations[-1])
        prompt = conversations[0][:shared]
        for index, side in enumerate(sides):
            if side in conversations:
                sides[index] = side[shared:]
    return prompt, [make_reply(side, score) for side, score in zip(sides, (1.0, 0.0), strict=False)]


def _shared_turn_count(chosen: list[Message], rejected: list[Message]) -> int:
    """Counts the leading turns that the chosen and rejected conversations share, up to an assistant's reply in both."""
    shared = 0
    for index in range(1, min(len(chosen), len(rejected))):
        if chosen[index - 1] != rejected[index - 1]:
            break
        both_reply = chosen[index]["role"] == "assistant" and rejected[index]["role"] == "assistant"
        if both_reply and chosen[index - 1]["role"] != "assistant":
            shared = index
    if not shared:
        raise UnusableRow("chosen and rejected answer different prompts")
    return shared


def _shared_prefix_length(chosen: str, rejected: str) -> int:
    """Returns the length of the prefix that chosen and rejected text share, cut before a space or at CJK characters."""
    first_difference = len(commonprefix([chosen[:-1], rejected[:-1]]))  # noqa: RUF071
    for end in range(first_difference, 0, -1):
        at_space = chosen[end].isspace() and rejected[end].isspace() and not chosen[end - 1].isspace()
        if at_space or "\u3001" <= chosen[end - 1] <= "\u9fff" or "\uff01" <= chosen[end - 1] <= "\uff1f":
            return end
    return 0
