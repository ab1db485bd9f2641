"""The sampler's packed weights, its 8 bits and its recorded passes on a CPU."""

import json
import logging
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from engine_requests import RULES, assert_same_samples, generate, policy_of, siblings
from tiny import save_model

import surefoot
from surefoot.errors import InputError
from surefoot.ops import fp8_linear
from surefoot.ops.cpu import linear
from surefoot.sampling.native import cpu_graphs, packed_layers
from surefoot.sampling.native.engine import NativeEngine
from surefoot.sampling.native.probe import probe_engine
from surefoot.sampling.native.scheduler import Limits
from surefoot.sampling.native.weights import ServedWeights
from surefoot.sampling.transformers_engine import TransformersEngine

ENDLESS = replace(RULES, token_ids=frozenset())
LIMITS = Limits(900, 64, 64)


def move_weights(policy):
    for weight in policy.trained_weights().values():
        weight.data.add_(0.1 * torch.randn_like(weight))


def plain_samples(policy, requests):
    return generate(TransformersEngine(ENDLESS), policy, requests)


@pytest.fixture
def replays(monkeypatch):
    sizes = []
    replay = cpu_graphs._Graph.replay
    monkeypatch.setattr(
        cpu_graphs._Graph, "replay", lambda *given: sizes.append(len(given[1].inputs)) or replay(*given)
    )
    return sizes


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("llama", {}),
        ("gemma2", {}),
        ("gpt2", {"rank": 2}),
        ("qwen2", {"rank": 2}),
        ("qwen3", {"rank": 2, "targets": ["q_proj", "up_proj", "lm_head"], "modules_to_save": ["k_proj", "norm"]}),
    ],
)
def test_recorded_passes_give_the_plain_samples_as_the_weights_move(tmp_path, family, lora, replays):
    policy = policy_of(save_model(tmp_path, family), lora=lora)
    requests = [*siblings([30, 31, 32], 2, max_tokens=9), *siblings([33], 1, max_tokens=18)]
    engine = NativeEngine(ENDLESS, LIMITS)
    for _ in range(2):
        move_weights(policy)
        replays.clear()
        assert_same_samples(generate(engine, policy, requests), plain_samples(policy, requests))
        assert set(replays) == {1, 4}


@pytest.mark.parametrize("hidden", [True, False], ids=["unseen", "seen"])
def test_a_decoder_whose_python_reads_values_is_not_replayed(llama, hidden, replays, caplog):
    policy = policy_of(llama)

    def steer(module, inputs, output):
        total = inputs[0].numpy().sum() if hidden else inputs[0].sum().item()
        return output * (1 + float(total) / 50)

    policy.backbone.lm.get_input_embeddings().register_forward_hook(steer)
    requests = siblings([30, 31], 1, max_tokens=12)
    engine = NativeEngine(ENDLESS, LIMITS)
    got = generate(engine, policy, requests)
    assert len(replays) == hidden
    assert ("recorded pass differs" in caplog.text) == hidden
    engine.runner.cpu_graphs = None
    assert_same_samples(got, generate(engine, policy, requests))


def test_the_samples_are_the_same_on_any_number_of_threads(llama, monkeypatch):
    policy = policy_of(llama)
    requests = [*siblings([30] * 40, 12, max_tokens=9), *siblings([33], 1, max_tokens=18)]
    monkeypatch.setattr("surefoot.ops.cpu.launch.LEAST_WORK", 1)
    results = []
    for threads in (1, 2, 7):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        samples = generate(NativeEngine(ENDLESS, LIMITS), policy, requests)
        results.append([(each.tokens.tolist(), each.logprobs.tolist()) for each in samples])
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("in_8_bits", [False, True])
def test_packed_lora_layers_in_bf16_give_the_trainers_outputs(tmp_path, in_8_bits):
    lora = {"rank": 3, "targets": ["q_proj", "down_proj"]}
    policy = policy_of(save_model(tmp_path, "qwen2"), precision="bf16", lora=lora)
    move_weights(policy)
    served = ServedWeights(policy.backbone, policy.adapter)
    served.load({}, in_8_bits)
    for name in ("self_attn.q_proj", "self_attn.k_proj", "mlp.down_proj"):
        packed, plain = (each.lm.get_submodule(f"model.layers.0.{name}") for each in (served.backbone, policy.backbone))
        inputs = torch.randn(1, 5, plain.in_features).bfloat16()
        expected = policy.run(partial(plain, inputs)).float()
        assert (packed(inputs) - expected).norm() < (0.02 if in_8_bits else 0.005) * expected.norm()


def test_a_small_lora_update_is_rounded_as_in_the_trainer(llama):
    policy = policy_of(llama, precision="bf16", lora={"rank": 2})
    torch.manual_seed(0)
    plain = policy.backbone.lm.model.layers[0].mlp.down_proj
    plain.lora_B[policy.adapter].weight.data.normal_(0, 0.01 * plain.base_layer.weight.float().std().item())
    served = ServedWeights(policy.backbone, policy.adapter)
    served.load({})
    inputs = torch.randn(1, 50, plain.in_features).bfloat16()
    expected = policy.run(partial(plain, inputs))
    assert (expected != plain.base_layer(inputs)).float().mean() > 0.1
    assert (served.backbone.lm.model.layers[0].mlp.down_proj(inputs) == expected).float().mean() > 0.97


