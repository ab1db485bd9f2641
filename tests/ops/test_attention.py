"""Tree attention in each form against plain attention over each sequence alone."""

import random

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from surefoot.ops import flex
from surefoot.ops.attention import TreeAttention
from surefoot.ops.tiles import AttentionParams
from surefoot.packing.tree import TokenSequence, build_prefix_tree


def random_tree(rng, longest=30):
    """Each sequence leaves an earlier one somewhere."""
    sequences = [[]]
    for number in range(rng.randint(1, 9)):
        earlier = rng.choice(sequences)
        sequences.append(earlier[: rng.randint(0, len(earlier))] + [number] * rng.randint(1, longest))
    return build_prefix_tree([TokenSequence(np.array(tokens)) for tokens in sequences[1:]])


def visible(tree, window):
    seen = torch.zeros(len(tree.tokens), len(tree.tokens), dtype=torch.bool)
    for sequence in tree.indices:
        for depth, token in enumerate(sequence):
            seen[token, sequence[: depth + 1][-(window or len(sequence)) :]] = True
    return seen


def plain_attention(query, key, value, tree, params):
    logits = query @ key.repeat_interleave(2, 1).mT * params.scale
    if params.softcap:
        logits = params.softcap * torch.tanh(logits / params.softcap)
    return logits.masked_fill(~visible(tree, params.window), -torch.inf).softmax(-1) @ value.repeat_interleave(2, 1)


@pytest.mark.parametrize("seed", range(36))
def test_tiles(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(TreeAttention, "_tile_rows", lambda *_: (3, 8, 64)[seed % 3])
    tree = random_tree(rng)
    params = AttentionParams(0.3, rng.choice([None, 1, 4, 20]), rng.choice([None, 1.5]))
    torch.manual_seed(seed)
    inputs = [torch.randn(1, heads, len(tree.tokens), 8, requires_grad=True) for heads in (4, 2, 2)]
    pull = torch.randn(1, 4, len(tree.tokens), 8)
    got, expected = TreeAttention(tree.layout)(0, *inputs, params), plain_attention(*inputs, tree, params)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(torch.autograd.grad(got, inputs, pull), torch.autograd.grad(expected, inputs, pull))


def test_a_branch_that_is_not_finite_leaves_the_others_in_its_tile_alone():
    tree = build_prefix_tree([TokenSequence(np.array([0] * 5 + [branch] * 4)) for branch in (1, 2, 3)])
    query, key, value = (torch.randn(1, 2, 17, 8) for _ in range(3))
    clean = TreeAttention(tree.layout)(0, query, key, value, AttentionParams(1.0))
    value[:, :, 10] = torch.nan
    got = TreeAttention(tree.layout)(0, query, key, value, AttentionParams(1.0))
    others = [*range(10), *range(13, 17)]
    torch.testing.assert_close(got[:, :, others], clean[:, :, others])
    assert got[:, :, 10:13].isnan().all()


@pytest.mark.parametrize("seed", range(20))
def test_flex_skips_only_empty_blocks_and_leaves_only_full_ones_unmasked(seed, monkeypatch):
    monkeypatch.setattr(flex, "BLOCK_SIZE", 4)
    rng = random.Random(seed)
    tree, window = random_tree(rng), rng.choice([None, 3, 12])
    some, every = flex.block_tables(tree.layout, window)
    padding = -len(tree.tokens) % 4
    blocks = np.pad(visible(tree, window).numpy(), (0, padding)).reshape(len(some), 4, len(some), 4)
    assert not (blocks.any((1, 3)) & ~some).any()
    assert not (every & ~blocks.all((1, 3))).any()
    if window is None:
        np.testing.assert_array_equal(some, blocks.any((1, 3)))


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("params", [AttentionParams(0.3), AttentionParams(0.3, 20, 1.5)])
def test_flex_attention_without_its_compiled_kernel(params, monkeypatch):
    monkeypatch.setattr(flex, "_kernel", lambda: flex_attention)
    tree = random_tree(random.Random(5), longest=90)
    inputs = [torch.randn(1, heads, len(tree.tokens), 16) for heads in (4, 2, 2)]
    block_mask = flex.tree_block_mask(tree.layout, params.window, torch.device("cpu"))
    got = flex.attend_with_flex(*inputs, block_mask, params)
    torch.testing.assert_close(got, plain_attention(*inputs, tree, params))
