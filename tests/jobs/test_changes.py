"""A resumed run that differs from its checkpoint says so, and one that does not stays quiet."""

import datetime
import os
import shutil

import pytest
import yaml
from tiny import ALONE, TEMPLATE, make_tokenizer, rows_for, save_model, settings_for, trainer_for, write_jsonl

import surefoot
from surefoot import InputError, RunError
from surefoot.config import load_config
from surefoot.jobs import train as jobs

pytestmark = pytest.mark.usefixtures("shared_graders")

CODE = """
def reward(completion):
    return len(set(completion)) * {reward}


def advantage(rewards):
    return (rewards - rewards.mean()) * {advantage}


def loss(logprobs, advantages):
    return -logprobs * advantages * {loss}


def tool(a: int) -> int:
    return a * {tool}


class Game:
    def reset(self, row):
        return ""

    def step(self, reply):
        return "", {environment}, True
"""
OWN_CLASS = "from surefoot.algorithms import Sft\nclass Own(Sft):\n    level = {}\n"


@pytest.fixture
def train(llama, tmp_path):
    def run(algorithm="sft", **changes):
        return surefoot.train(**settings_for(llama, algorithm, **{"output": tmp_path / "run"} | changes))

    return run


def changed(run):
    return {change["name"]: change["step"] for change in run.changes if change["name"] != "steps"}


def stored_settings(run):
    return yaml.safe_load((run.path / "config.yaml").read_text())


def files_of(run):
    return {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}


def test_each_setting_is_printed_and_recorded_with_its_step(train, capsys):
    train(steps=2)
    train(steps=3, optim={"lr": 0.01, "weight_decay": 0.1})
    assert "from step 3 on: optim.lr was 0.001, and is now 0.01" in capsys.readouterr().err
    run = train(steps=4, optim={"lr": 0.01, "weight_decay": 0.1}, batch={"prompts": 2, "tokens": 99})
    assert changed(run) == {"optim.lr": 3, "optim.weight_decay": 3, "batch.prompts": 4}
    assert [(change["old"], change["new"]) for change in run.changes if change["name"] == "steps"] == [(2, 3), (3, 4)]


def test_a_finished_run_is_not_returned_for_other_settings(train):
    run = train(steps=2)
    before = files_of(run)
    for changes, words in [
        ({"steps": 1}, "already done 2 steps, more than the 1"),
        ({"steps": 2, "optim.lr": 0.5}, "optim.lr was 0.001, and is now 0.5"),
        ({"steps": 2, "eval.data": rows_for("sft", 2)}, "held-out data has changed"),
    ]:
        with pytest.raises(InputError, match=words):
            train(**changes)
        assert files_of(run) == before
    train(steps=2, checkpoint={"keep": 5}, batch={"tokens": 99}, rollout={"max_tokens": 3})
    assert (run.path / "config.yaml").read_bytes() == before[run.path / "config.yaml"] and not run.changes


def test_a_stopped_run_may_end_early_only_if_its_steps_were_those_of_the_shorter_run(llama, tmp_path, train):
    for schedule in ("constant", "linear"):
        config = load_config(
            settings_for(llama, "sft", steps=9, output=tmp_path / schedule, optim={"schedule": schedule})
        )
        with pytest.raises(RunError, match="after step 1"):
            jobs.train(config, ALONE, lambda: True)
    assert stored_settings(train(steps=1, output=tmp_path / "constant"))["steps"] == 1
    with pytest.raises(InputError, match="steps was 9, and is now 1"):
        train(steps=1, output=tmp_path / "linear", optim={"schedule": "linear"})


