"""A GPU whose tensors are fake, while those on the host stay real. It needs the shim: see `process.py`."""

import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from itertools import cycle, islice
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.nn.attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.integrations import moe

from fake_cuda.stand_ins import CudaGraph, Event, Stream, TritonKernel, assert_on_gpu, flex_kernel
from surefoot.device import sampling_stream
from surefoot.ops import compiled
from surefoot.ops.paged import kernels

aten = torch.ops.aten
DEVICE = torch.device("cuda", 0)
ANY_FLOAT = 1e-6
"""What the host reads of a computed number: finite, and under every tolerance. Flags read as true."""
ANY_INTEGERS = range(8, 55)
"""Computed integers read as these in turn, so that sampled replies differ, and none ends before its limit."""


class FakeGpu(TorchDispatchMode):
    """Counts the bytes that its tensors hold, and the operations at which the host would wait for it."""

    def __init__(self):
        super().__init__()
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.allocated = 0
        self.peak = 0
        self.syncs = []
        self.uploads = 0
        self.fusing = False
        self.graph_pool = 0
        """The bytes that CUDA graphs keep for their temporaries. They count as allocated."""
        self.replays = 0
        self._storages = {}
        self._integers = cycle(ANY_INTEGERS)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:  # It comes back as operations on its local part.
            return NotImplemented
        kwargs = kwargs or {}
        target = kwargs.get("device")
        to_gpu = target is not None and target.type == "cuda"
        if not to_gpu and not any(isinstance(leaf, FakeTensor) for leaf in tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        if func in (aten.index.Tensor, aten.stack.default):  # Fake tensors allow these mixes, and real ones do not.
            assert_on_gpu(args[0])
        if func.name() == "surefoot::paged_attention":
            with self:  # Its own Python runs, so that its workspace counts.
                return kernels.paged_attention._init_fn(*args, **kwargs)
        if func is aten._local_scalar_dense.default:
            return self._read(func, args[0]).item()
        if func is aten.equal.default:
            self.syncs.append(str(func))
            return False
        if func is aten._to_copy.default and target is not None and not to_gpu:
            return self._read(func, args[0]).to(kwargs.get("dtype", args[0].dtype))
        if func is aten.copy_.default and not isinstance(args[0], FakeTensor):
            return args[0].copy_(self._read(func, args[1]))
        if func is aten.copy_.default and not isinstance(args[1], FakeTensor):
            args = (args[0], self._upload(args[1]))
        if func is aten.index.Tensor and _is_device_mask(args[1]):
            self.syncs.append(str(func))  # The result's size depends on values. The mask is taken to pick nothing.
            args = (args[0], [self._upload(torch.empty(0, dtype=torch.int64))])
        if func is aten.nonzero.default:
            self.syncs.append(str(func))
            return self._upload(torch.empty(0, args[0].ndim, dtype=torch.int64))
        if func is aten._to_copy.default and not isinstance(args[0], FakeTensor):
            return self._upload(args[0].to(kwargs.get("dtype", args[0].dtype)))
        with self.fake_mode:
            result = func(*args, **kwargs)
        for leaf in tree_leaves(result):
            if isinstance(leaf, FakeTensor):
                self._count(leaf)
        return result

    def _upload(self, tensor):
        self.uploads += 1
        with self.fake_mode:
            uploaded = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=DEVICE)
        if tensor.is_cpu:
            uploaded.host_copy = tensor.clone()
        self._count(uploaded)
        return uploaded

    def _read(self, func, tensor):
        """What was uploaded, such as lengths, comes back as it was."""
        self.syncs.append(str(func))
        if hasattr(tensor, "host_copy") and not tensor._version:
            return tensor.host_copy.clone()
        if tensor.is_floating_point():
            return torch.full(tensor.shape, ANY_FLOAT, dtype=tensor.dtype)
        if tensor.dtype == torch.bool:
            return torch.ones(tensor.shape, dtype=torch.bool)
        integers = list(islice(self._integers, tensor.numel()))
        return torch.tensor(integers, dtype=tensor.dtype).view(tensor.shape)

    def _count(self, tensor):
        storage = tensor.untyped_storage()
        if id(storage) not in self._storages:
            self._storages[id(storage)] = storage.nbytes()
            self.allocated += storage.nbytes()
            weakref.finalize(storage, self._free, id(storage))
        if not self.fusing:
            self.peak = max(self.peak, self.allocated)

    def _free(self, key):
        self.allocated -= self._storages.pop(key)

    def resize(self, storage, size, resize=torch.UntypedStorage.resize_):
        """So FSDP frees its gathered weights, and takes them again."""
        if id(storage) in self._storages:
            self.allocated += size - self._storages[id(storage)]
            self._storages[id(storage)] = size
            self.peak = max(self.peak, self.allocated)
        return resize(storage, size)

    def compile(self, function, **options):
        """Stands in for `torch.compile`. The function runs as it is, and its temporaries are taken to be fused away."""

        @wraps(function)
        def fused(*args, **kwargs):
            with patch.object(self, "fusing", True):
                result = function(*args, **kwargs)
            if not self.fusing:
                self.peak = max(self.peak, self.allocated)
            return result

        return fused


