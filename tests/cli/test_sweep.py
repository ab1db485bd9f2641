import json

import pytest
from safetensors.torch import load_file
from tiny import rows_for, save_model

import surefoot
from surefoot.cli import sweep
from surefoot.cli.main import app
from surefoot.errors import InputError, RunError, Stopped
from surefoot.runs.folder import Run
from surefoot.training.evaluation import Evaluator

RATES = ["--over", "optim.lr=1e-7,1e-5,1e-4,1e-2"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def words(model, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps(row) + "\n" for row in rows_for("sft", 40)))
    return f"model={model} algorithm=sft data={rows} steps=8 precision=fp32 eval.holdout=8 eval.metric=loss".split()


def run_sweep(folder, *words):
    app(["sweep", *words, f"output={folder}"], standalone_mode=False)
    return {path.name: Run(path) for path in folder.iterdir() if path.is_dir()}


def test_losers_stop_early_and_the_winner_is_the_run_that_train_makes(words, tmp_path, capsys, monkeypatch):
    evaluate = Evaluator.run
    evaluations = []
    monkeypatch.setattr(Evaluator, "run", lambda self: evaluations.append(self) or evaluate(self))
    runs = run_sweep(tmp_path / "sweep", *words, *RATES)
    printed = capsys.readouterr()
    best = runs["optim.lr=1e-2"]
    assert printed.out == f"{best.path}\n"
    assert {name[9:]: len(run.metrics) for name, run in runs.items()} == {"1e-7": 2, "1e-5": 2, "1e-4": 4, "1e-2": 8}
    assert "last loss on rows" in printed.err and "vs optim.lr=1e-2" in printed.err
    assert len(evaluations) == 1 + 4 + 2 + 1
    assert all(run.evaluations[0] == best.evaluations[0] for run in runs.values())

    app(["train", *words, "optim.lr=1e-2", f"output={tmp_path / 'alone'}"], standalone_mode=False)
    alone = Run(tmp_path / "alone")
    assert [alone.evaluations[at] for at in (0, -1)] == [best.evaluations[at] for at in (0, -1)]
    ours, theirs = (load_file(run.final / "model.safetensors") for run in (best, alone))
    assert all(ours[name].equal(theirs[name]) for name in theirs)
    assert len(surefoot.train(runs["optim.lr=1e-7"].path / "config.yaml").metrics) == 8


def test_it_resumes_and_does_nothing_twice(words, tmp_path, monkeypatch):
    launch = sweep.launch
    launched = []

    def stopping(job):
        launched.append((job.config.optim.lr, job.options["pause_share"]))
        launch(job)
        if len(launched) in (2, 5):
            raise Stopped("Stopped on request.")

    monkeypatch.setattr(sweep, "launch", stopping)
    for _ in range(2):
        with pytest.raises(Stopped):
            run_sweep(tmp_path / "sweep", *words, *RATES)
    for _ in range(2):
        run_sweep(tmp_path / "sweep", *words, *RATES)
    assert launched == [(1e-7, 0.25), (1e-5, 0.25), (1e-4, 0.25), (1e-2, 0.25), (1e-2, 0.5), (1e-4, 0.5), (1e-2, 1)]
    with pytest.raises(InputError, match="holds a sweep with another `steps`"):
        run_sweep(tmp_path / "sweep", *words, *RATES, "steps=16")


def test_a_run_that_fails_is_a_loser(words, tmp_path, capsys):
    run_sweep(tmp_path / "one", *words, "--over", "optim.lr=1e30,1e-3")
    assert capsys.readouterr().out.endswith("optim.lr=1e-3\n")
    with pytest.raises(RunError, match="No run of the sweep has a score"):
        run_sweep(tmp_path / "all", *words, "--over", "optim.lr=1e30,1e31")


def test_two_settings_of_grpo_with_no_held_out_rows_given(words, tmp_path):
    grpo = [*words[:5], "algorithm=grpo", "rewards=toy_rewards:scrambled", "rollout.max_tokens=6", "steps=2"]
    runs = run_sweep(tmp_path / "sweep", *grpo, "--over", "system=c,d", "--over", "optim.betas=[0.9,0.99],[0,0.9]")
    assert len(runs) == 4 and any(run.state == "finished" for run in runs.values())
    first = {(run.settings["system"], run.evaluations[0]["score"]) for run in runs.values()}
    assert len(first) == len({score for _, score in first}) == 2


@pytest.mark.parametrize(
    ("over", "message"),
    [
        (["optim.lr=1e-3"], "needs a setting and several values"),
        (["optim.lr=1e-3,fast"], "expected a finite number"),
        (["lr=1,2"], "Did you mean"),
        (["seed=1,2", "seed=3,4"], "names seed twice"),
        (["eval.holdout=4,8"], "could not be ranked"),
        (["loss.tokens=all,replies"], "could not be ranked"),
        ([f"{key}=1,2,3,4,5,6,7" for key in ("seed", "steps", "epochs")], "343 runs"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(words, tmp_path, over, message):
    with pytest.raises(InputError, match=message):
        run_sweep(tmp_path / "sweep", *words, *(f"--over={word}" for word in over))
    assert not (tmp_path / "sweep").exists()
