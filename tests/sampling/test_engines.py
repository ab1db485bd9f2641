"""The two engines that run in the training process give the same samples."""

import asyncio
import random

import numpy as np
import pytest
import torch
from engine_requests import RULES, assert_same_samples, generate, policy_of, siblings
from tiny import favour, group_of, load_plain, plain_logprobs, save_model, take_step, tokens_of, trainer_for

from surefoot import RunError
from surefoot.sampling.base import run_to_completion
from surefoot.sampling.native import scheduler
from surefoot.sampling.native.engine import NativeEngine
from surefoot.sampling.native.model_runner import ModelRunner
from surefoot.sampling.native.scheduler import Limits
from surefoot.sampling.transformers_engine import TransformersEngine

pytestmark = pytest.mark.usefixtures("shared_graders")

ENGINES = {
    "native": lambda: NativeEngine(RULES, Limits(1000, 64, 100)),
    "native with three rows": lambda: NativeEngine(RULES, Limits(1000, 3, 4), speculate=3),
    "native with no memory": lambda: NativeEngine(RULES, Limits(0, 64, 100)),
    "transformers": lambda: TransformersEngine(RULES),
}
REQUESTS = []
for length, count, limit in [(1, 5, 20), (12, 3, 9), (7, 1, 1), (4, 4, 15)]:
    REQUESTS += siblings(range(30, 30 + length), count, max_tokens=limit, temperature=0.6)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_engines_give_the_same_samples_with_the_plain_log_probs(models, family):
    policy = policy_of(models(family))
    first, *others = [generate(engine(), policy, REQUESTS) for engine in ENGINES.values()]
    groups = [group_of(prompt, each.tokens) for (prompt, _), each in zip(REQUESTS, first, strict=True)]
    expected = torch.cat(plain_logprobs(load_plain(models(family)), groups, 0.6)).detach()
    np.testing.assert_allclose(np.concatenate([each.logprobs for each in first]), expected, atol=1e-4)
    assert {each.finish_reason for each in first} == {"stop_token", "length"}
    for result in others:
        assert_same_samples(result, first)


def random_requests(rng):
    """Prompts that branch from one another, some of them whole prefixes of others."""
    prompts, requests = [[30]], []
    for group in range(6):
        earlier = rng.choice(prompts)
        prompts.append(earlier[: rng.randint(1, len(earlier))] + rng.choices([31, 32], k=rng.choice([0, 3, 40])))
        params = {"max_tokens": rng.choice([1, 8, 40]), "temperature": rng.choice([0, 0.2, 1]), "group": group}
        params |= {"top_p": rng.choice([1, 0.8]), "top_k": rng.choice([0, 5]), "stop": rng.choice([(), ("g", "9")])}
        requests += siblings(prompts[-1], rng.randint(1, 4), **params)
    return requests


@pytest.mark.parametrize("family", ["llama", "windowed"])
def test_no_order_of_arrival_cache_size_or_drafting_changes_a_sample(models, family, monkeypatch):
    monkeypatch.setattr(scheduler, "HEADROOM", 2)
    policy, preemptions, accepted = policy_of(models(family)), 0, 0
    for seed in range(8):
        rng = random.Random(seed)
        requests = random_requests(rng)
        expected = generate(TransformersEngine(RULES), policy, requests)
        for _ in range(2):
            limits = Limits(rng.choice([1, 100, 150, 999]), rng.choice([2, 64, 64]), rng.choice([7, 999]))
            engine = NativeEngine(RULES, limits, speculate=rng.choice([0, 1, 6]))
            delays = [rng.choice([0, rng.randrange(200)]) for _ in requests]
            assert_same_samples(generate(engine, policy, requests, delays), expected)
            preemptions += engine.scheduler.preemptions
            accepted += engine.stats.accepted
            assert engine.scheduler.cache.available == engine.scheduler.cache.capacity  # No slot is lost.
    assert preemptions > 5 and accepted > 20


def test_siblings_prompts_and_turns_prefill_only_what_is_new(llama):
    policy, engine, fed = policy_of(llama), ENGINES["native"](), []
    policy.backbone.lm.get_input_embeddings().register_forward_pre_hook(lambda _, given: fed.append(given[0].numel()))
    requests = [*siblings([9] * 5 + [30] * 70, 3, max_tokens=6), *siblings([9] * 5 + [31] * 70, 3, max_tokens=6)]

    async def two_turns(prompt, params):
        first = await engine.generate(prompt, params)
        return first, await engine.generate(np.array([*prompt, *first.tokens, 40, 41, 42]), params)

    async def episodes():
        return await asyncio.gather(*(two_turns(*request) for request in requests))

    with engine.serving(policy):
        firsts, seconds = zip(*run_to_completion(episodes()), strict=True)
    assert [each.tokens_prefilled for each in firsts] == [75, 0, 0, 70, 0, 0]
    assert [each.tokens_prefilled for each in seconds] == [4] * 6  # With the first turn's last token.
    assert sum(fed) == sum(each.tokens_prefilled + len(each.tokens) - 1 for each in firsts + seconds)


