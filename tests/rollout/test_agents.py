"""Agents, trained through the server."""

import json
import os
import sys
import urllib.error
from pathlib import Path
from statistics import fmean

import pytest
import torch
import toy_agents
from processes import started
from tiny import (
    assert_same_metrics,
    assert_same_tensors,
    group_of,
    load_plain,
    make_tokenizer,
    plain_gradients,
    plain_logprobs,
    save_model,
    settings_for,
    take_step,
    trainer_for,
)

import surefoot
from surefoot.algorithms.advantages import shaped_reward
from surefoot.config import load_config
from surefoot.jobs.checks.check import check
from surefoot.parallel.exchange import stub
from surefoot.parallel.world import World
from surefoot.rollout.agents.runner import AgentLoop

THINKING = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|><think>{% endif %}"
)
KINDS = {"converses": (3, 0), "drops_reasoning": (3, 2), "summarises": (6, 2), "delegates": (5, 2)}
"""Replies and forks in an episode."""


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("thinker"), tokenizer=make_tokenizer(THINKING))


def job(model, **changes):
    rows = [{"kind": kind, "prompt": "cd"} for kind in KINDS]
    settings = {"agent": "toy_agents:any_kind", "data": rows, "rollout": {"samples": 3, "max_tokens": 6}}
    return settings_for(model, **settings) | changes


@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_is_that_of_each_call_trained_alone(kind, thinker, monkeypatch):
    episodes = []
    play = AgentLoop._play

    async def recorded(self, example, chat):
        result = await play(self, example, chat)
        episodes.append((result, chat.calls()))
        return result

    monkeypatch.setattr(AgentLoop, "_play", recorded)
    changes = {"agent": f"toy_agents:{kind}", "rollout.max_tokens": 6, "rows": 1, "batch.tokens": 90}
    with trainer_for(thinker, **changes, advantage={"scale": "none"}) as trainer:
        metrics, (group,), gradients = take_step(trainer)
    assert (metrics["turns"], metrics["forks"]) == KINDS[kind] and metrics["logprob_gap"] < 1e-5

    reward_of = {trajectory.text: trajectory.reward for trajectory in group.trajectories}
    baseline = fmean(trajectory.reward for trajectory in group.trajectories)
    alone, advantages = [], []
    for result, made in episodes:
        for call in made:
            for choice in call.choices:
                alone.append(group_of(call.prompt.tokens, choice.generation.tokens))
                advantages.append(reward_of[result] - baseline)
    plain = load_plain(thinker)
    logprobs = plain_logprobs(plain, alone)
    total = sum(advantage * each.sum() for advantage, each in zip(advantages, logprobs, strict=True))
    (-total / sum(map(len, logprobs))).backward()
    assert_same_tensors(gradients, plain_gradients(plain), 1e-5)
    assert metrics["tokens_flat"] == sum(len(each.prompt) + len(each.trajectories[0].tokens) - 1 for each in alone)
    assert metrics["tokens_computed"] < metrics["tokens_flat"]


def test_the_length_penalty_looks_at_the_longest_reply(llama):
    with trainer_for(llama, agent="toy_agents:converses", rows=1, shaping={"overlong": 0.5}) as trainer:
        _, (group,) = trainer.step(1)
    for episode in group.trajectories:
        penalty = max(0, max(episode.call_lengths) - 6) / 6
        assert episode.num_tokens > 12
        assert shaped_reward(stub(episode), trainer.config.shaping, 12) == pytest.approx(episode.reward - penalty)


def test_a_lagged_run_resumes_exactly_and_its_report_shows_the_forks(thinker, tmp_path):
    changes = {"rollout": {"samples": 2, "max_tokens": 6, "lag": 1}}
    unbroken = surefoot.train(**job(thinker, output=tmp_path / "unbroken", steps=2, **changes))
    for steps in (1, 2):
        resumed = surefoot.train(**job(thinker, output=tmp_path / "resumed", steps=steps, **changes))
    assert_same_metrics(resumed.metrics, unbroken.metrics)
    assert all(line["engine_gap"] < 1e-5 and line["grad_norm"] > 0 for line in unbroken.metrics)
    page = (unbroken.path / "report.html").read_text()
    assert "call 2 drops the reasoning of message 3 (assistant), which call 1 had" in page


@pytest.mark.skipif(not os.environ.get("SUREFOOT_TEST_ALL"), reason="slow; `make test-all` runs it")
def test_two_workers_with_a_lag_and_a_kill_give_one_workers_run(thinker, tmp_path):
    changes = {"steps": 4, "checkpoint": {"every": 1}, "rollout": {"samples": 3, "max_tokens": 6, "lag": 1}}
    alone = surefoot.train(**job(thinker, output=tmp_path / "alone", **changes))
    with started(job(thinker, output=str(tmp_path / "two"), workers=2, **changes), tmp_path) as command:
        command.reach(2)
        command.worker(1).kill()
        status, said = command.finish()
    assert status == 0 and "Worker 1 was killed" in said, said
    assert_same_metrics(command.run.metrics, alone.metrics)


