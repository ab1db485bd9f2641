"""Under a default device of `meta`, a tensor that is made without a device holds nothing, and the step fails."""

import pytest
import torch
from tiny import assert_same_tensors, take_step, trainer_for
from tiny_vlm import rows_with_images

from surefoot.jobs.memory import ModelSizes, Workload, budget_for, estimate


@pytest.mark.parametrize(
    ("family", "algorithm", "changes"),
    [
        ("llama", "sft", {"optim.name": "adafactor", "batch.recompute": True}),
        ("llama", "reward", {}),
        ("gpt2", "dpo", {"lora.rank": 2}),
        ("qwen3", "ppo", {"optim.ema": 0.5, "batch.updates": 2}),
        ("qwen3_moe", "gspo", {"entropy.weight": 0.1, "precision": "bf16"}),
        ("gemma2", "grpo", {"loss.kl": 0.1}),
        ("bloom", "sft", {}),
        ("glm4v", "grpo", {"data": rows_with_images()}),
    ],
)
def test_every_tensor_is_made_on_a_stated_device(models, family, algorithm, changes):
    results = []
    for default in ("cpu", "meta"):
        with trainer_for(models(family), algorithm, **changes) as trainer, torch.device(default):
            results.append(take_step(trainer)[2])
    assert_same_tensors(*results)


def test_a_gpus_token_budget_follows_its_free_memory(llama):
    seven_billion, load = ModelSizes(7_600_000_000, 0, 28, 3584, 152_064, 512, 90_000), Workload("cuda", 8, 0)
    with trainer_for(llama, "sft", precision="bf16", parallel={"shard": "full"}) as trainer:
        budgets = [budget_for(trainer.config, seven_billion, load, room) for room in (10e9, 60e9, 80e9)]
    assert 1024 == budgets[0] < budgets[1] < budgets[2]
    assert (
        0.7 * 80e9 < sum(estimate(trainer.config, seven_billion, Workload("cuda", 8, budgets[2])).values()) < 0.8 * 80e9
    )
