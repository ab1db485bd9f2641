"""`resume_from`."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from tiny import rows_for, settings_for, without_times

import surefoot
from surefoot import InputError, Run


def settings(model, **changes):
    own = {"steps": 5, "batch.prompts": 2, "loss.kl": 0.1, "checkpoint": {"every": 1, "keep": 9}}
    own |= {"optim.lr": 0.01, "eval": {"data": rows_for("grpo", 3, seed=1), "every": 2}}
    return settings_for(model, **own | changes)


@pytest.fixture(scope="module")
def old(llama, tmp_path_factory):
    """No test may change it."""
    run = surefoot.train(**settings(llama), output=tmp_path_factory.mktemp("old"))
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    yield run
    assert {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()} == before


def test_a_branch_with_nothing_changed_is_the_unbroken_run(old, tmp_path):
    branch = surefoot.train(resume_from=old.checkpoints[2], output=tmp_path)
    assert without_times(branch.metrics) == without_times(old.metrics) and branch.evaluations == old.evaluations
    weights = [load_file(run.final / "model.safetensors") for run in (branch, old)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert branch.origin == {"run": str(old.path), "step": 2} and branch.changes == []


def test_a_branch_with_another_rate_keeps_the_reference_and_outlives_the_old_run(old, tmp_path):
    copy = Run(shutil.copytree(old.path, tmp_path / "old"))
    branch = surefoot.train(resume_from=copy.checkpoints[2], optim={"lr": 0.002}, steps=3, output=tmp_path / "new")
    # Step 3 samples and is measured before the new rate has moved anything.
    step_kl = branch.metrics[2]["step_kl"]
    assert without_times(branch.metrics)[2] == without_times(old.metrics)[2] | {"lr": 0.002, "step_kl": step_kl}
    assert step_kl < old.metrics[2]["step_kl"] / 10
    assert branch.metrics[2]["kl"] > 1e-3
    assert [(each["step"], each["name"], each["new"]) for each in branch.changes] == [
        (3, "steps", 3),
        (3, "optim.lr", 0.002),
    ]
    shutil.rmtree(copy.path)
    assert len(surefoot.train(branch.path / "config.yaml", steps=4).metrics) == 4


def test_a_branch_with_other_rewards_and_data_begins_that_data_and_ranks_anew(old, llama, tmp_path):
    rows = [{"prompt": letter} for letter in "klmn"]
    changes = {"data": rows, "rewards": "toy_rewards:share_of_a", "steps": None, "batch.shuffle": False}
    branch = surefoot.train(**settings(llama, **changes), resume_from=old.checkpoints[4], output=tmp_path)
    assert [("reward/share_of_a" in line) for line in branch.metrics] == [False] * 4 + [True] * 2
    assert '"prompt": "k"' in (tmp_path / "samples" / "step-000005.jsonl").read_text()
    assert {"data", "rewards"} <= {change["name"] for change in branch.changes} and branch.best_step == 6


def test_what_a_branch_cannot_do_is_refused(old, llama, tmp_path):
    start = old.checkpoints[2]
    other = surefoot.train(**settings_for(llama, "sft", steps=1, output=tmp_path / "other"))
    for changes, message in [
        ({"output": old.path}, "needs a folder of its own"),
        ({"output": other.path}, "holds a run that did not begin from"),
        ({"lora": {"rank": 2}}, "lora.rank was 0, and is now 2.*weights alone"),
        ({"resume_from": old}, "has done 5 steps.*Set steps=6 or more"),
        ({"resume_from": llama}, "is no run's folder"),
        ({"resume_from": start.with_name("step-000009")}, "There is no checkpoint .* The run has step-000001"),
    ]:
        with pytest.raises(InputError, match=message):
            surefoot.train(**{"resume_from": start, "output": tmp_path / "new"} | changes)
    assert not (tmp_path / "new").exists()
