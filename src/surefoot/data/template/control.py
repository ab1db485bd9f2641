"""Finds out which special tokens give a conversation its structure, so that no message may bring its own."""

import re
from collections.abc import Collection
from contextlib import suppress

from surefoot.data.rows.messages import UnusableRow
from surefoot.data.template.discover import ASSISTANT, CALL, REASONING, SYSTEM, USER, offering, try_render
from surefoot.data.template.render import ControlTokens
from surefoot.data.template.spelling import Spellings
from surefoot.data.template.turns import TurnWriter
from surefoot.errors import InputError
from surefoot.replies import THINK

_WORD_IN_A_SENTENCE = re.compile(r"(?<=[a-z,]) \S+")
"""Matches a word inside a sentence. A token there is only mentioned, as in "Answer <yes> or <no>."."""


def find_control_tokens(
    writer: TurnWriter, source: str, specials: Collection[str], stops: Collection[str]
) -> ControlTokens:
    """Finds the special tokens that structure a chat template's conversations. `stops` are the sampler's stops."""
    renderer = writer.renderer
    tokenizer = renderer.tokenizer
    specials = [token for token in specials if not token[0].isalnum()]  # An added word is no marker.
    frame = try_render(renderer, [SYSTEM, USER, ASSISTANT, USER], ask=True)
    frame += try_render(renderer, [USER, ASSISTANT])
    frame = _WORD_IN_A_SENTENCE.sub(" ", frame)
    form = writer.reasoning or THINK
    framing = {token for token in specials if token in frame} - {form.open.strip(), form.close.strip()}
    named = [getattr(tokenizer, f"{role}_token") for role in ("bos", "pad", "unk", "sep", "cls")]
    framing.update(filter(None, [*named, renderer.image_tag]), stops)

    own_text = ""
    with suppress(InputError, UnusableRow):
        own_text += writer.turn([USER], ASSISTANT | {"reasoning_content": REASONING}, None)[1]
        own_text += writer.calls_text(CALL)
    inside_turns = {token for token in framing if token in own_text} - set(stops)

    offer = try_render(renderer, [USER], offering(CALL), ask=True)
    markers = {token for token in specials if token in source or token in offer or token in own_text}
    closers = set(stops)
    if writer.call_ending != writer.answer_ending:
        closers.discard(writer.call_ending.token)
    return ControlTokens(
        in_messages=Spellings(framing),
        in_raw_replies=Spellings(framing - inside_turns),
        in_tool_text=Spellings({*framing, *markers, *tokenizer.all_special_tokens}),
        closers=tuple(sorted(closers)),
    )
