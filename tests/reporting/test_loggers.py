"""Each tracker, offline, read back with its own reader. Those whose extra is not installed are skipped."""

import json
import subprocess
import sys
from contextlib import nullcontext

import pytest
from tiny import rows_for, settings_for

import surefoot
from surefoot.reporting import loggers

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "SWANLAB_MODE": "offline",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


def read_tensorboard(folder, key):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(each.step, each.value) for each in EventAccumulator(str(folder / "tensorboard")).Reload().Scalars(key)]


def read_wandb(folder, key):
    points = []
    for part in sorted(folder.glob("wandb/offline-run-*")):
        command = [sys.executable, "-m", "wandb", "leet", "history", part, "--keys", key]
        points += [(row["step"], row[key]) for row in json.loads(subprocess.check_output(command))["rows"]]
    return points


def read_mlflow(folder, key):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{folder / 'mlflow.db'}")
    (run,) = client.search_runs([client.get_experiment_by_name("surefoot").experiment_id])
    assert run.data.params["optim/lr"] == "0.001" and run.info.status == "FINISHED"
    return [(each.step, each.value) for each in client.get_metric_history(run.info.run_id, key)]


def read_swanlab(folder, key):
    from swanlab.proto.swanlab.record.v1.record_pb2 import RunRecorder
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    points = []
    for file in folder.glob("swanlab/*/*.swanlab"):
        reader = DataStoreReader()
        reader.open(file)
        scalars = [RunRecorder.FromString(each).scalar for each in reader]
        points += [(each.step, each.value.number) for each in scalars if each.key == key]
    return points


READERS = {"tensorboard": read_tensorboard, "wandb": read_wandb, "mlflow": read_mlflow, "swanlab": read_swanlab}


@pytest.mark.parametrize("name", READERS)
def test_a_resumed_run_and_the_next_one_each_have_their_own_steps_once(llama, tmp_path, monkeypatch, capfd, name):
    for variable, value in OFFLINE.items():
        monkeypatch.setenv(variable, value)
    pytest.importorskip(name)
    settings = settings_for(llama, "sft", loggers=name, eval={"data": rows_for("sft", 2)})
    surefoot.train(**settings, steps=2, output=tmp_path / "resumed")
    resumed = surefoot.train(**settings, steps=3, output=tmp_path / "resumed")
    following = surefoot.train(**settings, steps=1, seed=1, output=tmp_path / "next")
    printed = capfd.readouterr()
    assert not printed.out and "logger failed" not in printed.err
    for run in (resumed, following):
        for key, lines in (("loss", run.metrics), ("eval/data/score", run.evaluations)):
            expected = [(line["step"], pytest.approx(line[key.split("/")[-1]])) for line in lines]
            assert sorted(READERS[name](run.path, key)) == expected


def test_a_logger_that_fails_never_stops_a_run(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(loggers.OPENERS, "wandb", lambda *_: __import__("not_installed"))
    monkeypatch.setitem(loggers.OPENERS, "mlflow", lambda *_: nullcontext(lambda numbers, step: 1 / (step - 2)))
    run = surefoot.train(**settings_for(llama, "sft", steps=4, loggers=["wandb", "mlflow"], output=tmp_path))
    said = capsys.readouterr().err
    assert len(run.metrics) == 4 and said.count("logger failed") == 2 and 'pip install ".[wandb]"' in said
