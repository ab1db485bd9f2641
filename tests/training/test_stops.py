"""Every stop that can be seen coming saves the last good state first."""

import errno
import io
import os
import shutil
import signal
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from tiny import ALONE, load_plain, settings_for, without_times

import surefoot
from surefoot import Run, RunError
from surefoot.config import load_config
from surefoot.jobs import train as jobs
from surefoot.reporting.report import write_report

FRAGILE = """
import os, signal, zlib
from pathlib import Path

def score(completion):
    order = Path(__file__).with_name("order")
    if order.exists() and order.read_text() == "raise":
        raise KeyError("no such thing")
    if order.exists() and order.read_text().isdigit():
        trainer = int(order.read_text())
        order.write_text("")
        os.kill(trainer, signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)
    return zlib.crc32(completion.encode()) % 1000 / 1000
"""


def job(model, folder, **changes):
    return settings_for(model, **{"steps": 8, "output": folder / "run", "batch.prompts": 2} | changes)


@pytest.fixture(scope="module")
def unbroken(llama, tmp_path_factory):
    """By algorithm."""
    folder = tmp_path_factory.mktemp("unbroken")
    (folder / "fragile.py").write_text(FRAGILE)
    return {
        "grpo": surefoot.train(**job(llama, folder / "grpo", rewards=f"{folder}/fragile.py:score")),
        "sft": surefoot.train(**job(llama, folder / "sft", algorithm="sft")),
    }


def after_step(step, action):
    def callback(metrics):
        if metrics["step"] == step:
            action()

    return [callback]


def assert_same_run(run, expected):
    assert without_times(run.metrics) == without_times(expected.metrics)
    weights = [load_plain(each.final).state_dict() for each in (run, expected)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("order", "message"),
    [("raise", "failed on each of the last"), (str(os.getpid()), "Stopped on request after step 4, which is saved")],
    ids=["a reward breaks", "SIGTERM to trainer and grader"],
)
def test_trouble_while_step_five_is_graded_loses_no_step_and_spoils_none(llama, tmp_path, unbroken, order, message):
    (tmp_path / "fragile.py").write_text(FRAGILE)
    settings = job(llama, tmp_path, rewards=f"{tmp_path}/fragile.py:score")
    with pytest.raises(RunError, match=message):
        surefoot.train(**settings, callbacks=after_step(4, lambda: (tmp_path / "order").write_text(order)))
    assert list(Run(tmp_path / "run").checkpoints) == [4]
    (tmp_path / "order").unlink()
    assert_same_run(surefoot.train(**settings), unbroken["grpo"])


def hang_up():
    os.kill(os.getpid(), signal.SIGHUP)


