"""The CUDA form of packed attention: one call of PyTorch's variable-length flash kernel per layer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot.batch import Span
from surefoot.ops.tiles import Rule


class Sequences(NamedTuple):
    """Each prompt and each tail as a sequence, whose keys are all that it sees, in order."""

    key_places: Tensor
    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int


def plan_sequences(spans: Sequence[Span], device: torch.device) -> Sequences:
    queries, keys, start = [], [], 0
    for span in spans:
        first, shared = start, 0
        for size in (span.prompt, *span.tails):
            queries.append(size)
            keys.append(np.r_[: span.opening, first : first + shared, start : start + size])
            start, shared = start + size, span.prompt

    def bounds(sizes: list[int]) -> Tensor:
        return torch.as_tensor(np.cumsum([0, *sizes]), dtype=torch.int32, device=device)

    places, counts = torch.as_tensor(np.concatenate(keys), device=device), [len(each) for each in keys]
    return Sequences(places, bounds(queries), bounds(counts), max(queries), max(counts))


def suits(query: Tensor, rule: Rule) -> bool:
    return query.dtype == torch.bfloat16 and not rule.softcap and query.shape[3] <= 256 and query.shape[3] % 8 == 0


def attend_with_flash(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, rule: Rule) -> Tensor:
    """Where a sequence has more keys than queries, the kernel takes the queries to be the last positions."""
    from torch.nn.attention import varlen

    key, value = (part[0].transpose(0, 1).index_select(0, sequences.key_places) for part in (key, value))
    output = varlen.varlen_attn(
        query[0].transpose(0, 1).contiguous(),
        key,
        value,
        sequences.query_bounds,
        sequences.key_bounds,
        sequences.most_queries,
        sequences.most_keys,
        scale=rule.scale,
        window_size=(rule.window - 1 if rule.window else -1, 0),
        enable_gqa=True,
    )
    assert isinstance(output, Tensor)
    return output.transpose(0, 1)[None]
