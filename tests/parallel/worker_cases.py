"""Cases that must come out the same on any number of workers. As a script, this does them on 2 and then on 3."""

import gc
import json
import os
import shutil
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

import expert_cases
import pytest
import torch
import torch.distributed as dist
import transformers
from random_trees import learner_for, our_result
from tiny import overfitting, rows_for, settings_for, sharing_graders, take_step, tokens_of, trainer_for
from tiny_vlm import rows_with_images
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.multiprocessing import start_processes

from surefoot import Run, RunError, Trainer
from surefoot.config import load_config
from surefoot.jobs import train as jobs
from surefoot.models.model import Model
from surefoot.parallel.shard import full_tensor, is_sharded, local_tensor
from surefoot.parallel.world import World, check_collectives
from surefoot.runs.ranking import Ranking

FULL = {"parallel.shard": "full"}
SCORERS = ["llama-scorer", "bert-scorer"]
UNEVEN = [{"prompt": "c", "completion": "d" * size} for size in (50, 50, 50, 50, 50, 50, 1)]
HALF_CONSTANT = [{"prompt": "c" * 9, "marked": index == 0} for index in range(5)]
HINTED = [row | {"hint": row["completion"][:7]} for row in rows_for("sft", 6)]
TASKS = [{"kind": kind, "prompt": "c"} for kind in ("converses", "summarises", "delegates")]
GRID = {
    f"{algorithm} {shard} sequence={sequence}": (
        "llama",
        algorithm,
        {"parallel": {"shard": shard, "sequence": sequence}},
    )
    for row, algorithm in enumerate(("sft", "dpo", "ppo", "grpo"))
    for column, shard in enumerate(("none", "optimizer", "full"))
    # Every pair of two choices is in `make test`, and the whole grid in `make test-all`.
    for sequence in ((1, 2) if os.environ.get("SUREFOOT_TEST_ALL") else (1 + (row + column) % 2,))
}
CASES = GRID | {
    "reward model": ("llama", "reward", FULL | {"parallel.sequence": 2}),
    "scored by models": ("llama", "grpo", FULL | {"parallel.sequence": 2, "rewards": SCORERS}),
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
    "layers with a state": ("nemotron_h", "grpo", FULL | {"batch.recompute": True}),
    "lag and turns": ("llama", "grpo", FULL | {"rollout.lag": 1, "steps": 2, "environment": "toy_rewards:Nagging"}),
    "agents": ("llama", "grpo", FULL | {"agent": "toy_agents:any_kind", "data": TASKS, "rollout.samples": 2}),
    "a common prefix": (
        "llama",
        "dpo",
        FULL | {"data": [row | {"system": "in common"} for row in rows_for("dpo", 6)], "parallel.sequence": 2},
    ),
    "a steered rate": ("llama", "grpo", FULL | {"optim.lr": "auto", "steps": 2, "parallel.sequence": 2}),
    "kto": ("llama", "kto", FULL),
    "orpo": ("llama", "dpo", {"loss.preference": "orpo"}),
    "gdpo, dppo, a band and a reward per group": (
        "llama",
        "gdpo",
        {
            "rewards": ["toy_rewards:scrambled", {"name": "toy_rewards:ranks", "per_group": True}],
            "loss": {"surrogate": "dppo", "importance_band": [0.5, 2]},
            "rollout.lag": 1,
            "steps": 2,
        },
    ),
    "a teacher with hints, and given replies": (
        "llama",
        "distill",
        FULL
        | {"teacher": "qwen3", "data": HINTED, "distill": {"hint": "hint", "sampled": 0.6}, "parallel.sequence": 2},
    ),
    "its own teacher": (
        "qwen3",
        "distill",
        {"teacher": "self", "data": HINTED, "distill.hint": "hint", "parallel.shard": "optimizer"},
    ),
    "a teacher by token": ("llama", "distill", FULL | {"teacher": "bloom", "distill.by": "token"}),
    "general path": ("bloom", "grpo", FULL),
    "uneven work": ("llama", "sft", FULL | {"data": UNEVEN, "batch.prompts": 7}),
    "one group has signal": (
        "llama",
        "grpo",
        FULL | {"data": HALF_CONSTANT, "rewards": "toy_rewards:scrambled_if_marked"},
    ),
    "carry": ("llama", "grpo", FULL | {"rollout.carry": 7}),
}
TREE_CASES = {
    "trees": ("windowed", "none", 1),
    "sharded trees": ("windowed", "full", 1),
    "trees in a shared sequence": ("windowed", "optimizer", 2),
    "trees on the general path": ("bloom", "full", 1),
}
TREE_SEEDS = range(1, 6)
SINGLE_CHECK_SIZES = [2, 3] if os.environ.get("SUREFOOT_TEST_ALL") else [2]


