"""What `surefoot eval` scores, and held-out rows that cannot be scored."""

import json
from pathlib import Path

import pytest
import yaml
from tiny import rows_for, settings_for, write_jsonl

import surefoot

pytestmark = pytest.mark.usefixtures("shared_graders")

NO_ACCURACY = """
from surefoot.algorithms.preference import BradleyTerry


class Quiet(BradleyTerry):
    def loss(self, batch, scores):
        return (scores.values - 1).square().sum(), {}
"""


def write_job(model, algorithm, **changes):
    settings = settings_for(model, algorithm, rows=12, steps=2, output="run", **changes)
    Path("job.yaml").write_text(yaml.safe_dump(settings))
    return settings


def write_test_files():
    for folder, seed in (("a", 1), ("b", 2)):
        Path(folder).mkdir()
        write_jsonl(Path(folder, "test.jsonl"), rows_for("grpo", seed + 1, seed))


@pytest.mark.parametrize("algorithm", ["grpo", "sft", "dpo", "reward"])
def test_a_training_config_repeats_the_runs_evaluation(command, llama, algorithm):
    settings = write_job(llama, algorithm, eval={"holdout": 4})
    first, last = surefoot.train("job.yaml").evaluations
    expected = {name: pytest.approx(last[name], abs=1e-5) for name in ("score", "prompts", "loss") if name in last}
    status, out, err = command("eval run/config.yaml model=run")
    assert status == 0 and "on 4 held-out rows of data (eval.holdout=4)" in err
    assert ("greedy, 1 per row" in err) == (algorithm == "grpo")
    for result in (json.loads(out), surefoot.evaluate(**settings | {"model": "run"})):
        assert {name: result[name] for name in expected} == expected
    status, out, err = command("eval job.yaml")
    assert json.loads(out)["score"] == pytest.approx(first["score"]) and "For its result, add model=run" in err


def test_data_beside_the_config_is_scored_as_it_is(command, llama):
    write_job(llama, "grpo", eval={"data": rows_for("grpo", 2, seed=1)})
    own = surefoot.evaluate("job.yaml")
    beside = json.loads(command("eval job.yaml data=rows.jsonl")[1])
    assert (own["prompts"], own["samples"], beside["prompts"], beside["samples"]) == (2, 1, 3, 4)


def test_files_of_one_name_get_a_score_each_and_are_one_source(command, llama):
    write_test_files()
    settings = {"model": llama, "rollout.max_tokens": 4}
    settings["rewards"] = [{"name": "toy_rewards:scrambled", "sources": ["test"]}]
    alone = {f"{name}/test": surefoot.evaluate(data=f"{name}/test.jsonl", **settings) for name in "ab"}
    assert alone["a/test"]["score"] != alone["b/test"]["score"]
    assert [result.pop("trained_on") for result in alone.values()] == [0, 0]  # Counted by data set, not by source.
    for data in (["a/test.jsonl", "b/test.jsonl"], "*/test.jsonl"):
        result = surefoot.evaluate(data=data, **settings)
        assert result["sources"] == alone and result["ungraded"] == 0
    (line,) = surefoot.train(data=["a/test.jsonl", "b/test.jsonl"], **settings).metrics
    assert line["source/test"] == pytest.approx((2 * line["source/a/test"] + 3 * line["source/b/test"]) / 5)


@pytest.mark.parametrize(
    ("rewards", "verdict", "words"),
    [
        ([{"name": "toy_rewards:scrambled", "sources": ["rows"]}], "failed", "No reward applies to any held-out row"),
        ("needy.py:length_of_answer", "failed", "No reward applies to any held-out row"),
        ([{"name": "exact", "sources": ["rows"]}, "toy_rewards:ends"], "warning", "test is scored by ends alone"),
    ],
)
def test_held_out_rows_that_no_reward_grades(command, llama, rewards, verdict, words):
    Path("needy.py").write_text("def length_of_answer(completion, answer):\n    return len(completion + answer)\n")
    write_test_files()
    write_job(llama, "grpo", data="rows.jsonl", rewards=rewards, eval={"data": "a/test.jsonl"})
    status, out, _ = command("check job.yaml")
    assert f"{verdict:8}evaluation: {words}" in out and (status == 2) == (verdict == "failed")
    status, _, err = command("train job.yaml steps=1")
    assert status == 0 and err.index(words) < err.index("step 0")
    assert (command("eval job.yaml")[0] == 2) == (verdict == "failed")


def test_pass_at_k_names_the_reward_that_it_counts(command, llama):
    status, out, err = command(f"eval model={llama} data=rows.jsonl rewards=[toy_rewards:ends,exact] eval.max_tokens=3")
    result = json.loads(out)
    assert status == 0 and "solved if ends gives it 1" in err
    assert result["pass_reward"] == "ends" and result["pass@1"] == result["rewards"]["ends"]


def test_a_class_that_reports_no_accuracy_is_evaluated_by_its_loss(command, llama):
    Path("quiet.py").write_text(NO_ACCURACY)
    write_job(llama, "reward", algorithm_class="quiet.py:Quiet", eval={"holdout": 2, "data": rows_for("reward", 2)})
    evaluations = surefoot.train("job.yaml").evaluations
    assert [line["score"] for line in evaluations] == [None] * 4 and evaluations[2]["loss"] < evaluations[0]["loss"]
    assert surefoot.evaluate("job.yaml", model="run")["score"] is None


@pytest.mark.parametrize("changes", [{}, {"lora.rank": 4}, {"lora": {"rank": 4, "modules_to_save": "norm"}}])
def test_eval_repeats_a_runs_replies_in_bf16(llama, tmp_path, changes):
    changes = changes | {
        "precision": "bf16",
        "steps": 1,
        "rollout.max_tokens": 30,
        "eval.data": rows_for("grpo", 40, 1),
    }
    run = surefoot.train(**settings_for(llama, output=tmp_path / "run", **changes))
    for step, model in ((1, {"model": run.path}), (0, {})):
        surefoot.evaluate(run.path / "config.yaml", output=tmp_path / str(step), **model)
        files = [
            run.path / "samples" / f"eval-data-{step:06d}.jsonl",
            tmp_path / str(step) / "samples" / "eval-data.jsonl",
        ]
        in_run, again = ([json.loads(line)["completion"] for line in file.read_text().splitlines()] for file in files)
        assert again == in_run


def test_the_filtered_rows_do_not_replace_the_data(command, llama):
    status, _, said = command(
        f"eval model={llama} data=rows.jsonl rewards=exact eval.samples=2 eval.filter_to=rows.jsonl"
    )
    assert status == 2 and "would overwrite the data" in said
