"""`make test-gpu`: what only a GPU can show. It needs no network."""

from dataclasses import replace

import pytest
import torch
from engine_requests import RULES, assert_same_samples, generate, policy_of, siblings
from tiny import ALONE, assert_same_tensors, save_model, settings_for, take_step, tokens_of, trainer_for
from tiny_vlm import rows_with_images

import surefoot
from surefoot.device import empty_cache
from surefoot.learner.term_runner import TermRunner
from surefoot.parallel.world import World
from surefoot.sampling.native import scheduler
from surefoot.sampling.native.engine import NativeEngine
from surefoot.sampling.native.scheduler import Limits

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.usefixtures("plain_cpu"),
]
GPU = World(torch.device("cuda", 0))
ROOMY = Limits(cache_slots=4096, rows=64, prefill_tokens=256, decode_steps=16)
REQUESTS = [
    *siblings([30, 31] * 20, 4, max_tokens=40),
    *siblings([30, 31] * 18 + [32], 3, max_tokens=33, top_p=0.8, top_k=9),
    *siblings([33, 34, 33, 34], 2, max_tokens=60, temperature=0),
]


@pytest.mark.parametrize("algorithm", ["sft", "reward", "dpo", "ppo", "grpo"])
@pytest.mark.parametrize("family", ["qwen3", "qwen2_5_vl"])
def test_a_gpu_gives_the_cpus_step(models, family, algorithm):
    results = []
    for world in (ALONE, GPU):
        with trainer_for(
            models(family),
            algorithm,
            world,
            data=rows_with_images(algorithm)[family == "qwen3" :: 1 + (family == "qwen3")],
        ) as trainer:
            _, groups, gradients = take_step(trainer)
        results.append((tokens_of(groups), {name: each.cpu() for name, each in gradients.items()}))
    assert results[0][0] == results[1][0]
    assert_same_tensors(results[0][1], results[1][1], 1e-3)


def test_a_whole_run_with_a_lag_resumes(tmp_path):
    settings = settings_for(save_model(tmp_path / "model"), device="cuda", precision="bf16", rollout={"lag": 1})
    for steps in (2, 3):
        run = surefoot.train(**settings, steps=steps, output=tmp_path / "run")
    assert [line["updates"] for line in run.metrics] == [1, 1, 1]


def test_a_real_shape_takes_every_gpu_form():
    import shapes

    with shapes.trainer_for("0.6b", {"batch.prompts": 4, "rollout.max_tokens": 80}) as trainer:
        metrics, _ = trainer.step(1)
        capabilities = trainer.learner.models["policy"].backbone.capabilities
    assert capabilities.compiled == {"rms_norm", "rotary", "swiglu", "head"}
    assert capabilities.flex_attention and capabilities.paged_kernels and capabilities.cuda_graphs
    assert metrics["updates"] == 1 and metrics["logprob_gap"] < 0.05


def test_a_step_in_bf16_repeats_bit_for_bit():
    import shapes

    results = []
    for _ in range(2):
        with shapes.trainer_for("tiny", {"batch.prompts": 4, "rollout.max_tokens": 80}) as trainer:
            _, groups, gradients = take_step(trainer)
        results.append((tokens_of(groups), gradients))
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1], rtol=0, atol=0)


def test_no_training_pass_waits_for_the_device(monkeypatch):
    import shapes

    forward_backward = TermRunner._forward_backward
    passes = []

    def watched(runner):
        torch.cuda.set_sync_debug_mode("error")
        try:
            forward_backward(runner)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        passes.append(runner.backward_passes)

    with shapes.trainer_for("tiny", {"batch": {"prompts": 4, "tokens": 600}, "rollout.max_tokens": 40}) as trainer:
        trainer.step(1)  # Compiling may wait.
        monkeypatch.setattr(TermRunner, "_forward_backward", watched)
        trainer.step(2)
    assert sum(passes) > 2


def test_the_engines_kernels_are_compiled_and_not_interpreted():
    import triton

    from surefoot.ops.paged import kernels

    assert type(kernels.segment_kernel) is triton.JITFunction


@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3", {}), ("qwen3", {"lora.rank": 2, "rollout.top_p": 0.9}), ("windowed", {})],
    ids=["all weights", "LoRA and top-p", "windows and caps"],
)
def test_the_engine_gives_the_trainers_log_probs_as_the_weights_move(models, family, changes):
    with trainer_for(models(family), "grpo", GPU, **changes | {"optim.lr": 0.01}) as trainer:
        lines = [trainer.step(step)[0] for step in (1, 2, 3)]
        assert trainer.rollouts.engine.runner.graphs.graphs
    assert all(line["updates"] == 1 and line["logprob_gap"] < 1e-5 for line in lines), lines


def sample_with(policy, limits=ROOMY, speculate=0, kernels=True, graphs=True):
    """(the engine, its samples). No token ends a completion."""
    policy.backbone.capabilities = replace(policy.backbone.capabilities, paged_kernels=kernels, cuda_graphs=graphs)
    engine = NativeEngine(replace(RULES, token_ids=frozenset()), limits, speculate)
    return engine, generate(engine, policy, REQUESTS)


@pytest.mark.parametrize("family", ["qwen3", "windowed"])
def test_the_engine_gives_the_same_samples_in_every_form(models, family, monkeypatch):
    _, expected = sample_with(policy_of(models(family)), replace(ROOMY, decode_steps=1), kernels=False, graphs=False)
    policy = policy_of(models(family), GPU)

    engine, got = sample_with(policy, graphs=False)
    assert_same_samples(got, expected)
    assert engine.runner.graphs is None

    engine, got = sample_with(policy)
    assert_same_samples(got, expected)
    assert engine.runner.graphs.graphs

    engine, got = sample_with(policy, speculate=4)
    assert_same_samples(got, expected)
    assert engine.stats.accepted

    monkeypatch.setattr(scheduler, "HEADROOM", 2)
    engine, got = sample_with(policy, Limits(cache_slots=200, rows=64, prefill_tokens=16, decode_steps=4))
    assert_same_samples(got, expected)
    assert engine.scheduler.preemptions


def test_the_engine_gives_its_cache_back_in_sleep_and_wakes_to_the_same_samples(models):
    policy = policy_of(models("qwen3"), GPU)
    cache_slots = 2**23
    empty_cache()
    before = torch.cuda.memory_reserved()
    engine, expected = sample_with(policy, replace(ROOMY, cache_slots=cache_slots))
    graphs = dict(engine.runner.graphs.graphs)
    addresses = engine.runner.cache.addresses.tolist()
    asleep = torch.cuda.memory_reserved()
    # These take the place of the old cache: keys and values of 2 layers, with 2 heads of size 8.
    squatters = [torch.full((cache_slots + 1, 2, 8), torch.nan, device=GPU.device) for _ in range(4)]
    assert_same_samples(generate(engine, policy, REQUESTS), expected)
    assert engine.runner.graphs.graphs == graphs and engine.runner.cache.addresses.tolist() != addresses
    assert all(squatter.isnan().all() for squatter in squatters)
    assert asleep - before < squatters[0].nbytes