def test_a_cancelled_request_leaves_the_others_alone(llama):
    policy, engine = policy_of(llama), ENGINES["native with three rows"]()
    expected = generate(engine, policy, REQUESTS)

    async def with_every_second_cancelled():
        tasks = [asyncio.create_task(engine.generate(*request)) for request in REQUESTS]
        while engine.stats.passes < 2:
            await asyncio.sleep(0)
        for task in tasks[1::2]:
            task.cancel()
        return await asyncio.gather(*tasks[::2])

    with engine.serving(policy):
        assert_same_samples(run_to_completion(with_every_second_cancelled()), expected[::2])
    assert engine.scheduler.cache.available == 1000


def test_out_of_memory_lowers_the_rows_for_that_step_alone(llama, monkeypatch, caplog):
    policy, engine = policy_of(llama), ENGINES["native"]()
    expected, run, sizes = generate(engine, policy, REQUESTS), ModelRunner.run, []

    def run_within(most_rows):
        def limited(runner, scheduled):
            sizes.append(len(scheduled.draws))
            if len(sizes) > 3 and sizes[-1] > most_rows:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return run(runner, scheduled)

        sizes.clear()
        monkeypatch.setattr(ModelRunner, "run", limited)
        return generate(engine, policy, REQUESTS)

    assert_same_samples(run_within(2), expected)
    assert "Out of memory while sampling" in caplog.text
    run_within(99)
    assert sizes[0] == len(REQUESTS)
    with pytest.raises(RunError, match=r"lower rollout\.max_tokens"):
        run_within(0)


def test_the_cache_and_the_packed_weights_are_given_back_for_the_update(llama):
    with trainer_for(llama) as trainer:
        trainer.step(1)
        runner = trainer.rollouts.engine.runner
    assert not runner.cache.layers and not sum(weight.numel() for weight in runner.backbone.parameters())


def test_a_step_inside_a_running_event_loop_as_in_a_notebook(llama):
    def step():
        with trainer_for(llama) as trainer:
            return tokens_of(take_step(trainer)[1])

    async def cell():
        return step()

    assert asyncio.run(cell()) == step()


def test_a_stop_string_stays_in_the_text_and_what_follows_it_in_its_token_does_not(tmp_path):
    folder = save_model(tmp_path, edit=favour(63, 0.5))  # The token `ab`.
    with trainer_for(folder, rollout={"stop": "a"}) as trainer:
        metrics, groups = trainer.step(1)
    stopped = [each for group in groups for each in group.trajectories if each.tokens[-1] == 63]
    assert stopped and all(each.stop == "end" and each.text.index("a") == len(each.text) - 1 for each in stopped)
    assert metrics["logprob_gap"] < 1e-5


def test_truncated_sampling_with_a_reference_and_several_updates(llama):
    changes = {"rollout.top_p": 0.7, "loss.kl": 0.1, "batch.updates": 3, "optim.lr": 0.01}
    with trainer_for(llama, **changes) as trainer:
        lines = [trainer.step(step)[0] for step in (1, 2, 3)]
    assert all(line["updates"] == 3 and line["logprob_gap"] < 1e-5 for line in lines)
    assert abs(lines[0]["kl"]) < 1e-6 < lines[2]["kl"] < 5


@pytest.mark.parametrize("name", ENGINES)
def test_a_row_that_is_not_finite_leaves_the_others_alone(tmp_path, llama, name):
    clean = generate(ENGINES[name](), policy_of(llama), REQUESTS)
    token = next(token for token in clean[0].tokens if not 30 <= token < 42)  # One that no prompt holds.

    def poison(model):
        model.get_input_embeddings().weight[token] = torch.nan

    # Its first tokens are computed beside the poisoned one, and the other prompts then share them.
    spoiled = siblings([30, 31, 32, token, 33], 1, max_tokens=4)
    first, *poisoned = generate(ENGINES[name](), policy_of(save_model(tmp_path, edit=poison)), spoiled + REQUESTS)
    assert first.finish_reason == "nonfinite" and any(after.finish_reason == "nonfinite" for after in poisoned)
    for before, after in zip(clean, poisoned, strict=True):
        assert (after.finish_reason == "nonfinite") == (token in before.tokens[:-1])
        assert after.finish_reason == "nonfinite" or after.tokens.tolist() == before.tokens.tolist()


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_rows_past_the_tokenizer_are_neither_sampled_nor_in_the_trainers_softmax(tmp_path, engine):
    folder = save_model(tmp_path, vocab_size=72, edit=favour(70, 5.0))
    assert load_plain(folder)(torch.tensor([[30]])).logits[0, -1].softmax(0)[70] > 0.99
    with trainer_for(folder, rollout={"engine": engine}) as trainer:
        metrics, groups = trainer.step(1)
    assert max(each.tokens.max() for group in groups for each in group.trajectories) < 64
    assert metrics["logprob_gap"] < 1e-5
