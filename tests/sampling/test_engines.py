"""The contract that every engine meets."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import END, favour, group_of, load_plain, plain_logprobs, save_model, trainer_for

from surefoot.ops.draw import key_of
from surefoot.sampling.base import Request
from surefoot.sampling.native import NativeSampler
from surefoot.sampling.stock import TransformersSampler

STOPS = frozenset({END, 20, 21, 22})
ENGINES = {
    "native": lambda: NativeSampler(STOPS, 100),
    "native with three rows": lambda: NativeSampler(STOPS, 4, most_rows=3),
    "native with no memory": lambda: NativeSampler(STOPS, 100, cache_bytes=1),
    "transformers": lambda: TransformersSampler(STOPS),
}
REQUESTS = [
    Request(np.arange(30, 30 + length), [key_of(length, sibling) for sibling in range(siblings)], limit)
    for length, siblings, limit in [(1, 5, 20), (12, 3, 9), (7, 1, 1), (4, 4, 15)]
]


def policy_of(folder, **changes):
    with trainer_for(folder, "sft", **changes) as trainer:
        return trainer.session.policy


def generate(engine, model, requests=REQUESTS, greedy=False):
    found = {}
    ENGINES[engine]().generate(model, requests, lambda *given: found.update({given[:2]: given[2]}), greedy)
    return [[found[at, own] for own in range(len(request.keys))] for at, request in enumerate(requests)]


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_engines_give_the_same_samples_with_the_plain_log_probs(models, family):
    policy, plain = replace(policy_of(models(family)), temperature=0.6), load_plain(models(family))
    results = [generate(engine, policy) for engine in ENGINES]
    tokens = [[[each.tokens.tolist() for each in own] for own in result] for result in results]
    assert all(each == tokens[0] for each in tokens)
    expected = plain_logprobs(
        plain, [group_of(r.prompt, *own) for r, own in zip(REQUESTS, tokens[0], strict=True)], 0.6
    )
    for result in results:
        got = np.concatenate([each.columns["sampler"] for own in result for each in own])
        np.testing.assert_allclose(got, torch.cat(expected).detach(), atol=1e-4)
    stops = {each.stop for own in results[0] for each in own}
    assert stops == {"end", "length"}


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_frequencies_ignore_the_checkpoints_generation_config(tmp_path, engine):
    folder = save_model(tmp_path)
    settings = {"do_sample": True, "top_k": 1, "repetition_penalty": 5.0, "suppress_tokens": [30]}
    Path(folder, "generation_config.json").write_text(json.dumps(settings))
    prompt, count = np.array([30, 31, 32]), 4000
    (drawn,) = generate(engine, policy_of(folder), [Request(prompt, [key_of(n) for n in range(count)], 1)])
    expected = load_plain(folder)(torch.tensor(prompt)[None]).logits[0, -1].softmax(0).detach().numpy()
    shares = np.bincount([each.tokens[0] for each in drawn], minlength=64) / count
    assert (abs(shares - expected) < 5 * np.sqrt(expected / count)).all()


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_greedy_equals_transformers(llama, engine):
    ((got,),) = generate(engine, policy_of(llama), [Request(np.array([30, 31]), [0], 10)], greedy=True)
    expected = load_plain(llama).generate(torch.tensor([[30, 31]]), max_new_tokens=10, eos_token_id=list(STOPS))
    assert got.tokens.tolist() == expected[0, 2:].tolist()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_row_that_is_not_finite_leaves_the_others_alone(tmp_path, llama, engine):
    clean = generate(engine, policy_of(llama))
    token = next(token for token in clean[0][0].tokens if not 30 <= token < 42)  # One that no prompt holds.

    def poison(model):
        model.get_input_embeddings().weight[token] = torch.nan

    poisoned = generate(engine, policy_of(save_model(tmp_path, edit=poison)))
    pairs = list(zip(sum(clean, []), sum(poisoned, []), strict=True))  # noqa: RUF017
    assert any(after.stop == "nonfinite" for _, after in pairs)
    for before, after in pairs:
        assert (after.stop == "nonfinite") == (token in before.tokens[:-1])
        assert after.stop == "nonfinite" or after.tokens.tolist() == before.tokens.tolist()


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_rows_past_the_tokenizer_are_neither_sampled_nor_in_the_trainers_softmax(tmp_path, engine):
    folder = save_model(tmp_path, vocab_size=72, edit=favour(70, 5.0))
    assert load_plain(folder)(torch.tensor([[30]])).logits[0, -1].softmax(0)[70] > 0.99
    with trainer_for(folder, rollout={"engine": engine}) as trainer:
        metrics, groups = trainer.step(1)
    assert max(each.tokens.max() for group in groups for each in group.completions) < 64
    assert metrics["logprob_gap"] < 1e-5
