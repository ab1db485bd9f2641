"""The CPU's row-wise kernels, its draw and its packed linear layer, against their plain twins."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.nn.functional import linear, scaled_dot_product_attention

from surefoot.ops import norm, rotary, swiglu
from surefoot.ops.cpu import delta_rule, encoder, rowwise, softmax
from surefoot.ops.cpu.linear import BLOCK, PackedLinear
from surefoot.ops.head import Softmax
from surefoot.sampling.base import SamplingParams
from surefoot.sampling.sampler import RowParams, SamplerFeatures, cpu_sample, sample

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
WIDTHS = pytest.mark.parametrize("width", [6, 32, 70])


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr("surefoot.ops.cpu.launch.LEAST_WORK", 1)
    torch.manual_seed(0)


def assert_twins(fast, plain, leaves, *others):
    """The plain twin runs in fp32, so a kernel in bf16 may be off by its one rounding."""

    def results(function, inputs):
        inputs = [each.detach().requires_grad_() for each in inputs]
        outputs = function(*inputs, *others)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        pulls = [torch.arange(each.numel()).cos().bfloat16().view(each.shape).to(each.dtype) for each in outputs]
        with torch.no_grad():
            torch.testing.assert_close(function(*inputs, *others), outputs if len(outputs) > 1 else outputs[0])
        return [each.float() for each in (*outputs, *torch.autograd.grad(outputs, inputs, pulls))]

    tolerance = 2**-8 if leaves[0].dtype == torch.bfloat16 else 1e-5
    expected = results(plain, [each.float() for each in leaves])
    torch.testing.assert_close(results(fast, leaves), expected, rtol=tolerance, atol=2e-5)


@DTYPES
@WIDTHS
def test_norm(dtype, width):
    inputs = torch.randn(2, 70, 2 * width, dtype=dtype)[..., width:]
    assert_twins(rowwise.rms_norm, norm.rms_norm, [inputs, torch.randn(width)], 0.1, torch.float32)


@DTYPES
@WIDTHS
def test_swiglu(dtype, width):
    gate, up = (4 * torch.randn(1, 7, 2 * width, dtype=dtype)).chunk(2, 2)
    gate[0, 0, :2] = torch.tensor([-200, 200])
    assert_twins(rowwise.swiglu, swiglu.swiglu, [gate, up])


@DTYPES
@WIDTHS
@pytest.mark.parametrize("angle_rows", [1, 2])
def test_rotary(dtype, width, angle_rows):
    query, key = torch.randn(2, 5, 6, width, dtype=dtype).transpose(1, 2).split([4, 2], 1)
    assert_twins(rowwise.rotary, rotary.rotary, [query, key], *torch.randn(2, angle_rows, 5, width, dtype=dtype))


def test_rounding_to_bf16_is_pytorchs():
    numbers = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -3.3e38, 3.4e38, torch.inf, torch.nan, *torch.randn(994)])
    rounded = rowwise.rms_norm(torch.ones(1000), numbers, 0.0, torch.bfloat16)
    torch.testing.assert_close(rounded, numbers.bfloat16(), rtol=0, atol=0, equal_nan=True)


@DTYPES
@pytest.mark.parametrize("vocab_size", [30, 256, 1000])
@pytest.mark.parametrize("settings", [Softmax(), Softmax(2.0, 3.0, banned=torch.tensor([0, 29]))])
def test_the_draw_gives_the_plain_tokens(dtype, vocab_size, settings):
    params = [SamplingParams(-(seed**7), max_tokens=1, temperature=seed % 4 / 2) for seed in range(200)]
    logits = 2 * torch.randn(len(params), vocab_size, dtype=dtype)
    logits[5, 3] = torch.nan
    logits[6, 3] = torch.inf
    arguments = (logits, settings, RowParams.of(params, logits.device), torch.arange(200), SamplerFeatures.of(params))
    got = cpu_sample(*arguments)
    expected = sample(*arguments)
    torch.testing.assert_close(got.logprobs, expected.logprobs, equal_nan=True)
    is_finite = expected.logprobs.isfinite()
    assert torch.equal(got.tokens[is_finite], expected.tokens[is_finite])
    assert ((got.tokens >= 0) & (got.tokens < vocab_size)).all()


def test_a_target_outside_the_vocabulary_is_refused():
    with pytest.raises(IndexError, match="30 tokens"):
        softmax.score_chunk([torch.zeros(1, 30)], softmax.Targets(torch.tensor([30]), None), Softmax(), False)


@DTYPES
@pytest.mark.parametrize("rows", [0, 1, 7, 13, 270])
@pytest.mark.parametrize("shape", [(5, 6), (70, 130)])
def test_packed_linear(dtype, rows, shape):
    weight, bias, inputs = (torch.randn(size).to(dtype).float() for size in (shape, shape[:1], (1, rows, shape[1])))
    got = PackedLinear(weight, bias, dtype)(inputs)
    assert got.dtype == dtype
    tolerance = 2**-8 if dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close(got.float(), linear(inputs, weight, bias), rtol=tolerance, atol=2e-5)
    added = PackedLinear(weight, bias, dtype)(inputs, add_to=got.clone())
    torch.testing.assert_close(added.float(), got + linear(inputs, weight, bias), rtol=tolerance, atol=4e-5)


def rounded_to_int8(rows):
    scales = rows.abs().amax(1, keepdim=True) / 127
    return (rows * (1 / scales)).round() * scales


@pytest.mark.parametrize("rows", [1, 13, 140])
@pytest.mark.parametrize("shape", [(5, 6), (70, 130)])
def test_int8_multiplies_the_rounded_numbers(rows, shape):
    weight, bias, inputs = (torch.randn(size) for size in (shape, shape[:1], (rows, shape[1])))
    inputs[:, -1] *= 30
    rounded = torch.cat([rounded_to_int8(block) for block in inputs.split(BLOCK, 1)], 1)
    got = PackedLinear(weight, bias, torch.float32, in_int8=True)(inputs)
    torch.testing.assert_close(got, linear(rounded, rounded_to_int8(weight), bias), rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_int8_keeps_a_row_that_is_not_finite_so_and_a_row_of_zeros_too(poison):
    inputs = torch.zeros(3, 8)
    inputs[1, 2] = poison
    got = PackedLinear(torch.randn(4, 8), None, torch.float32, in_int8=True)(inputs)
    assert got[1].isnan().all() and not got[::2].any()


@pytest.mark.skipif(not os.environ.get("SUREFOOT_TEST_ALL"), reason="make test-all compiles all kernels once more")
@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="this processor has no AVX2")
def test_the_kernels_of_a_processor_with_only_avx2():
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    selection = "not only_avx2 and (test_cpu_kernels or cpu or Cpu)"
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", os.path.dirname(__file__), "-k", selection], env=environment, check=True
    )


def plain_delta_rule(state, query, key, value, log_decay, beta):
    query, key = (
        each.repeat_interleave(2, 2) * (each.square().sum(3, True) + 1e-6).rsqrt().repeat_interleave(2, 2)
        for each in (query, key)
    )
    outputs = []
    for token in range(query.shape[1]):
        state = state * log_decay[:, token, :, None, None].exp()
        error = value[:, token, :, None] - key[:, token, :, None] @ state
        state = state + key[:, token, :, :, None] * beta[:, token, :, None, None] * error
        outputs.append((query[:, token, :, None] @ state)[:, :, 0] / query.shape[3] ** 0.5)
    return torch.stack(outputs, 1), state


@WIDTHS
@pytest.mark.parametrize("tokens", [1, 8, 19])
def test_the_delta_rule(width, tokens):
    state = torch.randn(2, 4, 5, width)
    inputs = [*torch.randn(2, 2, tokens, 2, 5), torch.randn(2, tokens, 4, width)]
    inputs += [-torch.rand(2, tokens, 4), torch.rand(2, tokens, 4)]
    assert_twins(partial(delta_rule.scan, True), plain_delta_rule, [state, *inputs])
    stored = torch.cat([state, state + 1]).flip(0)
    got = delta_rule.step(True, stored, torch.tensor([3, 2]), *(each[:, 0] for each in inputs))
    outputs, after = plain_delta_rule(state, *(each[:, :1] for each in inputs))
    torch.testing.assert_close((got, stored), (outputs[:, 0], torch.cat([after, state + 1]).flip(0)))


def test_a_towers_attention_is_ours_only_where_it_is_plain(monkeypatch):
    calls = []
    monkeypatch.setattr(
        encoder, "attend_both_ways", lambda *given, run=encoder.attend_both_ways: calls.append(1) or run(*given)
    )
    inputs = torch.randn(3, 2, 4, 45, 24).bfloat16()
    for options in (
        {"scale": 0.3, "is_causal": False},
        {"is_causal": True},
        {"attn_mask": torch.randn(45, 45).bfloat16()},
    ):
        with torch.no_grad(), encoder.EncoderAttention():
            got = scaled_dot_product_attention(*inputs, **options)
        torch.testing.assert_close(got, scaled_dot_product_attention(*inputs, **options), atol=0.02, rtol=0)
    assert len(calls) == 2
