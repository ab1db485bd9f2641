"""What every engine must do."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from engine_requests import generate, siblings
from servers import engine_settings, leave_out
from tiny import (
    ALONE,
    CHARACTERS,
    END,
    column,
    group_of,
    load_plain,
    make_tokenizer,
    plain_logprobs,
    save_model,
    trainer_for,
)
from tiny_families import save_family

from surefoot import RunError
from surefoot.parallel.world import World
from surefoot.sampling.grammar import vocabulary_of
from surefoot.sampling.vllm.teacher import ServedTeacher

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


def plain(trainer, folder, ids, temperature=1.0):
    """Log-probs over the tokenizer's ids at each place, with the trainer's present weights."""
    model = load_plain(folder)
    model.load_state_dict(trainer.policy.backbone.lm.state_dict())
    return (model(torch.tensor([list(ids)])).logits[0, :, :64] / temperature).log_softmax(1).detach().numpy()


def sampled(trainer, requests):
    return generate(trainer.rollouts.engine, trainer.policy, requests)


def test_ids_log_probs_stops_and_seeds_with_each_requests_own_parameters(trainer, folder):
    requests = [
        *siblings(range(30, 31), 8, max_tokens=20, temperature=1.5),
        *siblings(range(30, 42), 3, max_tokens=9, temperature=1.2),
        *siblings(range(30, 37), 1, max_tokens=1),
    ]
    results = sampled(trainer, requests)
    for (prompt, params), each in zip(requests, results, strict=True):
        expected = plain(trainer, folder, [*prompt, *each.tokens[:-1]], params.temperature)[len(prompt) - 1 :]
        np.testing.assert_allclose(each.logprobs, expected[range(len(expected)), each.tokens], atol=1e-3)
        ends = np.isin(each.tokens, [2, END])
        assert not ends[:-1].any() and each.finish_reason == ("stop_token" if ends[-1] else "length")
        assert ends[-1] or len(each.tokens) == params.max_tokens
    assert {each.finish_reason for each in results} == {"stop_token", "length"}
    (again,) = sampled(trainer, requests[10:11])
    assert again.tokens.tolist() == results[10].tokens.tolist() != results[9].tokens.tolist()


@pytest.mark.parametrize("trainer", ["native", "transformers"], indirect=True)
def test_a_grammar_is_kept_and_log_probs_are_over_what_it_allows(trainer, folder):
    """vLLM cannot read this tokenizer for a grammar, so test_frameworks.py has its test."""
    tokenizer = trainer.inputs.tokenizer
    grammar = vocabulary_of(tokenizer).compiled(f'start: "x" /[c-e]/ /[0-3]/ <[{END}]>')
    allowed = [tokenizer.convert_tokens_to_ids(list(choices)) for choices in ("x", "cde", "0123")] + [[END]]
    requests = siblings(range(30, 36), 6, max_tokens=9, temperature=1.5, grammar=grammar)
    *results, free = sampled(trainer, requests + siblings(range(30, 36), 1, max_tokens=4))
    for each in results:
        logprobs = plain(trainer, folder, [*range(30, 36), *each.tokens[:-1]], 1.5)[5:]
        expected = [
            row[token] - np.logaddexp.reduce(row[ids])
            for row, token, ids in zip(logprobs, each.tokens, allowed, strict=True)
        ]
        assert all(token in ids for token, ids in zip(each.tokens, allowed, strict=True))
        np.testing.assert_allclose(each.logprobs, expected, atol=1e-3)
    assert len({tuple(each.tokens) for each in results}) > 1 and free.tokens[0] not in allowed[0]


@pytest.mark.parametrize("trainer", ["stand-in", "vllm"], indirect=True)
def test_a_server_as_a_teacher(trainer, folder):
    sampled(trainer, siblings(range(30, 40), 1, max_tokens=1))  # Its prefix cache now holds the prompt.
    teacher = ServedTeacher(trainer.rollouts.engine.clients[0].url, ALONE, 60)
    assert teacher.first_other_token(make_tokenizer()) is None
    assert teacher.first_other_token(make_tokenizer(characters=CHARACTERS.replace("de", "ed"))) == (11, "d")
    (group,) = teacher.add_column([group_of(range(30, 40), [41, 9, END], [2])], "teacher")
    model = load_plain(folder)
    model.load_state_dict(trainer.policy.backbone.lm.state_dict())
    for each, expected in zip(group.trajectories, plain_logprobs(model, [group]), strict=True):
        np.testing.assert_allclose(each.columns["teacher"], expected.detach(), atol=1e-3)


@pytest.mark.parametrize(("count", "top_k", "top_p"), [(1000, 0, 1.0), (200, 0, 0.6), (200, 8, 0.9)])
def test_frequencies_are_the_softmaxs(trainer, folder, count, top_k, top_p):
    prompt = [30, 31, 32]
    drawn = sampled(trainer, siblings(prompt, count, max_tokens=1, top_k=top_k, top_p=top_p))
    expected = np.exp(plain(trainer, folder, prompt)[-1])
    order = np.argsort(-expected)
    expected[order[top_k or 64 :]] = 0
    likelier = (np.cumsum(expected[order]) - expected[order]) / expected.sum()
    expected[order[likelier >= top_p + 1e-6]] = 0
    expected /= expected.sum()
    tokens = np.array([each.tokens[0] for each in drawn])
    assert (abs(np.bincount(tokens, minlength=64) - count * expected) < 5 * np.sqrt(count * expected) + 1).all()
    np.testing.assert_allclose([each.logprobs[0] for each in drawn], np.log(expected[tokens]), atol=1e-3)


def test_greedy(trainer, folder):
    got, _ = sampled(trainer, [*siblings([30, 31], 1, max_tokens=10, temperature=0), *siblings([30], 1, max_tokens=9)])
    assert got.tokens.tolist() == plain(trainer, folder, [30, 31, *got.tokens[:-1]])[1:].argmax(1).tolist()


def test_a_stop_string_ends_a_completion_with_the_token_that_completes_it(trainer):
    decode = trainer.inputs.tokenizer.decode
    requests = siblings([30], 6, max_tokens=20, temperature=2.0)
    whole = sampled(trainer, requests)
    longest = max(whole, key=lambda each: len(each.tokens))
    stop = (decode(longest.tokens[3:6]), "never written")
    cut = sampled(trainer, [(prompt, replace(params, stop=stop)) for prompt, params in requests])
    for before, after in zip(whole, cut, strict=True):
        ends = [end for end in range(len(before.tokens)) if stop[0] in decode(before.tokens[:end])]
        assert after.tokens.tolist() == before.tokens[: min(ends, default=None)].tolist()
        assert after.finish_reason == ("stop_string" if ends else before.finish_reason)
    assert "stop_string" in [each.finish_reason for each in cut]


@pytest.mark.parametrize("engine", ENGINES)
def test_the_trainer_normalises_over_the_tokens_that_the_engine_kept(folder, engine, tmp_path):
    changes = {"rollout.top_p": 0.9, "rollout.top_k": 30, "output": tmp_path}
    with engine_settings(engine, folder) as settings, trainer_for(folder, **settings, **changes) as trainer:
        lines = [trainer.step(step)[0] for step in (1, 2)]
    assert all(line["updates"] == 1 and line["logprob_gap"] < 1e-5 for line in lines)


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


@pytest.mark.parametrize("engine", ["stand-in", "vllm"])
@pytest.mark.parametrize("rank", [0, 2])
def test_a_server_with_a_key_and_more_banned_ids_than_a_request_can_name(engine, rank, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "stand-in-key")
    sizes = {"vocab_size": 64 + 1088, "hidden_size": 64, "head_dim": 64, "num_attention_heads": 2}
    folder = save_model(tmp_path / "model", intermediate_size=64, **sizes)
    changes = {"lora.rank": rank, "output": tmp_path / "run"}
    with engine_settings(engine, folder) as settings, trainer_for(folder, rows=2, **settings, **changes) as trainer:
        lines = [trainer.step(step)[0] for step in (1, 2)]
        drawn = sampled(trainer, siblings([30], 8, max_tokens=8))
    assert max(each.tokens.max() for each in drawn) < 64 and max(line["logprob_gap"] for line in lines) < 1e-3


def save_for_vllm(folder, family):
    """vLLM's kernels need wider layers than the other tests have."""
    sizes = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 2, "intermediate_size": 64}
    if family == "qwen3_moe":
        sizes["moe_intermediate_size"] = 32
    return save_family(folder, family, **sizes)


