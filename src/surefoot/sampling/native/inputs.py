"""Turns a scheduled pass into arrays and embeddings."""

from collections.abc import Sequence as SequenceOf
from typing import NamedTuple

import numpy as np
import torch

from surefoot.batch import PackedImage
from surefoot.models.backbone import Backbone
from surefoot.models.patches.vision import DecoderInput
from surefoot.ops.paged.cache import SPARE_SLOT
from surefoot.ops.paged.segments import Span
from surefoot.sampling.base import SamplingParams
from surefoot.sampling.native.sequence import Chunk, Pass


class TokenArrays(NamedTuple):
    """A pass's positions and slots, each [steps, tokens], with padding that writes to the spare slot."""

    positions: np.ndarray
    rotary_positions: np.ndarray
    new_slots: np.ndarray
    draw_positions: np.ndarray
    """The index, in its completion, of the token that is sampled next."""


def token_arrays(scheduled: Pass, num_tokens: int) -> TokenArrays:
    arrays = np.zeros((4, scheduled.steps, num_tokens), np.int64)
    positions, rotary_positions, new_slots, draw_positions = arrays
    new_slots[:] = SPARE_SLOT
    steps = np.arange(scheduled.steps)[:, None]
    first = 0
    for sequence, start, count, _ in scheduled.chunks:
        rows = slice(first, first + count)
        wanted = start + steps + np.arange(count)
        # A sequence that hits its limit between host syncs stays at its last position, and stores nothing more.
        own = np.minimum(wanted, sequence.max_slots - 1)
        positions[:, rows] = own
        rotary_positions[:, rows] = own + sequence.position_offset
        new_slots[:, rows] = np.where(own == wanted, sequence.slots[own], SPARE_SLOT)
        draw_positions[:, rows] = own + 1 - sequence.reply_start
        first += count
    return TokenArrays(*arrays)


def spans_of(scheduled: Pass) -> list[Span]:
    """Returns each chunk's `Span`, with the slots for all steps of the pass."""
    spans = []
    first = 0
    for sequence, start, count, _ in scheduled.chunks:
        spans.append(Span(range(first, first + count), sequence.slots[: start + count + scheduled.steps - 1]))
        first += count
    return spans


def state_parents(scheduled: Pass) -> np.ndarray:
    """Returns each token's predecessor in the pass, or ~slot of a stored state, as `Recurrence` takes them."""
    parents = np.arange(scheduled.num_tokens) - 1
    lengths = np.array([chunk.length for chunk in scheduled.chunks])
    parents[np.cumsum(lengths) - lengths] = scheduled.state_origins
    return parents


def token_ids(chunks: SequenceOf[Chunk]) -> list[int]:
    ids = []
    for sequence, start, count, draft in chunks:
        if sequence.is_decoding:
            ids += [sequence.completion.tokens[-1], *draft]
        else:
            ids += sequence.tokens[start : start + count].tolist()
    return ids


class DrawRows(NamedTuple):
    """The row, position and sampling parameters of each token that a step draws."""

    rows: list[int]
    positions: list[int]
    params: list[SamplingParams]


def draw_rows(scheduled: Pass) -> DrawRows:
    found = DrawRows([], [], [])
    for sequence, rows, _ in scheduled.draws:
        num_drawn = len(sequence) - sequence.reply_start
        found.rows.extend(rows)
        found.positions.extend(range(num_drawn, num_drawn + len(rows)))
        found.params.extend([sequence.params] * len(rows))
    return found


def with_images(backbone: Backbone, scheduled: Pass, text: DecoderInput) -> DecoderInput:
    """Embeds a pass with the images of the prompts being prefilled, and records how they shift later positions."""
    inputs, positions = backbone.embed(text.inputs, text.positions)
    first = 0
    for sequence, start, count, _ in scheduled.chunks:
        rows = slice(first, first + count)
        first += count
        if sequence.is_decoding or not sequence.request.images:
            continue
        tokens = torch.as_tensor(sequence.tokens, device=backbone.device)
        images = [PackedImage(image, image.start, len(tokens)) for image in sequence.request.images]
        whole = backbone.embed(tokens, torch.arange(len(tokens), device=backbone.device), images)
        inputs[rows] = whole.inputs[start : start + count]
        if whole.positions.ndim > positions.ndim:
            positions = positions[:, None].repeat(1, 3)
        positions[rows] = whole.positions[start : start + count]
    if positions.ndim > 1:
        highest = positions.amax(1).tolist()
        for sequence, draw_rows, _ in scheduled.draws:
            if not sequence.is_decoding:
                sequence.position_offset = highest[draw_rows[0]] + 1 - len(sequence)
    return DecoderInput(inputs, positions)