def _is_device_mask(indices):
    return len(indices) == 1 and isinstance(indices[0], FakeTensor) and indices[0].dtype == torch.bool


@contextmanager
def fake_gpu(total_bytes=80 * 2**30):
    """Within this, `DEVICE` can be used. An operation that mixes it with the host raises, as on a real one."""
    gpu = FakeGpu()
    stand_ins = [
        (torch.cuda, "_lazy_init", lambda: None),
        (torch.cuda, "is_bf16_supported", lambda including_emulation=True: True),
        (torch.cuda, "get_device_capability", lambda device=None: (9, 0)),
        (torch.cuda, "mem_get_info", lambda device=None: (total_bytes - gpu.allocated, total_bytes)),
        (torch.cuda, "synchronize", lambda device=None: gpu.syncs.append("synchronize")),
        (torch.cuda, "set_device", lambda device: None),
        (torch.cuda, "Stream", Stream),
        (torch.cuda, "Event", Event),
        (torch.cuda, "is_initialized", lambda: True),
        (torch.cuda, "current_device", lambda: 0),
        (torch.UntypedStorage, "resize_", lambda storage, size: gpu.resize(storage, size)),
        (moe, "get_best_experts_implementation", lambda *_: "grouped_mm"),
        (moe, "_can_use_grouped_mm", lambda *_: True),
        (torch.cuda, "current_stream", Stream),
        (torch.cuda, "stream", nullcontext),
        (torch.cuda, "graph_pool_handle", object),
        (torch.cuda, "CUDAGraph", CudaGraph),
        (CudaGraph, "gpu", gpu),
        (torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
        (torch, "compile", gpu.compile),
        (FakeTensor, "tolist", lambda tensor: tensor.cpu().tolist()),
        (FakeTensor, "data_ptr", lambda tensor: id(tensor.untyped_storage())),
        (kernels, "store_kernel", TritonKernel()),
        (kernels, "segment_kernel", TritonKernel()),
        (kernels, "merge_kernel", TritonKernel()),
        (flex_attention, "flex_attention_hop", flex_kernel),
        (flex_attention, "setup_compilation_env", nullcontext),
        (flex_attention, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True),
    ]
    with ExitStack() as undo:
        for owner, name, stand_in in stand_ins:
            undo.enter_context(patch.object(owner, name, stand_in))
        for cached in (compiled._compile, sampling_stream):
            undo.callback(cached.cache_clear)  # What it holds belongs to this fake GPU.
        # `torch.tensor(..., device=DEVICE)` then makes its copy where a dispatch mode sees it.
        undo.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        with gpu:
            yield gpu
