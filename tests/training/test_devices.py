"""Under a default device of `meta`, a tensor that is made without a device holds nothing, and the step fails."""

import pytest
import torch
from tiny import assert_same_tensors, take_step, trainer_for
from tiny_vlm import rows_with_images

pytestmark = pytest.mark.usefixtures("shared_graders")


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
