"""Until the policy moves, it and its reference give the same numbers, bit for bit."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch
from tiny import assert_same_tensors, first_input, rows_for, settings_for, take_step, trainer_for

import surefoot
from surefoot.models.reference import equals_reference

pytestmark = pytest.mark.usefixtures("shared_graders")

NO_SIGNAL = {"rewards": "toy_rewards:constant", "shaping.baseline": 0.35, "loss.kl": 0.1, "loss.router": 0}
RANKED = [{"instruction": row["prompt"], "output": ["cde" * 3, "fg" * 4, "hijk"]} for row in rows_for("grpo", 3)]


@pytest.fixture(scope="module")
def adapter(llama, tmp_path_factory):
    changes = {"steps": 2, "lora.rank": 2, "optim.lr": 0.02, "output": tmp_path_factory.mktemp("adapter")}
    return str(surefoot.train(**settings_for(llama, "sft", **changes)).path)


def first_batch(trainer):
    return first_input(trainer, trainer.inputs.train[0].groups)


@pytest.mark.parametrize(
    ("start", "rank"),
    [("llama", 0), ("gpt2", 0), ("bloom", 0), ("qwen3_moe", 0), ("qwen3_moe", 2), ("adapter", 0), ("adapter", 2)],
)
def test_the_reference_rounds_as_the_policy_does(models, adapter, start, rank):
    model = adapter if start == "adapter" else models(start)
    with trainer_for(model, "dpo", precision="bf16", lora={"rank": rank}) as trainer:
        policy = trainer.policy
        reference = trainer.learner.models["reference"]
        batch = first_batch(trainer)
        with torch.no_grad():
            expected = reference.score(batch).values
        assert torch.equal(policy.score(batch).values, expected)
        assert equals_reference(policy, reference)
        trainer.step(1)
        assert not equals_reference(policy, reference)


@pytest.mark.parametrize(
    "changes",
    [{}, {"batch.tokens": 40, "batch.updates": 2}, {"lora.rank": 2, "batch.updates": 2}, {"loss.kl_in": "reward"}],
)
def test_without_a_reward_nothing_is_learned_from_rounding(llama, changes):
    with trainer_for(llama, precision="bf16", rows=4, **NO_SIGNAL | changes) as trainer:
        for step in (1, 2):
            metrics, _ = trainer.step(step)
            assert metrics["kl"] == 0 and metrics["grad_norm"] == 0


@pytest.mark.parametrize("budget", [4000, 36])
def test_the_first_dpo_margin_is_zero(llama, budget):
    with trainer_for(llama, "dpo", data=RANKED, precision="bf16", batch={"tokens": budget}) as trainer:
        first, _ = trainer.step(1)
        second, _ = trainer.step(2)
    assert first["margin"] == first["chosen"] == 0 < second["margin"]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_backward_pass_keeps_its_adapter_whatever_ran_since(models, family):
    results = []
    for recompute in (False, True):
        with trainer_for(models(family), "ppo", rows=2, lora={"rank": 2}, batch={"recompute": recompute}) as trainer:
            for step in (1, 2):
                groups = take_step(trainer, step)[1]
            batch = first_input(trainer, groups)
            scores = [
                trainer.learner.models[role].score(batch).values.sum() for role in ("policy", "critic", "reference")
            ]
            weights = trainer.policy.trained_weights() | trainer.learner.models["critic"].trained_weights()
            gradients = torch.autograd.grad(scores[0] + scores[1], list(weights.values()))
            results.append(dict(zip(weights, gradients, strict=True)))
    assert_same_tensors(*results)


def test_two_threads_run_two_roles_on_one_network(models):
    with trainer_for(models("qwen3_moe"), "dpo", lora={"rank": 2}, optim={"lr": 0.05}) as trainer:
        trainer.step(1)
        batch = first_batch(trainer)
    roles = [trainer.learner.models[role] for role in ("policy", "reference")]

    def score(model):
        with torch.no_grad():
            return model.score(batch).values.numpy()

    def meet(module, inputs):
        barrier.wait(30)

    expected = [score(model) for model in roles]
    barrier = Barrier(2)
    for block in roles[0].backbone.blocks:
        block.mlp.experts.get_base_layer().register_forward_pre_hook(meet)
    with ThreadPoolExecutor(2) as threads:
        np.testing.assert_equal(list(threads.map(score, roles)), expected)
    assert not np.allclose(*expected, atol=1e-3)
