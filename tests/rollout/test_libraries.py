"""verifiers and OpenEnv, as they ship. `make test-environments` installs them."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest
from processes import wait_until
from scripted_turns import play
from tiny import take_step, trainer_for

from surefoot import InputError
from surefoot.config import load_config

NEEDS_OPENENV = pytest.mark.skipif(not find_spec("openenv"), reason="see `make test-environments`")
NEEDS_VERIFIERS = pytest.mark.skipif(not find_spec("verifiers"), reason="see `make test-environments`")
TASK_SET = """
import verifiers.v1 as vf

__all__ = ["Letters"]


class LettersConfig(vf.TasksetConfig):
    letter: str = "a"


class Letter(vf.Task[vf.TaskData]):
    @vf.reward
    async def length(self, trace) -> float:
        return len(trace.last_reply)


class Letters(vf.Taskset[Letter, LettersConfig]):
    def load(self):
        return [Letter(vf.TaskData(prompt=self.config.letter * count), self.config.task) for count in (1, 2)]
"""


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """The URL of the environment that `openenv init` writes. It allows one session, and pays 0.1 for a character."""
    folder = tmp_path_factory.mktemp("echo")
    template = Path(find_spec("openenv").origin).parent / "cli" / "templates" / "openenv_env"
    for source in [template / "models.py", *template.glob("server/*.py")]:
        target = folder / str(source.relative_to(template)).replace("__ENV_NAME__", "echo")
        target.parent.mkdir(exist_ok=True)
        target.write_text(source.read_text().replace("__ENV_NAME__", "echo").replace("__ENV_CLASS_NAME__", "Echo"))
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        address = placeholder.getsockname()

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    command = [sys.executable, "-m", "uvicorn", "server.app:app", "--port", str(address[1]), "--log-level", "critical"]
    with subprocess.Popen(command, cwd=folder) as server:
        try:
            wait_until(is_listening, 120)
            yield f"http://127.0.0.1:{address[1]}"
        finally:
            server.kill()


@NEEDS_OPENENV
def test_an_openenv_server_gives_its_rewards_and_a_bad_action_is_only_an_error(echo, roomy):
    scripts = [['{"message": "cde"}', "cdefg"], ['{"wrong": 1}', "12"]]
    with trainer_for(roomy, environment=f"openenv:{echo}", rewards=[], turns={"most": 2}) as trainer:
        assert trainer.rollouts.environments.pool.concurrency == 1
        group, prompts = play(trainer, scripts)
        assert '"required": ["message"]' in trainer.inputs.tokenizer.decode(prompts[0])
    assert [episode.reward for episode in group.trajectories] == pytest.approx([0.8, 0.2])
    good, bad = (episode.turns[1]["content"] for episode in group.trajectories)
    assert json.loads(good) == {"echoed_message": "cde", "message_length": 3}
    assert bad.startswith("Error: ") and "message: Field required" in bad


@NEEDS_OPENENV
def test_reasoning_does_not_reach_an_openenv_server(echo, roomy):
    with trainer_for(roomy, environment=f"openenv:{echo}", rewards=[], turns={"most": 1}) as trainer:
        group, _ = play(trainer, [["<think>abc</think>de"], ["<think>abc"]])
    assert [episode.reward for episode in group.trajectories] == pytest.approx([0.2, 0.0])


def test_a_missing_openenv_server_is_named(llama):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        environment = f"openenv:http://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(InputError, match="no OpenEnv server answers"), trainer_for(llama, environment=environment):
            pass


def test_a_task_set_brings_its_rows_and_its_config_can_be_loaded_again():
    config = load_config({"model": "m", "environment": "verifiers:letters?letter=c"})
    assert [spec.name for spec in config.data] == [config.agent] == ["verifiers:letters?letter=c"]
    assert load_config(config.model_dump(by_alias=True)) == config


@contextmanager
def on_task_set(model, reference):
    settings = {"environment": reference, "data": reference, "rewards": [], "rollout": {"samples": 3, "max_tokens": 8}}
    with trainer_for(model, **settings, turns={"most": 2, "concurrency": 1}) as trainer:
        yield trainer


@NEEDS_VERIFIERS
def test_an_installed_task_set_trains_with_its_own_rewards(byte_model, tmp_path, monkeypatch):
    (tmp_path / "letters.py").write_text(TASK_SET)
    monkeypatch.syspath_prepend(tmp_path)
    with on_task_set(byte_model, "verifiers:letters?letter=c") as trainer:
        metrics, groups, _ = take_step(trainer)
    episodes = [episode for group in groups for episode in group.trajectories]
    assert {episode.turns[0]["content"] for episode in episodes} == {"c", "cc"}
    assert [episode.reward for episode in episodes] == [len(episode.text.strip()) for episode in episodes]
    assert metrics["grad_norm"] > 0 and metrics["logprob_gap"] < 1e-5
    for option, said in (("agent.harness.id=bash", "with no sandbox"), ("leter=c", "leter")):
        with pytest.raises(InputError, match=said), on_task_set(byte_model, f"verifiers:letters?{option}"):
            pass


@NEEDS_OPENENV
@NEEDS_VERIFIERS
def test_a_task_set_that_ships_with_verifiers_gives_its_rewards(echo, byte_model):
    with on_task_set(byte_model, f"verifiers:openenv?base_url={echo}") as trainer:
        metrics, (group,), _ = take_step(trainer)
    assert (metrics["turns"], metrics["grader_errors"]) == (2, 0)
    for episode in group.trajectories:
        said = [turn["content"].strip() for turn in episode.turns if turn["role"] == "assistant"]
        assert episode.reward == pytest.approx(0.1 * sum(map(len, said)))
