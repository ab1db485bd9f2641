"""The engine as it runs on a GPU: kernels, several steps at a time, buckets and replay. A CPU has stand-ins."""

import gc
from dataclasses import replace

import pytest
import recorded_graphs
import torch
from engine_requests import RULES, assert_same_samples, generate, policy_of, siblings
from tiny import save_model

from surefoot import device
from surefoot.ops.paged import tables
from surefoot.parallel.world import World
from surefoot.sampling import sampler
from surefoot.sampling.native import cuda_graphs, probe, step_buffers
from surefoot.sampling.native.cuda_graphs import CudaGraphRunner, bucket_for
from surefoot.sampling.native.engine import NativeEngine
from surefoot.sampling.native.probe import probe_gpu
from surefoot.sampling.native.scheduler import Limits
from surefoot.sampling.transformers_engine import TransformersEngine

pytest.importorskip("triton")
ON_GPU = torch.cuda.is_available()
WORLD = World(torch.device("cuda", 0) if ON_GPU else torch.device("cpu"))
FAILS_A_CAPTURE = pytest.mark.skipif(ON_GPU, reason="a failed capture may spoil the device for the other tests")


@pytest.fixture(autouse=True)
def streams(monkeypatch, plain_cpu):
    if ON_GPU:
        yield None
        return
    tuning = replace(device.TUNING["cpu"], static_sampler_memory=True, sampler_partial_sorts=())
    monkeypatch.setitem(device.TUNING, "cpu", tuning)
    monkeypatch.setattr(tables, "MAX_SPLITS", 1)  # The interpreter pays for each idle program.
    yield recorded_graphs.install(monkeypatch)
    device.sampling_stream.cache_clear()


@pytest.fixture
def policy(tmp_path):
    return with_gpu_forms(policy_of(save_model(tmp_path, num_hidden_layers=1), WORLD))


def with_gpu_forms(policy):
    policy.backbone.capabilities = replace(policy.backbone.capabilities, paged_kernels=True, cuda_graphs=True)
    return policy


def test_graphs_are_captured_once_and_follow_new_weights_and_a_cache_that_has_moved(policy, streams, monkeypatch):
    requests = [*siblings([30] * 33, 2, max_tokens=7, top_p=0.9), *siblings([31], 1, max_tokens=3)]
    rules = replace(RULES, token_ids=frozenset())
    engine = NativeEngine(rules, Limits(200, 8, 64, decode_steps=4))
    captures, capture = [], CudaGraphRunner._capture
    monkeypatch.setattr(CudaGraphRunner, "_capture", lambda *given: captures.append(1) or capture(*given))
    results, addresses, squatters = [], [], []
    for _ in range(2):
        results.append(generate(engine, policy, requests))
        assert_same_samples(results[-1], generate(TransformersEngine(rules), policy, requests))
        assert not engine.runner.cache.layers
        addresses.append(engine.runner.cache.addresses.tolist())
        squatters += [torch.full((201, 1, 8), torch.nan, device=WORLD.device) for _ in range(9)]
        for weight in policy.trained_weights().values():
            weight.data.mul_(1.2)
    assert addresses[0] != addresses[1] and results[0][0].logprobs[1] != results[1][0].logprobs[1]
    assert len(captures) == len(engine.runner.graphs.graphs)
    assert {size for size, *_ in engine.runner.graphs.graphs} == {2, 4}
    assert ON_GPU or len(streams) == 1


def test_drafts_replay_from_the_graph_of_their_size(policy):
    requests = siblings([30, 31, 30, 31], 1, max_tokens=14, temperature=0)
    engine = NativeEngine(replace(RULES, token_ids=frozenset()), Limits(200, 8, 64, decode_steps=4), speculate=3)
    expected = generate(TransformersEngine(engine.stop_rules), policy, requests)
    assert_same_samples(generate(engine, policy, requests), expected)
    assert engine.stats.accepted and len(engine.runner.graphs.graphs) > 1


def test_a_pass_that_outgrows_the_buffers_runs_without_a_graph_and_stops_at_the_last_position(tmp_path, monkeypatch):
    monkeypatch.setattr(step_buffers, "table_sizes", lambda tokens, _: [1, 1, 1, tokens + 1, 1])
    policy = with_gpu_forms(
        policy_of(save_model(tmp_path, "gpt2", num_hidden_layers=1, max_position_embeddings=40), WORLD)
    )
    requests = [*siblings([30] * 38, 1, max_tokens=2), *siblings([31], 1, max_tokens=5)]
    engine = NativeEngine(RULES, Limits(200, 8, 64, decode_steps=4))
    assert_same_samples(generate(engine, policy, requests), generate(TransformersEngine(RULES), policy, requests))
    assert not engine.runner.graphs.graphs


