"""A micro-batch: the `ModelInput` that a model is fed, the `Scores` that it gives, and the `Batch` of a loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.device import is_gpu
from surefoot.groups import ImageSpan


@dataclass(frozen=True, eq=False)
class TreeLayout:
    """A forest of tokens in depth-first order. Query `q` sees key `k` when `k <= q < subtree_end[k]`.

    That one rule covers packed sequences, siblings under a prompt, shared system prompts and branching turns.
    """

    subtree_end: np.ndarray  # [tokens]
    depth: np.ndarray  # [tokens]
    """Each token's position in its own sequence, which is what a sliding window measures."""

    def __len__(self) -> int:
        return len(self.depth)

    def padded(self, count: int) -> "TreeLayout":
        """Returns the packed prefix tree's layout with `count` padding tokens, each a sequence of its own."""
        padding = np.arange(len(self), len(self) + count)
        subtree_end = np.concatenate([self.subtree_end, padding + 1])
        return TreeLayout(subtree_end, np.concatenate([self.depth, np.zeros_like(padding)]))


class PackedImage(NamedTuple):
    """An image in a packed row. It may move the positions of the tokens after it, up to `subtree_end`."""

    image: ImageSpan
    start: int
    subtree_end: int


@dataclass(frozen=True)
class Support:
    """The tokens among which each target was drawn, where the sampler did not take all."""

    num_kept: Tensor | None = None  # [targets]
    """The size of the top-k or top-p set, if the sampler reported it."""
    mask_ids: Tensor | None = None  # [targets]
    masks: Tensor | None = None  # [distinct masks, bytes]
    """The tokens that a grammar allowed, with a bit for each."""

    def __getitem__(self, rows: Tensor | slice) -> "Support":
        num_kept, mask_ids = (None if each is None else each[rows] for each in (self.num_kept, self.mask_ids))
        return Support(num_kept, mask_ids, self.masks)

    def allowed(self, width: int) -> Tensor | None:
        """Returns the tokens that a grammar allowed, as [targets, width], or None if there was no grammar."""
        if self.masks is None:
            return None
        bits = 1 << torch.arange(8, dtype=torch.uint8, device=self.masks.device)
        is_allowed = (self.masks[self.mask_ids][:, :, None] & bits).bool().flatten(1)
        return pad(is_allowed, (0, width - is_allowed.shape[1]))


ALL_TOKENS = Support()


@dataclass(frozen=True)
class ModelInput:
    """One forward pass: a row of tokens without padding. Only `packing` builds it."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    layout: TreeLayout
    num_flat_tokens: int
    """The token count without prefix sharing: with each sequence, or each of an agent's calls, on its own."""
    images: tuple[PackedImage, ...]
    logit_indices: Tensor  # [loss tokens]
    """The place in `tokens` whose output predicts each target."""
    targets: Tensor  # [loss tokens]
    batch_indices: Tensor  # [loss tokens]
    """The place of each target among its batch's loss tokens, in rising order."""
    sequences: tuple[np.ndarray, ...]
    """Each root-to-leaf sequence, as indices into `tokens`."""
    sequence_ids: Tensor  # [loss tokens]
    """The sequence that each target was taken from."""
    support: Support = ALL_TOKENS
    experts: Tensor | None = None  # [loss tokens, routers, k]
    """The experts that the sampler routed to at each of `logit_indices`, if it reported them."""
    hinted: "ModelInput | None" = None
    """The same targets after the teacher's prompts, if those differ from the student's."""


class Scores(NamedTuple):
    values: Tensor  # [loss tokens]
    """The log-prob from a language model, or the output of a scalar head."""
    entropy: Tensor  # [loss tokens]
    """The entropy of the next-token distribution, or zero from a scalar head."""
    router_probs: Tensor | None = None  # [loss tokens, layers, experts]
    """The router probabilities of a mixture of experts, when its load-balancing loss is on."""
    divergence: Tensor | None = None  # [loss tokens]
    """The divergence of a student's whole distribution from its teacher's."""
    experts: Tensor | None = None  # [loss tokens, routers, k]
    """The experts that the routers chose, or would have chosen without routing replay."""

    def map(self, change: Callable[[Tensor], Tensor]) -> "Scores":
        return self._replace(**{name: change(score) for name, score in self._asdict().items() if score is not None})


@dataclass(frozen=True)
class Batch:
    """Whole trajectories, numbered in the order of `keys`, as a loss function sees them."""

    inputs: tuple[ModelInput, ...]
    """One forward pass, or several for a tree that is too large for one."""
    targets: Tensor  # [loss tokens]
    segment_ids: Tensor  # [loss tokens]
    """The trajectory that each loss token belongs to."""
    columns: Mapping[str, Tensor]  # [loss tokens] each
    lengths: Tensor  # [trajectories]
    """Each trajectory's number of loss tokens."""
    pairs: Tensor  # [pairs, 2]
    """The better and the worse trajectory of each pair, for algorithms that compare them."""
    keys: tuple[tuple[int, int], ...]
    """Each trajectory's (group, sibling)."""

    def sum_by_completion(self, per_token: Tensor) -> Tensor:
        """Sums per-token values within each trajectory: [loss tokens, ...] to [trajectories, ...]."""
        zeros = per_token.new_zeros(len(self.lengths), *per_token.shape[1:])
        # index_put is deterministic only on a GPU, and index_add only on a CPU.
        if is_gpu(per_token.device):
            return zeros.index_put((self.segment_ids,), per_token, accumulate=True)
        return zeros.index_add(0, self.segment_ids, per_token)

    def part(self, model_input: ModelInput) -> "Batch":
        """Narrows the batch to the loss tokens of one forward pass. `lengths` still counts whole trajectories."""
        if len(self.inputs) == 1:
            return self
        indices = model_input.batch_indices
        return replace(
            self,
            inputs=(model_input,),
            targets=self.targets[indices],
            segment_ids=self.segment_ids[indices],
            columns={name: column[indices] for name, column in self.columns.items()},
        )

    def join(self, parts: Sequence[Scores]) -> Scores:
        """Merges the scores of the batch's forward passes, in the order of its loss tokens."""
        if len(parts) == 1:
            return parts[0]
        order = torch.cat([model_input.batch_indices for model_input in self.inputs]).argsort()
        joined = {}
        for name, tensors in zip(Scores._fields, zip(*parts, strict=True), strict=True):
            if tensors[0] is not None:
                joined[name] = torch.cat(tensors)[order]
        return Scores(**joined)
