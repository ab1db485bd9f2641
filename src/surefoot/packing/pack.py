"""Turns a planned micro-batch into tensors. The next-token shift lives here alone."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot.batch import Batch, ModelInput, Support
from surefoot.groups import Group, Trajectory
from surefoot.packing.planner import MicroBatch
from surefoot.packing.tree import TokenSequence, build_prefix_tree


class _Branch(NamedTuple):
    """One root-to-leaf sequence, with the loss tokens that no earlier branch of its trajectory has."""

    sequence: TokenSequence
    """The branch's tokens without the last, which is only ever predicted."""
    logit_positions: np.ndarray
    """The positions in `sequence` whose outputs predict the branch's loss tokens."""
    targets: np.ndarray
    batch_indices: np.ndarray
    """The indices of the targets among the batch's loss tokens."""
    num_flat_tokens: int


def pack(groups: Sequence[Group], micro_batch: MicroBatch, device: torch.device, paired: bool = False) -> Batch:
    keys = []
    pairs = []
    trajectories: list[Trajectory] = []
    branches: list[_Branch] = []
    num_loss_tokens = 0
    for item in micro_batch:
        group = groups[item.group]
        siblings = [group.trajectories[sibling] for sibling in item.siblings]
        if paired:
            pairs += _ranked_pairs(siblings, first=len(trajectories))
        for trajectory in siblings:
            branches += _branches(group, trajectory, num_loss_tokens)
            num_loss_tokens += trajectory.num_loss_tokens
        keys += [(item.group, sibling) for sibling in item.siblings]
        trajectories += siblings

    lengths = [trajectory.num_loss_tokens for trajectory in trajectories]
    columns = {}
    for name in trajectories[0].columns:
        if name != "allowed":
            columns[name] = _tensor([trajectory.columns[name] for trajectory in trajectories], device, torch.float32)
    support = _masks_of(trajectories, device)
    if "num_kept" in columns:
        support = replace(support, num_kept=columns["num_kept"].long())
    inputs = []
    start = 0
    for count in micro_batch[0].leaves_per_pass or [len(branches)]:
        model_input = _model_input(branches[start : start + count], device)
        model_input = replace(model_input, support=support[model_input.batch_indices])
        if "experts" in columns:
            model_input = replace(model_input, experts=columns["experts"][model_input.batch_indices].long())
        inputs.append(model_input)
        start += count
    if any(groups[item.group].hinted for item in micro_batch):
        own_groups = [groups[item.group].as_teacher_sees() for item in micro_batch]
        renumbered = [item._replace(group=index) for index, item in enumerate(micro_batch)]
        hinted_inputs = pack(own_groups, renumbered, device).inputs
        inputs = [replace(own, hinted=hinted) for own, hinted in zip(inputs, hinted_inputs, strict=True)]
    return Batch(
        inputs=tuple(inputs),
        targets=_tensor([trajectory.tokens[trajectory.loss_mask] for trajectory in trajectories], device),
        segment_ids=_tensor([np.repeat(np.arange(len(lengths)), lengths)], device),
        columns=columns,
        lengths=_tensor([np.array(lengths)], device),
        pairs=_tensor([np.array(pairs, np.int64)], device).view(-1, 2),
        keys=tuple(keys),
    )


def _masks_of(trajectories: Sequence[Trajectory], device: torch.device) -> Support:
    """Returns the tokens that a grammar allowed for each loss token, with each distinct mask once."""
    if not any("allowed" in trajectory.columns for trajectory in trajectories):
        return Support()
    numbers: dict[bytes | None, int] = {None: 0}
    ids = []
    for trajectory in trajectories:
        masks = trajectory.columns.get("allowed", [None] * trajectory.num_loss_tokens)
        ids += [numbers.setdefault(mask, len(numbers)) for mask in masks]
    rows = [np.frombuffer(mask, np.uint8) for mask in numbers if mask]
    if not rows:
        return Support()
    table = np.stack([np.full_like(rows[0], 255), *rows])
    return Support(None, _tensor([np.array(ids)], device), _tensor([table], device, torch.uint8))


def pack_sequences(sequences: Sequence[TokenSequence], device: torch.device) -> ModelInput:
    """Packs sequences into the input of a forward pass that predicts no target."""
    nothing = np.empty(0, np.int64)
    branches = [_Branch(sequence, nothing, nothing, nothing, len(sequence.tokens)) for sequence in sequences]
    return _model_input(branches, device)


def dummy_input(device: torch.device) -> ModelInput:
    """Returns a one-token input, which a worker that is short of work runs to join the others' collectives."""
    return pack_sequences([TokenSequence(np.zeros(1, np.int64))], device)


def _ranked_pairs(siblings: Sequence[Trajectory], first: int) -> list[tuple[int, int]]:
    pairs = []
    for better, worse in permutations(range(len(siblings)), 2):
        if (siblings[better].reward or 0.0) > (siblings[worse].reward or 0.0):
            pairs.append((first + better, first + worse))
    return pairs


def _branches(group: Group, trajectory: Trajectory, first_batch_index: int) -> list[_Branch]:
    assert not trajectory.is_remote, "another worker holds this trajectory's tokens"
    batch_index = first_batch_index + np.cumsum(trajectory.loss_mask) - 1  # [trajectory's tokens]
    call_ends = first_batch_index + np.cumsum(trajectory.call_lengths) - 1
    branches = []
    for path, leaf in zip(trajectory.paths(), trajectory.leaves, strict=True):
        tokens = np.concatenate([group.prompt, trajectory.tokens[path]])
        images = (*group.images, *trajectory.images_along(path, len(group.prompt)))
        depths = leaf.shared + np.flatnonzero(trajectory.loss_mask[path[leaf.shared :]])
        positions = len(group.prompt) + depths
        batch_indices = batch_index[path[depths]]
        num_flat_tokens = len(tokens) - 1
        if trajectory.call_lengths:
            num_flat_tokens = int(positions[np.isin(batch_indices, call_ends)].sum())
        sequence = TokenSequence(tokens[:-1], images)
        branches.append(_Branch(sequence, positions - 1, tokens[positions], batch_indices, num_flat_tokens))
    return branches


def _model_input(branches: Sequence[_Branch], device: torch.device) -> ModelInput:
    tree = build_prefix_tree([branch.sequence for branch in branches])
    logit_indices = [indices[branch.logit_positions] for branch, indices in zip(branches, tree.indices, strict=True)]
    batch_indices = np.concatenate([branch.batch_indices for branch in branches])
    sequence_ids = np.repeat(np.arange(len(branches)), [len(branch.targets) for branch in branches])
    order = batch_indices.argsort()
    return ModelInput(
        tokens=_tensor([tree.tokens], device),
        positions=_tensor([tree.layout.depth], device),
        layout=tree.layout,
        num_flat_tokens=sum(branch.num_flat_tokens for branch in branches),
        images=tree.images,
        logit_indices=_tensor([np.concatenate(logit_indices)[order]], device),
        targets=_tensor([np.concatenate([branch.targets for branch in branches])[order]], device),
        batch_indices=_tensor([batch_indices[order]], device),
        sequences=tuple(tree.indices),
        sequence_ids=_tensor([sequence_ids[order]], device),
    )


def _tensor(arrays: Sequence[np.ndarray], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    # A blocking copy would wait for the kernels of the pass before.
    return torch.from_numpy(np.concatenate(arrays)).to(dtype).to(device, non_blocking=True)
