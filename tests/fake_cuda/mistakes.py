"""Code that works on a CPU and would fail on a GPU. The fake one must refuse it too."""

from unittest.mock import patch

import torch

from fake_cuda.cases import TINY, Lengths
from fake_cuda.gpu import DEVICE, fake_gpu
from fake_cuda.steps import run_step
from surefoot.sampling.native import model_runner
from surefoot.sampling.native.cuda_graphs import CudaGraphRunner


def add_a_host_tensor():
    with fake_gpu():
        return torch.ones(2, device=DEVICE) + torch.ones(2)


def index_a_host_tensor():
    with fake_gpu():
        return torch.ones(2)[torch.arange(2, device=DEVICE)]


def read_inside_a_graph():
    with fake_gpu():
        CudaGraphRunner(DEVICE, may_fall_back=False).run("key", lambda: torch.ones(2, device=DEVICE).sum().item())


def leave_the_engines_tables_on_the_host():
    attention = model_runner.TritonPagedAttention

    def with_host_tables(cache, positions, new_slots, tables, max_queries):
        return attention(cache, positions, new_slots, [table.cpu() for table in tables], max_queries)

    with patch.object(model_runner, "TritonPagedAttention", with_host_tables):
        run_step(TINY, Lengths())