def test_a_cpu_with_a_matrix_unit_gets_onednn(monkeypatch):
    if not surefoot.device.has_bf16(torch.device("cpu")):
        pytest.skip("oneDNN has no bf16 on this processor")
    weight, inputs = torch.randn(2, 64, 64).bfloat16()
    monkeypatch.setattr(packed_layers, "has_matrix_unit", lambda: True)
    product = packed_layers.packed_product(weight, weight[0], torch.bfloat16, in_8_bits=False)
    assert not isinstance(product, linear.PackedLinear)
    torch.testing.assert_close(product(inputs), torch.nn.functional.linear(inputs, weight, weight[0]))


def test_a_kernel_that_is_wrong_is_left_out(llama, monkeypatch, caplog):
    policy = policy_of(llama)
    call = linear.PackedLinear.__call__
    monkeypatch.setattr(linear.PackedLinear, "__call__", lambda *given: 1.1 * call(*given))
    with caplog.at_level(logging.WARNING):
        probe_engine(policy)
    assert "CPU kernels is not used" in caplog.text
    requests = siblings([30, 31], 2, max_tokens=6)
    assert_same_samples(generate(NativeEngine(ENDLESS, LIMITS), policy, requests), plain_samples(policy, requests))
    with pytest.raises(InputError, match="precision=int8 fail"):
        probe_engine(replace(policy, sampled_in="int8"))


@pytest.mark.parametrize("lora", [{}, {"rank": 2}])
def test_int8_is_close_and_is_the_same_in_any_batch(llama, lora):
    policy = policy_of(llama, lora=lora)
    move_weights(policy)
    rounded = replace(policy, sampled_in="int8")
    requests = siblings([30, 31, 32], 40, max_tokens=1)
    engine = NativeEngine(ENDLESS, LIMITS)
    got = generate(engine, rounded, requests)
    assert engine.scheduler.limits.cache_slots > 2 * LIMITS.cache_slots
    exact = generate(engine, policy, requests)
    assert_same_samples(exact, plain_samples(policy, requests))
    gaps = [abs(a.logprobs[0] - b.logprobs[0]) for a, b in zip(got, exact, strict=True) if a.tokens[0] == b.tokens[0]]
    assert len(gaps) > 35 and 1e-4 < np.mean(gaps) < 0.05
    assert_same_samples(generate(engine, rounded, requests[:3]), got[:3])


def test_int8_does_not_follow_an_update_that_the_trainer_rounds_away(llama):
    policy = replace(policy_of(llama, precision="bf16"), sampled_in="int8")
    matrices = [weight for name, weight in policy.trained_weights().items() if "_proj" in name]
    results = []
    for change in (0, 2**-10):
        for weight in matrices:
            weight.data = weight.data.bfloat16().float() * (1 + change * torch.rand_like(weight))
        samples = generate(NativeEngine(ENDLESS, LIMITS), policy, siblings([30, 31, 32], 4, max_tokens=6))
        results.append([each.logprobs.tolist() for each in samples])
    assert results[0] == results[1]


def test_fp8_linear_follows_new_weights_at_the_same_address(graphs):
    if graphs.device.type == "cuda" and not surefoot.device.has_fp8(graphs.device):
        pytest.skip("this GPU has no FP8")
    inputs, first, second = torch.randn(3, 32, 64, device=graphs.device).bfloat16()
    inputs[3] *= 1000
    product = fp8_linear.Fp8Linear(first, first[:, 0])
    address = product.weight.data_ptr()
    product.load(second, second[:, 0])
    expected = torch.nn.functional.linear(inputs.float(), second.float(), second[:, 0].float())
    errors = (product(inputs[None])[0] - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.min() > 0.01 and errors.max() < 0.07
    assert product.weight.data_ptr() == address


def run(llama, folder, **settings):
    rows = [{"prompt": "c" * count + "d"} for count in range(12)]
    common = {"rewards": "toy_rewards:scrambled", "steps": 2, "precision": "fp32", "eval.holdout": 4}
    surefoot.train(model=llama, data=rows, output=folder, **common, **{"rollout.max_tokens": 8} | settings)
    return [list(map(json.loads, (folder / name).open())) for name in ("metrics.jsonl", "eval.jsonl")]


def test_int8_trains_with_importance_weights_and_evaluates_without_rounding(llama, tmp_path, monkeypatch):
    precisions = []
    update = NativeEngine.update_weights
    monkeypatch.setattr(
        NativeEngine, "update_weights", lambda *given: precisions.append(given[1].sampled_in) or update(*given)
    )
    metrics, _ = run(llama, tmp_path / "auto", **{"rollout.precision": "int8"})
    assert precisions == [None, "int8", "int8", None]
    assert all(1e-4 < step["logprob_gap"] < 0.05 for step in metrics)
    unweighted, _ = run(llama, tmp_path / "none", **{"rollout.precision": "int8", "loss.importance": "none"})
    weighted, _ = run(llama, tmp_path / "token", **{"rollout.precision": "int8", "loss.importance": "token"})
    assert unweighted[0]["grad_norm"] != metrics[0]["grad_norm"] == weighted[0]["grad_norm"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rollout.precision": "fp8"}, "fp8 is for a GPU"),
        ({"rollout.precision": "int8", "rollout.engine": "transformers"}, "only the native sampler"),
    ],
)
def test_eight_bits_are_refused_where_there_are_none(llama, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        run(llama, tmp_path, device="cpu", **settings)