def test_whatever_goes_wrong_loses_that_episode_alone(llama):
    expected = {
        "behaves": (0.5, "ok", ""),
        "is slow, but at work": (0.5, "ok", ""),
        "never ends": (1.0, "ok", ""),
        "raises": (0.0, "error", "KeyError: 'no such tool'"),
        "dies": (0.0, "error", "exit status 3"),
        "hangs": (0.0, "timeout", "turns.timeout"),
        "silent": (None, "error", "give base_url and api_key to its client"),
        "gives nan": (0.0, "error", "must be a finite number"),
        "gives text": (0.0, "error", "with no `rewards`"),
    }
    changes = {"data": [{"how": how} for how in expected], "turns": {"timeout": 2, "most": 6}, "batch.prompts": 9}
    with trainer_for(llama, agent="toy_agents:misbehaves", rewards=[], **changes, rollout={"samples": 2}) as trainer:
        metrics, groups = trainer.step(1)
    for group in groups:
        reward, status, detail = expected[group.example.row["how"]]
        for episode in group.trajectories:
            assert (episode.reward, episode.scores["agent"].status) == (reward, status)
            assert detail in episode.scores["agent"].detail
    assert (metrics["grader_errors"], metrics["grader_timeouts"], metrics["groups"]) == (10, 2, 8)
    assert (metrics["failed"], metrics["excused"]) == (12, 2)


def test_a_key_ends_with_its_episode(llama, tmp_path):
    def agent(leaks, base_url, api_key):
        import time

        toy_agents.chat(base_url, api_key, [toy_agents.user("c")])
        if leaks:
            return (tmp_path / "key").write_text(api_key)
        while True:
            time.sleep(0.05)
            try:
                if (tmp_path / "key").exists() and (tmp_path / "key").read_text():
                    toy_agents.chat(base_url, (tmp_path / "key").read_text(), [toy_agents.user("c")])
            except urllib.error.HTTPError as error:
                return error.code

    rows = [{"leaks": True}, {"leaks": False}]
    with trainer_for(llama, "ppo", agent=agent, rewards=[], data=rows, rollout={"samples": 1}) as trainer:
        _, groups = trainer.step(1)
    assert [group.trajectories[0].reward for group in groups if not group.example.row["leaks"]] == [401]


def test_a_command_is_an_agent(llama):
    command = f"cmd:{sys.executable} {toy_agents.__file__}"
    with trainer_for(llama, agent=command, rows=1, rewards=[]) as trainer:
        _, (as_reward,) = trainer.step(1)
    with trainer_for(llama, agent=command, rows=1, rewards=lambda completion: int(completion) + 1) as trainer:
        _, (as_answer,) = trainer.step(1)
    lengths = [len(episode.turns[-1]["content"]) for episode in as_reward.trajectories]
    assert [episode.reward for episode in as_reward.trajectories] == lengths and len(set(lengths)) > 1
    assert [episode.reward - 1 for episode in as_answer.trajectories] == lengths


def test_it_learns_and_says_once_that_the_runs_own_sampling_wins(llama, tmp_path, capsys):
    async def agent(topic, base_url, api_key):
        (reply,) = toy_agents.chat(base_url, api_key, [toy_agents.user(topic)], temperature=0)
        return reply["content"].count("a") / max(1, len(reply["content"]))

    changes = {"data": [{"topic": "c"}], "rewards": [], "rollout": {"samples": 16, "max_tokens": 5}, "optim.lr": 2e-2}
    run = surefoot.train(**settings_for(llama, agent=agent, steps=10, output=tmp_path, **changes))
    rewards = [line["reward"] for line in run.metrics]
    assert rewards[0] < 0.1 and rewards[-1] > 0.4
    said = capsys.readouterr().err
    assert said.count("'temperature' is ignored") == 1
    assert json.loads(next(tmp_path.glob("samples/step-*")).read_text().splitlines()[0])["turns"][0]["content"] == "c"


def test_check_shows_where_and_why_an_episode_forks(thinker, tmp_path):
    rows = [{"kind": "summarises", "prompt": "cd"}]
    findings = check(load_config(job(thinker, data=rows, output=tmp_path)), World(torch.device("cpu")))
    (text,) = [finding.text for finding in findings if finding.name == "agent"]
    assert "got 6 replies" in text and "calls that fork: 2" in text
    assert "call 3 has message 1 (user) where call 2 had a message of the role system" in text
    assert "cd, so far" in text and "in the text of message 2 (user), where call 2 had 'cd'" in text
    assert all(finding.verdict != "failed" for finding in findings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"agent": "toy_agents:misbehaves"}, "no row can fill its parameter 'how'"),
        ({"agent": "toy_agents:user"}, "must take the parameters base_url and api_key"),
        ({"agent": "cmd:no-such-program x"}, "there is no program 'no-such-program'"),
        ({"tools": "python"}, "runs its own tools"),
        ({"algorithm": "sft"}, "samples nothing for `agent`"),
    ],
)
def test_wrong_input_is_refused_before_anything_is_sampled(changes, message, llama, tmp_path):
    with pytest.raises(surefoot.InputError, match=message):
        surefoot.train(**job(llama, output=tmp_path, **changes))


def test_a_resumed_run_notices_that_its_commands_script_has_changed(llama, tmp_path):
    script = tmp_path / "agent.py"
    for steps in (1, 2):
        script.write_text(f"{Path(toy_agents.__file__).read_text()}\nSTEPS = {steps}\n")
        changes = {"agent": f"cmd:{sys.executable} {script}", "steps": steps, "rollout.samples": 2}
        run = surefoot.train(**settings_for(llama, rows=1, output=tmp_path / "run", **changes))
    assert [change["name"] for change in run.changes] == ["steps", "the code of agent"]
