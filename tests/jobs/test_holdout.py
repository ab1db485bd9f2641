"""A held-out row has never been trained on."""

import random

import pytest
from tiny import ALONE, rows_for, settings_for, write_jsonl
from tiny_vlm import noise

import surefoot
from surefoot.config import load_config
from surefoot.data.rows.task import Task
from surefoot.jobs.setup import prepare
from surefoot.jobs.splits import read_splits
from surefoot.runs.folder import read_lines
from surefoot.runs.lineage import Lineage


def questions(numbers):
    return [{"prompt": f"q{number}", "completion": "c"} for number in numbers]


def split(purpose="demonstrations", **settings):
    config = load_config({"output": "/nonexistent", "model": "none", **settings})
    return read_splits(config, purpose, purpose, Task(config.prompt, config.system), Lineage.of(config))


def prompts(sets):
    return {example.row["prompt"] for data in sets for example in data.examples}


@pytest.mark.parametrize("seed", range(5))
def test_the_choice_follows_the_prompt_alone(seed):
    rng = random.Random(seed)
    rows = questions(number for number in rng.sample(range(999), 20) for _ in range(rng.randint(1, 3)))
    for amount, count in ((3, 3), (0.25, 5), (0.001, 1)):
        splits = split(data=rows, eval={"holdout": amount})
        held = prompts(splits.held_out)
        assert len(held) == count
        assert [each.row for each in splits.train[0].examples] == [row for row in rows if row["prompt"] not in held]
        assert [each.row for each in splits.held_out[0].examples] == [row for row in rows if row["prompt"] in held]
        for changes in ({"seed": seed + 1}, {"system": "s"}, {"prompt": "Say: {prompt}"}):
            other = split(data=rng.sample(rows, len(rows)), eval={"holdout": amount}, **changes)
            assert prompts(other.held_out) == held
    longer = split(data=rows + questions(range(1000, 1005)), eval={"holdout": 5})
    assert not prompts(longer.held_out) & prompts(split(data=rows, eval={"holdout": 5}).train)
    with pytest.raises(surefoot.InputError, match=r"eval\.holdout=20 leaves nothing"):
        split(data=rows, eval={"holdout": 20})


def test_the_keys_that_runs_store_do_not_change():
    splits = split(data=questions([1]))
    assert splits.keys.of(splits.train[0].examples).tolist() == [7530267129497158631]


def test_files_that_share_prompts_in_any_shape_hold_out_the_same():
    chats = []
    for row in questions(range(10, 40)):
        turns = [("system", "s"), ("user", f" {row['prompt']}\n"), ("assistant", "d")]
        chats.append({"messages": [{"role": role, "content": text} for role, text in turns], "number": row["prompt"]})
    splits = split(data=[questions(range(30)), chats], eval={"holdout": 6}, pretrain={"data": questions(range(40))})
    trained, held = (
        {example.row.get("prompt") or example.row["number"] for data in sets for example in data.examples}
        for sets in (splits.train + splits.pretrain, splits.held_out)
    )
    assert not trained & held and len(trained | held) == 40 and all(len(d.examples) >= 6 for d in splits.held_out)


def test_rows_differ_by_their_text_their_images_or_a_task_outside_the_prompt(tmp_path):
    for number in range(5):
        noise(number).save(tmp_path / f"{number}.png")
    cases = [
        {"data": [{"text": f"t{number}"} for number in range(5)]},
        {"data": [{"q": "Q", "a": "A", "image": f"{tmp_path}/{number}.png"} for number in range(5)]},
        {"data": [{"q": "Go", "a": "A", "system": f"s{number}"} for number in range(5)]},
        {"data": [{"q": "Play", "a": str(number)} for number in range(5)], "environment": "toy_rewards:Nagging"},
    ]
    for case in cases:
        splits = split(**case, eval={"holdout": 2})
        assert (len(splits.train[0].examples), len(splits.held_out[0].examples)) == (3, 2)


