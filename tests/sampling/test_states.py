"""The native engine on models whose layers carry a state, against plain transformers."""

import random

import numpy as np
import pytest
import torch
from engine_requests import RULES, generate, policy_of, siblings
from tiny import load_plain

from surefoot.sampling.base import run_to_completion
from surefoot.sampling.native.engine import NativeEngine, limits_for
from surefoot.sampling.native.scheduler import Limits

ROOMY = Limits(cache_slots=4000, rows=64, prefill_tokens=999, state_slots=128)


def assert_plain_logprobs(plain, prompt, generation):
    ids = torch.tensor([*prompt, *generation.tokens])
    with torch.no_grad():
        expected = plain(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[len(prompt) - 1 :, 0]
    np.testing.assert_allclose(generation.logprobs, expected, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h", "lfm2"])
def test_no_arrival_cache_size_or_preemption_changes_a_sample(models, family):
    policy = policy_of(models(family))
    requests = []
    for prompt in ([30] * 9, [30] * 9 + [31, 32], [30] * 5 + [33] * 7, [30], [34, 35]):
        requests += siblings(prompt, 3, max_tokens=10)
    expected = generate(NativeEngine(RULES, ROOMY), policy, requests)
    plain = load_plain(models(family))
    for (prompt, _), generation in zip(requests, expected, strict=True):
        assert_plain_logprobs(plain, prompt, generation)
    for seed in range(6):
        rng = random.Random(seed)
        rows = rng.choice([2, 5, 16])
        limits = Limits(rng.choice([22, 40, 999]), rows, rng.choice([3, 7, 99]), state_slots=rows + rng.choice([1, 9]))
        delays = [rng.choice([0, 0, 3, 20]) for _ in requests]
        got = generate(NativeEngine(RULES, limits, speculate=4), policy, requests, delays)
        for ours, theirs in zip(got, expected, strict=True):
            assert ours.tokens.tolist() == theirs.tokens.tolist()
            np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)


def test_a_preempted_sequence_goes_on_from_its_state(models, monkeypatch):
    monkeypatch.setattr("surefoot.sampling.native.scheduler.HEADROOM", 0)
    requests = siblings([30, 31, 32], 6, max_tokens=30)
    engine = NativeEngine(RULES, Limits(cache_slots=60, rows=6, prefill_tokens=8, state_slots=7))
    generations = generate(engine, policy_of(models("qwen3_next")), requests)
    assert engine.scheduler.preemptions > 0
    plain = load_plain(models("qwen3_next"))
    for generation in generations:
        assert_plain_logprobs(plain, [30, 31, 32], generation)


def test_siblings_turns_and_prompts_share_states(models):
    engine = NativeEngine(RULES, ROOMY)
    plain = load_plain(models("qwen3_next"))
    system = list(range(30, 50))

    def prefilled(prompt):
        generation = run_to_completion(engine.generate(*siblings(prompt, 1, max_tokens=5)[0]))
        assert_plain_logprobs(plain, prompt, generation)
        return generation.tokens_prefilled, generation.tokens.tolist()

    with engine.serving(policy_of(models("qwen3_next"))):
        count, reply = prefilled([*system, 50, 51])
        assert count == 22
        assert prefilled([*system, 50, 51])[0] == 1
        assert prefilled([*system, 50, 51, *reply, 52, 53])[0] == 3  # With the reply's last token.
        assert prefilled([*system, 54, 55])[0] == 22  # No state was kept where it parts from the others.
        assert prefilled([*system, 56, 57])[0] == 2


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h", "lfm2", "deepseek_v3"])
def test_the_cache_stays_within_its_bytes(models, family):
    policy = policy_of(models(family))
    engine = NativeEngine(RULES, limits_for(policy.backbone, 20_000, 99, longest=8))
    with engine.serving(policy):
        run_to_completion(engine.generate(*siblings([30, 31], 1, max_tokens=2)[0]))
        runner = engine.runner
        per_token = sum(tensor[0].nbytes for pair in runner.cache.layers.values() for tensor in pair)
        per_state = sum(states[0].nbytes for states in runner.states.layers.values())
    assert 19_000 < engine.limits.cache_slots * per_token + engine.limits.state_slots * per_state <= 20_000
