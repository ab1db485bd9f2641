import copy
import threading
from statistics import fmean

import numpy as np
import pytest
import torch
from tiny import (
    assert_same_tensors,
    load_plain,
    plain_gradients,
    plain_logprobs,
    rows_for,
    settings_for,
    take_step,
    trainer_for,
    without_times,
)

import surefoot

pytestmark = pytest.mark.usefixtures("shared_graders")


@pytest.mark.parametrize("engine", ["native", "transformers"])
@pytest.mark.parametrize("lag", [1, 2])
def test_the_lag_fixes_which_weights_sample_each_step(llama, lag, engine):
    plain, versions = load_plain(llama), []
    with trainer_for(llama, rows=2, steps=5, rollout={"lag": lag, "engine": engine}) as trainer:
        for step in range(1, 6):
            versions.append(copy.deepcopy(trainer.policy.backbone.lm.state_dict()))
            groups = trainer.step(step)[1]
            plain.load_state_dict(versions[max(0, step - 1 - lag)])
            sampled = np.concatenate([each.columns["sampler"] for group in groups for each in group.trajectories])
            np.testing.assert_allclose(sampled, torch.cat(plain_logprobs(plain, groups)).detach(), atol=1e-4)


@pytest.mark.parametrize("kind", ["token", "sequence"])
def test_importance_weights_equal_their_formula(llama, kind):
    plain = load_plain(llama)
    with trainer_for(
        llama, "dr_grpo", steps=2, rollout={"lag": 1}, loss={"importance": kind, "importance_cap": 1.05}
    ) as trainer:
        trainer.step(1)
        plain.load_state_dict(trainer.policy.backbone.lm.state_dict())
        _, groups, gradients = take_step(trainer, 2)
    pairs = [
        (each, each.reward - fmean(c.reward for c in group.trajectories))
        for group in groups
        for each in group.trajectories
    ]
    loss, weights = 0, []
    for (each, advantage), logprobs in zip(pairs, plain_logprobs(plain, groups), strict=True):
        ratios = (logprobs.detach() - torch.tensor(each.columns["sampler"])).exp()
        weights.append((ratios if kind == "token" else ratios.prod()[None]).clamp(max=1.05))
        loss -= (weights[-1] * advantage * logprobs).sum() / (len(pairs) * 12)
    loss.backward()
    assert torch.cat(weights).max() == 1.05 and torch.cat(weights).min() < 0.95
    assert_same_tensors(gradients, plain_gradients(plain))


def test_the_next_step_is_sampled_during_the_update(llama):
    meeting = threading.Barrier(2, timeout=30)
    with trainer_for(llama, steps=3, rollout={"lag": 1}) as trainer:
        trainer.step(1)
        trainer.source.wait_until_idle()
        rollouts, met = trainer.rollouts, []
        generate, apply = rollouts.generate_and_grade, trainer.learner.optim_step
        rollouts.generate_and_grade = lambda *given: met.append(meeting.wait()) or generate(*given)
        trainer.learner.optim_step = lambda *given: met.append(meeting.wait()) or apply(*given)
        trainer.step(2)
        trainer.source.wait_until_idle()
    assert sorted(met) == [0, 1]


@pytest.mark.parametrize(
    "changes", [{"rollout.lag": 2, "lora.rank": 2}, {"rollout": {"lag": 1, "drop_constant": True, "refill": 1}}]
)
def test_a_lagged_run_resumes_exactly(llama, tmp_path, changes):
    rows = [row | {"marked": index % 3 > 0} for index, row in enumerate(rows_for("grpo", 7))]
    held_out = {"data": rows[:1], "every": 1}
    settings = settings_for(
        llama, data=rows, rewards="toy_rewards:scrambled_if_marked", batch={"prompts": 3}, eval=held_out, **changes
    )
    unbroken = surefoot.train(**settings, steps=5, output=tmp_path / "unbroken")
    for steps in (1, 3, 5):
        resumed = surefoot.train(**settings, steps=steps, output=tmp_path / "resumed")
    assert without_times(resumed.metrics) == without_times(unbroken.metrics)


def test_it_learns(llama, tmp_path):
    changes = {
        "rewards": "toy_rewards:share_of_a",
        "rollout": {"samples": 8, "max_tokens": 5, "lag": 1},
        "optim.lr": 1e-2,
    }
    rewards = [
        line["reward"] for line in surefoot.train(**settings_for(llama, steps=20, output=tmp_path, **changes)).metrics
    ]
    assert rewards[0] < 0.1 and fmean(rewards[-3:]) > 0.35


@pytest.mark.parametrize(("lag", "rank"), [(1, 0), (2, 2)])
def test_an_engine_that_misses_an_update_is_caught_before_the_optimizer(llama, lag, rank):
    with trainer_for(llama, steps=9, rollout={"lag": lag}, lora={"rank": rank}, optim={"lr": 0.01}) as trainer:
        first = {name: weight.detach().clone() for name, weight in trainer.learner.policy_weights.items()}
        update = trainer.rollouts.engine.update_weights
        trainer.rollouts.engine.update_weights = lambda model, weight_overrides: update(model, first)
        for step in range(1, lag + 2):  # These are meant to be sampled with the first weights.
            trainer.step(step)
        before = copy.deepcopy(trainer.learner.tensors())
        with pytest.raises(surefoot.RunError, match="not running the same model"):
            trainer.step(lag + 2)
        trainer.source.close()
    torch.testing.assert_close(trainer.learner.tensors(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("precision", "rounding"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_large_updates_are_not_taken_for_a_missed_one(llama, precision, rounding):
    with trainer_for(llama, steps=4, rollout={"lag": 1}, optim={"lr": 0.05}, precision=precision) as trainer:
        metrics = [trainer.step(step)[0] for step in range(1, 5)]
    assert max(line["logprob_gap"] for line in metrics) > 0.3
    assert max(line["engine_gap"] for line in metrics) < rounding
