"""Joins an episode's calls into one tree of tokens, in which each sampled token follows the context that it saw."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from surefoot.data.prefixes import merge_sequences
from surefoot.groups import Fork, Group, Trajectory, common_prefix_len
from surefoot.parallel.world import World
from surefoot.rollout.server.chat import Call
from surefoot.rollout.server.history import Prompt


def trajectory_of(calls: Sequence[Call]) -> Trajectory:
    """Merges an agent's model calls, prompts included, into one tree-shaped trajectory, whatever their order."""
    if not calls:
        return Trajectory(np.empty(0, np.int32), np.empty(0, bool))
    sampled = [(call.prompt, choice.generation) for call in calls for choice in call.choices]
    # A prompt sorts before all that extend it, so the replies enter the tree in this order, as the columns must.
    sampled.sort(key=lambda each: (each[0].tokens.tobytes(), each[1].tokens.tobytes(), _sources(each[0])))
    sequences = []
    for prompt, generation in sampled:
        tokens = np.concatenate([prompt.tokens, generation.tokens])
        sequences.append(Trajectory(tokens, np.arange(len(tokens)) >= len(prompt.tokens), images=prompt.images))
    generations = [generation for _, generation in sampled]
    parts = [generation.columns() for generation in generations]
    if any("allowed" in part for part in parts):
        parts = [{"allowed": np.full(len(part["sampler"]), None)} | part for part in parts]
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    stop: Literal["end", "length", "nonfinite"] = "end"
    if any(generation.finish_reason == "nonfinite" for generation in generations):
        stop = "nonfinite"
    elif any(call.is_truncated for call in calls):
        stop = "length"
    return replace(
        merge_sequences(sequences, 0),
        stop=stop,
        columns=columns,
        call_lengths=tuple(len(generation.tokens) for generation in generations),
        forked_calls=sum(not call.prompt.continues for call in calls) - 1,
        tokens_prefilled=sum(generation.tokens_prefilled for generation in generations),
    )


def _sources(prompt: Prompt) -> list[str]:
    return [image.source for image in prompt.images]


def with_shared_prompts(world: World, groups: Sequence[Group]) -> list[Group]:
    """Moves the shared prefix of each group's episodes into its prompt, which the planner then counts once."""
    owned = {index: _with_shared_prompt(group) for index, group in enumerate(groups) if group.trajectories}
    shared = list(groups)
    for prompts in world.all_gather_object({index: group.prompt for index, group in owned.items()}):
        for index, prompt in prompts.items():
            shared[index] = owned.get(index) or replace(groups[index], prompt=prompt)
    return shared


def _with_shared_prompt(group: Group) -> Group:
    trajectories = [trajectory for trajectory in group.trajectories if len(trajectory.tokens)]
    if not trajectories:
        return group
    prompt = trajectories[0].tokens
    for trajectory in trajectories:
        first_trained = int(trajectory.loss_mask.argmax())
        first_fork = min((fork.parent + 1 for fork in trajectory.forks), default=first_trained)
        first_image = min((image.start for image in trajectory.images), default=first_trained)
        prompt = prompt[: min(first_trained, first_fork, first_image, common_prefix_len(prompt, trajectory.tokens))]
    shortened = [_without_start(trajectory, len(prompt)) for trajectory in group.trajectories]
    return replace(group, prompt=prompt.copy(), trajectories=tuple(shortened))


def _without_start(trajectory: Trajectory, count: int) -> Trajectory:
    forks = tuple(Fork(fork.start - count, fork.parent - count) for fork in trajectory.forks)
    return replace(trajectory, tokens=trajectory.tokens[count:], loss_mask=trajectory.loss_mask[count:], forks=forks)
