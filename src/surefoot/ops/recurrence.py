"""Convolutions and scans along a tree of tokens: each branch goes on from its parent's state, with gradients."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.batch import TreeLayout
from surefoot.device import is_gpu

EMPTY_STATE = 0
"""The slot of the all-zero recurrent state, from which every sequence starts."""
MOST_PADDING = 1.25
"""The most tokens of a padded batch of runs, as a multiple of its real tokens, besides `FREE_PADDING`."""
FREE_PADDING = 64
STRIP_BYTES = 2**22
"""The bytes of states that a CPU updates at once, so that they stay in its cache throughout the update."""

Scan = Callable[..., tuple[Tensor, Tensor]]
"""Maps a state [rows, ...] or None, and inputs [rows, tokens, ...], to the output and the last state.

A token whose inputs are all zero must leave the state as it is.
"""


class StateCache:
    """Recurrent states by slot. Each layer's memory is allocated when the layer first writes."""

    def __init__(self) -> None:
        self.num_slots = 0
        self.layers: dict[Hashable, Tensor] = {}  # [slots, ...]

    def read(self, layer: Hashable, slots: Tensor) -> Tensor | None:
        """Returns a layer's states at `slots`, or None if the layer has stored none yet."""
        if layer not in self.layers:
            return None
        return self.layers[layer].index_select(0, slots)

    def write(self, layer: Hashable, slots: Tensor, states: Tensor) -> None:
        if layer not in self.layers:
            self.layers[layer] = states.new_zeros(self.num_slots, *states.shape[1:])
        self.layers[layer].index_copy_(0, slots, states)

    def grow(self, capacity: int) -> None:
        """Grows the cache of recurrent states to `capacity` slots and one of zeros, and keeps what is stored."""
        self.num_slots = capacity + 1
        for layer, old in self.layers.items():
            self.layers[layer] = old.new_zeros(self.num_slots, *old.shape[1:])
            self.layers[layer][: len(old)] = old

    def release(self) -> None:
        self.num_slots = 0
        self.layers = {}


class _Level(NamedTuple):
    """The runs of tokens at one depth of the tree."""

    origins: Tensor  # [runs]
    """Each run's parent in the level above or, in the first level, the slot of its stored state."""
    shapes: list[tuple[int, int]]
    """The shape of each batch in the level, as (runs, padded length)."""
    saved_runs: Tensor
    saved_slots: Tensor


class _Windows(NamedTuple):
    """A row in which each run stands after the tokens that a convolution sees before it."""

    rows: Tensor
    """The row's tokens, as indices into the roots' stored tokens followed by the pass's."""
    starts: Tensor  # [tokens]
    """Where each token's window begins in the row."""
    saved: Tensor  # [saves x history]
    """The tokens that make up each saved state, as indices into the row."""


