"""A backend for `torch.compile` that also builds each graph's kernels for an NVIDIA GPU, with no GPU and no driver.

The graph is traced and run on the CPU. A copy, relabelled as on CUDA, goes through Inductor and Triton to machine code.
"""

import copy
import re
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

import torch
from functorch.compile import make_boxed_func
from torch._inductor import compile_fx, config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_map

from surefoot.ops.compiled import INDUCTOR_OPTIONS

CUDA = torch.device("cuda", 0)


class _Generated(BaseException):
    """Leaves Inductor with the code, before it loads it."""


@dataclass
class CudaBackend:
    arch: int
    programs: list[str] = field(default_factory=list)
    """The Python that would allocate and launch, for each graph."""
    shared_bytes: list[int] = field(default_factory=list)
    """Of each kernel."""

    def __call__(self, graph, inputs):
        options = INDUCTOR_OPTIONS | {"force_disable_caches": True}
        return compile_fx.compile_fx(graph, inputs, inner_compile=self._build, config_patches=options)

    def _build(self, graph, inputs, **options):
        on_cuda = _relabelled(graph)
        inputs = [node.meta["val"] for node in on_cuda.graph.find_nodes(op="placeholder")]
        with self._stand_ins():
            try:
                compile_fx.compile_fx_inner(on_cuda, inputs, **options)
            except _Generated as generated:
                self.programs.append(generated.args[0])
            for name, source in re.findall(r"async_compile.triton\('(\w+)', '''(.*?)'''", self.programs[-1], re.DOTALL):
                kernel = getattr(PyCodeCache.load(source), name)
                assert len(kernel.configs) == 1, "it would be chosen by timing"
                self.shared_bytes.append(kernel._precompile_config(kernel.configs[0]).kernel.metadata.shared)
        return make_boxed_func(graph.forward)

    def _stand_ins(self):
        def generate(lowering):
            raise _Generated(lowering.codegen()[0].value)

        major = self.arch // 10
        properties = DeviceProperties("cuda", 0, 132, self.arch, major, 65536, 2048, 1024, 32)
        card = SimpleNamespace(**properties._asdict(), minor=0, name="")
        stack = ExitStack()
        for owner, name, stand_in in [
            (compile_fx, "_check_triton_bf16_support", lambda lowering: None),
            (GraphLowering, "compile_to_module", generate),
            (DeviceProperties, "create", lambda device: properties),
            (torch.cuda, "get_device_capability", lambda *_: (major, 0)),
            (torch.cuda, "get_device_properties", lambda *_: card),
            (torch._inductor.scheduler, "has_triton", lambda: True),
            (torch.utils._triton, "triton_hash_with_backend", lambda: "NONE"),
            (FakeTensor, "copy_", lambda target, *_: target),  # A build for CPUs refuses even a fake one.
            (triton_helpers, "set_driver_to_gpu", lambda: None),
        ]:
            stack.enter_context(patch.object(owner, name, stand_in))
        stack.enter_context(config.patch(INDUCTOR_OPTIONS | {"use_static_cuda_launcher": False}))
        return stack


def _relabelled(graph):
    def move(value):
        if isinstance(value, torch.device):
            return CUDA
        if isinstance(value, FakeTensor):
            with value.fake_mode:
                value = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype)
            value.fake_device = CUDA
        return value

    graph = copy.deepcopy(graph)
    for module in graph.modules():
        for node in module.graph.nodes:
            node.args = tree_map(move, node.args)
            if node.target in (torch.ops.higher_order.flex_attention, torch.ops.higher_order.flex_attention_backward):
                # Only a CPU leaves out what the backward pass reads.
                *tensors, options, score_buffers, mask_buffers = node.args
                node.args = (*tensors, {**options, "OUTPUT_LOGSUMEXP": True}, score_buffers, mask_buffers)
            node.kwargs = tree_map(move, dict(node.kwargs))
            if "val" in node.meta:
                node.meta["val"] = tree_map(move, node.meta["val"])
        module.recompile()
    return graph
