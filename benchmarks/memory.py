"""Memory per worker for weights and optimizer state, as the system sees it and as the tensors add up.

python benchmarks/memory.py           SFT on SmolLM2-135M, fully sharded over 1, 2 and 4 workers
python benchmarks/memory.py RUN_SFT RUN_REWARD      the four roles of PPO with LoRA, against one base
"""

import ctypes
import gc
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from workloads import MODEL

from surefoot.config import load_config
from surefoot.jobs.build import build_components, build_training_loop
from surefoot.jobs.setup import prepare
from surefoot.parallel.shard import local_tensor
from surefoot.parallel.world import World

CPU, ROWS = torch.device("cpu"), [{"prompt": "Hello", "completion": "Hi"}]


def resident_mb() -> float:
    """Without mapped files, whose pages the workers share and the system may drop."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("RssAnon")) * 1024 / 1e6


def megabytes(tensors) -> float:
    return sum({local_tensor(each).data_ptr(): local_tensor(each).nbytes for each in tensors}.values()) / 1e6


def sharded(rank: int, size: int, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    config = load_config({"model": MODEL, "algorithm": "sft", "data": ROWS, "parallel.shard": "full"})
    with prepare(config, World.of_process_group(CPU, 1, 600)) as setup:
        before = resident_mb()
        trainer = build_training_loop(setup, build_components(setup))
        trainer.step(1)
        tensors, resident = megabytes(trainer.learner.tensors().values()), resident_mb() - before
    if rank == 0:
        print(
            f"{size} workers: {tensors:.0f} MB of tensors each, {resident:.0f} MB more resident after a step",
            flush=True,
        )
    dist.destroy_process_group()


def four_roles(policy: str, reward: str) -> None:
    config = load_config({"model": policy, "algorithm": "ppo", "data": ROWS, "rewards": reward, "lora.rank": 8})
    with prepare(config, World(CPU)) as setup:
        components = build_components(setup)
    models = [*components.learner.models.values(), *(each.model for each in components.rollouts.reward_models.values())]
    held = megabytes(weight for model in models for weight in model.backbone.parameters())
    base = megabytes(weight for name, weight in components.policy.backbone.lm.named_parameters() if "lora_" not in name)
    print(f"Policy, reference, critic and reward model: {held:.0f} MB, {held / base:.3f} times one base")


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if sys.argv[1:]:
        four_roles(*sys.argv[1:])
    else:
        for size in (1, 2, 4):
            with tempfile.TemporaryDirectory() as folder:
                torch.multiprocessing.spawn(sharded, (size, f"{folder}/store"), size)
