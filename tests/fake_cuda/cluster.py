"""One worker's part of a step on many fake GPUs. The others are not there, so collectives are only counted."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from fake_cuda.gpu import DEVICE
from fake_cuda.steps import Memory, fake_job
from surefoot.jobs.build import build_components, build_training_loop
from surefoot.jobs.checks.fit import planned
from surefoot.memory import estimate
from surefoot.memory.traffic import bytes_sent
from surefoot.parallel.experts import ExpertShard
from surefoot.parallel.world import World


class Rank(NamedTuple):
    tokens: int
    peak: Memory
    sent: Memory
    sent_by_kind: dict[str, float]


def _even_loads(shard, sent, received):
    """Fake tensors hold no counts, so all experts are taken to get the same share."""
    return [[shard.rows_sent // shard.peers.size()] * shard.peers.size()] * 2


def _run_experts(shard, experts, hidden, chosen, run=ExpertShard.run):
    shard.rows_sent = chosen.numel()
    return run(shard, experts, hidden, chosen)


@contextmanager
def _fake_workers(workers, sent):
    def counted(kind, whole, rounds=1):
        """Of a ring's tensor, each worker sends all but its own share."""

        def collective(*tensors, group=None, **options):
            tensors = [*tensors, *(value for value in options.values() if isinstance(value, torch.Tensor))]
            size = dist.get_world_size(group)
            sent[kind] += rounds * tensors[whole].nbytes * (size - 1) / size
            return SimpleNamespace(wait=lambda: None) if options.get("async_op") else None

        return collective

    stand_ins = [
        (dist, "all_gather_into_tensor", counted("all-gather", 0)),
        (dist, "all_gather_single", counted("all-gather", 0)),
        (dist, "reduce_scatter_tensor", counted("reduce-scatter", 1)),
        (dist, "reduce_scatter_single", counted("reduce-scatter", 1)),
        (dist, "all_to_all_single", counted("all-to-all", 1)),
        (dist, "all_reduce", counted("all-reduce", 0, rounds=2)),
        (World, "all_gather_object", lambda world, item: [item] * world.size),
        (World, "all_to_all", lambda world, outgoing: outgoing),
        (dist.distributed_c10d, "_set_pg_timeout", lambda timeout, group: None),
        (ExpertShard, "run", _run_experts),
        (ExpertShard, "_rows_by_peer", _even_loads),
    ]
    dist.init_process_group("fake", rank=0, world_size=workers, store=FakeStore())
    with ExitStack() as undo:
        undo.callback(dist.destroy_process_group)
        for owner, name, stand_in in stand_ins:
            undo.enter_context(patch.object(owner, name, stand_in, create=True))
        yield


def trace_rank(shape, lengths, workers, **changes):
    """An SFT step with one sequence for each worker, beside what `surefoot check --devices` says of it."""
    sent = Counter()
    tokens = lengths.shared_prefix + lengths.prompt + lengths.reply + 8  # With the template's.
    sequence = changes.get("parallel.sequence", 1)
    changes |= {"algorithm": "sft", "limits.tokens": tokens, "batch.tokens": tokens // sequence}
    with (
        _fake_workers(workers, sent),
        fake_job(shape, lengths, world=lambda: World.of_process_group(DEVICE, sequence, 60), **changes) as (gpu, setup),
    ):
        loop = build_training_loop(setup, build_components(setup))
        loop.learner.sync_every_pass = True
        loop.learner.optimizers["policy"].keeps_gradients = True  # As in any pass of an update but its first.
        gpu.peak = gpu.allocated
        sent.clear()
        metrics = loop.train_on(list(setup.inputs.train[0].groups), 1)
        plan = planned(setup.config, workers, 80)
        uses = estimate(*plan)
        peak = Memory(gpu.peak, sum(uses.values()) - uses["process"])
    traffic = Memory(sum(sent.values()), sum(bytes_sent(*plan).values()))
    return Rank(metrics["tokens_computed"] // (workers // sequence), peak, traffic, dict(sent))
