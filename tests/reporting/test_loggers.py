"""Each tracker, offline, read back with its own reader. Those whose extra is not installed are skipped."""

import json
import subprocess
import sys
from contextlib import contextmanager, nullcontext

import pytest
from tiny import ALONE, rows_for, settings_for

import surefoot
from surefoot.config import load_config
from surefoot.errors import InputError, Stopped
from surefoot.jobs.train import train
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


def swanlab_records(folder):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    for file in folder.glob("swanlab/*/*.swanlab"):
        reader = DataStoreReader()
        reader.open(file)
        yield from map(Record.FromString, reader)


def read_swanlab(folder, key):
    scalars = [record.scalar for record in swanlab_records(folder)]
    return [(each.step, each.value.number) for each in scalars if each.key == key]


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


def files_with(folder, text):
    return [file for file in folder.rglob("*") if file.is_file() and text.encode() in file.read_bytes()]


@pytest.mark.parametrize("name", READERS)
def test_samples_reach_the_tracker_and_the_terminal(llama, tmp_path, monkeypatch, capfd, name):
    for variable, value in OFFLINE.items():
        monkeypatch.setenv(variable, value)
    pytest.importorskip(name)
    rewards = ["toy_rewards:scrambled", "toy_rewards:share_of_a@0"]
    changes = {"data": [{"prompt": "tracked?"}], "rewards": rewards, "steps": 2}
    (first, _) = surefoot.train(**settings_for(llama, loggers=name, output=tmp_path, **changes)).metrics
    said = capfd.readouterr().err
    assert files_with(tmp_path / name, "tracked?") and "logger failed" not in said and said.count("'tracked?' → ") == 1
    assert f"(scrambled {first['reward/scrambled']:.3f}, share_of_a {first['reward/share_of_a']:.3f})" in said


def mlflow_ending(folder):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{folder / 'mlflow.db'}")
    (run,) = client.search_runs([client.get_experiment_by_name("surefoot").experiment_id])
    return run.info.status


def wandb_ending(folder):
    """The file is a header, and then records that each begin with a checksum, a length and a type."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    rest = file.read_bytes()[7:]
    while rest:
        end = 7 + int.from_bytes(rest[4:6], "little")
        record = Record.FromString(rest[7:end])
        if record.HasField("exit"):
            return record.exit.exit_code
        rest = rest[end:]


def swanlab_ending(folder):
    from swanlab.proto.swanlab.run.v1.run_pb2 import RunState

    (finish,) = [record.finish for record in swanlab_records(folder) if record.HasField("finish")]
    return RunState.Name(finish.state).removeprefix("RUN_STATE_")


@pytest.mark.parametrize(
    ("name", "read", "expected"),
    [
        ("mlflow", mlflow_ending, ["FINISHED", "KILLED", "FAILED"]),
        ("wandb", wandb_ending, [0, 1, 1]),
        ("swanlab", swanlab_ending, ["FINISHED", "ABORTED", "CRASHED"]),
    ],
)
def test_each_tracker_is_told_how_the_run_ended(tmp_path, monkeypatch, capfd, name, read, expected):
    for variable, value in OFFLINE.items():
        monkeypatch.setenv(variable, value)
    pytest.importorskip(name)
    for number, error in enumerate([None, Stopped(), RuntimeError()]):
        folder = tmp_path / str(number)
        trackers = loggers.Loggers()
        trackers.start([name], folder, {}, 0)
        trackers.close(error)
        assert read(folder) == expected[number]
    assert "Traceback" not in capfd.readouterr().err


def test_a_run_passes_its_ending_on(llama, tmp_path, monkeypatch):
    endings = []

    @contextmanager
    def tracker(*_):
        with loggers._on_ending(endings.append):
            yield lambda numbers, step: None

    monkeypatch.setitem(loggers.OPENERS, "mlflow", tracker)
    config = load_config(settings_for(llama, "sft", steps=3, loggers="mlflow", output=tmp_path))
    with pytest.raises(InputError, match="callback failed"):
        train(config, ALONE, bool, [lambda metrics: 1 / 0])
    with pytest.raises(Stopped):
        train(config, ALONE, lambda: True)
    train(config, ALONE, bool)
    assert endings == ["failed", "stopped", "finished"]


def test_a_logger_that_fails_never_stops_a_run(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(loggers.OPENERS, "wandb", lambda *_: __import__("not_installed"))
    monkeypatch.setitem(loggers.OPENERS, "mlflow", lambda *_: nullcontext(lambda numbers, step: 1 / (step - 2)))
    run = surefoot.train(**settings_for(llama, "sft", steps=4, loggers=["wandb", "mlflow"], output=tmp_path))
    said = capsys.readouterr().err
    assert len(run.metrics) == 4 and said.count("logger failed") == 2 and 'pip install ".[wandb]"' in said
