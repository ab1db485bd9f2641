"""Stand in for what only a GPU can run. Each checks its arguments, and holds the memory that the real one does."""

import torch
from torch.utils._pytree import tree_leaves


def assert_on_gpu(*arguments):
    for place, leaf in enumerate(tree_leaves(arguments)):
        if isinstance(leaf, torch.Tensor):
            assert leaf.is_cuda, f"A GPU kernel's argument {place} is on {leaf.device}"


class TritonKernel:
    """Launched as `kernel[grid](...)`."""

    def __getitem__(self, grid):
        return lambda *arguments, **options: assert_on_gpu(arguments, options)


class Stream:
    def __init__(self, device=None, priority=0):
        pass

    def wait_stream(self, other):
        pass

    def wait_event(self, event):
        pass

    def record_event(self):
        return Event()


class Event:
    def record(self, stream=None):
        pass


class CudaGraph:
    """Its temporaries stay allocated after the capture, in the pool that all graphs share."""

    gpu = None

    def capture_begin(self, pool, capture_error_mode):
        gpu = self.gpu
        self.earlier_peak = gpu.peak
        self.earlier_transfers = len(gpu.syncs) + gpu.uploads
        gpu.peak = gpu.allocated

    def capture_end(self):
        gpu = self.gpu
        assert len(gpu.syncs) + gpu.uploads == self.earlier_transfers, "A graph cannot exchange data with the host"
        growth = max(0, gpu.peak - gpu.allocated - gpu.graph_pool)
        gpu.graph_pool += growth
        gpu.allocated += growth
        gpu.peak = max(self.earlier_peak, gpu.allocated)

    def replay(self):
        self.gpu.replays += 1


class _FlexKernel(torch.autograd.Function):
    """Keeps what FlexAttention's kernel keeps. Uncompiled, PyTorch's own form makes the whole matrix of scores."""

    @staticmethod
    def forward(ctx, query, key, value):
        output = torch.empty_like(query)
        logsumexp = query.new_empty(query.shape[:3], dtype=torch.float32)
        ctx.save_for_backward(query, key, value, output, logsumexp)
        return output, logsumexp

    @staticmethod
    def backward(ctx, *grads):
        return tuple(torch.empty_like(tensor) for tensor in ctx.saved_tensors[:3])


def flex_kernel(query, key, value, score_mod, block_mask, scale, kernel_options):
    """`flex_attention` has checked its arguments by now. The two functions are tried on one position."""
    assert_on_gpu(query, key, value, block_mask)
    index = query.new_zeros(1, dtype=torch.int32)
    mask_mod = block_mask[-1]
    assert mask_mod(index, index, index, index).dtype == torch.bool
    assert score_mod(index.float(), index, index, index, index).dtype == torch.float32
    return *_FlexKernel.apply(query, key, value), query.new_empty(0)
