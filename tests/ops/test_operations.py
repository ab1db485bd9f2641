"""Each optimised operation against its plain twin."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from surefoot.batch import Span
from surefoot.ops import attention, head, host
from surefoot.ops.attention import Rule
from surefoot.ops.draw import draw, key_of

SPANS = [Span(5, (3, 1, 7)), Span(4), Span(1, (2, 2))]


def plain_attention(query, key, value, spans, rule):
    owners = [
        (at, part)
        for at, span in enumerate(spans)
        for part, n in enumerate((span.prompt, *span.tails))
        for _ in range(n)
    ]
    places = [
        p for span in spans for p in (*range(span.prompt), *(span.prompt + t for n in span.tails for t in range(n)))
    ]
    seen = torch.tensor(
        [
            [
                a == b and j in (0, i) and 0 <= p - q < (rule.window or 99)
                for (b, j), q in zip(owners, places, strict=True)
            ]
            for (a, i), p in zip(owners, places, strict=True)
        ]
    )
    logits = query @ key.repeat_interleave(2, 1).mT * rule.scale
    logits = rule.softcap * torch.tanh(logits / rule.softcap) if rule.softcap else logits
    return logits.masked_fill(~seen, -torch.inf).softmax(-1) @ value.repeat_interleave(2, 1)


@pytest.mark.parametrize("form", [attention.packed_attention, attention.attention_by_sequence])
@pytest.mark.parametrize("rule", [Rule(0.3), Rule(0.3, window=4), Rule(0.3, softcap=1.5)])
def test_packed_attention(form, rule, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_BLOCK", 3)
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, 25, 8, requires_grad=True) for heads in (4, 2, 2)]
    pull = torch.randn(1, 4, 25, 8)
    got, expected = form(*inputs, SPANS, rule), plain_attention(*inputs, SPANS, rule)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(torch.autograd.grad(got, inputs, pull), torch.autograd.grad(expected, inputs, pull))


@pytest.mark.parametrize("uses_entropy", [False, True])
@pytest.mark.parametrize(("scale", "cap", "temperature"), [(1.0, None, 1.0), (0.5, None, 0.6), (2.0, 3.0, 0.7)])
def test_chunked_head(scale, cap, temperature, uses_entropy, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 120)
    torch.manual_seed(0)
    hidden, weight, bias = inputs = [torch.randn(shape, requires_grad=True) for shape in ((11, 8), (30, 8), (30,))]
    targets, pulls = torch.randint(28, (11,)), torch.randn(2, 11)
    logits = (hidden @ weight.T + bias)[:, :28] * scale
    plain = torch.distributions.Categorical(logits=(cap * torch.tanh(logits / cap) if cap else logits) / temperature)
    expected = plain.log_prob(targets), plain.entropy()
    softmax = head.Softmax(scale, cap, temperature, torch.tensor([28, 29]))
    got = head.score_in_chunks(hidden, weight, bias, targets, softmax, torch.float32)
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
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 50_000)
    hidden, weight = torch.randn(2000, 4, requires_grad=True), torch.randn(5000, 4, requires_grad=True)
    with Largest() as largest:
        scores = head.score_in_chunks(hidden, weight, None, torch.zeros(2000).long(), head.Softmax(), torch.float32)
        sum(scores).sum().backward()
    assert 0 < largest.numbers <= 50_000


def test_no_tensor_grows_as_the_square_of_the_row():
    inputs = [torch.randn(1, 2, 2000, 4, requires_grad=True) for _ in range(3)]
    with Largest() as largest:
        attention.packed_attention(*inputs, [Span(1000, (500, 500))], Rule(1.0)).sum().backward()
    assert 0 < largest.numbers <= inputs[0].numel()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_prepacked_linear(dtype):
    layer, inputs = torch.nn.Linear(256, 300).to(dtype), torch.randn(1, 5, 256, dtype=dtype)
    with torch.no_grad(), host.prepacked(layer, dtype):
        got = layer(inputs)
    torch.testing.assert_close(got, layer(inputs), atol=1e-5 if dtype == torch.float32 else 0.02, rtol=0)


@pytest.mark.parametrize("varied", ["keys", "positions"])
def test_draws_follow_the_softmax_across_blocks(varied):
    count, likely = 20_000, [0, 255, 256, 599]
    logits = torch.full((600,), -3.0).index_put((torch.tensor(likely),), torch.tensor([2.0, 3.0, 1.0, 2.5]))
    keys = torch.tensor([key_of(index if varied == "keys" else 0) for index in range(count)])
    positions = torch.arange(count) * (varied == "positions")
    tokens, chosen = draw(logits.log_softmax(0).repeat(count, 1), keys, positions)
    shares, expected = torch.bincount(tokens, minlength=600) / count, logits.softmax(0)
    assert ((shares - expected).abs() < 5 * (expected / count).sqrt()).all()
    torch.testing.assert_close(chosen, expected.log()[tokens])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_spoils_only_itself(poison):
    logits, keys, positions = torch.randn(3, 300), torch.arange(3), torch.zeros(3).long()
    clean, _ = draw(logits.log_softmax(1), keys, positions)
    logits[1, 7] = poison
    tokens, chosen = draw(logits.log_softmax(1), keys, positions)
    assert chosen.isfinite().tolist() == [True, False, True] and 0 <= tokens[1] < 300
    assert tokens[::2].tolist() == clean[::2].tolist()
