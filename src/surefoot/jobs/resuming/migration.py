"""Lets a run of an earlier release go on, although some of its rows are now encoded differently.

Its checkpoints know the data only by a checksum of the tokens, so corrected tokens look like other data. They are
accepted where the template or the rows have something that its release got wrong, and the rows' number agrees.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from surefoot.data.conversations import messages_of
from surefoot.data.encode import Encoder
from surefoot.data.encoded import EncodedDataset
from surefoot.data.rows.margins import has_usable_margin, margin_of
from surefoot.data.rows.messages import without_nulls
from surefoot.data.unseen import texts_in
from surefoot.errors import log
from surefoot.groups import Example, Message
from surefoot.jobs.loading import WRITTEN_TOKENS
from surefoot.jobs.resuming.identity import BY_TEXT, describe_tokens
from surefoot.jobs.setup import JobSetup
from surefoot.learner.learner import Learner
from surefoot.models.lora.own_weights import base_rows
from surefoot.parallel.shard import local_tensor, shard_like
from surefoot.runs.checkpoint_index import SafeReader
from surefoot.runs.checkpoints import Checkpoint, CheckpointManager
from surefoot.runs.folder import read_lines


def with_todays_checksums(saved: Checkpoint, identity: Mapping[str, Any], setup: JobSetup) -> Checkpoint:
    """Returns the checkpoint with current data checksums in place of older ones that stand for the same rows."""
    accepted = {}
    is_reencoded = False
    for key, sets in (("data", setup.inputs.train), ("pretrain.data", setup.inputs.pretrain)):
        # A large data set used to be known by all of its tokens, too.
        stored = saved.identity[key]
        is_other_kind = BY_TEXT in identity[key] and BY_TEXT not in stored
        if is_other_kind and stored.split()[0] == identity[key].split()[0] and stored == describe_tokens(sets):
            accepted[key] = identity[key]
        elif stored != identity[key] and _may_be_reencoded(saved, int(stored.split()[0]), sets, setup):
            accepted[key] = identity[key]
            is_reencoded = True
    if is_reencoded:
        log.warning(
            "This run began under surefoot 0.1.0, which encoded some of its rows differently. From step "
            f"{saved.step + 1} on they are encoded as `surefoot inspect` shows. Whether the rows themselves are "
            "unchanged cannot be checked. For a run that is right throughout, start again in another folder."
        )
    return replace(saved, identity=saved.identity | accepted)


def _may_be_reencoded(saved: Checkpoint, count: int, sets: Sequence[EncodedDataset], setup: JobSetup) -> bool:
    """Returns whether a newer release's tokenisation may explain why a checkpoint's data checksum no longer matches."""
    if "version" in saved.state or not _has_same_rows(saved, count, sets):  # Only later releases write a version.
        return False
    is_first_release = "definition" not in saved.state
    return (is_first_release and _first_release_differs(sets, setup)) or _later_release_differs(count, sets, setup)


def _has_same_rows(saved: Checkpoint, count: int, sets: Sequence[EncodedDataset]) -> bool:
    """Returns whether the data has as many rows as a checkpoint recorded, apart from rows that either release skips."""
    usable = sum(len(data.groups) for data in sets)
    warnings = read_lines(saved.path.parent.parent / "warnings.jsonl")
    skipped_before = any(": skipped " in warning["message"] for warning in warnings)
    return count <= usable + sum(data.skipped for data in sets) and (count >= usable or skipped_before)


def _first_release_differs(sets: Sequence[EncodedDataset], setup: JobSetup) -> bool:
    encoder = setup.inputs.encoder
    if "input" in setup.config.columns or any(data.skipped for data in sets) or _template_is_affected(encoder):
        return True
    return any(_row_is_affected(example, encoder) for data in sets for example in data.examples)


def _template_is_affected(encoder: Encoder) -> bool:
    template = encoder.template
    writer = template.writer
    ends_differently = writer.answer_ending.opens_next_turn or any(writer.answer_wrapping)
    return bool(writer.reasoning or ends_differently or encoder.filled_fields or "strftime_now" in template.source)


def _row_is_affected(example: Example, encoder: Encoder) -> bool:
    template = encoder.template
    if example.tools or example.prefilled or encoder.template_for(example) is not template:
        return True
    for message in _all_messages(example):
        if message.keys() & {"train", "reasoning_content", "tool_calls"} or message["role"] == "tool":
            return True
        content = message["content"]
        if template.writer.headers.match(content, template.writer.bos) or "<think>" in content:
            return True
        if any(token in content for token in template.specials):
            return True
    return False


def _all_messages(example: Example) -> list[Message]:
    messages = messages_of(example)
    for reply in example.replies:
        messages += reply.turns
    return messages


def _later_release_differs(count: int, sets: Sequence[EncodedDataset], setup: JobSetup) -> bool:
    """Returns whether releases before 0.2.0 encoded some row differently, or used one that is now skipped."""
    style = setup.inputs.encoder.template.writer.renderer.style
    may_skip_more = setup.config.algorithm == "reward" or not style.parallel_calls
    if may_skip_more and count > sum(len(data.groups) for data in sets):
        return True
    for example in (example for data in sets for example in data.examples):
        if setup.config.algorithm == "reward" and has_usable_margin(example) and margin_of(example):
            return True
        if _is_rendered_otherwise(example, setup.inputs.encoder):
            return True
    return False


def _is_rendered_otherwise(example: Example, encoder: Encoder) -> bool:
    renderer = encoder.template_for(example).writer.renderer
    messages = _all_messages(example)
    if any(map(renderer.control.in_tool_text.occur_in, texts_in([messages, example.tools, renderer.variables]))):
        return True
    if any("description" not in tool["function"] for tool in example.tools or ()):
        return True
    if without_nulls(messages) != messages:
        return True
    return [each["content"] for each in renderer.arranged(messages)] != [each["content"] for each in messages]


def load_trainer_tensors(checkpoints: CheckpointManager, saved: Checkpoint, learner: Learner) -> None:
    """Loads a saved `Trainer`'s tensors. Token embeddings that an older release did not train start as the base's."""
    tensors = learner.tensors()
    starts = base_rows(learner.models["policy"].backbone.lm)
    if WRITTEN_TOKENS in saved.identity or not starts:
        checkpoints.load(saved, tensors)
        return
    stored = SafeReader(saved.path).read_metadata().state_dict_metadata
    filled: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        start = starts.get(key.partition("/lm.")[2])
        if start is not None:
            filled[key] = start.clone() if "/weight/" in key else torch.zeros(tensor.shape)
    # The rows of `add_tokens` come first.
    first_rows = {key: tensor[: stored[key].size[0]] for key, tensor in filled.items() if key in stored}
    checkpoints.load(saved, {key: tensor for key, tensor in tensors.items() if key not in filled} | first_rows)
    for key, tensor in filled.items():
        local_tensor(tensors[key]).copy_(shard_like(tensor, tensors[key]))
