"""Tree attention in each form against plain attention over each sequence alone."""

import random

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from surefoot.models.backbone import DecoderOutput
from surefoot.ops import attention, flex
from surefoot.ops.attention import TreeAttention
from surefoot.ops.tiles import AttentionParams
from surefoot.packing.tree import TokenSequence, build_prefix_tree


def cpu_form(layout):
    if torch.cuda.is_available():
        pytest.skip("the GPU report runs this file, and needs no Numba")
    from surefoot.ops.cpu.tree import CpuTreeAttention

    return CpuTreeAttention(layout)


def random_tree(rng, longest=30):
    """Each sequence leaves an earlier one somewhere."""
    sequences = [[]]
    for number in range(rng.randint(1, 9)):
        earlier = rng.choice(sequences)
        sequences.append(earlier[: rng.randint(0, len(earlier))] + [number] * rng.randint(1, longest))
    return build_prefix_tree([TokenSequence(np.array(tokens)) for tokens in sequences[1:]])


def visible(tree, window, chunked=False):
    seen = torch.zeros(len(tree.tokens), len(tree.tokens), dtype=torch.bool)
    for sequence in tree.indices:
        for depth, token in enumerate(sequence):
            seen[token, sequence[: depth + 1][-(window or len(sequence)) :]] = True
            if chunked and window:
                seen[token, sequence[: depth - depth % window]] = False
    return seen


def plain_attention(query, key, value, tree, params):
    logits = query @ key.repeat_interleave(2, 1).mT * params.scale
    if params.softcap:
        logits = params.softcap * torch.tanh(logits / params.softcap)
    logits = logits.masked_fill(~visible(tree, params.window, params.chunked).to(logits.device), -torch.inf)
    total = logits.exp().sum(-1, keepdim=True)
    if params.sinks is not None:
        total = total + params.sinks.exp()[:, None, None]
    return logits.exp() / total @ value.repeat_interleave(2, 1)


def assert_equals_plain_attention(attend, tree, params, has_sinks, head_size=8, device="cpu"):
    """In the output and every gradient."""
    shapes = [(1, heads, len(tree.tokens), head_size) for heads in (4, 2, 2)]
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    leaves = list(inputs)
    if has_sinks:
        params = params._replace(sinks=torch.randn(4, device=device, requires_grad=True))
        leaves.append(params.sinks)
    got = attend(0, *inputs, params)
    expected = plain_attention(*inputs, tree, params)
    pull = torch.randn_like(expected)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(torch.autograd.grad(got, leaves, pull), torch.autograd.grad(expected, leaves, pull))


