"""What a user meets every day: lines that come when they are known, and figures and warnings that are true."""

import json
import re
from pathlib import Path

from tiny import rows_for, settings_for, write_jsonl

import surefoot
from surefoot.config import load_config
from surefoot.config.paths import with_absolute_paths
from surefoot.errors import InputError
from surefoot.jobs.checks import check
from surefoot.rewards.names import BUILT_IN


def test_check_prints_what_it_knows_of_the_data_before_it_loads_the_model(command, llama, monkeypatch, capsys):
    printed = []

    def load(setup):
        printed.append(capsys.readouterr().out)
        raise InputError("no model")

    monkeypatch.setattr(check, "build_components", load)
    status, out, _ = command(f"check model={llama} data=rows.jsonl rewards=exact")
    assert printed[0].startswith("ok      data: rows: 3 rows") and (status, out) == (2, "failed  model: no model\n")


def test_inspect_shows_a_configs_rows_and_a_push_is_pointed_to_export(command):
    Path("job.yaml").write_text("data: rows.jsonl\nrewards: exact\n")
    assert command("inspect job.yaml")[:2] == command("inspect rows.jsonl algorithm=grpo")[:2]
    status, _, err = command("train push_to_hub=true")
    assert status == 2 and "--push OWNER/NAME" in err


def test_a_default_rate_for_lora_is_a_round_number():
    assert str(load_config({"algorithm": "dpo", "lora.rank": 2}).for_lora(1e-6)) == "1e-05"


def test_a_rewards_extra_values_are_in_the_samples_and_the_evaluations(llama, tmp_path):
    def graded(completion):
        return {"score": len(completion), "letters": 3}

    held_out = {"data": rows_for("grpo", 2, seed=1)}
    run = surefoot.train(**settings_for(llama, rewards=graded, steps=1, eval=held_out, output=tmp_path))
    sample = json.loads((tmp_path / "samples" / "step-000001.jsonl").read_text().splitlines()[0])
    assert sample["rewards"]["graded"]["extras"] == {"letters": 3}
    assert run.evaluations[0]["extras"] == {"graded/letters": 3}


def test_a_reward_model_has_a_true_speed_no_warning_and_no_pass_rate(llama, tmp_path, capsys):
    reward = surefoot.train(**settings_for(llama, "reward", steps=1, output=tmp_path / "reward"))
    said = capsys.readouterr().err
    (line,) = reward.metrics
    assert f" {line['tokens_computed'] / line['seconds']:,.0f} tokens/s" in said and line["tokens_computed"] > 100
    assert said.startswith("Loading ") and "new head" in said and "warning: The reward model" not in said
    result = surefoot.evaluate(model=llama, data=rows_for("grpo", 2), rewards=reward.final, output=tmp_path / "eval")
    assert result["score"] is not None and result["pass@1"] is None


def test_lost_episodes_are_not_called_empty(llama, tmp_path):
    rows = [{"how": "raises"}, {"how": "raises", "again": 1}, {"how": "behaves"}]
    changes = {"agent": "toy_agents:misbehaves", "data": rows, "rewards": [], "rollout.samples": 2, "steps": 1}
    (line,) = surefoot.train(**settings_for(llama, output=tmp_path, **changes)).metrics
    assert (line["failed"], line["empty"]) == (4, 0)


def test_compare_fits_a_terminal_and_lists_no_training_setting_for_an_evaluation(command, llama):
    write_jsonl(Path("held.jsonl"), [row | {"answer": "c"} for row in rows_for("grpo", 3, seed=1)])
    shared = f"model={llama} rewards=toy_rewards:scrambled system={'long_' * 8}"
    command(
        f"train {shared}a data=rows.jsonl eval.data=held.jsonl steps=1 optim.lr=0.01 rollout.max_tokens=4 output=run"
    )
    command(f"eval {shared}b data=held.jsonl rollout.max_tokens=5 output=scored")
    status, out, _ = command("compare run scored")
    assert status == 0 and max(map(len, out.splitlines())) <= 120
    assert re.search(r"rollout.max_tokens +4 +5", out) and "optim.lr" not in out and "\nsteps" not in out


def test_a_reward_models_folder_is_stored_in_full_and_a_built_in_name_is_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("scorer", *BUILT_IN):
        Path(name).mkdir()
    config = with_absolute_paths(load_config({"rewards": ["scorer", *BUILT_IN]}))
    assert [spec.name for spec in config.rewards] == [str(tmp_path / "scorer"), *BUILT_IN]
