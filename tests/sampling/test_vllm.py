"""The vLLM client's errors, retries and restarts, against a stand-in."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from servers import leave_out, stand_in
from tiny import settings_for, tokens_of, trainer_for

import surefoot
from surefoot import InputError, RunError
from surefoot.config import load_config
from surefoot.launch.failures import FailureReport, WorkersLost, diagnose
from surefoot.models.spec import ModelSpec, resolve_model
from surefoot.sampling.base import SamplingParams, run_to_completion
from surefoot.sampling.vllm import client, engine, gpu_transfer, server, weights


@pytest.fixture(autouse=True)
def impatient(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for module in (engine, server):
        monkeypatch.setattr(module, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(client, "RESET_WAITS", (0, 0, 0))


def as_python(folder, script):
    (folder / "python").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "python").chmod(0o755)
    return {"rollout.engine": "vllm", "vllm.python": folder / "python"}


def test_failed_requests_are_sent_again_and_a_given_server_is_left_running(llama):
    results = []
    for statuses in ([], [500, "hang up", "headers only", 429, 503]):
        with stand_in(llama) as (given, settings):
            given.faults["statuses"] = statuses
            with trainer_for(llama, rows=2, **settings) as trainer:
                results.append(tokens_of(trainer.step(1)[1]))
            assert not statuses and trainer.rollouts.engine.clients[0].is_healthy()
            assert given.routes.index("/reset_prefix_cache") < given.routes.index("/inference/v1/generate")
    assert results[0] == results[1] and not list(Path().glob("runs/*/.surefoot-*"))


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ({"statuses": [400]}, "with status 400"),
        ({"statuses": [500] * 99}, "failed 5 times"),
        ({"unknown weight": True}, "cannot load the weights"),
        ({"blocks held by": "a transfer"}, "cannot clear its prefix cache"),
        ({"statuses": [401]}, "Set VLLM_API_KEY"),
    ],
)
def test_a_request_that_cannot_succeed_stops_the_run(llama, faults, message):
    with stand_in(llama) as (given, settings), pytest.raises(RunError, match=message):
        given.faults |= faults
        surefoot.train(**settings_for(llama, rows=1, **settings))


def test_a_prefix_cache_that_a_request_holds_is_still_cleared(llama):
    with stand_in(llama) as (given, settings), trainer_for(llama, rows=1, **settings) as trainer:
        given.faults["blocks held by"] = "a request"
        assert max(trainer.step(step)[0]["logprob_gap"] for step in (1, 2)) < 1e-5
    assert given.routes.count("/reset_prefix_cache?reset_running_requests=true") == 2


def test_vllm_is_told_of_lora_on_fused_experts(models, tmp_path):
    model = models("qwen3_moe")
    lora = {"rank": 2, "targets": ["q_proj", "experts"]}
    with pytest.raises(InputError, match="On a CPU, vLLM has no LoRA on experts"):
        surefoot.train(**settings_for(model, lora=lora, **as_python(tmp_path, "echo 'Error: started'")))
    config = load_config({"precision": "bf16", "lora": lora})
    command = server.server_command(config, resolve_model(model), 9, 0.5, True, on_cpu=False, adapts_experts=True)
    assert "--enable-mixed-moe-lora-format" in command
    with stand_in(model) as (given, settings), trainer_for(model, rows=1, lora=lora, **settings) as trainer:
        assert max(trainer.step(step)[0]["logprob_gap"] for step in (1, 2)) < 1e-5
    assert given.last_adapter["is_3d_lora_weight"] is True


def test_a_weight_that_does_not_arrive_is_caught_before_it_is_sampled_from(llama, monkeypatch):
    with stand_in(llama) as (given, settings), trainer_for(llama, rows=1, **settings) as trainer:
        leave_out("layers.1.mlp.up_proj", monkeypatch)
        with pytest.raises(RunError, match=r"left 1 weights .* such as model\.layers\.1\.mlp\.up_proj"):
            trainer.step(1)
    assert "/inference/v1/generate" not in given.routes


def test_the_groups_are_spread_evenly_over_the_servers(llama, monkeypatch):
    with stand_in(llama) as (first, settings), stand_in(llama) as (second, _):
        settings["vllm.urls"] = [first.url, second.url]
        with trainer_for(llama, rows=4, **settings) as trainer, trainer.rollouts.engine.serving(trainer.policy):
            vllm = trainer.rollouts.engine
            with monkeypatch.context() as patch:
                for rank in range(4):  # As four workers with a group each.
                    patch.setattr(vllm, "world", SimpleNamespace(rank=rank))
                    run_to_completion(vllm.generate(np.array([30]), SamplingParams(0, 1, group=rank)))
    assert [each.routes.count("/inference/v1/generate") for each in (first, second)] == [2, 2]


def through_gpus(vllm, monkeypatch):
    """Makes an engine on a CPU take a GPU's way, with each tensor as its own handle."""
    monkeypatch.setattr(weights, "PART_BYTES", 10_000)
    monkeypatch.setattr(gpu_transfer, "reduce_tensor", lambda tensor: (None, tensor))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="gpu"))
    vllm.uses_files = False
    vllm.sleeps = True
    vllm.own_gpus = [torch.device("cpu")]


def test_on_a_gpu_the_weights_take_no_file_and_sleep_drops_them(llama, monkeypatch):
    with stand_in(llama) as (given, settings), trainer_for(llama, rows=2, **settings) as trainer:
        through_gpus(trainer.rollouts.engine, monkeypatch)
        assert max(trainer.step(step)[0]["logprob_gap"] for step in (1, 2)) < 1e-5
        assert not list(trainer.rollouts.engine.folder.iterdir())
    assert given.routes.count("/update_weights") > 4 and given.routes.count("/sleep?level=2") == 2
    assert given.routes.index("/wake_up") < given.routes.index("/start_weight_update")


