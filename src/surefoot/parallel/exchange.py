"""Moves trajectories between workers, so that none holds a whole step.

Every worker has the same list of groups. A sampled group's tokens lie with its `owner`, and the others have stubs
with rewards and lengths, from which all compute the same plan. Tokens then go straight to the workers that train them.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from surefoot.groups import SKETCHED, Group, Key, Trajectory
from surefoot.parallel.world import World

T = TypeVar("T")
_NO_TOKENS = np.empty(0, np.int32)


def stub(trajectory: Trajectory, is_sketched: bool = True) -> Trajectory:
    """Returns a trajectory without its tokens or anything else that grows with its length."""
    return Trajectory(
        _NO_TOKENS,
        _NO_TOKENS,
        trajectory.stop,
        reward=trajectory.reward,
        scores=trajectory.scores,
        tokens_prefilled=trajectory.tokens_prefilled,
        tool_failures=trajectory.tool_failures,
        observations_cut=trajectory.observations_cut,
        turn_rewards=trajectory.turn_rewards,
        call_lengths=trajectory.call_lengths,
        failure=trajectory.failure,
        stand_ins=trajectory.stand_ins,
        stub_summary=trajectory.summary._replace(sketch=trajectory.sketch if is_sketched else ()),
    )


def is_held(world: World, group: Group) -> bool:
    return group.owner in (None, world.rank)


def assemble_groups(
    world: World, prompts: Sequence[Group], samples: int, sampled: Mapping[Key, Trajectory]
) -> list[Group]:
    """Gathers the trajectories sampled on all workers into groups, each owned by the worker with its first sample.

    The groups of other owners have no trajectories until `share_stubs`.
    """
    groups = list(prompts)
    if world.size > 1:
        for index, group in enumerate(groups):
            groups[index] = replace(group, owner=world.rank_of(index * samples, len(groups) * samples))
    received = send_to_owners(world, groups, sampled)
    for index, group in enumerate(groups):
        if is_held(world, group):
            groups[index] = group.with_trajectories(received[index, sibling] for sibling in range(samples))
    return groups


def send_to_owners(world: World, groups: Sequence[Group], values: Mapping[Key, T]) -> dict[Key, T]:
    """Sends each per-trajectory value to the worker that holds its group, and returns those that arrive here."""
    if all(group.owner is None for group in groups):
        parts = world.all_gather_object(dict(values))
    else:
        outgoing: list[dict[Key, T]] = [{} for _ in range(world.size)]
        for key, value in values.items():
            owner = groups[key[0]].owner
            assert owner is not None
            outgoing[owner][key] = value
        parts = world.all_to_all(outgoing)
    received = {}
    for part in parts:
        received.update(part)
    return received


def share_stubs(world: World, groups: Sequence[Group]) -> list[Group]:
    """Sends tokenless summaries of each worker's trajectories to all other workers, and returns the updated groups."""
    if all(group.owner is None for group in groups):
        return list(groups)
    owned = {}
    for index, group in enumerate(groups):
        if group.owner == world.rank:
            owned[index] = [stub(each, sibling < SKETCHED) for sibling, each in enumerate(group.trajectories)]
    return _with_others_trajectories(world, groups, owned)


def share_new_groups(world: World, owned: Mapping[int, Group]) -> dict[int, Group]:
    """Returns all workers' groups of trajectories by index: this worker's in full, and the others' without tokens."""
    stubs = {index: group.with_trajectories(map(stub, group.trajectories)) for index, group in owned.items()}
    groups: dict[int, Group] = {}
    for part in world.all_gather_object(stubs):
        groups.update(part)
    groups.update(owned)
    return dict(sorted(groups.items()))


def replicate(world: World, groups: Sequence[Group]) -> list[Group]:
    """Sends each group's trajectories, tokens included, from the worker that owns it to all other workers."""
    if all(group.owner is None for group in groups):
        return list(groups)
    owned = {index: group.trajectories for index, group in enumerate(groups) if group.owner == world.rank}
    return [replace(group, owner=None) for group in _with_others_trajectories(world, groups, owned)]


def _with_others_trajectories(
    world: World, groups: Sequence[Group], owned: Mapping[int, Sequence[Trajectory]]
) -> list[Group]:
    shared = list(groups)
    for rank, part in enumerate(world.all_gather_object(owned)):
        if rank != world.rank:
            for index, trajectories in part.items():
                shared[index] = groups[index].with_trajectories(trajectories)
    return shared


def fetch(world: World, groups: Sequence[Group], wanted: Sequence[Collection[Key]]) -> list[Group]:
    """Fetches from other workers the trajectories in `wanted[world.rank]`. Every worker passes the same `wanted`."""
    if all(group.owner is None for group in groups):
        return list(groups)
    outgoing: list[dict[Key, Trajectory]] = [{} for _ in range(world.size)]
    for rank, keys in enumerate(wanted):
        for index, sibling in keys:
            if groups[index].owner == world.rank:
                trajectory = groups[index].trajectories[sibling]
                outgoing[rank][index, sibling] = replace(trajectory, text="", turns=(), messages=(), reply=None)
    fetched = list(groups)
    for part in world.all_to_all(outgoing):
        for (index, sibling), trajectory in part.items():
            trajectories = list(fetched[index].trajectories)
            trajectories[sibling] = trajectory
            fetched[index] = fetched[index].with_trajectories(trajectories)
    return fetched
