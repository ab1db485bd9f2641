"""Each preset against its formula, written out token by token."""

import math
from dataclasses import replace
from statistics import fmean, stdev

import numpy as np
import pytest
import torch
from tiny import group_of

from surefoot.algorithms import choose_algorithm, losses
from surefoot.algorithms.advantages import shaped_reward
from surefoot.batch import Scores
from surefoot.config import load_config
from surefoot.config.sections import Shaping
from surefoot.errors import InputError
from surefoot.groups import Trajectory, trajectories_of
from surefoot.packing.pack import pack
from surefoot.packing.planner import GroupShape, plan_micro_batches

LIMIT, LENGTHS, REWARDS = 10, [[1, 4, 10], [9, 2, 3]], [[1.0, 0.0, 0.25], [0.5, 2.0, -7.0]]


def algorithm_for(name="grpo", **settings):
    return choose_algorithm(
        load_config({"algorithm": name, "rollout.max_tokens": LIMIT, "batch.epochs": 2, **settings})
    )


def example_groups():
    rng = np.random.default_rng(0)

    def filled(each):
        return each.with_columns(
            **{name: rng.normal(-1, 0.4, each.num_loss_tokens) for name in ("old", "reference", "value", "new")}
        )

    groups = [group_of([1], *([5] * n for n in own), rewards=r) for own, r in zip(LENGTHS, REWARDS, strict=True)]
    return [group.with_trajectories(map(filled, group.trajectories)) for group in groups]


def with_advantages(algorithm, groups):
    return algorithm.normalize(algorithm.advantages(groups, 1)[0])[0]


def our_loss(algorithm, groups, term=0):
    """The loss, and its gradient by each token's score."""
    term = algorithm.terms(with_advantages(algorithm, groups), 1)[term]
    pieces = sorted(plan_micro_batches(list(map(GroupShape.of, term.groups)), 1, 999)[0][0])
    batch = pack(term.groups, pieces, torch.device("cpu"))
    new = batch.columns["new"].requires_grad_()
    loss = term.loss(batch, Scores(new, new.detach() ** 2))[0] / term.count
    return loss.item(), torch.autograd.grad(loss, new)[0]


def whiten(rows):
    flat = [value for row in rows for value in row]
    return [[(value - fmean(flat)) / stdev(flat) for value in row] for row in rows]


