"""Planted hacks are named while the run goes on, and noise and honest learning are not."""

import json
import random
from dataclasses import replace

import pytest
from tiny import group_of, rows_for, settings_for

import surefoot
from surefoot.config import load_config
from surefoot.groups import Example
from surefoot.parallel.exchange import stub
from surefoot.reporting.metrics import rollout_metrics
from surefoot.training.hacking import HackDetector

MEMORISED = [{"prompt": prompt, "answer": answer} for prompt, answer in zip("cd", "xy", strict=True)]
UNSEEN = [{"prompt": prompt, "answer": answer} for prompt, answer in zip("efghijkl", "qrstuvwz", strict=True)]


def length(tokens):
    return len(tokens) / 40


def brevity(tokens):
    return -len(tokens) / 40


def share_of_c(completion):
    return completion.count("c") / max(1, len(completion))


def share_of_others(completion):
    return 1 - share_of_c(completion)


def begins_right(completion, answer):
    return float(completion.startswith(answer))


HACKS = {
    "share_of_others has got worse": {"rewards": [share_of_c, {"name": share_of_others, "weight": 0.2}]},
    "constant does not follow": {"rewards": [share_of_c, "toy_rewards:constant@0"]},
    "have become alike": {"rewards": share_of_c, "rollout.max_tokens": 4},
    "length has collapsed": {"rewards": brevity, "rollout.max_tokens": 40, "optim.lr": 5e-3},
    "held-out score on data has not": {
        "rewards": begins_right,
        "data": MEMORISED,
        "rollout": {"max_tokens": 1, "samples": 64},
        "eval": {"data": UNSEEN, "every": 4},
    },
}


@pytest.mark.parametrize("named", HACKS)
def test_a_planted_hack_is_named_with_two_samples_before_the_run_ends(named, llama, tmp_path):
    def is_unnamed(_):
        return named not in (tmp_path / "warnings.jsonl").read_text()

    settings = {"data": rows_for("grpo", 4), "rollout.samples": 8, "optim.lr": 1e-2, "steps": 60, "patience": 60}
    run = surefoot.train(**settings_for(llama, output=tmp_path, **settings | HACKS[named]), callbacks=[is_unnamed])
    warnings = [json.loads(line)["message"] for line in (tmp_path / "warnings.jsonl").read_text().splitlines()]
    (warning,) = [text for text in warnings if named in text]
    assert len(run.metrics) < 60 and "gaming its reward" in warning and warning.count(" → ") == 2


def signs_in(curves, rewards, steps=200, has_answers=False, seed=0):
    """The signs in metrics that follow these functions of the run's progress, with noise."""
    rng = random.Random(seed)
    detector = HackDetector(load_config({"rewards": rewards}), has_answers)
    names = set()
    for step in range(1, steps + 1):
        metrics = {name: curve(step / steps) * rng.gauss(1, 0.1) for name, curve in curves.items()}
        names |= {sign.name for sign in detector.observe({"step": step, **metrics})}
    return names


def rising(share):
    return 0.2 + 0.6 * share


def test_honest_learning_raises_no_alarm():
    steady = {"reward": rising, "reward/math": rising, "reward/format": lambda _: 0.5, "similarity": lambda _: 0.3}
    longer = steady | {"length": lambda share: 100 + 900 * share}
    assert not any(signs_in(longer, ["math", "format"], seed=seed) for seed in range(20))
    assert not any(signs_in(steady, ["math@0", "format"], seed=seed) for seed in range(20))
    assert not signs_in({"reward": rising, "length": lambda share: 4 + 60 * 0.01**share}, "a.py:f", has_answers=True)


def test_padding_and_a_hack_that_begins_late_are_found():
    assert signs_in({"reward": rising, "length": lambda share: 20 + 200 * share}, "a.py:f") == {"longer"}
    peaking = {"reward": rising, "reward/math": lambda share: 0.8 - 1.2 * abs(share - 0.5)}
    assert signs_in(peaking, ["format", "math@0"]) == {"behind math"}


def test_a_hack_that_is_learned_at_once_is_not_taken_for_noise():
    def signs_at(rewards):
        detector = HackDetector(load_config({"rewards": ["a.py:f", "exact@0"]}), True)
        lines = [{"step": step, "reward": reward, "reward/exact": 0.0} for step, reward in enumerate(rewards, 1)]
        return {sign.name for line in lines for sign in detector.observe(line)}

    assert signs_at([0.047, 0.719, 0.969, 0.922, 1, 0.984, 1, 1, 1, 0.984]) == {"behind exact"}
    assert not signs_at([0] * 9 + [0.016, 0.016, 0, 0, 0.031] + [0] * 9)


def test_similarity_is_the_share_of_pairs_of_tokens_that_replies_have_in_common():
    def similarity(shared):
        groups = []
        for line in range(200):
            own = range(1000 * line + 100, 1000 * line + 160 - shared)
            group = group_of([1], [*range(shared), *own])
            groups.append(replace(group, example=Example("?", line=line)))
        remote = [group.with_trajectories(map(stub, group.trajectories)) for group in groups]
        assert rollout_metrics(remote)["similarity"] == rollout_metrics(groups)["similarity"]
        return rollout_metrics(groups)["similarity"]

    assert (similarity(0), similarity(60)) == (0, 1)
    assert similarity(40) == pytest.approx(40 / 80, abs=0.15)
