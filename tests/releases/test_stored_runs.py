"""Runs that released code wrote. Every later release must resume, export and report them."""

import json
import shutil
from pathlib import Path

import pytest
from releases.store import STEPS, STOPPED_AT, STORED_AT, logits_of
from tiny import without_times

import surefoot
from surefoot.reporting.report import write_report
from surefoot.training.export import export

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


def test_a_run_whose_rows_are_encoded_differently_now_still_finishes(stored):
    _, expected = stored("reencoded")
    run = surefoot.train(**expected["settings"])
    assert_has_lines(run.metrics[:STOPPED_AT], expected["metrics"][:STOPPED_AT])
    assert len(run.metrics) == STEPS


def test_the_stored_runs_stay_small():
    assert sum(file.stat().st_size for file in STORED.rglob("*") if file.is_file()) < 2_000_000
