"""ORPO, KTO, DPPO, GDPO and masked importance sampling, against plain transformers or values worked out by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny import (
    assert_same_metrics,
    assert_same_tensors,
    group_of,
    load_plain,
    plain_gradients,
    plain_logprobs,
    rows_for,
    settings_for,
    take_step,
    trainer_for,
    without_times,
)
from torch.nn.functional import logsigmoid

import surefoot
from surefoot.algorithms import choose_algorithm
from surefoot.batch import Scores
from surefoot.config import load_config
from surefoot.groups import Score, trajectories_of
from surefoot.packing.pack import pack
from surefoot.packing.planner import WorkItem


@pytest.mark.parametrize("budget", [50, 999])
def test_orpo(budget, llama):
    with trainer_for(llama, "dpo", loss={"preference": "orpo", "beta": 0.3}, batch={"tokens": budget}) as trainer:
        assert "reference" not in trainer.learner.models
        metrics, _, gradients = take_step(trainer)
        groups = trainer.current_data.groups
    plain = load_plain(llama)
    better, worse = torch.stack([each.mean().exp() for each in plain_logprobs(plain, groups)]).view(-1, 2).T
    odds_ratio = (better / (1 - better)) / (worse / (1 - worse))
    loss = (-better.log() - 0.3 * logsigmoid(odds_ratio.log())).mean()
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_same_tensors(gradients, plain_gradients(plain))


@pytest.mark.parametrize("budget", [40, 999])
def test_kto(budget, llama):
    """At a step when the policy has moved, and all replies have become likelier, so that the reference point is on."""
    rows = [
        row | {"completion": "cdcd" + row["completion"][:2], "label": at > 0}
        for at, row in enumerate(rows_for("kto", 5))
    ]
    settings = {"data": rows, "loss": {"beta": 0.2, "unwanted_weight": 1.5}, "batch": {"tokens": budget}}
    with trainer_for(llama, "kto", steps=2, **settings) as trainer:
        first, _, _ = take_step(trainer)
        plain = load_plain(llama)
        plain.load_state_dict(trainer.policy.backbone.lm.state_dict())
        metrics, _, gradients = take_step(trainer, 2)
        groups = trainer.current_data.groups
    assert (first["loss"], first["accuracy"], first["kl"]) == pytest.approx((0.5 * 5.5 / 5, 0.5, 0), abs=1e-6)

    def log_ratios(groups):
        pairs = zip(plain_logprobs(plain, groups), plain_logprobs(load_plain(llama), groups), strict=True)
        return torch.stack([new.sum() - old.sum().detach() for new, old in pairs])

    mismatched = [group.with_trajectories(groups[at - 1].trajectories) for at, group in enumerate(groups)]
    kl = log_ratios(mismatched).mean().item()
    loss = 0
    for group, log_ratio in zip(groups, log_ratios(groups), strict=True):
        if group.example.row["label"]:
            loss += (1 - torch.sigmoid(0.2 * (log_ratio - kl))) / 5
        else:
            loss += 1.5 * (1 - torch.sigmoid(0.2 * (kl - log_ratio))) / 5
    loss.backward()
    assert kl > 0.1 and (metrics["kl"], metrics["loss"]) == pytest.approx((kl, loss.item()), abs=1e-5)
    assert_same_tensors(gradients, plain_gradients(plain))


def test_kto_learns_resumes_and_reads_labels_as_people_write_them(llama, tmp_path):
    labels = {"aaa": [True, "1", " TRUE", 1.0], "ccc": [False, 0, "false", "0.0"]}
    rows = [{"prompt": "d", "completion": text, "label": label} for text in labels for label in labels[text]]
    rows.append({"prompt": "e", "chosen": "aaa", "rejected": "ccc"})
    settings = settings_for(llama, "kto", data=rows, eval={"data": rows}, batch={"prompts": 5})
    unbroken = surefoot.train(**settings, steps=4, output=tmp_path / "unbroken")
    for steps in (1, 4):
        resumed = surefoot.train(**settings, steps=steps, output=tmp_path / "resumed")
    assert_same_metrics(resumed.metrics, unbroken.metrics)
    assert [line["score"] for line in unbroken.evaluations] == [0.5, 1.0]
    assert (
        surefoot.evaluate(
            unbroken.path / "config.yaml", model=unbroken, output=tmp_path, data=rows, eval={"data": rows}
        )["score"]
        == 1
    )
    with pytest.raises(surefoot.InputError, match="no label that is true or false"):
        surefoot.train(**settings | {"data": [rows[0] | {"label": "maybe"}]}, output=tmp_path / "refused")


def token_gradients(settings, advantages, sampler, now):
    """Of the summed loss of one completion, by each token's log-prob. The probabilities are given."""
    algorithm = choose_algorithm(load_config(settings))
    group = group_of([1], [5] * len(now))
    columns = {"advantage": np.array(advantages, float), "sampler": np.log(sampler)}
    group = group.with_trajectories([group.trajectories[0].with_columns(**columns)])
    (term,) = algorithm.terms([group], 1)
    logprobs = torch.tensor(now).log().requires_grad_()
    loss, metrics = term.loss(pack([group], [WorkItem(0, (0,), 9)], torch.device("cpu")), Scores(logprobs, logprobs))
    return torch.autograd.grad(loss, logprobs)[0].tolist(), metrics


