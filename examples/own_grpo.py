"""GRPO on the demo's word problems, written with `surefoot.Trainer`: python examples/own_grpo.py"""

import numpy as np

import surefoot
from surefoot.cli.problems import make_problems, right_and_finished

STEPS = 18
PROMPTS = 8


def accuracy(trainer: surefoot.Trainer, rows: list[dict]) -> float:
    return float(np.mean([group.trajectories[0].reward for group in trainer.sample(rows, greedy=True)]))


problems = make_problems(seed=0, train=STEPS * PROMPTS, held_out=100)
with surefoot.Trainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    rewards=right_and_finished,
    rollout={"samples": 8, "max_tokens": 32, "temperature": 0.8},
    optim={"lr": 3e-5, "schedule": "linear"},
    steps=STEPS,
) as trainer:
    before = accuracy(trainer, problems.held_out)
    for step in range(STEPS):
        groups = trainer.sample(problems.train[step * PROMPTS : (step + 1) * PROMPTS])
        rewards = np.array([[trajectory.reward for trajectory in group.trajectories] for group in groups])
        advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-6)
        trainer.forward_backward(groups, advantages=advantages)
        metrics = trainer.optim_step()
        print(f"step {step + 1}: reward {rewards.mean():.2f}, gradient norm {metrics['grad_norm']:.2f}", flush=True)
    print(f"Held-out accuracy: {before:.0%} before, {accuracy(trainer, problems.held_out):.0%} after")
    trainer.save("runs/own-grpo")
