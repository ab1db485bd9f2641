"""The two engines that run in the training process give the same samples."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny import END, favour, group_of, load_plain, plain_logprobs, save_model, trainer_for
from torch.utils._python_dispatch import TorchDispatchMode

from surefoot.device import TUNING
from surefoot.models.probe import is_usable
from surefoot.ops.draw import derive_seed
from surefoot.sampling import native
from surefoot.sampling.base import GenerationRequest
from surefoot.sampling.native import NativeEngine
from surefoot.sampling.transformers_engine import TransformersEngine

STOPS = frozenset({END, 20, 21, 22})
ENGINES = {
    "native": lambda: NativeEngine(STOPS, 100),
    "native with three rows": lambda: NativeEngine(STOPS, 4, max_rows=3),
    "native with no memory": lambda: NativeEngine(STOPS, 100, cache_bytes=1),
    "transformers": lambda: TransformersEngine(STOPS),
}
REQUESTS = [
    GenerationRequest(np.arange(30, 30 + length), [derive_seed(length, sibling) for sibling in range(siblings)], limit)
    for length, siblings, limit in [(1, 5, 20), (12, 3, 9), (7, 1, 1), (4, 4, 15)]
]


def policy_of(folder, **changes):
    with trainer_for(folder, "sft", **changes) as trainer:
        return trainer.policy


def generate(engine, model, requests=REQUESTS, greedy=False):
    found = {}
    ENGINES[engine]().generate(model, requests, lambda *given: found.update({given[:2]: given[2]}), greedy)
    return [[found[at, own] for own in range(len(request.seeds))] for at, request in enumerate(requests)]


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


def test_later_turns_feed_what_siblings_have_in_common_once(llama, monkeypatch):
    policy, fed = policy_of(llama), []
    requests = [
        GenerationRequest(np.array([9] * 5 + [own] * 70 + [turn]), [turn], 1)
        for own in (30, 31)
        for turn in (40, 41, 42)
    ]
    expected = generate("transformers", policy, requests)
    policy.backbone.lm.get_input_embeddings().register_forward_pre_hook(lambda _, given: fed.append(given[0].numel()))
    monkeypatch.setitem(ENGINES, "roomy", lambda: NativeEngine(STOPS, 1000))
    for (got,), (wanted,) in zip(generate("roomy", policy, requests), expected, strict=True):
        np.testing.assert_allclose(got.columns["sampler"], wanted.columns["sampler"], atol=1e-4)
    assert fed == [5 + 2 * (70 + 3)]


@pytest.mark.parametrize("engine", ["native", "native with three rows"])
def test_drawing_in_bursts_as_on_a_gpu_changes_nothing(models, engine, monkeypatch):
    policy, requests = policy_of(models("gpt2")), [*REQUESTS, GenerationRequest(np.full(250, 30), [1, 2], 6)]
    expected = generate(engine, policy, requests)
    monkeypatch.setitem(TUNING, "cpu", replace(TUNING["cpu"], decode_steps=7))
    for got, wanted in zip(generate(engine, policy, requests), expected, strict=True):
        assert [each.tokens.tolist() for each in got] == [each.tokens.tolist() for each in wanted]


def test_a_decoding_step_reads_nothing_back_from_the_device(llama, monkeypatch):
    class NoReading(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            assert not re.search("_local_scalar_dense|nonzero|lift_fresh|is_nonzero|equal", str(operation))
            return operation(*args, **kwargs or {})

    def repeat(_, step, times):
        with NoReading():
            steps.append(step())

    steps, policy = [], policy_of(llama)
    monkeypatch.setattr(native.CudaGraphRunner, "__call__", repeat)
    generate("native", policy)
    assert steps


def test_a_cuda_form_that_fails_its_probe_is_left_with_a_warning(llama, caplog):
    policy = policy_of(llama)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TUNING, "cpu", replace(TUNING["cpu"], decode_steps=32))
        patch.setattr(torch.cuda, "Stream", None)
        assert not is_usable("A graph", lambda: native.graphs_agree(policy))
    assert (
        "A graph is not used" in caplog.text
        and not policy.backbone.capabilities.cuda_graphs
        and generate("native", policy)
    )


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
    assert max(each.tokens.max() for group in groups for each in group.trajectories) < 64
    assert metrics["logprob_gap"] < 1e-5
