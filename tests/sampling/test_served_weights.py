"""The weights that stay on a GPU for the whole run, in the layouts that decoding reads. A CPU is told to keep them."""

from dataclasses import replace

import pytest
import torch
from engine_requests import RULES, assert_same_samples, generate, policy_of, siblings
from recorded_graphs import Recorder
from tiny import save_model

from surefoot import device
from surefoot.models.patches.vision import DecoderInput
from surefoot.sampling.native.engine import NativeEngine
from surefoot.sampling.native.scheduler import Limits
from surefoot.sampling.native.weights import ServedWeights
from surefoot.sampling.transformers_engine import TransformersEngine


@pytest.fixture(autouse=True)
def resident(monkeypatch, plain_cpu):
    monkeypatch.setitem(device.TUNING, "cpu", replace(device.TUNING["cpu"], static_sampler_memory=True))


def move_weights(policy):
    for weight in policy.trained_weights().values():
        weight.data.add_(0.1 * torch.randn_like(weight))


def served(policy):
    weights = ServedWeights(policy.backbone, policy.adapter)
    weights.load({})
    return replace(policy, backbone=weights.backbone)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("qwen2", {}),
        ("qwen3", {"targets": ["q_proj", "v_proj", "up_proj", "embed_tokens"]}),
        ("gpt2", {}),
        ("qwen3", {"targets": ["all-linear", "lm_head"], "modules_to_save": ["k_proj", "norm"]}),
    ],
    ids=["whole groups, with biases", "parts of groups", "layers that are left alone", "the head and whole modules"],
)
def test_merged_lora_gives_the_plain_samples_as_the_adapter_moves(tmp_path, family, lora):
    policy = policy_of(save_model(tmp_path, family), lora={"rank": 2} | lora)
    requests = siblings([30, 31, 32], 3, max_tokens=5)
    engine = NativeEngine(RULES, Limits(200, 8, 64))
    for _ in range(2):
        move_weights(policy)
        expected = generate(TransformersEngine(RULES), policy, requests)
        assert_same_samples(generate(engine, policy, requests), expected)


def test_merged_lora_takes_twelve_products_a_layer_and_no_copy_of_the_base(tmp_path):
    policy = policy_of(save_model(tmp_path, num_hidden_layers=1), precision="bf16", lora={"rank": 2})
    model = served(policy)
    row = DecoderInput(torch.arange(3), torch.arange(3))
    calls = []
    with torch.no_grad(), Recorder(calls):
        model.run(lambda: model.backbone.forward_packed(row, lambda layer, query, *others: query))
    products = [arguments[-1] for operator, arguments, *_ in calls if operator.__name__.startswith(("mm", "addmm"))]
    assert len(products) == 12

    def memory_of(tensors):
        return {tensor.untyped_storage().data_ptr() for tensor in tensors}

    frozen = [weight for name, weight in policy.backbone.weights.items() if "base_layer" in name]
    assert len(memory_of(frozen)) == 4 and memory_of(frozen) <= memory_of(products)


def test_a_tied_head_is_rounded_once_for_each_update(tmp_path):
    policy = policy_of(save_model(tmp_path, "qwen3"), precision="bf16")
    weights = ServedWeights(policy.backbone, policy.adapter)
    head = weights.backbone.lm.get_output_embeddings()
    address = head.weight.data_ptr()
    for _ in range(2):
        move_weights(policy)
        weights.load({})
        table = policy.backbone.lm.get_input_embeddings().weight
        torch.testing.assert_close(weights.backbone.lm.get_input_embeddings().weight, table, rtol=0, atol=0)
        torch.testing.assert_close(head.weight, table.bfloat16(), rtol=0, atol=0)
        assert head.weight.data_ptr() == address
