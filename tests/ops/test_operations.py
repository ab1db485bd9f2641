"""Each optimised operation against its plain twin."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from surefoot import device
from surefoot.ops import head
from surefoot.ops.attention import TreeAttention
from surefoot.ops.cpu.softmax import score_chunk
from surefoot.ops.draw import derive_seed, draw
from surefoot.ops.norm import rms_norm
from surefoot.ops.swiglu import swiglu
from surefoot.ops.tiles import AttentionParams
from surefoot.packing.tree import TokenSequence, build_prefix_tree


def test_swiglu():
    gate, up = inputs = [torch.randn(3, 16, requires_grad=True) for _ in range(2)]
    got, expected, pull = swiglu(gate, up), gate * gate.sigmoid() * up, torch.randn(3, 16)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(torch.autograd.grad(got, inputs, pull), torch.autograd.grad(expected, inputs, pull))


def test_rms_norm():
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 5, 16), (16,))]
    got = rms_norm(*inputs, 0.1, torch.float32)
    expected, pull = inputs[0] * (inputs[0].square().mean(2, True) + 0.1).rsqrt() * inputs[1], torch.randn(2, 5, 16)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(torch.autograd.grad(got, inputs, pull), torch.autograd.grad(expected, inputs, pull))


@pytest.mark.parametrize("kernel", [None, score_chunk], ids=["plain", "cpu"])
@pytest.mark.parametrize("uses_entropy", [False, True])
@pytest.mark.parametrize(("scale", "cap", "temperature"), [(1.0, None, 1.0), (0.5, None, 0.6), (2.0, 3.0, 0.7)])
def test_chunked_head(scale, cap, temperature, uses_entropy, kernel, monkeypatch):
    tuning = replace(device.TUNING["cpu"], head_chunk_bytes=480, softmax_strip_logits=60, head_block_columns=13)
    monkeypatch.setitem(device.TUNING, "cpu", tuning)
    torch.manual_seed(0)
    hidden, weight, bias = inputs = [torch.randn(shape, requires_grad=True) for shape in ((11, 8), (30, 8), (30,))]
    targets, pulls = torch.randint(28, (11,)), torch.randn(2, 11)
    logits = (hidden @ weight.T + bias)[:, :28] * scale
    plain = torch.distributions.Categorical(logits=(cap * torch.tanh(logits / cap) if cap else logits) / temperature)
    expected = plain.log_prob(targets), plain.entropy()
    softmax = head.Softmax(scale, cap, temperature, torch.tensor([28, 29]))
    got = head.score_in_chunks(hidden, weight, bias, targets, softmax, torch.float32, kernel=kernel)
    torch.testing.assert_close(got, expected)
    used = 1 + uses_entropy
    torch.testing.assert_close(
        *(torch.autograd.grad(each[:used], inputs, list(pulls[:used])) for each in (got, expected))
    )


class Largest(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for each in result if isinstance(result, tuple) else [result]:
            self.numbers = max(self.numbers, each.numel() if torch.is_tensor(each) else 0)
        return result


def test_no_tensor_grows_as_tokens_times_vocabulary(monkeypatch):
    monkeypatch.setitem(device.TUNING, "cpu", replace(device.TUNING["cpu"], head_chunk_bytes=200_000))
    hidden, weight = torch.randn(2000, 4, requires_grad=True), torch.randn(5000, 4, requires_grad=True)
    with Largest() as largest:
        scores = head.score_in_chunks(hidden, weight, None, torch.zeros(2000).long(), head.Softmax(), torch.float32)
        sum(scores).sum().backward()
    assert 0 < largest.numbers <= 50_000


def test_no_tensor_grows_as_the_square_of_the_row():
    def largest_for(tokens):
        inputs = [torch.randn(1, 2, 3 * tokens, 4, requires_grad=True) for _ in range(3)]
        tree = build_prefix_tree([TokenSequence(np.repeat([0, branch], tokens)) for branch in (1, 2)])
        attend = TreeAttention(tree.layout)
        with Largest() as largest:
            attend(0, *inputs, AttentionParams(1.0)).sum().backward()
        return largest.numbers, sum(tile.mask.numel() for tile in attend.tiles[None, False])

    assert all(0 < long < 5 * short for short, long in zip(largest_for(500), largest_for(2000), strict=True))


@pytest.mark.parametrize("varied", ["keys", "positions"])
def test_draws_follow_the_softmax_across_blocks(varied):
    count, likely = 20_000, [0, 255, 256, 599]
    logits = torch.full((600,), -3.0).index_put((torch.tensor(likely),), torch.tensor([2.0, 3.0, 1.0, 2.5]))
    keys = torch.tensor([derive_seed(index if varied == "keys" else 0) for index in range(count)])
    positions = torch.arange(count) * (varied == "positions")
    tokens = draw(logits.log_softmax(0).repeat(count, 1), keys, positions)
    shares, expected = torch.bincount(tokens, minlength=600) / count, logits.softmax(0)
    assert ((shares - expected).abs() < 5 * (expected / count).sqrt()).all()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_spoils_only_itself(poison):
    logits, keys, positions = torch.randn(3, 300), torch.arange(3), torch.zeros(3).long()
    clean = draw(logits.log_softmax(1), keys, positions)
    logits[1, 7] = poison
    tokens = draw(logits.log_softmax(1), keys, positions)
    assert 0 <= tokens[1] < 300
    assert tokens[::2].tolist() == clean[::2].tolist()
