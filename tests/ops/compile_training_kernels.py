"""Builds the training kernels for a GPU that is not there: python compile_training_kernels.py ARCH OPERATION ...

It prints, as JSON, the shared memory of each operation's kernels, how many use atomics, and the shapes that they
allocate. It is a program of its own, since the tests' process has Triton's interpreter on.
"""

import json
import re
import sys
from unittest.mock import patch

import numpy as np
import torch
from inductor_for_cuda import CudaBackend

from surefoot.ops import compiled, flex
from surefoot.ops.compiled_draw import compiled_draw
from surefoot.ops.compiled_head import compiled_score_in_chunks
from surefoot.ops.head import Softmax
from surefoot.ops.norm import compiled_rms_norm
from surefoot.ops.rotary import compiled_rotary
from surefoot.ops.swiglu import compiled_swiglu
from surefoot.ops.tiles import AttentionParams
from surefoot.packing.tree import TokenSequence, build_prefix_tree

TOKENS = 5


def leaf(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


# The widths are Qwen3-8B's, but for the number of heads in attention.
def rms_norm():
    return [compiled_rms_norm(leaf(TOKENS, 4096), leaf(4096, dtype=torch.float32), 1e-6, torch.bfloat16)]


def rotary():
    return compiled_rotary(leaf(1, 32, TOKENS, 128), leaf(1, 8, TOKENS, 128), *leaf(2, 1, TOKENS, 128).detach())


def swiglu():
    return [compiled_swiglu(leaf(TOKENS, 12288), leaf(TOKENS, 12288))]


def head():
    weight = leaf(151936, 8, dtype=torch.float32)
    return compiled_score_in_chunks(leaf(TOKENS, 8), weight, None, torch.arange(TOKENS), Softmax(), torch.bfloat16)


def draw():
    """The sampler's, so it has no gradient."""
    keys = torch.arange(TOKENS)
    compiled_draw(leaf(TOKENS, 151936), Softmax(), torch.ones(TOKENS), keys, keys)
    return []


def attention(head_size=128, **options):
    params = AttentionParams(0.1, **options)
    layout = build_prefix_tree([TokenSequence(np.arange(TOKENS))]).layout
    mask = flex.tree_mask(layout, params.window, torch.device("cpu"))
    inputs = [leaf(1, heads, TOKENS, head_size) for heads in (4, 1, 1)]
    with patch("torch.nn.attention.flex_attention._validate_device", lambda *_: None):
        return [flex.attend_with_flex(*inputs, mask, params)]


def attention_with_sinks():
    return attention(64, window=3, sinks=leaf(4))


def attention_with_a_cap():
    return attention(256, window=3, softcap=50.0)


def build(operation, arch):
    """Forward and backward."""
    backend = CudaBackend(arch)
    compiled._compile.cache_clear()
    with patch.object(compiled, "_backend", lambda: {"backend": backend}):
        outputs = operation()
        torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
    atomics = sum(program.count("tl.atomic_") for program in backend.programs)
    shapes = re.findall(r"empty_strided_cuda\(\((.*?)\)", "".join(backend.programs))
    return {"graphs": len(backend.programs), "shared_bytes": backend.shared_bytes, "atomics": atomics, "shapes": shapes}


if __name__ == "__main__":
    arch, *names = sys.argv[1:]
    print(json.dumps({name: build(globals()[name], int(arch)) for name in names}))