def test_sleep_keeps_the_base_under_an_adapter(llama):
    with stand_in(llama) as (given, settings), trainer_for(llama, rows=1, lora={"rank": 2}, **settings) as trainer:
        trainer.rollouts.engine.sleeps = True
        trainer.step(1)
    assert "/sleep?level=1" in given.routes


def test_on_a_gpu_a_dead_server_restarts_the_workers(llama, tmp_path, monkeypatch):
    settings = as_python(tmp_path, f'shift 3; exec {sys.executable} {Path(__file__).with_name("stand_in.py")} "$@"')
    with trainer_for(llama, rows=1, **settings) as trainer, pytest.raises(RunError, match="vLLM died") as caught:
        through_gpus(trainer.rollouts.engine, monkeypatch)
        trainer.rollouts.engine.clients[0].call("/fault", {"die": True})
        trainer.step(1)
    assert isinstance(diagnose({0: FailureReport.of(caught.value)}, {}, [], 60), WorkersLost)


def test_vllm_serve_starts_in_a_build_with_another_name_and_no_api_server_module(llama, tmp_path):
    cli = tmp_path / "vllm" / "entrypoints" / "cli"
    cli.mkdir(parents=True)
    (tmp_path / "vllm" / "__init__.py").write_text("__version__ = '9.9'")
    (cli / "main.py").write_text(
        "import importlib.metadata, sys\n"
        "def main(): sys.exit(f'Error: {importlib.metadata.version(\"vllm\")} {sys.argv[1]} {sys.argv[2]}')\n"
    )
    settings = as_python(tmp_path, f'PYTHONPATH=$PYTHONPATH:{tmp_path} exec {sys.executable} "$@"')
    with pytest.raises(RunError, match=f"Error: 9.9 serve {llama}"):
        surefoot.train(**settings_for(llama, rows=1, **settings))


def test_the_server_loads_the_commit_that_the_run_has_pinned():
    config = load_config({"precision": "bf16", "revisions": "owner/model@abc"})
    spec = ModelSpec("model", "owner/model", None, None, is_classifier=False)
    command = server.server_command(config, spec, 100, 0.5, sleeps=False, on_cpu=True)
    assert command[4:6] == ["serve", "owner/model"] and "--revision=abc" in command


def test_a_stale_head_is_caught_before_it_is_sampled_from(models):
    with (
        stand_in(models("qwen3")) as (given, settings),
        trainer_for(models("qwen3"), rows=1, **settings, optim={"lr": 1e-6}) as trainer,
    ):
        given.faults["stale head"] = True
        trainer.step(1)
        given.routes.clear()
        with pytest.raises(RunError, match=r"the head in the vLLM server .* is not the trainer's"):
            trainer.step(2)
    assert "/inference/v1/generate" not in given.routes


def test_a_server_that_dies_is_started_again_with_the_newest_weights(llama, tmp_path, caplog, monkeypatch):
    settings = as_python(tmp_path, f'shift 3; exec {sys.executable} {Path(__file__).with_name("stand_in.py")} "$@"')
    with trainer_for(llama, rows=2, parallel={"restarts": 1, "timeout": 120}, **settings) as trainer:
        trainer.step(1)
        (supervisor,) = trainer.rollouts.engine.supervisors
        assert supervisor.process.address.is_socket() and supervisor.process.address.parent.stat().st_mode & 0o77 == 0
        assert not psutil.Process(supervisor.process.process.pid).net_connections("inet")
        supervisor.client.call("/fault", {"die": True})
        assert trainer.step(2)[0]["logprob_gap"] < 1e-5 and "vLLM died, and is started again" in caplog.text
        second = supervisor.process.process.pid
        monkeypatch.setattr(server, "UNHEALTHY_SECONDS", 0.5)
        supervisor.client.call("/fault", {"engine dead": True})  # Its process stays.
        with pytest.raises(RunError, match="no restart is left"):
            trainer.step(3)
    assert not psutil.pid_exists(second) and not trainer.rollouts.engine.folder.exists()


@pytest.mark.parametrize(
    ("script", "error", "message"),
    [
        ("echo \"ModuleNotFoundError: No module named 'vllm'\"", InputError, "needs vLLM"),
        (
            "echo 'ValueError: No available memory'; echo bye",
            RunError,
            "did not start: ValueError: No available memory",
        ),
    ],
)
def test_a_server_that_cannot_start_is_explained(llama, tmp_path, script, error, message):
    with pytest.raises(error, match=message):
        surefoot.train(**settings_for(llama, **as_python(tmp_path, script)))


def test_which_gpus_each_server_gets():
    visible = list("abcdef")
    assert engine.gpu_sets(visible, [0, 1, 2, 3], 0, 2) == [["a", "b"], ["c", "d"]]
    assert engine.gpu_sets(visible, [0, 3], 2, 4) == [["b", "c", "e", "f"]]
    with pytest.raises(InputError, match="does not divide the 3 GPUs"):
        engine.gpu_sets(visible, [0, 1, 2], 1, 2)


@pytest.mark.parametrize("setting", [{"rollout.temperature": 3}, {"eval.temperature": 0.001}])
def test_a_temperature_that_vllm_would_refuse_or_change_is_refused_first(setting):
    with pytest.raises(InputError, match=r"temperatures from 0\.01 to 2"):
        load_config({"rollout.engine": "vllm"} | setting)
