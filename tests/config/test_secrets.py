"""Secrets stay where they are."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import toy_agents
from reporting.test_loggers import OFFLINE
from scripted_turns import call, play
from tiny import rows_for, settings_for, trainer_for

import surefoot
from surefoot.cli.importing import run_import
from surefoot.config import Config
from surefoot.redaction import hide_secrets
from surefoot.reporting.comparison import compare_runs

SECRET = "Zq7-not-for-anyone"


@pytest.mark.parametrize(
    "form",
    [
        *(
            {name: "@"}
            for name in ("api_key", "apiKey", "OPENAI_API_KEY", "hf_token", "token", "key", "openai_key", "password")
        ),
        {"options": {"headers": {"Authorization": "@"}, "clients": [{"client_secret": "@"}]}},
        {"api_keys": ["@", "@"]},
        {"options": ["--enforce-eager", "--api-key", "@", "--hf-token=@"]},
        "cmd:agent --token @ --steps 3",
        "cmd:env MY_API_KEY=@ agent --password='@'",
        "mcp:server --api-key \"@\" --header 'Authorization: Bearer @' -H 'X-Api-Key: @'",
        "mcp:https://me:@@example.org/mcp?access_token=@&page=2",
        """cmd:agent --config '{"api_key": "@"}'""",
    ],
)
def test_a_secret_is_hidden_and_nothing_else_is(form):
    def filled(secret):
        return json.loads(json.dumps(form).replace("@@", "@\\u0040").replace("@", secret))

    assert hide_secrets(filled(SECRET)) == filled("<hidden>") == hide_secrets(filled("<hidden>"))


def test_a_secret_with_no_name_is_known_by_its_shape_or_its_variable(monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", SECRET)
    assert hide_secrets(f"cmd:agent -k {SECRET} sk-{'aB1' * 8}") == "cmd:agent -k <hidden> <hidden>"


def test_ordinary_settings_are_left_alone():
    options = {"answer_key": "answer", "eos_token": "END", "max_tokens": 5, "key_env": "MY_KEY", "token": "<|end|>"}
    plain = Config().model_dump(mode="json") | {
        "system": "The password: swordfish",
        "model": "/models/task-sk-1234567890123456789",
        "rewards": [{"name": "mine.py:check_token", "options": options}, {"name": "auth:score"}],
        "agent": "cmd:agent --max-tokens 50 --key-file a.txt --no-auth --url http://127.0.0.1:80/v1",
    }
    assert hide_secrets(plain) == plain


def files_with_the_secret(folder):
    return [file.name for file in folder.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


def test_no_file_or_message_of_a_run_holds_one_and_the_same_command_resumes(llama, tmp_path, capsys):
    def keyed(completion, api_key):
        if len(completion) % 2:
            raise ValueError(f"{api_key} is refused")
        return len(completion)

    def settings(secret, **changes):
        rewards = {"name": keyed, "options": {"api_key": secret}}
        agent = f"cmd:{sys.executable} {toy_agents.__file__} --token {secret}"
        return settings_for(llama, rows=4, rewards=rewards, agent=agent, eval={"holdout": 2}, **changes)

    surefoot.train(**settings(SECRET, steps=1, output=tmp_path / "run"))
    run = surefoot.train(**settings(SECRET + "2", steps=2, output=tmp_path / "run"))
    surefoot.evaluate(**settings(SECRET, output=tmp_path / "eval"))
    assert [change["name"] for change in run.changes] == ["steps"] and not files_with_the_secret(tmp_path)
    said = capsys.readouterr().err
    assert "is refused" in said and SECRET not in said + compare_runs([run.path, tmp_path / "eval"]).as_text()
    with pytest.raises(surefoot.InputError, match="agent has <hidden> in place of a secret"):
        surefoot.train(run.path / "config.yaml", steps=3, rewards="toy_rewards:scrambled")


@pytest.mark.parametrize("name", ["wandb", "mlflow", "swanlab"])
def test_no_tracker_gets_one_from_the_settings_or_the_command_line(llama, tmp_path, name):
    pytest.importorskip(name)
    (tmp_path / "mine.py").write_text("def keyed(completion, api_key):\n    return len(completion)\n")
    (tmp_path / "rows.json").write_text(json.dumps(rows_for("grpo", 2)))
    words = [f"model={llama}", "data=rows.json", f"rewards={{name: mine.py, options: {{api_key: {SECRET}}}}}"]
    command = [sys.executable, "-m", "surefoot", "train", *words, f"loggers={name}", "rollout.max_tokens=3"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | OFFLINE, capture_output=True, text=True, check=True)
    assert "logger failed" not in done.stderr and not files_with_the_secret(tmp_path)


def test_an_imported_script_loses_its_keys(tmp_path, capsys, caplog):
    (tmp_path / "run.sh").write_text(
        f"export WANDB_API_KEY={SECRET}1\npython -m verl.trainer.main_ppo actor_rollout_ref.model.path=a/b "
        "data.train_files=t.parquet algorithm.adv_estimator=grpo custom_reward_function.path=r.py "
        f"+custom_reward_function.reward_kwargs.api_key={SECRET}2 +trainer.hub_token={SECRET}3 +other=$WANDB_API_KEY\n"
    )
    run_import(tmp_path / "run.sh", [], [], None)
    printed = capsys.readouterr().out
    assert "api_key: <hidden>" in printed and SECRET not in printed


SPY = """
import json, os, sys
open(sys.argv[1], "w").write(json.dumps([dict(os.environ), sys.stdin.read() if sys.argv[2:] else None]))
"""


@pytest.fixture
def secrets_around(monkeypatch):
    for name in ("HF_TOKEN", "JUDGE_API_KEY", "DATABASE", "WANTED"):
        monkeypatch.setenv(name, SECRET)
    monkeypatch.setenv("https_proxy", "http://me:word@127.0.0.1:1")


def assert_is_plain(variables):
    assert [name for name, value in variables.items() if SECRET in value or "me:word" in value] == ["WANTED"]
    assert "PATH" in variables


@pytest.mark.parametrize("rewards", [[], "exact"])
def test_a_command_agent_gets_a_plain_environment_and_no_gold(llama, tmp_path, secrets_around, rewards):
    shown = {"topic": "t", "extra_info": {"index": 1}, "messages": [{"role": "user", "content": "c"}]}
    row = shown | {"Target": "4", "solution": "4", "reward_model": {"ground_truth": "4"}}
    row["extra_info"] = {"index": 1, "answer": "4"}
    row["messages"] = [*shown["messages"], {"role": "assistant", "content": "4"}]
    agent = "cmd:" + shlex.join([sys.executable, "-c", SPY, str(tmp_path / "seen"), "stdin"])
    changes = {"data": [row], "columns.answer": "Target", "turns.env": "WANTED", "rollout.samples": 1}
    with trainer_for(llama, "ppo", agent=agent, rewards=rewards, **changes) as trainer:
        trainer.step(1)
    variables, line = json.loads((tmp_path / "seen").read_text())
    assert_is_plain(variables)
    assert json.loads(line) == (shown if rewards else row)


def test_an_mcp_command_gets_a_plain_environment(roomy, tmp_path, secrets_around):
    server = Path(__file__).parents[1] / "mcp_server.py"
    spy = f"{SPY}\nos.execv(sys.executable, [sys.executable, {str(server)!r}])"
    tools = "mcp:" + shlex.join([sys.executable, "-c", spy, str(tmp_path / "seen")])
    with trainer_for(roomy, tools=tools, turns={"env": "WANTED"}) as trainer:
        assert_is_plain(json.loads((tmp_path / "seen").read_text())[0])
        (tmp_path / "seen").unlink()
        play(trainer, [[call("tally", amount=1), "done"]])
    assert_is_plain(json.loads((tmp_path / "seen").read_text())[0])
