"""Runs that released code wrote. Every later release must resume, export and report them."""

import datetime
import json
import os
import shutil
from pathlib import Path

import pytest
from releases.store import STEPS, STOPPED_AT, STORED_AT, logits_of, trainer_step
from tiny import without_times

import surefoot
from surefoot.jobs.export import export
from surefoot.reporting.report import write_report
from surefoot.runs.folder import read_lines

pytestmark = pytest.mark.usefixtures("shared_graders")

RELEASES = {
    "format-1": ["grpo", "ppo", "dpo", "sft", "balanced", "reencoded"],
    "format-1-452504d": ["defaults", "defaults_lora", "agent", "distill", "branch", "trainer"],
}
UNCHANGED = [name for names in RELEASES.values() for name in names if name not in ("reencoded", "trainer")]
TOO_LOW_RATE = ("grpo", "ppo", "defaults", "defaults_lora", "agent")


@pytest.fixture
def stored(tmp_path):
    """Copies a run's release. Gives the run's folder, and what its own release made of it."""

    def copy(name):
        root = tmp_path / "stored"
        (release,) = [release for release, names in RELEASES.items() if name in names]
        shutil.copytree(Path(__file__).with_name(release), root)
        for file in [*root.glob("*.json"), *root.glob("runs/*/config.yaml"), *root.glob("runs/*/origin.json")]:
            file.write_text(file.read_text().replace(str(STORED_AT), str(root)))
        return root / "runs" / name, json.loads((root / f"{name}.json").read_text())

    return copy


def assert_has_lines(got, expected):
    """Later releases may record more. What the engine finds in its cache depends on when an episode's turns come."""
    for line, wanted in zip(got, without_times(expected), strict=True):
        wanted.pop("tokens_prefilled", None)
        for name, value in wanted.items():
            is_close = isinstance(value, float | dict)
            assert line[name] == (pytest.approx(value, rel=1e-4, abs=1e-5) if is_close else value), name


@pytest.mark.parametrize("name", UNCHANGED)
def test_the_same_command_resumes_as_its_own_release_did(stored, name, capsys):
    folder, expected = stored(name)
    changes = surefoot.Run(folder).changes
    run = surefoot.train(**expected["settings"] | {"workers": 1})
    assert f"Resuming after step {len(expected['metrics']) - STOPPED_AT}" in capsys.readouterr().err
    assert_has_lines(run.metrics, expected["metrics"])
    assert_has_lines(run.evaluations, expected["evaluations"])
    assert run.changes == changes
    assert logits_of(run.final) == pytest.approx(expected["final_logits"], abs=1e-4)


@pytest.mark.parametrize("name", UNCHANGED)
def test_its_config_file_resumes_it_and_warns_only_of_a_low_rate(stored, name):
    folder, expected = stored(name)
    warnings = (folder / "warnings.jsonl").read_text().splitlines()
    run = surefoot.train(folder / "config.yaml")
    assert_has_lines(run.metrics, expected["metrics"])
    now = (folder / "warnings.jsonl").read_text().splitlines()
    if name in TOO_LOW_RATE:
        assert "is too low to move the policy" in now.pop()
    assert now == warnings


@pytest.mark.parametrize("name", [*UNCHANGED, "reencoded"])
def test_it_exports_and_reports(stored, name, tmp_path):
    folder, expected = stored(name)
    export(folder, tmp_path / "exported", merge=False)
    assert logits_of(tmp_path / "exported") == pytest.approx(expected["stopped_logits"], abs=1e-5)
    steps = len(expected["metrics"]) - STOPPED_AT
    assert f'"steps": {steps}, "state": "not finished"' in write_report([folder]).read_text()


def test_a_saved_trainer_goes_on_as_its_own_release_did(stored):
    folder, expected = stored("trainer")
    assert logits_of(folder) == pytest.approx(expected["stopped_logits"], abs=1e-5)
    with surefoot.Trainer(**expected["settings"]) as trainer:
        trainer.load(folder)
        assert_has_lines([trainer_step(trainer) for _ in expected["metrics"]], expected["metrics"])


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


@pytest.mark.parametrize("release", RELEASES)
def test_the_stored_runs_stay_small(release):
    files = Path(__file__).with_name(release).rglob("*")
    assert sum(file.stat().st_size for file in files if file.is_file()) < 2_000_000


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


def scored_rows(folder):
    return [[row["key"] for row in read_lines(file)] for file in sorted(folder.glob("scores/*.jsonl"))]


@pytest.mark.parametrize("changes", [{}, {"seed": 1}, {"eval": {"holdout": 4}}])
def test_a_branch_of_it_holds_out_only_the_rows_that_it_held_out(stored, tmp_path, changes):
    folder, expected = stored("defaults")
    run = surefoot.train(resume_from=folder, output=tmp_path / "branch", **changes)
    assert scored_rows(run.path) == scored_rows(folder)[:1] * 3
    if not changes:
        assert_has_lines(run.metrics, expected["metrics"])


def test_the_secret_that_it_stored_is_shown_nowhere_and_passed_to_no_branch(stored, tmp_path):
    folder, _ = stored("defaults_lora")
    assert "stored-secret" in (folder / "config.yaml").read_text()
    assert "stored-secret" not in write_report([folder]).read_text()
    run = surefoot.train(resume_from=folder, output=tmp_path / "branch", steps=STOPPED_AT + 1)
    assert not [file for file in run.path.rglob("*") if file.is_file() and b"stored-secret" in file.read_bytes()]
