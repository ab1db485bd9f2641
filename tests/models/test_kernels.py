"""Which modules are fused, and the probe of the GPU's kernels, here on whatever device there is."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers
from tiny import assert_same_tensors, load_plain, save_model, take_step, trainer_for
from torch.overrides import TorchFunctionMode

from surefoot.learner.term_runner import TermRunner
from surefoot.models.patches.fuse import FusedOps, fuse
from surefoot.models.patches.vision import DecoderInput
from surefoot.models.probing import kernels as probe_kernels
from surefoot.models.probing.probe import choose_kernels, probe_input
from surefoot.ops import attention, flex
from surefoot.ops.attention import TreeAttention
from surefoot.ops.rotary import rotary

READS = ("item", "tolist", "__bool__", "__float__", "__int__", "nonzero", "cpu", "numpy")


@pytest.mark.parametrize(
    ("family", "changes", "is_replaced"),
    [
        ("qwen3", {}, True),
        ("phi3", {}, True),
        ("phi3", {"partial_rotary_factor": 0.5}, False),
        ("glm", {"partial_rotary_factor": 1.0}, False),  # It pairs neighbours.
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1}, False),  # Its angles are for half a head.
    ],
)
def test_only_a_plain_rotary_encoding_is_replaced_and_only_in_that_model(tmp_path, family, changes, is_replaced):
    calls = []

    def counted(*arguments):
        calls.append(arguments)
        return rotary(*arguments)

    plain = load_plain(save_model(tmp_path, family, **changes))
    fused = copy.deepcopy(plain)
    ops = FusedOps()
    fuse(fused, ops)
    shell = copy.deepcopy(fused)
    for weight in fused.parameters():
        weight.data.zero_()  # The copy must not reach back to these.
    ops.rotary = counted
    tokens = torch.arange(14).view(2, 7)
    expected = plain(tokens).logits
    assert not calls
    torch.testing.assert_close(shell(tokens).logits, expected)
    assert len(calls) == 2 * is_replaced


def test_sinks_reach_tree_attention(tmp_path):
    def edit(model):
        for layer in model.model.layers:
            layer.self_attn.sinks.normal_(1.0)

    folder = save_model(tmp_path, "gpt_oss", edit=edit, num_local_experts=2, num_experts_per_tok=1, sliding_window=4)
    with trainer_for(folder, "sft") as trainer:
        backbone = trainer.policy.backbone
    given = probe_input(backbone)
    states = backbone.forward_packed(DecoderInput(given.tokens, given.positions), TreeAttention(given.layout)).states
    plain = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for sequence in given.sequences:
        torch.testing.assert_close(states[sequence], plain(given.tokens[None, sequence]).last_hidden_state[0])


def test_a_step_with_compiled_kernels_equals_the_plain_step(models, graphs, plain_cpu):
    graphs.inductor = False
    results = []
    for uses_kernels in (False, True):
        with trainer_for(models("qwen3"), "sft", batch={"recompute": True}) as trainer:
            backbone = trainer.policy.backbone
            if uses_kernels:
                backbone.capabilities = choose_kernels(backbone, backbone.capabilities)
            compiled_by_probe = graphs.count
            results.append(take_step(trainer)[2])
    assert backbone.capabilities.compiled == {"rms_norm", "rotary", "swiglu", "head"}
    assert 0 < compiled_by_probe == graphs.count
    assert_same_tensors(*results, 1e-5)


@pytest.mark.parametrize(
    ("family", "algorithm", "changes"),
    [
        ("qwen3", "grpo", {"entropy.weight": 0.1, "batch.recompute": True}),
        ("windowed", "dpo", {}),
        ("gpt_oss", "sft", {}),
        ("qwen3_next", "grpo", {"lora.rank": 2}),
    ],
)
def test_a_step_with_the_cpus_kernels_equals_the_plain_step(models, family, algorithm, changes, request):
    results = []
    for uses_kernels in (True, False):
        with trainer_for(models(family), algorithm, **changes) as trainer:
            assert trainer.policy.backbone.capabilities.cpu_kernels == uses_kernels
            results.append(take_step(trainer))
        request.getfixturevalue("plain_cpu")
    assert results[0][0]["loss"] == pytest.approx(results[1][0]["loss"], abs=1e-5)
    assert_same_tensors(results[0][2], results[1][2], 1e-5)


def test_a_cpu_kernel_that_is_wrong_is_left_with_a_warning(llama, monkeypatch, caplog):
    monkeypatch.setattr(probe_kernels, "_CPU_VERDICTS", {})
    monkeypatch.setattr("surefoot.ops.cpu.rowwise._swiglu_backward", lambda grad, gate, up: (grad, grad))
    with trainer_for(llama, "sft") as trainer:
        assert not trainer.policy.backbone.capabilities.cpu_kernels
        assert trainer.policy.backbone.fused_ops == FusedOps()
    assert "CPU kernels is not used" in caplog.text


def test_nothing_is_read_back_between_the_passes_of_an_update(models, monkeypatch, plain_cpu):
    events = []

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            name = getattr(function, "__name__", "")
            is_masked = name == "__getitem__" and getattr(args[1], "dtype", None) == torch.bool
            is_blocking_upload = name in ("tensor", "as_tensor") and "device" in (kwargs or {})
            if is_masked or is_blocking_upload or name in READS:
                events.append("read")
            if name == "backward":
                events.append("backward")
            return function(*args, **kwargs or {})

    with trainer_for(models("qwen3"), batch={"tokens": 64}, loss={"kl": 0.1}) as trainer:
        groups = trainer.source.next_step(1).groups
        run = TermRunner.run
        monkeypatch.setattr(attention, "is_gpu", lambda _: True)
        monkeypatch.setattr(TermRunner, "run", lambda runner: within(Reads(), run, runner))
        trainer.train_on(groups, 1)
    passes = events.count("backward")
    assert passes > 2 and events == ["backward"] * passes + ["read"] * passes


def test_a_gpus_sums_give_the_cpus_step(models, monkeypatch):
    results = []
    for as_on_a_gpu in (False, True):
        for module in ("surefoot.batch", "surefoot.learner.optimizer"):
            monkeypatch.setattr(f"{module}.is_gpu", lambda _, answer=as_on_a_gpu: answer)
        with trainer_for(models("qwen3"), "dpo") as trainer:
            results.append(take_step(trainer))
    (plain_metrics, _, plain_gradients), (metrics, _, gradients) = results
    assert metrics["grad_norm"] == pytest.approx(plain_metrics["grad_norm"], rel=1e-5)
    assert_same_tensors(plain_gradients, gradients, 1e-5)


def within(context, function, *arguments):
    with context:
        return function(*arguments)


def test_a_kernel_that_is_wrong_or_fails_is_left_with_a_warning(models, monkeypatch, caplog, plain_cpu):
    def fails(*_):
        raise RuntimeError("no C compiler")

    def wrong_gradient(gate, up):
        return torch.nn.functional.silu(gate) * (2 * up - up.detach())

    def without_window(query, key, value, mask, params):
        return TreeAttention(layouts[-1])(0, query, key, value, params._replace(window=None))

    layouts = []
    for name, form in {"rms_norm": fails, "swiglu": wrong_gradient, "rotary": rotary}.items():
        monkeypatch.setitem(probe_kernels.FUSED_OPS, name, replace(probe_kernels.FUSED_OPS[name], compiled=form))
    monkeypatch.setattr("surefoot.models.probing.probe.compiled_score_in_chunks", fails)
    monkeypatch.setattr(flex, "supports", lambda _: True)
    monkeypatch.setattr(flex, "tree_mask", lambda layout, *_: layouts.append(layout))
    monkeypatch.setattr(flex, "attend_with_flex", without_window)
    found = {}
    for family in ("windowed", "qwen3"):
        with trainer_for(models(family), "sft", precision="bf16") as trainer:
            backbone = trainer.policy.backbone
            found[family] = choose_kernels(backbone, backbone.capabilities)
    assert found["qwen3"].flex_attention and not found["windowed"].flex_attention
    assert found["qwen3"].compiled == {"rotary"} and backbone.fused_ops == FusedOps()
    assert "The compiled norm is not used, so steps are slower: RuntimeError: no C compiler" in caplog.text
    assert "The compiled SwiGLU is not used, so steps are slower: it differs" in caplog.text
