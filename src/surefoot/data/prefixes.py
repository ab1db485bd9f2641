"""Turns a row's whole sequences into a group, which stores their shared prefix once."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from surefoot.groups import Example, Fork, Group, Trajectory, common_prefix_len


def share_prompt(example: Example, replies: Sequence[Sequence[Trajectory]]) -> Group:
    """Builds a group with one trajectory per reply. Its prompt is the shared prefix before any trained token."""
    first = replies[0][0]
    prompt_len = len(first.tokens)
    for sequences in replies:
        for sequence in sequences:
            first_trained = int(sequence.loss_mask.argmax())
            prompt_len = min(prompt_len, first_trained, common_prefix_len(first.tokens, sequence.tokens))
    trajectories = tuple(merge_sequences(sequences, prompt_len) for sequences in replies)
    images = tuple(image for image in first.images if image.start < prompt_len)
    return Group(example, first.tokens[:prompt_len], trajectories, images)


def merge_sequences(sequences: Sequence[Trajectory], prompt_len: int) -> Trajectory:
    """Merges a reply's sequences into a prefix tree. There are several if the template rewrites earlier turns."""
    first = sequences[0]
    tree = replace(
        first,
        tokens=first.tokens[prompt_len:],
        loss_mask=first.loss_mask[prompt_len:],
        images=tuple(image for image in first.images if image.start >= prompt_len),
    )
    for sequence in sequences[1:]:
        tree = _with_branch(tree, sequence, prompt_len)
    return tree


def _with_branch(tree: Trajectory, sequence: Trajectory, prompt_len: int) -> Trajectory:
    tokens = sequence.tokens[prompt_len:]
    loss_mask = sequence.loss_mask[prompt_len:]
    paths = [path[: _before_another_image(tree, path, sequence, prompt_len)] for path in tree.paths()]
    shared = max((_shared_part(tree, path, tokens, loss_mask) for path in paths), key=len)
    merged_mask = np.concatenate([tree.loss_mask, loss_mask[len(shared) :]])
    merged_mask[shared] |= loss_mask[: len(shared)]
    parent = -1
    if len(shared):
        parent = int(shared[-1])
    images = list(tree.images)
    for image in sequence.images:
        if image.start >= prompt_len + len(shared):
            images.append(replace(image, start=image.start - len(shared) + len(tree.tokens)))
    return replace(
        tree,
        tokens=np.concatenate([tree.tokens, tokens[len(shared) :]]),
        loss_mask=merged_mask,
        images=tuple(images),
        forks=(*tree.forks, Fork(len(tree.tokens), parent)),
    )


def _before_another_image(tree: Trajectory, path: np.ndarray, sequence: Trajectory, prompt_len: int) -> int:
    """Counts a path's tokens before the first image that the sequence does not have there. Placeholders are alike."""
    own = {image.start: image.identity for image in sequence.images}
    others = [image.start for image in tree.images_along(path, prompt_len) if own.get(image.start) != image.identity]
    return min(others, default=prompt_len + len(path)) - prompt_len


def _shared_part(tree: Trajectory, path: np.ndarray, tokens: np.ndarray, loss_mask: np.ndarray) -> np.ndarray:
    """Returns the prefix of a token tree's `path` that a new branch can share, up to a token that both would train."""
    count = common_prefix_len(tree.tokens[path], tokens[:-1])
    trained_twice = tree.loss_mask[path[:count]] & loss_mask[:count]
    if trained_twice.any():
        count = int(trained_twice.argmax())
    return path[:count]
