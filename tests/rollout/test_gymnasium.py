"""Environments that are written for Gymnasium, against the library itself."""

import json
import sys

import gymnasium
import pytest
from scripted_turns import play
from tiny import trainer_for

from surefoot import InputError
from surefoot.ops.draw import derive_seed
from surefoot.rollout.gymnasium_env import RegisteredEnvironment


def test_a_registered_environment_plays_as_it_does_in_gymnasium(roomy):
    expected = gymnasium.make("CartPole-v1")
    observations = [expected.reset(seed=derive_seed(0) % 2**32)[0].tolist()]
    terminated = False
    while not terminated:
        observation, _, terminated, _, _ = expected.step(1)
        observations.append(observation.tolist())
    settings = {"environment": "gymnasium:CartPole-v1", "rewards": [], "turns": {"most": 30}}
    with trainer_for(roomy, data=[{"prompt": "q"}], **settings) as trainer:
        group, _ = play(trainer, [["0? no, 1"] * 30, ["7"] * 30], limit=3500)
    trajectory, invalid = group.trajectories
    shown = [turn["content"] for turn in trajectory.turns if turn["role"] == "user"]
    # A reply that is no action takes a step all the same.
    assert invalid.turns[1]["content"].startswith("Error: reply with a number from 0 to 1.")
    assert invalid.reward == (len(invalid.turns) + 1) / 2
    assert group.example.prompt[-1]["content"] == f"q\n\n{json.dumps(observations[0])}"
    assert list(map(json.loads, shown)) == observations[1:-1]
    assert (trajectory.reward, trajectory.stop) == (len(observations) - 1, "end")


def test_a_class_gets_the_row_and_the_text_and_may_truncate(roomy):
    class Spelling(gymnasium.Env):
        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.word = options["word"]
            return int(self.np_random.integers(10**9)), {}

        def step(self, action):
            return "again", float(action == self.word), action == self.word, action == "quit", {}

    with trainer_for(roomy, environment=Spelling, rewards=[], data=[{"prompt": "q", "word": "cab"}]) as trainer:
        group, _ = play(trainer, [["a", "cab"], ["quit"]])
    assert [(each.reward, each.stop) for each in group.trajectories] == [(1, "end"), (0, "length")]
    generator, _ = gymnasium.utils.seeding.np_random(derive_seed(0) % 2**32)
    assert group.example.prompt[-1]["content"] == f"q\n\n{generator.integers(10**9)}"


@pytest.mark.parametrize(("name", "message"), [("Pendulum-v1", "text or one number"), ("CartPol-v1", "CartPole")])
def test_what_cannot_be_played_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        RegisteredEnvironment(name)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(InputError, match=r"pip install '\.\[gymnasium\]'"):
        RegisteredEnvironment("CartPole-v1")
