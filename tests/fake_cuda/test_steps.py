"""Whole steps take the GPU's path, and the memory plan holds against their traces. All cases share one process."""

import os
from functools import partial

import pytest
import torch

from fake_cuda.cases import CLUSTERS, LORA, RECOMPUTE, SAMPLING, TINY, TOP_P, UPDATES, Lengths
from fake_cuda.process import obstacle, run_preloaded

if obstacle():
    pytest.skip(obstacle(), allow_module_level=True)

from fake_cuda import mistakes
from fake_cuda.cluster import trace_rank
from fake_cuda.steps import run_step, trace_sampling, trace_update

STEPS = {
    "grpo": {"algorithm": "grpo", "runs_probes": True},
    "ppo": {"algorithm": "ppo", "rollout.speculate": 3} | LORA | RECOMPUTE | TOP_P,
    "fp8": {"algorithm": "grpo", "rollout.precision": "fp8", "runs_probes": True} | LORA,
}
MISTAKES = {
    mistakes.add_a_host_tensor: "on the same device",
    mistakes.index_a_host_tensor: "argument 0 is on cpu",
    mistakes.read_inside_a_graph: "cannot exchange data with the host",
    mistakes.leave_the_engines_tables_on_the_host: "argument . is on cpu",
}
if os.environ.get("SUREFOOT_TEST_ALL"):
    STEPS["dpo"] = {"algorithm": "dpo"}
    STEPS["sft"] = {"algorithm": "sft", "optim.name": "adafactor", "optim.ema": 0.9}
    TRACED_UPDATES = dict.fromkeys(UPDATES)
    TRACED_SAMPLING = dict.fromkeys(SAMPLING)
    TRACED_CLUSTERS = dict.fromkeys(CLUSTERS)
else:
    # By their number of layers, or None for all. A trace's time goes by layers, and not by their size.
    TRACED_UPDATES = {"7B GRPO, full, shared prefix": 4, "7B SFT, LoRA": 3}
    TRACED_SAMPLING = {"4B sampling, full, tied head, 1,024 rows": 1}
    TRACED_CLUSTERS = {"30B with experts on 32, `parallel.experts=8`": 3}
HYBRID = TINY | {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_experts": 4,
    "num_experts_per_tok": 2,
}


def call_for(trace, case, layers):
    shape, *sizes, settings = case
    if layers:
        shape = shape | {"num_hidden_layers": layers}
    return partial(trace, shape, *sizes, **settings)


@pytest.fixture(scope="module")
def result_of():
    calls = {mistake.__name__: mistake for mistake in MISTAKES}
    for name, settings in STEPS.items():
        calls[name] = partial(run_step, TINY, Lengths(reply=20), **settings)
    for name, layers in TRACED_UPDATES.items():
        calls[name] = call_for(trace_update, UPDATES[name], layers)
    for name, layers in TRACED_SAMPLING.items():
        calls[name] = call_for(trace_sampling, SAMPLING[name], layers)
    for name, layers in TRACED_CLUSTERS.items():
        calls[name] = call_for(trace_rank, CLUSTERS[name], layers)
    calls["hybrid"] = partial(run_step, HYBRID, Lengths(reply=3), **{"rollout.samples": 2})
    calls["experts"] = partial(run_step, HYBRID | {"model_type": "qwen3_moe", "layer_types": None}, Lengths(reply=4))
    results = run_preloaded(calls)

    def result_of(name):
        if isinstance(results[name], Exception):
            raise results[name]
        return results[name]

    return result_of


@pytest.mark.parametrize("algorithm", STEPS)
def test_a_whole_step_stays_on_the_gpu(result_of, algorithm):
    step = result_of(algorithm)
    assert step.metrics["updates"] == 1
    assert step.capabilities.flex_attention
    assert step.capabilities.compiled == {"rms_norm", "rotary", "swiglu", "head"}
    expected = {("policy", "cuda", torch.float32)}
    if algorithm == "ppo":
        expected.add(("critic", "cuda", torch.float32))
    assert step.gradients == expected


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_the_engine_prefills_and_then_decodes_from_graphs(result_of, algorithm):
    step = result_of(algorithm)
    assert step.capabilities.paged_kernels and step.capabilities.cuda_graphs and step.capabilities.compiled_draw
    assert step.metrics["tokens_prefilled"] > 0
    assert step.metrics["completion_tokens"] == 20 * step.metrics["sampled"]
    assert step.graph_replays > 0 and step.captured_every_graph


@pytest.mark.parametrize("mistake", MISTAKES)
def test_what_would_fail_on_a_gpu_fails_here(result_of, mistake):
    with pytest.raises(AssertionError, match=MISTAKES[mistake]):
        result_of(mistake.__name__)


@pytest.mark.parametrize("name", TRACED_UPDATES)
def test_an_updates_estimate_is_at_most_a_fifth_over_its_trace(result_of, name):
    assert 1 <= result_of(name).peak.ratio <= 1.2


@pytest.mark.parametrize("name", TRACED_SAMPLING)
def test_the_engine_keeps_to_its_share(result_of, name):
    sampling = result_of(name)
    assert 1 <= sampling.peak.ratio <= 1.2
    assert sampling.beside_cache.ratio >= 1
    assert sampling.asleep.ratio >= 1
    assert sampling.garbage == 0


@pytest.mark.parametrize("name", TRACED_CLUSTERS)
def test_check_foretells_a_workers_memory_and_traffic(result_of, name):
    assert 1 <= result_of(name).peak.ratio <= 1.2
    assert result_of(name).sent.ratio == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("name", "has_graphs"), [("hybrid", False), ("experts", True)])
def test_states_and_replayed_experts_stay_on_the_gpu(result_of, name, has_graphs):
    step = result_of(name)
    assert step.metrics["updates"] == 1 and "expert_disagreement" in step.metrics
    assert step.capabilities.paged_kernels and (step.graph_replays > 0) == has_graphs