def sampled_prompts(run, kind):
    return {sample["prompt"] for file in run.path.glob(f"samples/{kind}-*.jsonl") for sample in read_lines(file)}


def held_out_by(**settings):
    with prepare(surefoot.api.training_config(surefoot.api.Request.of(None, settings)), ALONE) as setup:
        return {example.row["prompt"] for data in setup.inputs.held_out for example in data.examples}


def test_no_branch_or_later_stage_holds_out_what_its_parents_trained_on(llama, tmp_path):
    rows = questions(range(30))
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    changes = {"data": file, "eval.holdout": 5, "steps": 2, "checkpoint.every": 1, "rollout.samples": 2}
    settings = settings_for(llama, output=tmp_path / "parent", **changes)
    parent = surefoot.train(**settings)
    trained, held = sampled_prompts(parent, "step"), sampled_prompts(parent, "eval")
    new = {"output": tmp_path / "child", "steps": 9}
    assert len(trained) == 16 and held_out_by(resume_from=parent.path, seed=1, **new) == held
    for start in ({"resume_from": parent.path}, settings | {"model": parent.path}):
        assert held_out_by(**start | new | {"eval.holdout": 20}) == {row["prompt"] for row in rows} - trained
    assert len(held_out_by(resume_from=parent.checkpoints[1], eval={"holdout": 25}, **new)) == 22

    write_jsonl(tmp_path / "rows.jsonl", [row for row in rows if row["prompt"] not in held] + questions([50, 51]))
    child = surefoot.train(resume_from=parent.path, **new | {"steps": 6})
    last = {sample["prompt"] for sample in read_lines(child.path / "samples" / "eval-rows-000006.jsonl")}
    assert len(last) == 5 and not last & (trained | sampled_prompts(child, "step"))
    (parent.path / "trained-prompts.npz").unlink()
    assert held_out_by(resume_from=child.path, eval={"holdout": 9}, output=tmp_path / "third", steps=9) == last
    with pytest.raises(surefoot.InputError, match="has trained this model on every prompt"):
        held_out_by(
            **settings
            | {"model": child.path, "data": questions(sorted(int(each[1:]) for each in trained))}
            | new
            | {"output": tmp_path / "third"}
        )


def test_rows_that_are_also_trained_on_are_counted_wherever_the_score_is(llama, tmp_path, capsys):
    rows = rows_for("sft", 10)
    run = surefoot.train(**settings_for(llama, "sft", data=rows[:7], eval={"data": rows[4:]}, output=tmp_path / "run"))
    assert [line["trained_on"] for line in run.evaluations] == [3, 3]
    assert capsys.readouterr().err.count("3 of 6 rows are also training data") >= 4
    assert "3 of 6 rows are also training data" in (run.path / "report.html").read_text()
    assert surefoot.evaluate(model=run, data=rows, algorithm="sft", output=tmp_path / "eval")["trained_on"] == 7


@pytest.mark.parametrize(
    ("names", "scored"),
    [
        (["train", "test"], "test"),
        (["train", "test", "validation"], "validation"),
        (["train"], None),
        (["train", "test_a"], None),
    ],
)
def test_a_data_set_with_splits_is_never_scored_on_its_training_split(tmp_path, names, scored):
    datasets = pytest.importorskip("datasets")
    parts = {name: datasets.Dataset.from_list(questions([name])) for name in names}
    datasets.DatasetDict(parts).save_to_disk(tmp_path)
    if scored is None:
        with pytest.raises(surefoot.InputError, match="split"):
            split(data=tmp_path, eval={"data": tmp_path})
    else:
        splits = split(data=tmp_path, eval={"data": tmp_path})
        assert (prompts(splits.train), prompts(splits.held_out)) == ({"qtrain"}, {f"q{scored}"})


def test_a_column_that_no_file_has_is_refused():
    assert split(data=[questions([1]), [{"Ask": "q", "completion": "c"}]], columns={"prompt": "ask"}).train
    with pytest.raises(surefoot.InputError, match=r"columns\.answer=answr names no column"):
        split(data=questions([1]), columns={"answer": "answr"})
