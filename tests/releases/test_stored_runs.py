"""Runs that released code wrote. Every later release must resume, export and report them."""

import datetime
import json
import os
import shutil
from pathlib import Path

import pytest
from releases.store import STEPS, STOPPED_AT, STORED_AT, logits_of
from tiny import without_times

import surefoot
from surefoot.jobs.export import export
from surefoot.reporting.report import write_report

STORED = Path(__file__).with_name("format-1")
UNCHANGED = ["grpo", "ppo", "dpo", "sft", "balanced"]


@pytest.fixture
def stored(tmp_path):
    """Copies the stored runs. Gives a run's folder, and what its own release made of it, by name."""
    root = tmp_path / "stored"
    shutil.copytree(STORED, root)
    for file in [*root.glob("*.json"), *root.glob("runs/*/config.yaml")]:
        file.write_text(file.read_text().replace(str(STORED_AT), str(root)))
    return lambda name: (root / "runs" / name, json.loads((root / f"{name}.json").read_text()))


def assert_has_lines(got, expected):
    """Later releases may record more."""
    for line, wanted in zip(got, without_times(expected), strict=True):
        for name, value in wanted.items():
            assert line[name] == (pytest.approx(value, rel=1e-4, abs=1e-5) if isinstance(value, float) else value), name


@pytest.mark.parametrize("name", UNCHANGED)
def test_the_same_command_resumes_as_its_own_release_did(stored, name, capsys):
    _, expected = stored(name)
    run = surefoot.train(**expected["settings"] | {"workers": 1})
    assert f"Resuming after step {STOPPED_AT}" in capsys.readouterr().err
    assert_has_lines(run.metrics, expected["metrics"])
    assert_has_lines(run.evaluations, expected["evaluations"])
    assert not run.changes
    assert logits_of(run.final) == pytest.approx(expected["final_logits"], abs=1e-4)


@pytest.mark.parametrize("name", UNCHANGED)
def test_its_config_file_resumes_it_with_no_new_warning(stored, name):
    folder, expected = stored(name)
    warnings = (folder / "warnings.jsonl").read_text()
    run = surefoot.train(folder / "config.yaml")
    assert_has_lines(run.metrics, expected["metrics"])
    assert (folder / "warnings.jsonl").read_text() == warnings


@pytest.mark.parametrize("name", [*UNCHANGED, "reencoded"])
def test_it_exports_and_reports(stored, name, tmp_path):
    folder, expected = stored(name)
    export(folder, tmp_path / "exported", merge=False)
    assert logits_of(tmp_path / "exported") == pytest.approx(expected["stopped_logits"], abs=1e-5)
    assert f'"steps": {STOPPED_AT}, "state": "not finished"' in write_report([folder]).read_text()


def test_a_run_whose_rows_are_encoded_differently_now_goes_on_and_says_so_once(stored, capsys):
    _, expected = stored("reencoded")
    run = surefoot.train(**expected["settings"] | {"steps": STEPS - 1})
    assert capsys.readouterr().err.count("encoded some of its rows differently") == 1
    surefoot.train(**expected["settings"])
    assert "encoded" not in capsys.readouterr().err.replace("reencoded", "")
    assert_has_lines(run.metrics[:STOPPED_AT], expected["metrics"][:STOPPED_AT])
    assert len(run.metrics) == STEPS


@pytest.mark.parametrize(("name", "change"), [("dpo", str.upper), ("reencoded", lambda line: line * 2)])
def test_other_rows_are_still_another_run(stored, name, change):
    _, expected = stored(name)
    file = Path(expected["settings"]["data"])
    first, *others = file.read_text().splitlines(keepends=True)
    file.write_text("".join([change(first), *others]))
    with pytest.raises(surefoot.InputError, match="holds another run"):
        surefoot.train(**expected["settings"])


def test_the_stored_runs_stay_small():
    assert sum(file.stat().st_size for file in STORED.rglob("*") if file.is_file()) < 2_000_000


def edit_config(folder, old, new):
    text = (folder / "config.yaml").read_text()
    assert old in text
    (folder / "config.yaml").write_text(text.replace(old, new))


def test_a_change_is_found_from_its_config_file(stored):
    _, expected = stored("dpo")
    run = surefoot.train(**expected["settings"] | {"loss": {"beta": 0.5}})
    assert [(each["step"], each["name"], each["old"], each["new"]) for each in run.changes] == [
        (STOPPED_AT + 1, "loss.beta", 0.1, 0.5)
    ]


def test_it_keeps_the_day_on_which_its_config_file_was_written(stored):
    folder, expected = stored("dpo")
    written = datetime.datetime(2001, 2, 3, 12).timestamp()
    os.utime(folder / "config.yaml", (written, written))
    assert not surefoot.train(**expected["settings"]).changes
    assert "date: '2001-02-03'" in (folder / "config.yaml").read_text()


def test_settings_that_its_release_ignored_are_warned_of_at_each_resume(stored, capsys):
    folder, expected = stored("dpo")
    edit_config(folder, "  kl: 0.0", "  kl: 0.3")
    for steps in (STEPS - 1, STEPS):
        run = surefoot.train(**expected["settings"] | {"steps": steps, "loss": {"kl": 0.3, "router": 0.5}})
        said = capsys.readouterr().err
        assert "These are ignored: loss.kl" in said and "loss.router=0.5 is ignored" in said
    assert logits_of(run.final) == pytest.approx(expected["final_logits"], abs=1e-4)
