"""All that a decoding step reads and writes on the device, besides the weights and the cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.ops.paged.tables import SegmentTables, table_sizes
from surefoot.sampling.base import SamplingParams
from surefoot.sampling.sampler import Drawn, RowParams

_PADDING = SamplingParams(seed=0, max_tokens=1)


class StepBuffers(NamedTuple):
    token_ids: Tensor  # [tokens]
    token_arrays: Tensor  # [4, tokens], one step of a `TokenArrays`
    params: RowParams
    tables: list[Tensor]
    """The pass's `SegmentTables`, on the device."""
    drawn: Drawn

    @classmethod
    def static(cls, tokens: int, cache_slots: int, device: torch.device) -> "StepBuffers":
        """Allocates the buffers that all CUDA graphs share. The graph of each size uses their `first` parts."""
        return cls._zeros(tokens, table_sizes(tokens, cache_slots), device)

    @classmethod
    def fitting(cls, tokens: int, tables: SegmentTables, device: torch.device) -> "StepBuffers":
        return cls._zeros(tokens, [len(table) for table in tables], device)

    @classmethod
    def _zeros(cls, tokens: int, sizes: Sequence[int], device: torch.device) -> "StepBuffers":
        ids = torch.zeros(tokens, dtype=torch.int64, device=device)
        tables = [ids.new_zeros(sizes[0], 5, dtype=torch.int32)]
        tables += [ids.new_zeros(size, dtype=torch.int32) for size in sizes[1:]]
        drawn = Drawn(ids.clone(), ids.float(), ids.clone())
        return cls(ids, ids.repeat(4, 1), RowParams.of([_PADDING] * tokens, device), tables, drawn)

    def first(self, tokens: int) -> "StepBuffers":
        rows = slice(tokens)
        tables = [table[:size] for table, size in zip(self.tables, self._sizes_for(tokens), strict=True)]
        drawn = Drawn(*(output[rows] for output in self.drawn))
        return StepBuffers(self.token_ids[rows], self.token_arrays[:, rows], self.params.at(rows), tables, drawn)

    def holds(self, tokens: int, tables: SegmentTables) -> bool:
        """Whether a pass fits in these buffers. Very deep trees of shared prefixes do not, and run without a graph."""
        if tokens > len(self.token_ids):
            return False
        return all(len(table) <= size for table, size in zip(tables, self._sizes_for(tokens), strict=True))

    def _sizes_for(self, tokens: int) -> list[int]:
        segments, partials, _, starts, _ = table_sizes(tokens, 0)
        return [segments, partials, len(self.tables[2]), starts, partials]

    def load(self, token_ids: Sequence[int], params: Sequence[SamplingParams], tables: SegmentTables) -> None:
        padding = len(self.token_ids) - len(token_ids)
        host = torch.device("cpu")
        self.token_ids.copy_(torch.tensor([*token_ids, *[0] * padding], device=host))
        for buffer, values in zip(self.params, RowParams.of([*params, *[_PADDING] * padding], host), strict=True):
            buffer.copy_(values)
        self.tables[0].zero_()  # A segment without queries is skipped.
        for buffer, table in zip(self.tables, tables, strict=True):
            buffer[: len(table)].copy_(torch.from_numpy(table))
