"""Cases that must come out the same on any number of workers. As a script, this is one worker that does them all."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from tiny import rows_for, settings_for, take_step, tokens_of, trainer_for
from tiny_vlm import rows_with_images

from surefoot import RunError
from surefoot.config import load_config
from surefoot.models.model import Model
from surefoot.parallel.shard import local, whole
from surefoot.parallel.world import World, check_collectives
from surefoot.training import jobs

FULL = {"parallel.shard": "full"}
UNEVEN = [{"prompt": "c", "completion": "d" * size} for size in (50, 50, 50, 50, 50, 50, 1)]
HALF_CONSTANT = [{"prompt": "c" * 9, "marked": index == 0} for index in range(5)]
CASES = {
    f"{algorithm} {shard} sequence={sequence}": (
        "llama",
        algorithm,
        {"parallel": {"shard": shard, "sequence": sequence}},
    )
    for algorithm in ("sft", "dpo", "ppo", "grpo")
    for shard in ("none", "optimizer", "full")
    for sequence in (1, 2)
} | {
    "reward model": ("llama", "reward", FULL | {"parallel.sequence": 2}),
    "LoRA roles": ("qwen3", "ppo", FULL | {"lora.rank": 2, "batch.recompute": True}),
    "tied embeddings, grouped heads": (
        "qwen3",
        "grpo",
        FULL | {"parallel.sequence": 2, "loss.kl": 0.1, "rollout.samples": 8},
    ),
    "three share a sequence": ("gpt2", "gspo", {"parallel.sequence": 3, "batch.updates": 2, "batch.recompute": True}),
    "offload": ("llama", "ppo", {"parallel.offload": True, "optim.ema": 0.5, "optim.name": "adafactor"}),
    "one worker has an image": (
        "qwen2_5_vl",
        "sft",
        FULL | {"data": rows_with_images("sft")[:2], "images.train_tower": True},
    ),
    "images in a shared sequence": ("qwen2_5_vl", "grpo", FULL | {"data": rows_with_images(), "parallel.sequence": 2}),
    "experts": ("qwen3_moe", "grpo", FULL | {"parallel.sequence": 2, "loss.router": 0.5}),
    "lag and turns": ("llama", "grpo", FULL | {"rollout.lag": 1, "steps": 2, "environment": "toy_rewards:Nagging"}),
    "a common opening": (
        "llama",
        "dpo",
        FULL | {"data": [row | {"system": "in common"} for row in rows_for("dpo", 6)], "parallel.sequence": 2},
    ),
    "general path": ("bloom", "grpo", FULL),
    "uneven work": ("llama", "sft", FULL | {"data": UNEVEN, "batch.prompts": 7}),
    "one group has signal": (
        "llama",
        "grpo",
        FULL | {"data": HALF_CONSTANT, "rewards": "toy_rewards:scrambled_if_marked"},
    ),
}


def two_steps(name, models, world_for):
    """The first has 5 prompts, and the second 1."""
    family, algorithm, changes = CASES[name]
    if world_for(1).size == 1:
        changes = {key: value for key, value in changes.items() if not key.startswith("parallel")}
    changes = {"rows": 6, "batch": {"prompts": 5, "tokens": 64}, "optim": {"lr": 1e-4}} | changes
    world = world_for(load_config(settings_for("", **changes)).parallel.sequence)
    with trainer_for(models[family], algorithm, world, **changes) as trainer:
        steps = [take_step(trainer, step) for step in (1, 2)]
    return [(metrics, tokens_of(groups), gradients) for metrics, groups, gradients in steps]


def resumable(model, output, steps, shard):
    changes = {"steps": steps, "output": output, "optim.ema": 0.5, "loss.kl_target": 0.1, "parallel.shard": shard}
    return load_config(settings_for(model, "ppo", eval={"data": rows_for("ppo", 1)}, **changes))


def nan_on_one_worker(model, world, shard):
    with trainer_for(model, "sft", world, parallel={"shard": shard}) as trainer:
        trainer.step(1)
        before = [whole(tensor).clone() for tensor in trainer.learner.tensors().values()]
        if world.rank == 1:
            norm = trainer.session.policy.network.lm.model.norm
            norm.register_forward_hook(
                lambda _, __, output: output.register_hook(lambda grad: grad * torch.nan) and None
            )
        skipped = trainer.step(2)[0].get("skipped")
        untouched = all(map(torch.equal, before, [whole(tensor) for tensor in trainer.learner.tensors().values()]))
    return world.gather((skipped, untouched))


def out_of_memory_on_one_worker(models, world):
    score, calls = Model.score, iter(range(999))

    def failing(*arguments):
        if world.rank == 1 and next(calls) == 0:
            raise torch.OutOfMemoryError("out of memory")
        return score(*arguments)

    Model.score = failing
    try:
        return two_steps("sft none sequence=1", models, lambda _: world)
    finally:
        Model.score = score


def share_held(model, world, shard):
    with trainer_for(model, "dpo", world, parallel={"shard": shard}) as trainer:
        parts = trainer.learner.tensors(), trainer.session.models["reference"].network.weights
    return [sum(local(t).numel() for t in part.values()) / sum(t.numel() for t in part.values()) for part in parts]


def gradient_without_signal(model, world, shard):
    changes = {"rewards": "toy_rewards:constant", "shaping.baseline": 0.35, "loss.kl": 0.1, "precision": "bf16"}
    with trainer_for(model, "grpo", world, rows=2, parallel={"shard": shard}, **changes) as trainer:
        metrics, _ = trainer.step(1)
    return metrics["kl"], metrics["grad_norm"], trainer.session.policy.network.packed


def corrupted_transfer(world):
    exchange = dist.all_to_all_single

    def corrupt(received, sent):
        exchange(received, sent)
        received[77] += world.rank == 1

    dist.all_to_all_single = corrupt
    try:
        check_collectives(world)
    except RunError as error:
        return str(error)
    finally:
        dist.all_to_all_single = exchange


def main(folder, rank, size):
    models = json.loads((folder / "models.json").read_text())
    dist.init_process_group("gloo", (folder / f"store-{size}").as_uri(), rank=rank, world_size=size)
    world_for = partial(World.of_process_group, torch.device("cpu"), timeout=60)
    world, llama = world_for(1), models["llama"]
    check_collectives(world)
    results = {name: two_steps(name, models, world_for) for name in CASES}
    results["nan"] = [nan_on_one_worker(llama, world, shard) for shard in ("none", "full")]
    results["out of memory"] = out_of_memory_on_one_worker(models, world)
    results["held"] = {shard: share_held(llama, world, shard) for shard in ("none", "optimizer", "full")}
    results["no signal"] = [gradient_without_signal(llama, world, shard) for shard in ("optimizer", "full")]
    results["corrupted"] = corrupted_transfer(world)
    if size == 3:
        world.on_leader(lambda: shutil.copytree(folder / "run-2", folder / "run-3"))
    jobs.train(resumable(llama, folder / f"run-{size}", {2: 2, 3: 4}[size], "full"), world, lambda: False)
    if world.leads:
        torch.save(results, folder / f"results-{size}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