@contextmanager
def on_hang_up(handler):
    previous = signal.signal(signal.SIGHUP, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_a_hang_up_saves_and_under_nohup_the_run_goes_on(llama, tmp_path, unbroken):
    settings = job(llama, tmp_path, algorithm="sft")
    with on_hang_up(lambda *_: None), pytest.raises(RunError, match="after step 3, which is saved"):
        surefoot.train(**settings, callbacks=after_step(3, hang_up))
    with on_hang_up(signal.SIG_IGN):
        assert_same_run(surefoot.train(**settings, callbacks=after_step(5, hang_up)), unbroken["sft"])


def test_the_first_step_is_kept_from_the_moment_it_is_shown(llama, tmp_path, unbroken):
    settings = job(llama, tmp_path, algorithm="sft")
    for step in (1, 2):  # The first of a new run, and the first after resuming.
        # Catching the interrupt too makes a fault fail this test instead of ending them all.
        with pytest.raises((RunError, KeyboardInterrupt), match=f"after step {step}, which is saved"):
            surefoot.train(**settings, callbacks=after_step(step, lambda: signal.raise_signal(signal.SIGINT)))
    assert_same_run(surefoot.train(**settings), unbroken["sft"])


def test_a_pipe_that_has_lost_its_reader_saves(llama, tmp_path, monkeypatch):
    reader, writer = os.pipe()
    monkeypatch.setattr("surefoot.launch.job.STDERR", writer)
    with open(writer, "wb", buffering=0) as pipe, on_hang_up(lambda *_: None):
        monkeypatch.setattr("sys.stderr", io.TextIOWrapper(pipe, write_through=True))
        with pytest.raises(RunError, match="after step 3, which is saved"):
            surefoot.train(**job(llama, tmp_path, algorithm="sft"), callbacks=after_step(3, lambda: os.close(reader)))
    assert list(Run(tmp_path / "run").checkpoints) == [3]


def test_a_callback_that_raises_loses_no_step(llama, tmp_path):
    with pytest.raises(surefoot.InputError, match="ZeroDivisionError"):
        surefoot.train(**job(llama, tmp_path, algorithm="sft"), callbacks=after_step(3, lambda: 1 / 0))
    assert list(Run(tmp_path / "run").checkpoints) == [3]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_copy_of_a_run_goes_on_in_the_copy_and_says_which_step_its_result_holds(tmp_path, unbroken, capsys):
    original = unbroken["sft"].path
    before = contents(original)
    copy = Run(shutil.copytree(original, tmp_path / "copy"))
    with on_hang_up(lambda *_: None), pytest.raises(RunError, match="after step 10"):
        surefoot.train(copy.path / "config.yaml", steps=12, callbacks=after_step(10, hang_up))
    assert copy.state == "not finished; final/ holds step 8"
    assert copy.state in write_report([copy.path]).read_text()
    surefoot.evaluate(model=copy, algorithm="sft", data=[{"text": "cd"}], output=tmp_path / "eval")
    assert "final holds step 8. For step 10, give" in capsys.readouterr().err
    assert surefoot.train(copy.path / "config.yaml") == copy
    assert (copy.state, copy.final_step) == ("finished", 12) and contents(original) == before


def huge(completion):
    return 1e300 * len(completion)


def test_a_reward_too_large_to_train_on_is_called_that(llama, tmp_path, recwarn):
    with pytest.raises(RunError, match=r"Too large: a reward of .*e\+30\d would overflow"):
        surefoot.train(**job(llama, tmp_path, rewards=huge))
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]


@pytest.mark.parametrize(
    ("writer", "message"),
    [
        ("torch.save", "There is no earlier checkpoint, so the same command starts again"),
        ("surefoot.models.saving.save.save_generation_config", "Could not write final/"),
    ],
)
def test_a_failed_write_leaves_no_part_behind_and_says_what_is_left(llama, tmp_path, monkeypatch, writer, message):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(writer, full)
    with pytest.raises(RunError, match=message):
        surefoot.train(**job(llama, tmp_path, algorithm="sft", steps=1))
    assert not list(tmp_path.rglob("*partial*"))


def test_weights_that_are_not_finite_never_replace_the_last_good_checkpoint(llama, tmp_path, monkeypatch):
    step = jobs.Learner.optim_step

    def spoiling(learner, *arguments):
        norms = step(learner, *arguments)
        if learner.state_dict()["policy"] == 3:
            learner.policy_weights["lm.lm_head.weight"].data.fill_(torch.inf)
        return norms

    monkeypatch.setattr(jobs.Learner, "optim_step", spoiling)
    config = load_config(job(llama, tmp_path, algorithm="sft", checkpoint={"every": 1, "keep": 1}))
    with pytest.raises(RunError, match="not finite"):
        jobs.train(config, ALONE, bool)
    assert 2 in Run(tmp_path / "run").checkpoints


def test_a_checkpoint_comes_before_another_step_would_pass_the_minutes(llama, tmp_path, monkeypatch):
    clock = [0]
    monkeypatch.setattr("surefoot.training.recorder.time", SimpleNamespace(monotonic=lambda: clock[0]))

    def ten_minutes(metrics):
        clock[0] += 600

    settings = job(llama, tmp_path, algorithm="sft", checkpoint={"keep": 9})
    assert list(surefoot.train(**settings, callbacks=[ten_minutes]).checkpoints) == [3, 6, 8]