@pytest.mark.parametrize(
    ("family", "left_out"),
    [("gpt_oss", "1.self_attn.sinks"), ("qwen3_moe", "1.mlp.experts.2.up_proj"), ("qwen2", "0.self_attn.k_proj.bias")],
)
def test_vllm_gets_every_weight_and_misses_none_unseen(family, left_out, tmp_path, monkeypatch):
    folder = save_for_vllm(tmp_path / "model", family)
    changes = {"output": tmp_path / "run", "rows": 3, "rollout.carry": 8}
    with engine_settings("vllm", folder) as settings, trainer_for(folder, **settings, **changes) as trainer:
        lines = [trainer.step(step)[0] for step in range(1, 9)][1:]
        assert all(line["updates"] and line["logprob_gap"] < 2e-4 for line in lines), lines
        leave_out(left_out, monkeypatch)
        with pytest.raises(RunError, match="left 1 weights"):
            trainer.step(9)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="vLLM has its kernels for this only on a GPU")
def test_vllm_follows_an_adapter_on_fused_experts(tmp_path):
    folder = save_for_vllm(tmp_path / "model", "qwen3_moe")
    changes = {"lora": {"rank": 2, "targets": ["q_proj", "experts"]}, "optim.lr": 0.05, "output": tmp_path / "run"}
    changes |= {"loss.kl": 1e-9, "precision": "bf16", "rows": 3}
    gpu = World(torch.device("cuda", 0))
    with engine_settings("vllm", folder) as given, trainer_for(folder, "grpo", gpu, **given, **changes) as trainer:
        lines = [trainer.step(step)[0] for step in (1, 2, 3)]
    assert max(line["logprob_gap"] for line in lines) < 0.06 and lines[2]["kl"] > 0.2


def test_vllm_takes_the_models_changed_config(tmp_path):
    folder = save_for_vllm(tmp_path / "model", "llama")
    changes = {"model_config.rope_scaling": {"rope_type": "yarn", "factor": 4}, "output": tmp_path / "run", "rows": 2}
    with engine_settings("vllm", folder) as settings, trainer_for(folder, **settings, **changes) as trainer:
        assert trainer.step(1)[0]["logprob_gap"] < 2e-4
