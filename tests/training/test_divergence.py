"""Updates that ruin the model are warned of, in every method. test_runs.py checks that healthy runs are not."""

import pytest
from tiny import settings_for

import surefoot
from surefoot.config import load_config
from surefoot.training.divergence import DivergenceDetector


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "reward", "grpo", "ppo"])
def test_too_high_a_learning_rate_is_named_once(llama, tmp_path, capsys, algorithm):
    surefoot.train(**settings_for(llama, algorithm, rows=40, steps=5, optim={"lr": 3}, output=tmp_path))
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "diverged" in line]
    assert "optim.lr=3" in warning and "diverged" in (tmp_path / "warnings.jsonl").read_text()


def test_a_resumed_run_is_compared_with_its_beginning(llama, tmp_path, capsys):
    surefoot.train(**settings_for(llama, "sft", steps=1, optim={"lr": 3}, output=tmp_path))
    assert "diverged" not in capsys.readouterr().err
    surefoot.train(**settings_for(llama, "sft", steps=3, optim={"lr": 3}, output=tmp_path))
    assert "diverged" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("algorithm", "name", "values", "words"),
    [
        ("sft", "loss", [0.68, 61], "loss has risen from 0.68 to 61"),
        ("sft", "loss", [2.0, 9, 8, 7, 7, 7], "stays there"),
        ("sft", "loss", [0.1, 3, 2, 12, 0.5, 2, 3, 1], None),
        ("reward", "loss", [0.69, 0.5, 4, 0.3, 0.2, 0.9], None),
        ("dpo", "chosen", [0, -1, -3, -5], None),
        ("dpo", "chosen", [0, -20, -90], "preferred replies has fallen"),
        ("grpo", "entropy", [0.8, 5, 7], "entropy has risen"),
        ("grpo", "entropy", [0.8, 1.4, 0.5, 0.3, 0.1, 0.01], None),
        ("grpo", "reward", [0.7, 0.8] * 4 + [0.1, 0, 0], "reward has fallen"),
        ("grpo", "reward", [0.2, 0.8] * 4 + [0.1, 0.2, 0.1], None),
        ("ppo", "value_loss", [0.004, 0.5, 600], "value_loss has risen"),
        ("ppo", "pretrain_loss", [3, 14, 15], "pretrain_loss has risen"),
    ],
)
def test_curves(algorithm, name, values, words):
    divergence = DivergenceDetector(load_config({"algorithm": algorithm}), vocabulary=50_000, reply_tokens=100)
    found = [divergence.observe({name: value, "groups": 8, "trained_tokens": 300}) for value in values]
    if words:
        assert words in found[-1]
    else:
        assert not any(found)