def test_a_change_under_which_no_step_was_saved_is_forgotten(train, monkeypatch):
    run = train(steps=1)
    with monkeypatch.context() as patch:
        patch.setattr("surefoot.training.loop.TrainingLoop.step", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(steps=2, optim={"lr": 0.5})
    train(steps=1)
    assert not run.changes and stored_settings(run)["optim"]["lr"] == 0.001


def test_code_in_files_counts_by_what_it_says(train, tmp_path):
    def run(steps, file, heading="", **numbers):
        usual = dict.fromkeys(("reward", "advantage", "loss", "tool", "environment"), 1)
        file.write_text(heading + CODE.format(**usual | numbers))
        code = {"rewards": f"{file}:reward", "environment": f"{file}:Game"}
        code |= {"advantage.function": f"{file}:advantage", "loss.function": f"{file}:loss"}
        return train("grpo", steps=steps, rows=2, **code)

    run(1, tmp_path / "a.py")
    assert not changed(run(2, tmp_path / "moved.py", "# A comment.\n\nUNUSED = 1\n", tool=2))
    assert changed(run(3, tmp_path / "a.py", reward=2, advantage=2, loss=2, environment=2)) == {
        f"the code of {name}": 3 for name in ("the reward reward", "environment", "advantage.function", "loss.function")
    }


def test_an_algorithm_class_and_closures(train, tmp_path):
    def tool_of(factor):
        def times(a: int) -> int:
            return factor * a

        return times

    def scaled(factor):
        return lambda completion: factor * len(set(completion))

    for steps, level in enumerate([1, 1, 2], 1):
        (tmp_path / "own.py").write_text(OWN_CLASS.format(level))
        own = train(steps=steps, algorithm_class=f"{tmp_path}/own.py:Own", tools=[tool_of(level)])
        closure = train("grpo", steps=steps, rows=2, rewards=[scaled(level)], output=tmp_path / "closure")
    assert changed(own) == {"the code of algorithm_class": 3, "the code of the tool times": 3}
    assert changed(closure) == {"the code of the reward lambda": 3}


def test_a_reward_models_weights_and_rows_count_but_not_where_they_lie(train, tmp_path):
    def run(steps, folder, bias, note):
        judge = tmp_path / folder / "judge"
        save_model(judge, classifier=True, num_labels=1, edit=lambda model: model.score.weight.add_(bias))
        held_out = write_jsonl(tmp_path / folder / "test.jsonl", [{"prompt": note}])
        rows = [{"prompt": "c", "note": note}]
        return train("grpo", steps=steps, rewards=str(judge), data=rows, eval={"data": held_out})

    run(1, "a", 0.0, "c")
    assert not changed(run(2, "b", 0.0, "c"))
    assert list(changed(run(3, "b", 1.0, "d"))) == ["the reward model judge", "the held-out data", "the data's columns"]


def test_the_best_checkpoint_is_chosen_among_scores_of_the_present_reward(train):
    def run(steps, values):
        def reward(completion, held):
            return values[0] if held else len(set(completion))

        rows = [{"prompt": "c", "held": False}]
        held_out = {"data": [{"prompt": "d", "held": True}], "every": 1}
        return train("grpo", steps=steps, data=rows, rewards=[reward], eval=held_out, checkpoint={"keep": 1})

    run(1, [100.0])
    result = run(3, [1.0])
    assert [line["score"] for line in result.evaluations] == [100, 100, 1, 1]
    assert [change["affects_scores"] for change in result.changes] == [False, True]
    assert "step-000001" not in os.listdir(result.path / "checkpoints")
    assert "step-000001" not in os.listdir(run(4, [1.0]).path / "checkpoints")


def test_a_run_keeps_the_date_on_which_it_began(train, tmp_path):
    before = datetime.date.today()
    run = train(steps=1)
    assert before <= datetime.date.fromisoformat(stored_settings(run)["date"]) <= datetime.date.today()
    shutil.rmtree(run.path)
    dated = save_model(tmp_path / "dated", tokenizer=make_tokenizer("{{ strftime_now('%Y%m%d') }}" + TEMPLATE))
    settings = settings_for(dated, "sft", output=run.path, eval={"holdout": 2})
    surefoot.train(**settings, steps=1, date="2001-02-03")
    surefoot.train(**settings, steps=2)
    assert stored_settings(run)["date"] == "2001-02-03" and not changed(run)
    again = surefoot.evaluate(**settings | {"model": run, "output": tmp_path / "eval"})
    assert again["loss"] == pytest.approx(run.evaluations[-1]["loss"])


def test_the_router_loss_is_off_in_new_runs_that_sample(tmp_path):
    experts = save_model(tmp_path / "experts", "qwen3_moe", num_hidden_layers=1, router_aux_loss_coef=0.7)
    for algorithm, weight in [("grpo", 0), ("sft", 0.7), ("dpo", 0.7), ("reward", 0)]:
        with trainer_for(experts, algorithm) as trainer:
            assert trainer.policy.router_weight == weight
            assert ("router_loss" in trainer.step(1)[0]) == bool(weight)
    with pytest.raises(InputError, match=r"loss\.router=0\.5 would be ignored"):
        surefoot.train(**settings_for(experts, "reward", loss={"router": 0.5}, output=tmp_path / "reward"))
    surefoot.train(**settings_for(experts, steps=1, loss={"router": 0.5}, output=tmp_path / "run"))
    run = surefoot.train(**settings_for(experts, steps=2, output=tmp_path / "run"))
    assert stored_settings(run)["loss"]["router"] == 0.5 and "router_loss" in run.metrics[1] and not changed(run)
