"""Compiles the paged kernels for GPUs that are not there, and prints the shared memory of each as JSON.

It is a program of its own, since the tests' process has Triton's interpreter on.
"""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from surefoot.ops.paged import kernels
from surefoot.ops.paged.tables import queries_per_segment

TYPES = {torch.bfloat16: "bf16", torch.float32: "fp32"}
SHAPES = [
    # dtype, heads, kv heads, head size, is_prefill, has_softcap
    (torch.bfloat16, 32, 8, 128, False, False),
    (torch.bfloat16, 32, 8, 128, True, False),
    (torch.bfloat16, 16, 4, 256, False, True),
    (torch.bfloat16, 8, 4, 256, True, True),
    (torch.float32, 4, 2, 16, False, False),
]


def compile_kernel(kernel, types, constants, capability):
    """Arguments that `types` does not name are int32 tables."""
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
    signature = {name: "constexpr" if name in constants else types.get(name, "*i32") for name in kernel.arg_names}
    # Without the alignment that real tensors have, loads are neither widened nor pipelined through shared memory.
    aligned = [index for index, name in enumerate(signature) if signature[name][0] == "*" or name.endswith("stride")]
    attributes = {(index,): [["tt.divisibility", 16]] for index in aligned}
    source = ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


def types_for(dtype):
    types = dict.fromkeys(["query", "key", "value", "outputs", "sinks"], f"*{TYPES[dtype]}")
    types |= dict.fromkeys(["addresses", "positions", "new_slots"], "*i64")
    types |= dict.fromkeys(["partial_outputs", "partial_lses"], "*fp32")
    types |= dict.fromkeys(["query_stride", "key_stride", "value_stride", "window", "chunk"], "i32")
    return types | dict.fromkeys(["scale", "softcap"], "fp32")


def compiled_kernels(capability):
    for dtype, heads, kv_heads, head_size, is_prefill, has_softcap in SHAPES:
        query = torch.empty(1, heads, head_size, dtype=dtype, device="meta")
        max_queries = queries_per_segment(heads // kv_heads, head_size * dtype.itemsize, is_prefill)
        options = kernels.segment_options(query, kv_heads, max_queries, has_softcap)
        name = f"segment_kernel {TYPES[dtype]} {heads}x{head_size} {max_queries} queries"
        yield name, compile_kernel(kernels.segment_kernel, types_for(dtype), options | {"IN_FP8": False}, capability)
        if capability >= 89 and head_size == 128:
            yield (
                f"{name} fp8",
                compile_kernel(kernels.segment_kernel, types_for(dtype), options | {"IN_FP8": True}, capability),
            )
    types = types_for(torch.bfloat16)
    for in_fp8 in {False, capability >= 89}:
        constants = {"WIDTH": 1024, "BLOCK_WIDTH": 1024, "IN_FP8": in_fp8}
        yield f"store_kernel {in_fp8=}", compile_kernel(kernels.store_kernel, types, constants, capability)
    constants = {"HEADS": 32, "HEAD_SIZE": 128, "BLOCK_HEADS": 4, "BLOCK_SIZE": 128, "HAS_SINKS": True}
    yield "merge_kernel", compile_kernel(kernels.merge_kernel, types, constants, capability)


if __name__ == "__main__":
    shared_bytes = {}
    for capability in (80, 90):
        for name, kernel in compiled_kernels(capability):
            shared_bytes[f"{name} sm_{capability}"] = kernel.metadata.shared
    print(json.dumps(shared_bytes))
