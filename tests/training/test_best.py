"""Which checkpoint is the best, when a run ends by itself, and what it then says."""

import os
import re

import pytest
import torch
from processes import started
from tiny import assert_same_metrics, load_plain, overfitting, rows_for, settings_for

import surefoot
from surefoot import InputError
from surefoot.jobs.export import export
from surefoot.runs.ranking import Ranking


@pytest.fixture(scope="module")
def run(llama, tmp_path_factory):
    return surefoot.train(**overfitting(llama, tmp_path_factory.mktemp("overfit")))


def test_a_run_that_overfits_ends_by_itself_and_names_its_best(run, llama, capsys):
    losses = {line["step"]: line["loss"] for line in run.evaluations}
    best = min(losses, key=losses.get)
    assert len(run.metrics) == best + 4 * 2 < 200 and run.state == "finished"
    assert run.best == run.path / "checkpoints" / f"step-{best:06d}"

    surefoot.train(**overfitting(llama, run.path))
    said = capsys.readouterr().err
    last = len(run.metrics)
    assert last == best + 8 and f"The best checkpoint by loss is {run.best}" in said
    change = f"{losses[0]:.3f} at step 0, {losses[last]:.3f} at step {last} ({losses[last] - losses[0]:+.3f} ± "
    assert f"loss on data: {change}" in said


def test_the_best_checkpoint_is_exported_and_will_do_as_a_model(run, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path / "cache"))
    export(run.path, tmp_path / "best", merge=True, best=True)
    shorter = surefoot.train(**overfitting(llama, tmp_path / "shorter", steps=run.best_step))
    export(shorter.final, tmp_path / "expected", merge=True)
    weights = [load_plain(tmp_path / name).state_dict() for name in ("best", "expected")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    held_out = rows_for("sft", 12, seed=1)
    scored = surefoot.evaluate(
        model=run.best, algorithm="sft", data=held_out, precision="fp32", output=tmp_path / "eval"
    )
    assert scored["loss"] == pytest.approx(min(line["loss"] for line in run.evaluations), rel=1e-5)


@pytest.mark.skipif(not os.environ.get("SUREFOOT_TEST_ALL"), reason="`make test-all` runs this")
def test_two_workers_of_which_one_is_killed_end_at_the_same_step(run, llama, tmp_path):
    settings = overfitting(llama, tmp_path / "run", workers=2, parallel={"shard": "full"}, checkpoint={"every": 1})
    with started(settings, tmp_path) as command:
        command.reach(run.best_step + 3)  # Some of its patience is used up.
        command.worker(1).kill()
        status, said = command.finish()
    assert status == 0 and "Worker 1 was killed" in said and command.run.best_step == run.best_step, said
    assert_same_metrics(command.run.metrics, run.metrics)
    assert_same_metrics(command.run.evaluations, run.evaluations)


def ranking(metric, *figures, changes=()):
    evaluations = [{"step": step, "data": "test", **own} for step, own in enumerate(figures)]
    return Ranking.of(evaluations, changes, metric)


def test_ranking():
    scores = [{"score": 0.9}, {"score": 0.5}, {"score": 0.5}, {"score": 0.4}]
    assert (ranking("score", *scores).best(), ranking("score", *scores).evaluations_without_gain) == (2, 2)
    assert ranking("score", *scores, changes=[{"step": 3, "affects_scores": True}]).best() == 3
    tied = [{"score": 1.0, "loss": loss} for loss in (0.1, 0.3, 0.2, 0.4)]
    assert ranking("score", *tied).best() == ranking("test/loss", *tied).best() == 2
    rewards = [{"rewards": {"loss": value}} for value in (0, 1, 3, 2)]
    assert ranking("reward/loss", *rewards).best() == 2


def test_a_metric_that_no_evaluation_has_is_refused(llama, tmp_path):
    with pytest.raises(InputError, match=r"eval\.metric=loss is no figure .* score, reward/scrambled, pass@1"):
        surefoot.train(**settings_for(llama, output=tmp_path, eval={"holdout": 2, "metric": "loss"}))


def test_a_grpo_run_shows_its_rewards_and_lengths_and_ends_with_advice(llama, tmp_path, capsys):
    rewards = ["toy_rewards:scrambled", "toy_rewards:ends"]
    settings = settings_for(llama, output=tmp_path, steps=1, rewards=rewards, eval={"holdout": 3})
    run = surefoot.train(**settings | {"rollout": {"max_tokens": 2, "samples": 4}})
    said = capsys.readouterr().err
    (step,) = run.metrics
    length = step["completion_tokens"] / 16
    assert f"entropy {step['entropy']:.3f}  length {length:.0f}  truncated {step['truncated']:.0%}" in said
    means = run.evaluations[-1]["rewards"]
    assert f"reward/scrambled {means['scrambled']:.3f}  reward/ends {means['ends']:.3f}" in said
    assert re.search(r"To try: Raise rollout.max_tokens.*step 1", said)
