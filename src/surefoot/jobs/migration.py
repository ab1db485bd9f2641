"""Lets a run of the first release go on, although some of its rows are now encoded differently.

Its checkpoints know the data only by a checksum of the tokens, so corrected tokens look like other data. They are
accepted where the template or the rows have something that the first release got wrong, and the rows' number agrees.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from surefoot.data.encode import EncodedDataset, Encoder, messages_of
from surefoot.errors import log
from surefoot.groups import Example
from surefoot.jobs.identity import BY_TEXT, describe_tokens
from surefoot.jobs.inputs import Inputs
from surefoot.jobs.setup import JobSetup
from surefoot.reporting.folder import read_lines
from surefoot.training.checkpoints import Checkpoint


def with_todays_checksums(saved: Checkpoint, identity: Mapping[str, Any], setup: JobSetup) -> Checkpoint:
    """Where the checkpoint's own stand for the same rows."""
    inputs = setup.inputs
    accepted = {}
    for key, sets in (("data", inputs.train), ("pretrain.data", inputs.pretrain)):
        # A large data set used to be known by all of its tokens, too.
        stored = saved.identity[key]
        is_other_kind = BY_TEXT in identity[key] and BY_TEXT not in stored
        if is_other_kind and stored.split()[0] == identity[key].split()[0] and stored == describe_tokens(sets):
            accepted[key] = identity[key]
    saved = replace(saved, identity=saved.identity | accepted)
    return _accept_reencoded_data(saved, identity, inputs, "input" in setup.config.columns)


def _accept_reencoded_data(
    saved: Checkpoint, identity: Mapping[str, Any], inputs: Inputs, maps_input: bool
) -> Checkpoint:
    """The checkpoint with today's checksums, where those may differ by a correction alone."""
    if "definition" in saved.state:  # Only later releases write it.
        return saved
    accepted = {}
    for key, sets in (("data", inputs.train), ("pretrain.data", inputs.pretrain)):
        if saved.identity[key] == identity[key] or not _has_same_rows(saved, key, sets):
            continue
        examples = [example for data in sets for example in data.examples]
        is_affected = maps_input or any(data.skipped for data in sets) or _template_is_affected(inputs.encoder)
        if is_affected or any(_row_is_affected(example, inputs.encoder) for example in examples):
            accepted[key] = identity[key]
    if accepted:
        log.warning(
            "This run began under surefoot 0.1.0, which encoded some of its rows differently. From step "
            f"{saved.step + 1} on they are encoded as `surefoot inspect` shows. Whether the rows themselves are "
            "unchanged cannot be checked. For a run that is right throughout, start again in another folder."
        )
    return replace(saved, identity=saved.identity | accepted)


def _has_same_rows(saved: Checkpoint, key: str, sets: Sequence[EncodedDataset]) -> bool:
    """Their number may differ only by rows that one of the two releases skips."""
    count = int(saved.identity[key].split()[0])
    usable = sum(len(data.groups) for data in sets)
    warnings = read_lines(saved.path.parent.parent / "warnings.jsonl")
    skipped_before = any(": skipped " in warning["message"] for warning in warnings)
    return count <= usable + sum(data.skipped for data in sets) and (count >= usable or skipped_before)


def _template_is_affected(encoder: Encoder) -> bool:
    template = encoder.template
    writer = template.writer
    ends_differently = writer.answer_ending.opens_next_turn or any(writer.answer_wrapping)
    return bool(writer.reasoning or ends_differently or encoder.filled_fields or "strftime_now" in template.source)


def _row_is_affected(example: Example, encoder: Encoder) -> bool:
    template = encoder.template
    if example.tools or example.prefilled or encoder.template_for(example) is not template:
        return True
    messages = messages_of(example)
    for reply in example.replies:
        if isinstance(reply.content, str):
            messages.append({"role": "assistant", "content": reply.content})
        else:
            messages += reply.content
    for message in messages:
        if message.keys() & {"train", "reasoning_content", "tool_calls"} or message["role"] == "tool":
            return True
        content = message["content"]
        if template.writer.headers.match(content, template.writer.bos) or "<think>" in content:
            return True
        if any(token in content for token in template.specials):
            return True
    return False