def plain_advantages(name, completions):
    rows = []
    for index, each in enumerate(completions):
        rewards, columns = REWARDS[index // 3], each.columns
        if name == "dapo":  # The penalty runs from 0 at 8 tokens to 1 at 10.
            rewards = [r - max(0, n - 8) / 2 for r, n in zip(rewards, LENGTHS[index // 3], strict=True)]
        reward = rewards[index % 3]
        if name in ("ppo", "reinforce_pp"):
            per_token = -(0.02 if name == "ppo" else 0.01) * (columns["old"] - columns["reference"])
            per_token[-1] += reward
            values, row, following = [*columns["value"], 0.0], [], 0.0
            for t in reversed(range(each.num_loss_tokens)):
                following = per_token[t] + (
                    values[t + 1] - values[t] + 0.95 * following if name == "ppo" else following
                )
                row.insert(0, following)
        elif name == "rloo":
            row = [reward - (sum(rewards) - reward) / 2] * each.num_loss_tokens
        else:
            row = [
                (reward - fmean(rewards)) / (1 if name == "dr_grpo" else stdev(rewards) + 1e-6)
            ] * each.num_loss_tokens
        rows.append(row)
    return rows


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "dapo", "gspo", "rloo", "cispo", "reinforce_pp", "ppo"])
def test_preset_equals_its_formula(name):
    groups = example_groups()
    completions = list(trajectories_of(groups))
    rows = plain_advantages(name, completions)
    rows = whiten(rows) if name in ("ppo", "reinforce_pp") else rows
    low, high = {"dapo": (0.2, 0.28), "gspo": (3e-4, 4e-4)}.get(name, (0.2, 0.2))
    news, total = [torch.tensor(each.columns["new"], requires_grad=True) for each in completions], 0
    for each, new, row in zip(completions, news, rows, strict=True):
        log_ratio, advantage = new - torch.tensor(each.columns["old"]), torch.tensor(row)
        if name == "gspo":
            log_ratio, advantage = log_ratio.mean(), advantage[0]
        ratio = log_ratio.exp()
        if name == "cispo":
            total -= (ratio.detach().clamp(max=5.0) * advantage * new).sum()
        else:
            total -= torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage).sum()
    total = total / {"dr_grpo": 6 * LIMIT, "gspo": 6, "rloo": 6}.get(name, 29)
    loss, gradient = our_loss(algorithm_for(name), groups)
    assert loss == pytest.approx(total.item(), abs=1e-5)
    np.testing.assert_allclose(gradient, torch.cat(torch.autograd.grad(total, news)), atol=1e-5)


def test_clipped_value_loss():
    groups = example_groups()
    completions, terms = list(trajectories_of(groups)), []
    for each, row in zip(completions, plain_advantages("ppo", completions), strict=True):
        for new, old, advantage in zip(each.columns["new"], each.columns["value"], row, strict=True):
            target = advantage + old
            terms.append(0.5 * max((new - target) ** 2, (min(max(new, old - 0.2), old + 0.2) - target) ** 2))
    assert our_loss(algorithm_for("ppo"), groups, term=1)[0] == pytest.approx(fmean(terms), rel=1e-5)


def test_kl_and_entropy_terms():
    groups = example_groups()
    new, reference = (
        np.concatenate([c.columns[name] for c in trajectories_of(groups)]) for name in ("new", "reference")
    )
    extra = 0.3 * np.mean(np.exp(reference - new) - (reference - new) - 1) - 0.1 * np.mean(new**2)
    both = our_loss(algorithm_for(loss={"kl": 0.3}, entropy={"weight": 0.1}), groups)[0]
    assert both - our_loss(algorithm_for(), groups)[0] == pytest.approx(extra, abs=1e-5)


def advantages_of(rewards, stops=None, **settings):
    group = group_of([1], *[[5]] * len(rewards), rewards=rewards)
    group = group.with_trajectories(
        replace(c, stop=s) for c, s in zip(group.trajectories, stops or ["end"] * 99, strict=False)
    )
    return [
        each.columns["advantage"].item()
        for each in trajectories_of(with_advantages(algorithm_for(**settings), [group]))
    ]


@pytest.mark.parametrize("name", ["grpo", "rloo", "dr_grpo"])
@pytest.mark.parametrize(("rewards", "graded"), [([1.0], 1), ([1.0, None], 1), ([0.35] * 8, 8)])
def test_no_difference_gives_exactly_no_advantage(rewards, graded, name):
    assert advantages_of(rewards, name=name) == [0.0] * graded


def test_missing_rewards_stay_out_of_the_mean():
    assert advantages_of([1.0, None, 0.0], name="dr_grpo") == [0.5, -0.5]


def test_baseline_clip_and_penalty_for_not_ending():
    settings = {"advantage": {"baseline": "none"}, "shaping": {"baseline": 1, "clip": 5, "unfinished": 2}}
    assert advantages_of([9.0, -9.0, 3.0], ["end", "end", "length"], **settings) == [5.0, -5.0, 0.0]


def test_masked_completions_leave_the_denominator():
    group = group_of([1], [5] * 3, [5] * 10, [5] * 2, rewards=[1.0, 0.0, 0.0])
    group = group.with_trajectories(
        replace(c, stop="length" if c.num_loss_tokens == 10 else "end") for c in group.trajectories
    )
    algorithm = algorithm_for(rollout={"mask_truncated": True})
    assert algorithm.terms(algorithm.advantages([group], 1)[0], 1)[0].count == 5


@pytest.mark.parametrize("gap", [200.0, -200.0])
def test_a_huge_log_ratio_stays_finite(gap):
    logprobs = torch.tensor([-gap], requires_grad=True)
    loss = losses.k3(logprobs, torch.zeros(1)) + losses.clipped(losses.ratio_of(logprobs), -torch.ones(1), 0.2, 0.2)
    loss.backward()
    assert math.isfinite(loss.item()) and math.isfinite(logprobs.grad.item())


def test_entropy_controller():
    algorithm, applied = algorithm_for(entropy={"target": 0.2, "delta": 0.002}), []
    for entropy in (0.5, 0.1, 0.1, 0.1, 0.3, 0.1):
        algorithm.observe({"entropy": entropy})
        applied.append(algorithm.entropy_weight)
    assert applied == pytest.approx([0, 0.002, 0.004, 0.005, 0, 0.005])


def test_adaptive_kl_weight():
    algorithm = algorithm_for("ppo", loss={"kl": 0.1, "kl_target": 2.0, "kl_horizon": 100})
    algorithm.observe({"kl_completion": 9.0, "completions": 50})
    algorithm.observe({"kl_completion": 1.8, "completions": 50})
    assert algorithm.kl_weight == pytest.approx(0.1 * 1.1 * 0.95)


def test_own_functions_plug_in(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "def doubled(rewards): return 2 * rewards\n"
        "def reinforce(logprobs, advantages): return -logprobs * advantages\n"
        "def summed(logprobs): return logprobs.sum()\n"
    )
    groups = example_groups()
    algorithm = algorithm_for(advantage={"function": f"{file}:doubled"}, loss={"function": f"{file}:reinforce"})
    expected = -sum(2 * each.reward * each.columns["new"].sum() for each in trajectories_of(groups)) / 29
    assert our_loss(algorithm, groups)[0] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(InputError, match="one number per token"):
        our_loss(algorithm_for(loss={"function": f"{file}:summed"}), groups)


def test_the_overlong_penalty_counts_observations():
    written = np.arange(20) < 5
    completion = Trajectory(np.zeros(20, int), written, reward=1.0)
    assert shaped_reward(completion, Shaping(overlong=0.5), limit=24) == pytest.approx(1 - 8 / 12)