def sizes_for(name):
    """Unless `make test-all` asks for both, the cases take 2 and 3 workers in turn, like a chessboard."""
    if os.environ.get("SUREFOOT_TEST_ALL"):
        return [2, 3]
    if name in ("three share a sequence", "uneven work", "one group has signal"):
        return [3]
    place = [*CASES, *TREE_CASES].index(name)
    return [2 + (place + place // 6) % 2]


def trees(name, models, world_for):
    family, shard, sequence = TREE_CASES[name]
    learner = learner_for(models[family], world_for(sequence), shard)
    return {seed: our_result(learner, seed) for seed in TREE_SEEDS}


def reductions(model, world, sync_every_pass):
    """In one update of several passes."""
    with trainer_for(model, "sft", world, rows=12, parallel={"shard": "full"}, batch={"tokens": 40}) as trainer:
        assert not trainer.learner.sync_every_pass
        trainer.learner.sync_every_pass = sync_every_pass
        with mock.patch.object(_fsdp_param_group, "foreach_reduce", wraps=_fsdp_param_group.foreach_reduce) as reduce:
            trainer.step(1)
    return reduce.call_count


def groups_held(model, world):
    with trainer_for(model, "grpo", world, rows=6) as trainer:
        _, groups = trainer.step(1)
    return world.all_gather_object(
        [at for at, group in enumerate(groups) if any(len(each.tokens) for each in group.trajectories)]
    )


def two_steps(name, models, world_for):
    """The first has 5 prompts, and the second 1."""
    family, algorithm, changes = CASES[name]
    if world_for(1).size == 1:
        changes = {key: value for key, value in changes.items() if not key.startswith("parallel")}
    changes = {"rows": 6, "batch": {"prompts": 5, "tokens": 64}, "optim": {"lr": 1e-4}} | changes
    if changes.get("rewards") is SCORERS:
        changes["rewards"] = [models[family] for family in SCORERS]
    if changes.get("teacher", "self") != "self":
        changes["teacher"] = models[changes["teacher"]]
    world = world_for(load_config(settings_for("", **changes)).parallel.sequence)
    with trainer_for(models[family], algorithm, world, **changes) as trainer:
        count = 3 if trainer.config.rollout.carry else 2  # With carry, no group ends in the first.
        steps = [take_step(trainer, step) for step in range(1, count + 1)][-2:]
    return [(metrics, tokens_of(groups), gradients) for metrics, groups, gradients in steps]


def resumable(model, output, steps, shard):
    changes = {"steps": steps, "output": output, "optim.ema": 0.5, "loss.kl_target": 0.1, "parallel.shard": shard}
    return load_config(settings_for(model, "ppo", eval={"data": rows_for("ppo", 1)}, **changes))


def nan_on_one_worker(model, world, shard):
    with trainer_for(model, "sft", world, parallel={"shard": shard}) as trainer:
        trainer.step(1)
        before = [full_tensor(tensor).clone() for tensor in trainer.learner.tensors().values()]
        if world.rank == 1:
            norm = trainer.policy.backbone.lm.model.norm
            norm.register_forward_hook(
                lambda _, __, output: output.register_hook(lambda grad: grad * torch.nan) and None
            )
        skipped = trainer.step(2)[0].get("skipped")
        untouched = all(
            map(torch.equal, before, [full_tensor(tensor) for tensor in trainer.learner.tensors().values()])
        )
    return world.all_gather_object((skipped, untouched))


def out_of_memory_on_one_worker(models, world):
    score, calls = Model.score, iter(range(999))

    def failing(*arguments, **options):
        if world.rank == 1 and next(calls) == 0:
            raise torch.OutOfMemoryError("out of memory")
        return score(*arguments, **options)

    Model.score = failing
    try:
        return two_steps("sft none sequence=1", models, lambda _: world)
    finally:
        Model.score = score


def share_held(model, world, shard):
    with trainer_for(model, "dpo", world, parallel={"shard": shard}) as trainer:
        parts = trainer.learner.tensors(), trainer.learner.models["reference"].backbone.weights
    return [
        sum(local_tensor(t).numel() for t in part.values()) / sum(t.numel() for t in part.values()) for part in parts
    ]


def left_gathered(model, world):
    """After the probe, a pass that only scores, and a step. Such a weight would not follow its shards."""
    with trainer_for(model, "sft", world, rows=20, parallel={"shard": "optimizer"}) as trainer:
        groups = trainer.source.next_step(1).groups
        counts = []
        for work in (list, partial(trainer.learner.forward, groups, {"own": "policy"}), partial(trainer.step, 1)):
            work()
            counts.append(sum(not is_sharded(weight) for weight in trainer.policy.backbone.parameters()))
    return counts


def gradient_without_signal(model, world, shard):
    changes = {"rewards": "toy_rewards:constant", "shaping.baseline": 0.35, "loss.kl": 0.1, "precision": "bf16"}
    with trainer_for(model, "grpo", world, rows=2, parallel={"shard": shard}, **changes) as trainer:
        metrics, _ = trainer.step(1)
    return metrics["kl"], metrics["grad_norm"], trainer.policy.is_packed


def own_loop(model, world, folder):
    """Two steps of a `Trainer`, with a save and a load between them."""
    settings = {"model": model, "precision": "fp32", "device": "cpu", "batch.tokens": 64, "optim.lr": 1e-4}
    if world.size > 1:
        settings |= FULL
    with mock.patch("surefoot.trainer.own_world", lambda config: world), Trainer(**settings) as trainer:
        supplied = trainer.encode(rows_for("sft", 5))
        trainer.forward_backward(supplied, advantages=[[1.0]] * 5)
        weights = trainer._learner.policy_weights
        gradients = {name: full_tensor(weight.grad).clone() for name, weight in weights.items()}
        steps = [trainer.optim_step()]
        trainer.save(folder / f"own-loop-{world.size}")
        trainer.load(folder / f"own-loop-{world.size}")
        sampled = trainer.sample(["c", "de"], samples=3, max_tokens=6)
        steps.append(
            trainer.forward_backward(sampled, loss=lambda log_probs: log_probs[0][1].sum() * log_probs[1][2].sum())
        )
        trainer.forward_backward(supplied, advantages=[[0.5]] * 5)
        steps.append(trainer.optim_step())
    return steps, tokens_of(sampled), gradients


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


def end_early(model, world, output):
    """It is cut off once, with no chance to save, when some of its patience is used up."""
    changes = {"checkpoint.every": 1, "parallel.shard": "full" if world.size > 1 else "none"}
    config = load_config(overfitting(model, output, **changes))

    def dies():
        if Ranking.of(Run(output).evaluations, [], "loss").evaluations_without_gain == 2:
            raise SystemExit

    with pytest.raises(SystemExit):
        jobs.train(config, world, dies)
    jobs.train(config, world, lambda: False)


def single_checks(models, world, folder):
    llama = models["llama"]
    results = {}
    results["own loop"] = own_loop(llama, world, folder)
    results["reductions"] = [reductions(llama, world, sync_every_pass) for sync_every_pass in (False, True)]
    results["groups held"] = groups_held(llama, world)
    results["nan"] = [nan_on_one_worker(llama, world, shard) for shard in ("none", "full")]
    results["out of memory"] = out_of_memory_on_one_worker(models, world)
    results["held"] = {shard: share_held(llama, world, shard) for shard in ("none", "optimizer", "full")}
    results["left gathered"] = left_gathered(llama, world)
    results["no signal"] = [gradient_without_signal(llama, world, shard) for shard in ("optimizer", "full")]
    return results


@sharing_graders()
def work(rank, size, folder):
    models = json.loads((folder / "models.json").read_text())
    dist.init_process_group("gloo", (folder / f"store-{size}").as_uri(), rank=rank, world_size=size)
    world_for = partial(World.of_process_group, torch.device("cpu"), timeout=60)
    world, llama = world_for(1), models["llama"]
    check_collectives(world)
    results = {name: two_steps(name, models, world_for) for name in CASES if size in sizes_for(name)}
    results["experts apart"] = expert_cases.run_all(models, world_for, folder)
    results |= {name: trees(name, models, world_for) for name in TREE_CASES if size in sizes_for(name)}
    if size in SINGLE_CHECK_SIZES:
        results |= single_checks(models, world, folder)
    results["corrupted"] = corrupted_transfer(world)
    if size == 2:
        end_early(llama, world, folder / "early-2")
        jobs.train(resumable(llama, folder / "run-2", 2, "full"), world, lambda: False)
    if size == 3:
        for shard in ("optimizer", "full"):
            world.on_main(partial(shutil.copytree, folder / "run-2", folder / f"run-3-{shard}"))
            jobs.train(resumable(llama, folder / f"run-3-{shard}", 4, shard), world, lambda: False)
    if world.is_main:
        torch.save(results, folder / f"results-{size}")
    dist.destroy_process_group()


def main(folder):
    """The workers are forks, since five Pythons of their own would spend a third of the time importing."""
    import_module("peft")
    for model in json.loads((folder / "models.json").read_text()).values():
        transformers.MODEL_MAPPING.get(type(transformers.AutoConfig.from_pretrained(model)), None)  # Imports its code.
    gc.freeze()
    gc.set_threshold(50_000)
    for size in (2, 3):
        start_processes(work, (size, folder), size, start_method="fork")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
