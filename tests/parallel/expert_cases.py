"""Cases of expert parallelism. As a script, this does them on four workers."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from tiny import settings_for, take_step, trainer_for

from surefoot.config import load_config
from surefoot.jobs import train as jobs
from surefoot.parallel.shard import local_tensor
from surefoot.parallel.world import World

CASES = {
    "grpo": ("qwen3_5_moe_text", "grpo", {"rollout.replay_experts": True, "loss.kl": 0.1}),
    "idle experts and workers": ("lopsided", "sft", {"rows": 1, "parallel.shard": "optimizer"}),
    "LoRA": ("qwen3_moe", "sft", {"lora.rank": 2, "batch.recompute": True, "parallel.sequence": 2, "optim.lr": 0.05}),
}
FAMILIES = [family for family, *_ in CASES.values()]


def gradients(name, models, world_for):
    """Of the last of two steps under LoRA, whose first moves only half of its matrices, and otherwise of the first."""
    family, algorithm, changes = CASES[name]
    world = world_for(changes.get("parallel.sequence", 1))
    changes = {"rows": 3, "batch.tokens": 64, "steps": 2, "parallel.experts": 2} | changes
    if world.size == 1:
        changes = {key: value for key, value in changes.items() if not key.startswith("parallel")}
    with trainer_for(models[family], algorithm, world, **changes) as trainer:
        metrics, _, found = take_step(trainer)
        if "lora.rank" in changes:
            metrics, _, found = take_step(trainer, 2)
        stacks = [
            weight for name, weight in trainer.policy.backbone.weights.items() if weight.ndim == 3 and "experts" in name
        ]
    held = sum(local_tensor(weight).numel() for weight in stacks)
    return metrics, found, held


def train(models, output, world, steps, **parallel):
    settings = settings_for(models["qwen3_moe"], "sft", steps=steps, output=output, parallel=parallel)
    jobs.train(load_config(settings), world, lambda: False)


def run_all(models, world_for, folder):
    world = world_for(1)
    with mock.patch("surefoot.models.saving.save.PART_BYTES", 10_000):
        train(models, folder / f"experts-{world.size}", world, steps=1, experts=2)
    names = list(CASES)
    if not os.environ.get("SUREFOOT_TEST_ALL"):
        names = {2: ["grpo", "LoRA"], 3: ["idle experts and workers"]}[world.size]
    return {name: gradients(name, models, world_for) for name in names}


def work(rank, folder):
    dist.init_process_group("gloo", (folder / "store-4").as_uri(), rank=rank, world_size=4)
    models = json.loads((folder / "models.json").read_text())
    results = run_all(models, lambda sequence: World.of_process_group(torch.device("cpu"), sequence, 60), folder)
    if rank == 0:
        torch.save({"experts apart": results}, folder / "results-4")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, (Path(sys.argv[1]),), 4, start_method="fork")
