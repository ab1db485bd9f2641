"""Real processes that are killed, stopped and starved."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from processes import started
from tiny import assert_same_metrics, settings_for

import surefoot
from surefoot import InputError, RunError
from surefoot.launch.failures import FailureReport, WorkersLost, diagnose, with_restarts


def job(model, folder, **changes):
    settings = {"steps": 10, "rewards": "toy_rewards:scrambled_slowly", "checkpoint.every": 2, "optim.lr": 1e-4}
    return settings_for(model, output=str(folder / "run"), **settings | changes)


@pytest.fixture(scope="module")
def unbroken(llama, tmp_path_factory):
    return surefoot.train(**job(llama, tmp_path_factory.mktemp("unbroken"))).metrics


def test_a_dead_worker_and_a_hung_one_are_named_and_replaced(llama, tmp_path, unbroken):
    with started(job(llama, tmp_path, workers=2, parallel={"shard": "full", "timeout": 8}), tmp_path) as command:
        command.reach(3)
        listening = [c.laddr.ip for each in command.family() for c in each.net_connections() if c.status == "LISTEN"]
        assert listening and set(listening) <= {"127.0.0.1", "::1"}
        command.worker(1).kill()
        command.reach(7)
        command.worker(0).suspend()
        status, said = command.finish()
    assert status == 0 and "Worker 1 was killed by SIGKILL" in said and "Worker 0 hung" in said, said
    assert "Traceback" not in said
    assert_same_metrics(command.run.metrics, unbroken)


@pytest.mark.parametrize(("workers", "number"), [(1, signal.SIGINT), (2, signal.SIGTERM)])
def test_a_signal_saves_and_stops(llama, tmp_path, unbroken, workers, number):
    with started(job(llama, tmp_path, workers=workers, checkpoint={"every": 0}), tmp_path) as command:
        command.reach(1)
        command.process.send_signal(number)
        status, said = command.finish()
    done = len(command.run.metrics)
    assert status == 1 and said.count(f"Stopped on request after step {done}") == 1, said
    assert (command.run.path / "checkpoints" / f"step-{done:06d}").is_dir()
    assert_same_metrics(surefoot.train(**job(llama, tmp_path)).metrics, unbroken)


def test_wrong_input_is_said_once_and_never_retried(llama, tmp_path):
    with started(job(llama, tmp_path, workers=2, data="nowhere.jsonl"), tmp_path) as command:
        status, said = command.finish()
    assert status == 2 and len(said.splitlines()) == 1 and "nowhere.jsonl" in said


def test_out_of_memory_under_sharding_restarts_with_half_the_budget(llama, tmp_path, unbroken):
    (tmp_path / "greedy.py").write_text(
        "import os, torch\n"
        "def loss(ratio, advantages):\n"
        "    if os.environ['RANK'] == '1' and len(ratio) > 110:\n"
        "        raise torch.OutOfMemoryError('out of memory')\n"
        "    return -ratio * advantages\n"
    )
    changes = {"workers": 2, "parallel": {"shard": "full", "restarts": 0}, "batch.tokens": 220, "steps": 2}
    with started(job(llama, tmp_path, loss={"function": "greedy.py:loss"}, **changes), tmp_path) as command:
        status, said = command.finish()
    assert status == 0 and "Going on with batch.tokens=110" in said, said
    assert_same_metrics(command.run.metrics, unbroken[:2])


def test_under_torchrun(llama, tmp_path, unbroken):
    """As on two machines. The test holds the store, so that it listens on loopback alone."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-conf=is_host=0"]
    torchrun += [f"--rdzv-endpoint=127.0.0.1:{store.port}", "--local-addr=127.0.0.1"]
    with started(job(llama, tmp_path, steps=2), tmp_path, torchrun) as command:
        status, said = command.finish()
    assert status == 0 and said.count("on 2 cpu workers") == 1, said
    assert_same_metrics(command.run.metrics, unbroken[:2])


@pytest.mark.skipif(not os.environ.get("SUREFOOT_TEST_ALL"), reason="`make test-all` runs this")
def test_a_short_soak(tmp_path):
    script = Path(__file__).parents[1] / "soak.py"
    done = subprocess.run([sys.executable, script, tmp_path, "--kills", "8"], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("2 kills") == 4, done.stdout + done.stderr


def test_a_cut_link_under_torchrun_is_named(llama, monkeypatch):
    def cut(*_):
        raise RuntimeError("[../gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4711")

    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("surefoot.launch.worker.run_in_group", cut)
    with pytest.raises(surefoot.RunError, match=r"Worker 1 lost contact with the others .*closed by peer.*resumes"):
        surefoot.train(**settings_for(llama))


def test_the_cause_wins_over_its_symptoms():
    contact = FailureReport.of(RuntimeError("[gloo/transport/tcp/pair.cc] Connection closed by peer"))

    def cause(error):
        return diagnose({0: contact, 1: FailureReport.of(error), 2: FailureReport.of(error)}, {}, [], 1)

    assert repr(cause(InputError("wrong"))) == "InputError('wrong')"
    device = cause(RuntimeError("CUDA error: unknown error"))
    assert isinstance(device, WorkersLost) and "Worker 1" in str(device)
    assert isinstance(bug := cause(KeyError("oops")), RunError) and str(bug).count("oops") == 1


def test_restarts_are_bounded():
    tries = []

    def attempt():
        tries.append(1)
        raise WorkersLost("Worker 1 was lost")

    with pytest.raises(RunError, match=r"Worker 1 was lost\. No restart is left"):
        with_restarts(attempt, 2, lambda: False)
    assert len(tries) == 3
