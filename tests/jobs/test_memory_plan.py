"""How a GPU of 84 GB is divided for a model of Qwen2.5-7B's shape."""

from dataclasses import replace

import pytest
from tiny import ALONE, settings_for

from surefoot import device
from surefoot.config import load_config, read_settings
from surefoot.config.parse import merge
from surefoot.jobs.checks.quick import quick_checks
from surefoot.jobs.setup import prepare
from surefoot.memory import ModelSizes, Workload, advice, plan_memory

WEIGHTS = 7_615_616_512
SEVEN_B = ModelSizes(WEIGHTS, 0, 28, 3584, 152_064, 512, 90_112, unrounded=545_201_664)
GPU = 84e9
WORKLOAD = Workload("cuda", GPU, workers=1, tokens=10**6, longest=5120, prompt=1024, sampled_rows=512)
SEQUENCE_BYTES = 5120 * 28 * 2 * 512 * 2
"""Tokens, layers, keys and values, their width, and bf16."""


def config_for(**changes):
    settings = {"model": "7b", "precision": "bf16", "parallel.shard": "none", "lora.rank": 16, "rewards": "exact"}
    return load_config(merge(merge({"rollout.max_tokens": 4096}, settings), changes))


def plan_for(workload=WORKLOAD, free=GPU, **changes):
    return plan_memory(config_for(**changes), SEVEN_B, workload, free)


def sampler_bytes(plan, engine):
    if engine == "vllm":
        return plan.vllm_share * GPU
    return plan.cache_bytes


@pytest.mark.parametrize("engine", ["native", "vllm"])
@pytest.mark.parametrize("recompute", [False, True])
def test_no_byte_is_promised_twice(engine, recompute):
    settings = {"rollout.engine": engine, "batch.recompute": recompute}
    short = replace(WORKLOAD, longest=2048)
    in_turn = plan_for(short, **settings)
    at_once = plan_for(short, **settings, rollout={"lag": 1})
    base = 2 * WEIGHTS
    assert 0.7 * GPU < base + sampler_bytes(in_turn, engine) < 0.9 * GPU
    update = at_once.peak["activations"] + at_once.peak.get("head", 0)  # With recomputation, the peak is later.
    assert 0.7 * GPU < base + update + sampler_bytes(at_once, engine) < 0.9 * GPU
    assert 2048 <= at_once.token_budget < in_turn.token_budget
    assert sum(in_turn.peak.values()) <= 0.9 * GPU + 1
    assert sum(at_once.peak.values()) <= 0.9 * GPU + 1


def test_a_setting_wins_and_the_trainer_gets_the_rest():
    settings = {"rollout.lag": 1, "batch.recompute": True}
    small = plan_for(**settings, rollout={"cache_gb": 2})
    large = plan_for(**settings, rollout={"cache_gb": 40})
    assert (small.cache_bytes, large.cache_bytes) == (2 * 2**30, 40 * 2**30)
    assert small.token_budget > large.token_budget
    small = plan_for(**settings, rollout={"engine": "vllm"}, vllm={"memory": 0.3})
    large = plan_for(**settings, rollout={"engine": "vllm"}, vllm={"memory": 0.55})
    assert (small.vllm_share, large.vllm_share) == (0.3, 0.55)
    assert small.token_budget > large.token_budget
    assert plan_for(batch={"tokens": 6000}).token_budget == 6000


def test_vllm_on_its_own_gpus_takes_nothing_from_the_trainer():
    plan = plan_for(rollout={"engine": "vllm", "lag": 1}, vllm={"gpus_per_worker": 1})
    assert plan.vllm_share == 0.9
    assert not any("vLLM" in use for use in plan.peak)


def test_the_cache_holds_one_sequence_at_least_and_all_at_most():
    assert plan_for(free=10e9).cache_bytes == SEQUENCE_BYTES
    assert plan_for(replace(WORKLOAD, sampled_rows=16)).cache_bytes == 16 * SEQUENCE_BYTES


def test_an_evaluation_gives_the_optimizers_room_to_the_cache():
    assert plan_for(lora={"rank": 0}).cache_bytes == SEQUENCE_BYTES
    assert plan_for(replace(WORKLOAD, trains=False), lora={"rank": 0}).cache_bytes > 50e9


def test_a_cpu_keeps_its_defaults():
    plan = plan_for(replace(WORKLOAD, device="cpu", longest=100))
    assert (plan.token_budget, plan.cache_bytes, plan.vllm_share) == (1280, 2**30, 0.4)


def test_a_gpus_token_budget_follows_its_free_memory():
    workload = replace(WORKLOAD, workers=8, longest=1024)
    settings = {"algorithm": "sft", "rewards": [], "lora.rank": 0, "parallel.shard": "full"}
    plans = [plan_for(workload, free, **settings) for free in (10e9, 60e9, 80e9)]
    assert 1024 == plans[0].token_budget < plans[1].token_budget < plans[2].token_budget
    assert 0.8 * 80e9 < sum(plans[2].peak.values()) < 0.9 * 80e9


def test_whole_gradients_are_kept_where_they_fit():
    workload = replace(WORKLOAD, workers=8)
    settings = {"algorithm": "sft", "rewards": [], "lora.rank": 0, "parallel.shard": "full", "batch.recompute": True}
    roomy = plan_for(workload, **settings)
    assert not roomy.sync_every_pass
    assert roomy.peak["unsharded gradients"] == pytest.approx(1.1 * 4 * WEIGHTS)
    assert plan_for(workload, 50e9, **settings).sync_every_pass


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"rollout.engine": "vllm", "vllm.memory": 0.9}, "vllm.memory=null"),
        ({"rollout.cache_gb": 70}, "rollout.cache_gb=null"),
        ({"rollout.engine": "vllm", "rollout.lag": 1}, "batch.recompute=true"),
    ],
)
def test_a_run_that_cannot_fit_is_given_settings_that_do(changes, remedy):
    workload = replace(WORKLOAD, longest=8192, prompt=4096)
    assert sum(plan_for(workload, **changes).peak.values()) > GPU
    words = advice(config_for(**changes), SEVEN_B, workload).partition(" GB with ")[2].split()
    assert remedy in words
    assert sum(plan_for(workload, **merge(merge({}, changes), read_settings(words))).peak.values()) <= GPU


def test_a_run_is_warned_before_it_loads(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "total_memory", lambda _: 10**8)
    with prepare(load_config(settings_for(llama, "sft")), ALONE) as setup:
        (finding,) = [each for each in quick_checks(setup, tmp_path) if each.name == "memory"]
    assert finding.verdict == "warning"
    assert finding.text.endswith("Use more or larger devices, since no setting mends that.")