@pytest.mark.parametrize("form", [TreeAttention, cpu_form])
@pytest.mark.parametrize("seed", range(36))
def test_tiles(form, seed, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1 + seed % 5)  # With some, threads share a key head.
    rng = random.Random(seed)
    monkeypatch.setattr(TreeAttention, "_tile_rows", lambda *_: (3, 8, 64)[seed % 3])
    tree = random_tree(rng)
    params = AttentionParams(0.3, rng.choice([None, 1, 4, 20]), rng.choice([None, 1.5]), chunked=seed % 4 == 0)
    torch.manual_seed(seed)
    assert_equals_plain_attention(
        form(tree.layout), tree, params, has_sinks=seed % 2, head_size=(8, 8, 38)[seed // 3 % 3]
    )


@pytest.mark.parametrize("form", [TreeAttention, cpu_form])
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_branch_that_is_not_finite_leaves_the_others_in_its_tile_alone(form, as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(attention, "is_gpu", lambda _: as_on_a_gpu)
    tree = build_prefix_tree([TokenSequence(np.array([0] * 5 + [branch] * 4)) for branch in (1, 2, 3)])
    query, key, value = (torch.randn(1, 2, 17, 8) for _ in range(3))
    clean = TreeAttention(tree.layout)(0, query, key, value, AttentionParams(1.0))
    value[:, :, 10] = torch.nan
    got = form(tree.layout)(0, query, key, value, AttentionParams(1.0))
    others = [*range(10), *range(13, 17)]
    torch.testing.assert_close(got[:, :, others], clean[:, :, others])
    assert got[:, :, 10:13].isnan().all()


@pytest.mark.parametrize("seed", range(20))
def test_flex_skips_only_empty_blocks_and_leaves_only_full_ones_unmasked(seed, monkeypatch):
    monkeypatch.setattr(flex, "BLOCK_SIZE", 4)
    rng = random.Random(seed)
    tree, window = random_tree(rng), rng.choice([None, 3, 12])
    some, every = flex.block_tables(tree.layout, window, chunked=seed % 2)
    padding = -len(tree.tokens) % 4
    blocks = np.pad(visible(tree, window, chunked=seed % 2).numpy(), (0, padding)).reshape(len(some), 4, len(some), 4)
    assert not (blocks.any((1, 3)) & ~some).any()
    assert not (every & ~blocks.all((1, 3))).any()
    if window is None:
        np.testing.assert_array_equal(some, blocks.any((1, 3)))


@pytest.fixture
def flex_anywhere(graphs, monkeypatch):
    """On a CPU this proves the mask, the gradients and what is compiled, and not the kernel."""
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    monkeypatch.setattr(flex, "supports", lambda _: True)
    monkeypatch.setattr(attention, "is_gpu", lambda _: True)
    graphs.inductor = graphs.device.type != "cpu"  # Which has no backward pass of FlexAttention for a CPU.
    return graphs


def fan(prompt, branches, length):
    return build_prefix_tree([TokenSequence(np.repeat([0, 1 + each], [prompt, length])) for each in range(branches)])


@pytest.mark.parametrize(
    "params",
    [AttentionParams(0.3), AttentionParams(0.3, 4, 1.5), AttentionParams(0.3, 4, chunked=True)],
    ids=["plain", "with all", "chunked"],
)
def test_flex_attention_is_compiled_once_for_every_length_and_window(params, flex_anywhere):
    for number, tree in enumerate([fan(9, 2, 5), fan(140, 3, 90), fan(128, 1, 128), fan(20, 9, 70)]):
        torch.manual_seed(number)
        attend = TreeAttention(tree.layout, use_flex=True)
        if params.window:
            params = params._replace(window=params.window + number)

        def recomputed(*arguments, attend=attend):
            return checkpoint(attend, *arguments, use_reentrant=False)

        assert_equals_plain_attention(recomputed, tree, params, bool(params.window), 16, flex_anywhere.device)
        assert not attend.tiles
    assert flex_anywhere.count == 1


def test_flex_is_told_of_the_same_blocks_by_query_and_by_key():
    """Only the GPU's kernel reads these tables."""
    from torch.nn.attention.flex_attention import create_block_mask

    tree = fan(300, 3, 170)
    tables = flex.tree_mask(tree.layout, None, torch.device("cpu")).tables
    seen = torch.block_diag(visible(tree, None), torch.eye(-len(tree.tokens) % 128, dtype=torch.bool))
    expected = create_block_mask(lambda _, __, query, key: seen[query, key], 1, 1, len(seen), len(seen), "cpu")
    assert len(tables) == 8 and tables["full_q_num_blocks"].any()
    for name, table in tables.items():
        torch.testing.assert_close(table, getattr(expected, name)[0, 0], check_stride=True)


def test_a_shared_keys_gradient_is_summed_in_fp32(device):
    """Each branch is a tile of its own and adds the same amount, at which a sum in bf16 stops growing after 256."""
    branches = 600
    tree = fan(64, branches, 64)
    torch.manual_seed(0)
    alone = [torch.randn(1, heads, 128, 16).bfloat16().double().requires_grad_() for heads in (4, 2, 2)]
    pull = torch.randn(1, 4, 128, 16).bfloat16().double()
    pull[:, :, :64] = 0
    params = AttentionParams(0.25)
    expected = torch.autograd.grad(plain_attention(*alone, fan(64, 1, 64), params), alone[1:], pull)

    def repeated(tensor):
        return torch.cat([tensor[:, :, :64], *[tensor[:, :, 64:]] * branches], 2).detach().to(device, torch.bfloat16)

    inputs = [repeated(tensor).requires_grad_() for tensor in alone]
    output = TreeAttention(tree.layout, use_flex=device.type != "cpu")(0, *inputs, params)
    for got, one_branch in zip(torch.autograd.grad(output, inputs[1:], repeated(pull)), expected, strict=True):
        total = branches * one_branch[:, :, :64]
        assert (got[:, :, :64].cpu() - total).norm() < 0.01 * total.norm()


def test_the_gradient_of_a_token_that_predicts_many_replies_is_summed_in_fp32(device):
    states = torch.ones(2, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    indices = torch.zeros(600, dtype=torch.int64, device=device)
    DecoderOutput(states, None).select(indices, shared=True).states.sum().backward()
    assert states.grad[:, 0].tolist() == [600, 0]