def test_more_steps_move_nothing_more_between_host_and_device(policy):
    engine = NativeEngine(replace(RULES, token_ids=frozenset()), Limits(200, 8, 64, decode_steps=8))
    calls = []
    for max_tokens in (2, 2, 6):  # The first captures the graph.
        with recorded_graphs.Transfers() as transfers:
            generate(engine, policy, siblings([30], 1, max_tokens=max_tokens))
        calls.append(transfers.calls)
    assert calls[1] == calls[2] and "tolist" in calls[1]


def test_the_probe_turns_on_what_agrees_and_warns_of_what_does_not(tmp_path, caplog, monkeypatch):
    model = save_model(tmp_path, num_hidden_layers=1, head_dim=16)  # FlexAttention's probe warns of smaller heads.
    policy = policy_of(model, WORLD, precision="bf16", lora={"rank": 2})
    probe_gpu(policy)
    assert policy.backbone.capabilities.paged_kernels and policy.backbone.capabilities.cuda_graphs
    assert policy.backbone.capabilities.compiled_draw
    assert "is not used" not in caplog.text
    draw = sampler.compiled_draw
    monkeypatch.setattr(sampler, "compiled_draw", lambda logits, *others: draw(logits * 1.01, *others))
    call = tables.TritonPagedAttention.__call__
    monkeypatch.setattr(tables.TritonPagedAttention, "__call__", lambda *given: call(*given) * 1.1)
    policy = policy_of(save_model(tmp_path, num_hidden_layers=1), WORLD)
    probe_gpu(policy)
    assert not policy.backbone.capabilities.paged_kernels and not policy.backbone.capabilities.cuda_graphs
    assert "Triton's paged attention is not used" in caplog.text
    assert not policy.backbone.capabilities.compiled_draw and "The compiled draw is not used" in caplog.text


def wait_inside_the_step(policy):
    policy.backbone.lm.get_input_embeddings().register_forward_hook(lambda _, __, output: output * output.any().item())


@FAILS_A_CAPTURE
def test_a_synchronisation_inside_the_step_is_caught_by_the_probe(policy, caplog):
    wait_inside_the_step(policy)
    policy.backbone.capabilities = replace(policy.backbone.capabilities, cuda_graphs=False)
    assert not probe._graphs_are_usable(policy)
    (warning,) = caplog.messages
    assert "CUDA graph is not used" in warning and "waits for the device" in warning


@FAILS_A_CAPTURE
def test_a_capture_that_fails_in_a_run_warns_once_and_changes_no_sample(policy, caplog):
    wait_inside_the_step(policy)
    requests = [*siblings([30], 1, max_tokens=4), *siblings([31], 1, max_tokens=2)]  # Two sizes of graph.
    engine = NativeEngine(replace(RULES, token_ids=frozenset()), Limits(200, 8, 64))
    expected = generate(TransformersEngine(engine.stop_rules), policy, requests)
    assert_same_samples(generate(engine, policy, requests), expected)
    (warning,) = caplog.messages
    assert "No more CUDA graphs" in warning and "waits for the device" in warning


@FAILS_A_CAPTURE
def test_a_capture_begins_with_no_idle_blocks_and_is_tried_again_after_out_of_memory(monkeypatch):
    events = []
    monkeypatch.setattr(cuda_graphs, "empty_cache", lambda: events.append("empty"))

    def step():
        events.append("step")
        if len(events) == 3:
            raise torch.OutOfMemoryError

    runner = CudaGraphRunner(WORLD.device)
    with pytest.raises(torch.OutOfMemoryError):
        runner.run("key", step)
    runner.run("key", step)
    assert events == ["step", "empty", "step"] * 2 and "key" in runner.graphs


def test_nothing_is_collected_during_a_capture():
    collects = []
    CudaGraphRunner(WORLD.device).run("key", lambda: collects.append(gc.isenabled()))
    assert collects[:2] == [True, False] and gc.isenabled()  # The first run warms up.


def test_buckets_are_few_and_waste_little():
    assert len({bucket_for(tokens) for tokens in range(1, 1025)}) == 26
    assert all(tokens <= bucket_for(tokens) < 1.25 * tokens for tokens in range(32, 1025))
