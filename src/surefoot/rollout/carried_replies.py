"""The replies of unfinished groups as a checkpoint holds them: a table, and each per-token array end to end."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from surefoot.sampling.base import FinishReason, Generation

PREFIX = "unfinished/"
_REASONS = get_args(FinishReason)


class Label(NamedTuple):
    """Names a prompt of a run by the step that began it and its place in the data order."""

    seed: int
    step: int
    position: int

    def __repr__(self) -> str:
        return repr(tuple(self))  # Seeds are a hash of this.


Replies = Mapping[tuple[Label, int], Mapping[int, Generation]]
"""Each episode's replies, by its prompt and sibling, and then by a digest of the request."""


def as_tensors(replies: Replies, rank: int) -> dict[str, Tensor]:
    table = []
    arrays = defaultdict(list)
    masks: dict[bytes, int] = {}
    for (label, sibling), own in replies.items():
        for key, reply in own.items():
            reason = _REASONS.index(reply.finish_reason)
            table.append([label.step, label.position, sibling, key, reason, reply.tokens_prefilled, len(reply.tokens)])
            mask_ids = np.full(len(reply.tokens), -1, np.int32)
            if reply.allowed is not None:
                mask_ids[:] = [masks.setdefault(mask, len(masks)) for mask in reply.allowed]
            for name, array in (reply.arrays() | {"allowed": mask_ids}).items():
                arrays[name].append(array)
    if not table:
        return {}
    joined = {name: np.concatenate(parts) for name, parts in arrays.items()}
    joined["table"] = np.array(table, np.int64)
    if masks:
        joined["masks"] = np.stack([np.frombuffer(mask, np.uint8) for mask in masks])
    return {f"{PREFIX}{rank}/{name}": torch.from_numpy(array) for name, array in joined.items()}


def from_tensors(tensors: Mapping[str, Tensor], seed: int) -> Replies:
    """Returns the replies that all workers have stored."""
    by_rank: defaultdict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for name, tensor in tensors.items():
        rank, array_name = name.removeprefix(PREFIX).split("/")
        by_rank[rank][array_name] = tensor.numpy()
    replies: defaultdict[tuple[Label, int], dict[int, Generation]] = defaultdict(dict)
    for arrays in by_rank.values():
        start = 0
        masks = np.array([row.tobytes() for row in arrays.pop("masks", ())], object)
        for step, position, sibling, key, reason, prefilled, length in arrays.pop("table").tolist():
            own = {name: array[start : start + length].copy() for name, array in arrays.items()}
            mask_ids = own.pop("allowed")
            allowed = masks[mask_ids] if (mask_ids >= 0).any() else None
            reply = Generation(finish_reason=_REASONS[reason], tokens_prefilled=prefilled, allowed=allowed, **own)
            replies[Label(seed, step, position), sibling][key] = reply
            start += length
    return dict(replies)
