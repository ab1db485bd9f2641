"""Merges token sequences into one prefix tree, in depth-first order."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from surefoot.batch import PackedImage, TreeLayout
from surefoot.groups import ImageSpan, common_prefix_len


class TokenSequence(NamedTuple):
    tokens: np.ndarray
    images: Sequence[ImageSpan] = ()


class HasPrompt(Protocol):
    @property
    def prompt(self) -> np.ndarray: ...
    @property
    def images(self) -> Sequence[ImageSpan]: ...


class PrefixTree(NamedTuple):
    tokens: np.ndarray  # [tokens]
    layout: TreeLayout
    images: tuple[PackedImage, ...]
    indices: list[np.ndarray]
    """For each sequence, where its tokens are in `tokens`."""


def build_prefix_tree(sequences: Sequence[TokenSequence]) -> PrefixTree:
    """Merges sequences into a tree that holds each shared prefix once, be it a system prompt or earlier turns."""
    image_numbers: dict[bytes, int] = {}
    keys = [merge_key(sequence, image_numbers) for sequence in sequences]
    most = sum(len(key) for key in keys)
    tokens = np.empty(most, np.int64)
    depth = np.empty(most, np.int64)
    subtree_end = np.empty(most, np.int64)
    indices = [np.empty(0, np.int64)] * len(sequences)
    image_starts = []
    size = 0
    previous_key = path = np.empty(0, np.int64)
    # Sorted, each sequence shares the most with the one before it, and a subtree that is left is never entered again.
    for number in sorted(range(len(keys)), key=lambda number: keys[number].tobytes()):
        sequence = sequences[number]
        shared = common_prefix_len(previous_key, keys[number])
        subtree_end[path[shared:]] = size
        new = np.arange(size, size + len(sequence.tokens) - shared)
        tokens[new] = sequence.tokens[shared:]
        depth[new] = np.arange(shared, len(sequence.tokens))
        size += len(new)
        path = np.concatenate([path[:shared], new])
        previous_key = keys[number]
        indices[number] = path
        image_starts += [(image, int(path[image.start])) for image in sequence.images if image.start >= shared]
    subtree_end[path] = size
    images = tuple(PackedImage(image, start, int(subtree_end[start])) for image, start in image_starts)
    return PrefixTree(tokens[:size], TreeLayout(subtree_end[:size], depth[:size]), images, indices)


def shared_prompt_len(prompts: Sequence[HasPrompt]) -> int:
    """Returns the length of all prompts' shared prefix, which excludes every prompt's images and last token."""
    if not prompts:
        return 0
    shared = len(prompts[0].prompt)
    for item in prompts:
        image_starts = [image.start for image in item.images]
        shared = min(shared, common_prefix_len(prompts[0].prompt, item.prompt), len(item.prompt) - 1, *image_starts)
    return max(0, shared)


def merge_key(sequence: TokenSequence, image_numbers: dict[bytes, int]) -> np.ndarray:
    """Returns token ids for prefix matching, in which each image has distinct ids. New images join `image_numbers`."""
    key = sequence.tokens.astype(np.int64)
    for image in sequence.images:
        number = image_numbers.setdefault(image.identity, len(image_numbers) + 1)
        key[image.start : image.start + len(image.tokens)] += number << 32
    return key
