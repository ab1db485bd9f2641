"""The fused operations in each form against formulas in fp64, and how often each is compiled."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from surefoot.device import TUNING
from surefoot.ops import compiled
from surefoot.ops.compiled_draw import compiled_draw
from surefoot.ops.compiled_head import compiled_score_in_chunks
from surefoot.ops.draw import draw
from surefoot.ops.head import Softmax
from surefoot.ops.norm import compiled_rms_norm
from surefoot.ops.rotary import compiled_rotary, rotary
from surefoot.ops.swiglu import compiled_swiglu

SIZES = [(1, 5), (1, 16), (3, 7), (1, 300), (1, 2)]
"""Rows and tokens. Some equal a width, which must not tie the two together."""


def assert_same(form, formula, shapes, device, dtype=torch.float32):
    """In the outputs, and in the gradients of the first two inputs."""
    inputs = [torch.randn(shape, device=device).to(dtype) for shape in shapes]
    results = []
    for function, arguments in ((form, inputs), (formula, [tensor.double() for tensor in inputs])):
        leaves = [tensor.requires_grad_() for tensor in arguments[:2]]
        outputs = function(*arguments)
        if torch.is_tensor(outputs):
            outputs = [outputs]
        pulls = [torch.arange(each.numel(), device=device).sin().view(each.shape).to(dtype) for each in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, pulls)])
    torch.testing.assert_close(results[0], [tensor.to(dtype) for tensor in results[1]])


def rotary_shapes(rows, tokens, angle_rows):
    return [(rows, 4, tokens, 16), (rows, 2, tokens, 16), (angle_rows, tokens, 16), (angle_rows, tokens, 16)]


@pytest.mark.parametrize(("rows", "angle_rows"), [(1, 1), (2, 1), (2, 2)])
def test_rotary(rows, angle_rows, device):
    assert_same(rotary, apply_rotary_pos_emb, rotary_shapes(rows, 5, angle_rows), device)


def test_the_engines_functions_compile_under_a_function_mode(graphs):
    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    inputs = [torch.randn(shape, device=graphs.device) for shape in rotary_shapes(1, 5, 1)]
    logits = torch.randn(3, 300, device=graphs.device)
    seeds = torch.arange(3, device=graphs.device)
    with Watching():
        rotated = compiled_rotary(*inputs)
        tokens, _ = compiled_draw(logits, Softmax(), torch.ones(3, device=graphs.device), seeds, seeds)
    torch.testing.assert_close(rotated, rotary(*inputs))
    assert torch.equal(tokens, draw(logits.log_softmax(1), seeds, seeds))


def test_compiled_rotary(graphs):
    for rows, tokens in SIZES:
        assert_same(compiled_rotary, apply_rotary_pos_emb, rotary_shapes(rows, tokens, 1), graphs.device)
    assert graphs.count == 2


def test_compiled_swiglu_rounds_once(graphs):
    for size in SIZES:
        shapes = [(*size, 16)] * 2
        assert_same(compiled_swiglu, lambda gate, up: gate * gate.sigmoid() * up, shapes, graphs.device, torch.bfloat16)
    assert graphs.count == 2


def norm(inputs, weight):
    return compiled_rms_norm(inputs, weight, 0.1, torch.float32)


def plain_norm(inputs, weight):
    return torch.rms_norm(inputs, weight.shape, weight, 0.1)


def test_the_sampler_takes_the_trainers_compiled_norm(graphs):
    torch.manual_seed(0)
    for size in [*SIZES, (1, 0)]:
        assert_same(norm, plain_norm, [(*size, 16), (16,)], graphs.device)
    assert graphs.count == 2

    def sample(tokens):
        inputs = torch.randn(1, tokens, 32, device=graphs.device)[..., 16:]
        weight = torch.nn.Parameter(torch.randn(16, device=graphs.device), requires_grad=False)
        with torch.no_grad(), torch.autocast(graphs.device.type, torch.bfloat16):
            got = norm(inputs, weight)
        torch.testing.assert_close(got, plain_norm(inputs, weight))

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(sample, range(2, 20)))
        assert graphs.count == 2
        list(threads.map(sample, [1, 1]))
    assert graphs.count == 3


@pytest.mark.parametrize(("scale", "cap", "temperature"), [(0.5, None, 0.6), (2.0, 3.0, 0.7)])
def test_compiled_head(scale, cap, temperature, graphs, monkeypatch):
    """Over several chunks, and over passes that add to the same gradients."""
    device = graphs.device
    monkeypatch.setitem(TUNING, device.type, replace(TUNING[device.type], head_chunk_bytes=600))
    torch.manual_seed(0)
    softmax = Softmax(scale, cap, temperature, torch.tensor([28, 29], device=device))
    layer = [torch.randn(shape, device=device, requires_grad=True) for shape in ((30, 8), (30,))]
    wide_layer = [tensor.detach().double().requires_grad_() for tensor in layer]
    for tokens, outputs_used in ((11, 2), (4, 1), (23, 2)):
        hidden = torch.randn(tokens, 8, device=device, requires_grad=True)
        wide_hidden = hidden.detach().double().requires_grad_()
        targets = torch.randint(28, (tokens,), device=device)
        logits = torch.nn.functional.linear(wide_hidden, *wide_layer)[:, :28] * scale
        if cap:
            logits = cap * torch.tanh(logits / cap)
        plain = torch.distributions.Categorical(logits=logits / temperature)
        expected = [plain.log_prob(targets).float(), plain.entropy().float()]
        got = compiled_score_in_chunks(hidden, *layer, targets, softmax, torch.float32)
        torch.testing.assert_close(list(got), expected)
        pulls = list(torch.randn(outputs_used, tokens, device=device))
        for outputs in (got, expected):
            torch.autograd.backward(outputs[:outputs_used], pulls)
        for tensor, wide in zip([hidden, *layer], [wide_hidden, *wide_layer], strict=True):
            torch.testing.assert_close(tensor.grad, wide.grad.float())
    assert graphs.count == 2


@pytest.mark.parametrize(("scale", "cap"), [(0.5, None), (2.0, 3.0)])
def test_the_compiled_draw_takes_the_plain_draws_tokens(scale, cap, graphs):
    """The last block is not full, and the first has only banned tokens."""
    device = graphs.device
    torch.manual_seed(0)
    softmax = Softmax(scale, cap, banned=torch.tensor([*range(256), 700], device=device))
    for rows in (3, 500):
        logits = 4 * torch.randn(rows, 900, device=device).bfloat16()
        logits[0, 300] = torch.nan
        temperatures = 0.3 + torch.rand(rows, device=device)
        seeds = torch.randint(-(2**63), 2**63 - 1, (rows,), device=device)
        positions = torch.randint(9000, (rows,), device=device)
        logprobs = softmax.logprobs(logits, temperatures[:, None])
        expected = draw(logprobs, seeds, positions)
        tokens, got = compiled_draw(logits, softmax, temperatures, seeds, positions)
        assert torch.equal(tokens[1:], expected[1:]) and 0 <= tokens[0] < 900
        torch.testing.assert_close(got, logprobs.gather(1, expected[:, None])[:, 0], equal_nan=True)
    assert graphs.count == 1


def test_nothing_silently_runs_uncompiled(graphs, monkeypatch):
    def doubled(tensor):
        return 2 * tensor

    graphs.inductor = False
    monkeypatch.setattr(compiled, "RECOMPILE_LIMIT", 9)  # One more than PyTorch's own.
    for width in range(9):
        compiled.run_per_token(doubled, [torch.ones(1, width)])
    assert graphs.count == 9
    with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
        compiled.run_per_token(doubled, [torch.ones(1, 9)])
