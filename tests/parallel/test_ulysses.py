"""Sequence-parallel attention with a thread for each worker, against one worker's."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from surefoot.ops.attention import TreeAttention
from surefoot.ops.tiles import AttentionParams
from surefoot.packing.tree import TokenSequence, build_prefix_tree
from surefoot.parallel import ulysses


@pytest.mark.parametrize("workers", [2, 3])
def test_each_worker_takes_the_sinks_of_its_heads(workers, monkeypatch):
    layout = build_prefix_tree([TokenSequence(np.repeat([0, branch], [5, 4])) for branch in (1, 2)]).layout
    inputs = [torch.randn(1, heads, len(layout), 8, requires_grad=True) for heads in (4, 2, 2)]
    params = AttentionParams(0.3, 6, 2.0, torch.randn(4, requires_grad=True))
    barrier = threading.Barrier(workers, timeout=20)
    sent = {}

    def all_to_all(parts, rank):
        sent[rank] = parts
        barrier.wait()
        received = torch.stack([sent[sender][rank] for sender in range(workers)])
        barrier.wait()
        return received

    def work(rank):
        mesh = SimpleNamespace(get_group=lambda: rank, get_local_rank=lambda: rank, size=lambda: workers)
        shard = ulysses.SequenceShard(mesh, len(layout))
        own = [shard.slice(tensor.transpose(0, 2)).transpose(0, 2) for tensor in inputs]
        return shard.attend(TreeAttention(layout), 0, *own, params)

    monkeypatch.setattr(ulysses, "all_to_all", all_to_all)
    with ThreadPoolExecutor(workers) as threads:
        got = torch.cat(list(threads.map(work, range(workers))), 2)[:, :, : len(layout)]
    expected = TreeAttention(layout)(0, *inputs, params)
    pull = torch.randn_like(expected)
    leaves = [*inputs, params.sinks]
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(torch.autograd.grad(got, leaves, pull), torch.autograd.grad(expected, leaves, pull))
