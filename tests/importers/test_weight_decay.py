"""The tensors that decay are those that decay in the tool that a script was written for."""

import pytest
import torch
import transformers
from tiny import ALONE

from surefoot.config.sections import Optim
from surefoot.learner.optimizer import Optimizer

VERL = "python -m verl.trainer.main_ppo actor_rollout_ref.model.path=m data.train_files=d.jsonl"
DEEPSPEED = "deepspeed main.py --actor_model_name_or_path m --critic_model_name_or_path o/r --data_path d.jsonl"
FAMILIES = ("qwen2", "qwen3", "gpt2", "bloom", "opt", "gemma2", "gpt_oss", "falcon", "mamba")


def model_of(family):
    config = transformers.AutoConfig.for_model(family)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def decayed(model, settings):
    optimizer = Optimizer(dict(model.named_parameters()), settings, 1.0, ALONE, model)
    return {name for name, decay in optimizer.decays.items() if decay}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "command", ["trl sft --model_name_or_path m --dataset_name d", "swift sft --model m --dataset d"]
)
def test_trl_and_swift_decay_what_transformers_does(imported, command, family):
    model = model_of(family)
    expected = set(transformers.Trainer.get_decay_parameter_names(None, model)) & dict(model.named_parameters()).keys()
    assert decayed(model, imported(f"{command} --weight_decay 0.5").config.optim) == expected


@pytest.mark.parametrize(
    ("script", "vectors_decay"),
    [
        (VERL, True),
        (f"{VERL} actor_rollout_ref.actor.strategy=megatron", False),
        (f"{VERL} --config-name ppo_megatron_trainer.yaml", False),
        (f"{DEEPSPEED} --actor_weight_decay 0.1 --critic_weight_decay 0.1", False),
    ],
)
def test_verl_and_deepspeed_chat(imported, script, vectors_decay):
    model = model_of("qwen2")
    expected = {name for name, weight in model.named_parameters() if weight.ndim > 1 or vectors_decay}
    assert decayed(model, imported(script).config.optim) == expected


@pytest.mark.parametrize("name", ["adamw", "adafactor"])
@pytest.mark.parametrize(("no_decay", "bias"), [([], 0.5), (["bias"], 1.0)])
def test_every_tensor_decays_unless_it_is_named(name, no_decay, bias):
    weights = {"weight": torch.nn.Parameter(torch.ones(1, 1)), "bias": torch.nn.Parameter(torch.ones(1))}
    Optimizer(weights, Optim(name=name, weight_decay=0.5, no_decay=no_decay), 1.0, ALONE).step(0.0, 1.0)
    assert [weight.item() for weight in weights.values()] == [0.5, bias]
