"""`advantage.turn_discount`, against returns that are worked out by hand."""

import numpy as np
import pytest
from scripted_turns import call, play
from tiny import trainer_for

from surefoot.parallel.exchange import stub


def advantages_of(model, scripts, **changes):
    settings = {"environment": "toy_rewards:Nagging", "rewards": [], "advantage.turn_discount": 0.5} | changes
    with trainer_for(model, **settings) as trainer:
        group, _ = play(trainer, scripts)
        first, *others = group.trajectories
        (whole,), _ = trainer.algorithm.advantages([group], 1)
        (shared,), _ = trainer.algorithm.advantages([group.with_trajectories([first, *map(stub, others)])], 1)
    assert shared.trajectories[0].columns["advantage"].tolist() == whole.trajectories[0].columns["advantage"].tolist()
    return [episode.columns["advantage"] for episode in whole.trajectories]


def test_a_turn_gets_its_return_standardised_over_all_turns_of_the_group(roomy):
    first, second = advantages_of(roomy, [["a", "cc", "aa"], ["c", "aaa", "c"]])
    returns = np.array([1.5, 1, 2, 1.5, 3, 0])
    expected = (returns - 1.5) / (1 + 1e-6)
    assert first == pytest.approx(np.repeat(expected[:3], [2, 3, 3]))
    assert second == pytest.approx(np.repeat(expected[3:], [2, 4, 2]))


def test_a_tool_turn_has_no_reward_and_other_rewards_go_to_the_last_turn(roomy):
    used = call("add", a=1, b=2)
    changes = {"tools": "toy_rewards:add", "rewards": lambda completion: 8.0, "advantage.baseline": "none"}
    (only,) = advantages_of(roomy, [["a", used, "c", "a"]], **changes)
    assert only == pytest.approx(np.repeat([2.125, 2.25, 4.5, 9], [2, len(used) + 1, 2, 2]))


def test_equal_episodes_teach_nothing(roomy):
    assert not np.concatenate(advantages_of(roomy, [["a", "c", "aa"]] * 2)).any()