def test_dppo_masks_a_token_by_its_probability_and_not_by_its_ratio():
    advantages = [1, 1, 1, -2, -2, -2]
    sampler = [0.01, 0.5, 0.9, 0.04, 0.9, 0.5]
    now = [0.015, 0.75, 0.6, 0.02, 0.6, 0.75]
    gradients, _ = token_gradients({"algorithm": "dppo", "rollout.lag": 1}, advantages, sampler, now)
    assert gradients == pytest.approx([-1.5, 0, -2 / 3, 1.0, 0, 3.0], abs=1e-5)


def test_a_weight_outside_the_band_is_masked_and_not_capped():
    sampler = [0.1, 0.1, 0.1, 0.1]
    now = [0.04, 0.06, 0.25, 0.5]
    band = {"importance_band": [0.5, 3]}
    gradients, metrics = token_gradients({"loss": band}, [1] * 4, sampler, now)
    assert gradients == pytest.approx([0, -0.6, -2.5, 0], abs=1e-5) and metrics["masked"].mean() == 0.5
    whole = {"loss": band | {"importance": "sequence"}}
    assert token_gradients(whole, [1] * 3, sampler[:3], now[:3])[0] == pytest.approx([-0.6] * 3, abs=1e-5)
    assert token_gradients(whole, [1] * 2, sampler[:2], now[:2])[0] == [0, 0]


def test_gdpo_normalises_each_reward_before_it_adds_them():
    values = {"large": [0.0, 100.0, 200.0], "small": [0.2, None, 0.1], "constant": [0.35] * 3, "environment": [0, 0, 3]}
    group = group_of([1], [5], [5], [5], rewards=[1.0, 1.0, 1.0])
    scored = []
    for sibling, trajectory in enumerate(group.trajectories):
        scored.append(replace(trajectory, scores={name: Score(own[sibling]) for name, own in values.items()}))
    scored[0] = replace(scored[0], stop="length")
    settings = {"algorithm": "gdpo", "rewards": ["math", "exact@0.5", "format"], "shaping.unfinished": 9}
    groups, _ = choose_algorithm(load_config(settings)).advantages([group.with_trajectories(scored)], 1)
    third = 1 / math.sqrt(3)
    parts = [
        [-1, 0, 1],
        [0.5 / math.sqrt(2), 0, -0.5 / math.sqrt(2)],
        [-third, -third, 2 * third],
        [-2 * third, third, third],
    ]
    assert [each.columns["advantage"][0] for each in trajectories_of(groups)] == pytest.approx(
        np.sum(parts, 0), abs=1e-4
    )


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("dpo", {"loss.preference": "orpo"}),
        ("dppo", {"batch.updates": 2}),
        ("gdpo", {"shaping.unfinished": 1, "loss.importance_band": [0.5, 2]}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(algorithm, settings, llama, tmp_path):
    settings = settings_for(llama, algorithm, batch={"prompts": 4}) | settings
    unbroken = surefoot.train(**settings, steps=3, output=tmp_path / "unbroken")
    for steps in (1, 3):
        resumed = surefoot.train(**settings, steps=steps, output=tmp_path / "resumed")
    assert without_times(resumed.metrics) == without_times(unbroken.metrics)
