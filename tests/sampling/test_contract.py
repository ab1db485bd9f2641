"""What every engine must do."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from servers import engine_settings
from tiny import END, column, group_of, load_plain, save_model, trainer_for

from surefoot.ops.draw import derive_seed
from surefoot.sampling.base import GenerationRequest

ENGINES = ["native", "transformers", "stand-in", "vllm"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its head is tied, has likely rows past the tokenizer's end, and comes with settings that would bend a draw."""

    def edit(model):
        model.lm_head.weight[64:] *= 2
        model.lm_head.weight[END] *= 2

    sizes = {"vocab_size": 72, "hidden_size": 64, "head_dim": 64, "num_attention_heads": 2, "intermediate_size": 64}
    folder = save_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True, edit=edit, **sizes)
    settings = {"do_sample": True, "top_k": 1, "repetition_penalty": 5.0, "suppress_tokens": [30]}
    Path(folder, "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module", params=ENGINES)
def trainer(request, folder, tmp_path_factory):
    changes = {"output": tmp_path_factory.mktemp("run"), "rollout.max_tokens": 20}
    with engine_settings(request.param, folder) as settings, trainer_for(folder, **settings, **changes) as trainer:
        yield trainer


def generate(trainer, requests, temperature=1.0, greedy=False):
    found, sampler = {}, trainer.rollouts.engine
    with sampler.serving(replace(trainer.policy, temperature=temperature)) as model:
        sampler.generate(model, requests, lambda *given: found.update({given[:2]: given[2]}), greedy)
    return [[found[at, own] for own in range(len(request.seeds))] for at, request in enumerate(requests)]


def plain(trainer, folder, ids, temperature=1.0):
    """Log-probs over the tokenizer's ids at each place, with the trainer's present weights."""
    model = load_plain(folder)
    model.load_state_dict(trainer.policy.backbone.lm.state_dict())
    return (model(torch.tensor([list(ids)])).logits[0, :, :64] / temperature).log_softmax(1).detach().numpy()


def test_ids_log_probs_stops_and_keys(trainer, folder):
    sizes = [(1, 8, 20), (12, 3, 9), (7, 1, 1)]
    requests = [
        GenerationRequest(np.arange(30, 30 + n), [derive_seed(n, at) for at in range(count)], limit)
        for n, count, limit in sizes
    ]
    results = generate(trainer, requests, 1.5)
    for request, own in zip(requests, results, strict=True):
        for each in own:
            expected = plain(trainer, folder, [*request.prompt, *each.tokens[:-1]], 1.5)[len(request.prompt) - 1 :]
            np.testing.assert_allclose(each.columns["sampler"], expected[range(len(expected)), each.tokens], atol=1e-3)
            ends = np.isin(each.tokens, [2, END])
            assert not ends[:-1].any() and each.stop == ("end" if ends[-1] else "length")
            assert ends[-1] or len(each.tokens) == request.max_tokens
    assert {each.stop for own in results for each in own} == {"end", "length"}
    ((again,),) = generate(trainer, [requests[1]._replace(seeds=requests[1].seeds[2:])], 1.5)
    assert again.tokens.tolist() == results[1][2].tokens.tolist() != results[1][1].tokens.tolist()


def test_frequencies_are_the_softmaxs(trainer, folder):
    prompt, count = np.array([30, 31, 32]), 1000
    (drawn,) = generate(trainer, [GenerationRequest(prompt, [derive_seed(n) for n in range(count)], 1)])
    expected, shares = (
        np.exp(plain(trainer, folder, prompt)[-1]),
        np.bincount([c.tokens[0] for c in drawn], minlength=64),
    )
    assert (abs(shares - count * expected) < 5 * np.sqrt(count * expected) + 1).all()


def test_greedy(trainer, folder):
    ((got,),) = generate(trainer, [GenerationRequest(np.array([30, 31]), [0], 10)], greedy=True)
    assert got.tokens.tolist() == plain(trainer, folder, [30, 31, *got.tokens[:-1]])[1:].argmax(1).tolist()


def test_it_follows_each_update(trainer):
    group = [group_of([30], [31, 32, 33])]
    before = column(trainer, group)[0, 0]
    assert max(trainer.step(step)[0]["logprob_gap"] for step in (1, 2, 3)) < 2e-4
    assert abs(column(trainer, group)[0, 0] - before).max() > 0.02


@pytest.mark.parametrize("engine", ENGINES)
def test_it_follows_an_adapter(folder, engine, tmp_path):
    # On a GPU, vLLM has LoRA only in half precision.
    changes = {"lora.rank": 2, "optim.lr": 0.05, "loss.kl": 1e-9, "precision": "bf16", "output": tmp_path}
    with engine_settings(engine, folder) as settings, trainer_for(folder, **settings, **changes) as trainer:
        lines = [trainer.step(step)[0] for step in (1, 2, 3)]
    assert max(line["logprob_gap"] for line in lines) < 0.04 and lines[2]["kl"] > 0.2
