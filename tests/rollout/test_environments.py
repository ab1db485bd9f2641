"""An environment's life: from its reset to its close."""

import os
import random
import threading

from processes import started, wait_until
from scripted_turns import call, play
from tiny import END, assert_same_metrics, favour, rows_for, save_model, settings_for, trainer_for
from toy_environments import noted

import surefoot
from surefoot.ops.draw import derive_seed
from surefoot.reporting.metrics import rollout_metrics


def test_a_connection_lasts_for_its_episode_and_is_closed_however_that_ends(roomy, tmp_path):
    def crash():
        os._exit(1)

    scripts = [
        ["a", "b", "end"],
        ["a", call("crash"), "end"],
        ["a"] * 3,
        ["a", "raise"],
        ["a", "hang"],
        ["a", "die"],
    ]
    settings = {"environment": "toy_environments:Connected", "tools": [crash], "turns": {"most": 3, "timeout": 2}}
    with trainer_for(roomy, data=[{"prompt": "q", "folder": str(tmp_path)}], rewards=[], **settings) as trainer:
        group, _ = play(trainer, scripts)
        opened = noted(tmp_path, "opened")
        closed = noted(tmp_path, "closed")
    assert [each.reward for each in group.trajectories] == [1 + 2 + 3, 1 + 2, 1 + 2 + 3, 0, 0, 0]
    metrics = rollout_metrics([group])
    assert (metrics["grader_errors"], metrics["grader_timeouts"], metrics["tool_failures"]) == (2, 1, 1)
    # One more was reset for the prompt, and the one that died could not close.
    assert len(set(opened)) == len(scripts) + 1 and len(set(opened) & set(closed)) == len(closed) == len(scripts)


def test_siblings_start_from_copies_and_random_is_seeded_for_each_call(roomy):
    class Dice:
        def reset(self, row):
            self.secret = os.urandom(4).hex()
            return random.random()

        def step(self, reply):
            return self.secret, random.random(), reply == "end"

    with trainer_for(roomy, environment=Dice, rewards=[], data=[{"prompt": "q"}]) as trainer:
        group, _ = play(trainer, [["a", "end"]] * 2)
    assert group.example.prompt[-1]["content"] == f"q\n\n{random.Random(derive_seed(0)).random()}"
    assert len({each.turns[1]["content"] for each in group.trajectories}) == 1
    for sibling, trajectory in enumerate(group.trajectories):
        seeds = [derive_seed(derive_seed(0, sibling), parts) for parts in (1, 3)]
        assert trajectory.reward == sum(random.Random(seed).random() for seed in seeds)


def test_an_environment_that_can_be_neither_copied_nor_repeated_says_so(roomy):
    class Unrepeatable:
        def reset(self, row):
            self.lock = threading.Lock()
            return os.urandom(8).hex()

        def step(self, reply):
            return "", 1, True

    with trainer_for(roomy, environment=Unrepeatable, rewards=[]) as trainer:
        (trajectory,) = play(trainer, [["a"]])[0].trajectories
    assert trajectory.reward is None and "must draw only from `random`" in trajectory.scores["environment"].detail


def test_a_reset_that_crashes_loses_only_its_prompt(llama):
    class Fragile:
        def reset(self, row):
            if row["prompt"] == "b":
                os._exit(1)

        def step(self, reply):
            return "", len(reply), True

    rows = [{"prompt": "a"}, {"prompt": "b"}]
    with trainer_for(llama, environment=Fragile, rewards=[], data=rows) as trainer:
        metrics, _ = trainer.step(1)
    assert (metrics["sampled"], metrics["grader_errors"]) == (8, 4) and metrics["reward"] > 0


def test_a_killed_run_closes_its_environments_and_goes_on_as_if_unbroken(tmp_path):
    model = save_model(tmp_path / "model", edit=favour(END, 0.7))
    rows = [row | {"folder": str(tmp_path)} for row in rows_for("grpo", 2)]
    changes = {"environment": "toy_environments:Erratic", "rewards": [], "rollout": {"max_tokens": 40, "lag": 1}}
    settings = settings_for(str(model), data=rows, steps=3, checkpoint={"every": 1}, **changes)
    killed = settings | {"output": str(tmp_path / "killed")}
    with started(killed, tmp_path) as command:
        command.reach(1)
        wait_until(lambda: len(noted(tmp_path, "opened")) > len(noted(tmp_path, "closed")), 20)
        command.process.kill()
        command.finish()
    assert set(noted(tmp_path, "opened")) <= set(noted(tmp_path, "closed"))
    resumed = surefoot.train(**killed | {"turns": {"concurrency": 3}})
    unbroken = surefoot.train(**settings, output=tmp_path / "unbroken")
    assert_same_metrics(resumed.metrics, unbroken.metrics)
    assert sum(line["grader_errors"] for line in unbroken.metrics) > 0