class Recurrence:
    """Routes recurrent states through one pass, in runs: stretches of tokens that neither branch nor save a state."""

    def __init__(
        self,
        parents: np.ndarray,
        device: torch.device,
        cache: StateCache | None = None,
        saves: Mapping[int, int] | None = None,
    ) -> None:
        """`parents` holds each token's predecessor, or ~slot of a stored state. `saves` maps slots to tokens."""
        self.parents = parents
        self.device = device
        self.cache = cache
        self.has_cpu_kernels = False
        self.saved_slots = np.array(list(saves or {}), np.int64)
        self.saved_tokens = np.array(list((saves or {}).values()), np.int64)
        is_start = (parents < 0) | (parents != np.arange(len(parents)) - 1)
        handed_on = np.concatenate([parents[is_start & (parents >= 0)], self.saved_tokens])
        is_start[handed_on[handed_on + 1 < len(parents)] + 1] = True
        self.starts = np.flatnonzero(is_start)  # [runs]
        self.lengths = np.diff(self.starts, append=len(parents))  # [runs]
        self.run_of = np.cumsum(is_start) - 1  # [tokens]
        self.roots = np.flatnonzero(parents < 0)
        self.root_slots = self._tensor(~parents[self.roots])
        self.all_saved_slots = self._tensor(self.saved_slots)
        self.windows: dict[int, _Windows] = {}
        """The cached convolution windows, by the length of their history."""
        self._plan_levels()
        self.is_decoding = (
            len(self.saved_slots) == len(parents) and (parents[self.saved_tokens] == ~self.saved_slots).all()
        )
        """Whether each token goes on from a stored state, and replaces it."""

    @classmethod
    def of_tree(cls, layout: TreeLayout, device: torch.device) -> "Recurrence":
        parents = np.arange(len(layout)) - 1
        for token in np.flatnonzero(np.diff(layout.depth) != 1) + 1:
            ancestors = np.flatnonzero(layout.subtree_end[:token] > token)
            parents[token] = ancestors.max(initial=~EMPTY_STATE)
        return cls(parents, device)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def _plan_levels(self) -> None:
        num_tokens = len(self.parents)
        parents = self.parents[self.starts]  # [runs]
        depths = np.zeros_like(parents)
        for run in np.flatnonzero(parents >= 0):
            depths[run] = depths[self.run_of[parents[run]]] + 1
        places = np.zeros_like(parents)  # Of each run in its level.
        saved_runs = self.run_of[self.saved_tokens]
        token_rows = []
        self.levels = []
        for depth in range(depths.max() + 1):
            runs = np.flatnonzero(depths == depth)
            runs = runs[np.argsort(-self.lengths[runs], kind="stable")]
            places[runs] = np.arange(len(runs))
            origins = ~parents[runs]
            if depth:
                origins = places[self.run_of[parents[runs]]]
            shapes = _batch_shapes(self.lengths[runs].tolist())
            first = 0
            for count, length in shapes:
                batch = runs[first : first + count, None]
                offsets = np.arange(length)
                rows = np.where(offsets < self.lengths[batch], self.starts[batch] + offsets, num_tokens)
                token_rows.append(rows.ravel())
                first += count
            is_saved = depths[saved_runs] == depth
            saved = (places[saved_runs[is_saved]], self.saved_slots[is_saved])
            self.levels.append(_Level(self._tensor(origins), shapes, *map(self._tensor, saved)))
        all_rows = np.concatenate(token_rows)
        self.token_rows = self._tensor(all_rows)
        """The token indices of all batches, concatenated. Padding points past the last token."""
        self.output_rows = self._tensor(np.argsort(all_rows, kind="stable")[:num_tokens])

    def scan(self, layer: Hashable, function: Scan, inputs: Sequence[Tensor]) -> Tensor:
        """Runs the scan `function` along the tree, level by level. The inputs and the result are [tokens, ...]."""
        sizes = [count * length for level in self.levels for count, length in level.shapes]
        parts = []
        for tensor in inputs:
            with_zeros = pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, 1))
            parts.append(with_zeros.index_select(0, self.token_rows).split(sizes))
        batches = zip(*parts, strict=True)
        outputs = []
        states = None
        for level in self.levels:
            if states is not None:
                states = states.index_select(0, level.origins)
            elif self.cache:
                states = self.cache.read(layer, level.origins)
            initial: Sequence[Tensor | None] = [None] * len(level.shapes)
            if states is not None:
                initial = states.split([count for count, _ in level.shapes])
            last_states = []
            for shape, state in zip(level.shapes, initial, strict=True):
                output, last_state = function(state, *(tensor.unflatten(0, shape) for tensor in next(batches)))
                outputs.append(output.flatten(0, 1))
                last_states.append(last_state)
            states = torch.cat(last_states)
            if self.cache:
                self.cache.write(layer, level.saved_slots, states.index_select(0, level.saved_runs))
        return torch.cat(outputs).index_select(0, self.output_rows)

    def can_step(self, layer: Hashable) -> bool:
        """Whether a decoding step can update the states in place. A GPU gathers them for one kernel instead."""
        has_states = self.cache is not None and layer in self.cache.layers
        return bool(self.is_decoding) and has_states and not is_gpu(self.device)

    def step(self, layer: Hashable, update: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """Decodes one token per row: `update` changes the cached states [rows, ...] in place and returns the output."""
        assert self.cache
        states = self.cache.layers[layer]
        slots = ~self.parents
        most_rows = max(1, STRIP_BYTES // states[0].nbytes)
        is_start = (np.diff(slots, prepend=slots[0]) != 1) | (slots % most_rows == 0)
        outputs = []
        for start, stop in pairwise([*np.flatnonzero(is_start).tolist(), len(slots)]):
            strip = states[slots[start] : slots[start] + stop - start]
            outputs.append(update(strip, *(tensor[start:stop] for tensor in inputs)))
        return torch.cat(outputs)

    def convolve(self, layer: Hashable, inputs: Tensor, weight: Tensor, dilation: int = 1) -> Tensor:
        """Convolves `inputs` [tokens, channels] with `weight` [channels, taps], causally, depthwise and in fp32."""
        history = (weight.shape[1] - 1) * dilation
        if history not in self.windows:
            self.windows[history] = self._plan_windows(history)
        windows = self.windows[history]
        stored = None  # [roots, history, channels]
        if self.cache:
            stored = self.cache.read(layer, self.root_slots)
        if stored is None:
            stored = inputs.new_zeros(len(self.roots), history, inputs.shape[1])
        row = torch.cat([stored.flatten(0, 1), inputs]).index_select(0, windows.rows)
        if self.cache:
            saved = row.index_select(0, windows.saved).view(len(self.saved_slots), history, inputs.shape[1])
            self.cache.write(layer, self.all_saved_slots, saved)
        length = len(row) - history
        first_tap, *taps = weight.float().T.contiguous()
        output = row[:length] * first_tap
        for index, tap in enumerate(taps, 1):
            output = output.addcmul_(row[index * dilation :][:length], tap)
        return output.index_select(0, windows.starts)

    def _plan_windows(self, history: int) -> _Windows:
        num_stored = len(self.roots) * history
        previous = np.concatenate([np.arange(num_stored) - 1, num_stored + self.parents])
        previous[num_stored + self.roots] = (np.arange(len(self.roots)) + 1) * history - 1
        places = np.arange(len(self.parents)) + (self.run_of + 1) * history  # [tokens]
        rows = np.empty(places[-1] + 1, np.int64)
        rows[places] = num_stored + np.arange(len(self.parents))
        for distance in range(history):
            later = places[self.starts] - distance
            rows[later - 1] = previous[rows[later]]
        saved = places[self.saved_tokens, None] + np.arange(1 - history, 1)
        return _Windows(self._tensor(rows), self._tensor(places - history), self._tensor(saved.ravel()))


def _batch_shapes(lengths: list[int]) -> list[tuple[int, int]]:
    """Batches runs, given longest first, as (runs, padded length). Single tokens stay apart, for their fast path."""
    shapes: list[tuple[int, int]] = []
    needed = 0
    for length in lengths:
        if shapes:
            count, longest = shapes[-1]
            is_alike = (count + 1) * longest <= MOST_PADDING * (needed + length) + FREE_PADDING
            if is_alike and (length > 1 or longest == 1):
                shapes[-1] = (count + 1, longest)
                needed += length
                continue
        shapes.append((1, length))
        needed = length
    return shapes
