"""What torch.compile would cost and save on the operations between SmolLM2's matrix products, in the `short` step."""

import os
import tempfile
import time

import torch
from torch.nn.functional import silu
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from surefoot.ops import host
from surefoot.ops.norm import rms_norm

LAYERS = 30
PHASES = {"sampling": (64, 128), "update": (1280, 7)}
"""Tokens in a pass, and passes in a step."""


def residual_and_norm(stream, branch, weight):
    stream = stream + branch
    return stream, rms_norm(stream, weight, 1e-5, branch.dtype)


def swiglu(gate, up):
    return (silu(gate) * up,)


def calls_of_a_layer(tokens: int, dtype: torch.dtype) -> list:
    def made(*shape, dtype=dtype):
        return torch.randn(shape, dtype=dtype, requires_grad=True)

    norm = made(1, tokens, 576, dtype=torch.float32), made(1, tokens, 576), made(576, dtype=torch.float32)
    heads = [made(1, tokens, count, 64).transpose(1, 2) for count in (9, 3)]
    rotary = (*heads, *torch.randn(2, 1, tokens, 64, dtype=dtype))
    gated = made(1, tokens, 1536), made(1, tokens, 1536)
    return [(residual_and_norm, norm), (apply_rotary_pos_emb, rotary), (residual_and_norm, norm), (swiglu, gated)]


def seconds(calls: list) -> float:
    began = time.perf_counter()
    for function, inputs in calls:
        outputs = function(*inputs)
        if torch.is_grad_enabled():
            torch.autograd.grad(outputs, [each for each in inputs if each.requires_grad], outputs)
    return time.perf_counter() - began


def report(phase: str, dtype: torch.dtype) -> None:
    tokens, passes = PHASES[phase]
    eager = calls_of_a_layer(tokens, dtype)
    compiled = [(torch.compile(function, dynamic=True), inputs) for function, inputs in eager]
    with torch.set_grad_enabled(phase == "update"):
        compiling = seconds(compiled)
        before, after = (min(seconds(calls) for _ in range(30)) * LAYERS * passes for calls in (eager, compiled))
    print(f"{phase} in {dtype}: {before:.1f} s a step, {after:.1f} s compiled, after {compiling:.0f} s of compiling")


host.keep_freed_memory()
with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
    for dtype in (torch.float32, torch.bfloat16):
        for phase in PHASES:
            report(phase, dtype)
