"""Expert iteration on the demo's word problems: python examples/expert_iteration.py

Each round samples, keeps the shortest right answer that was ever found for each problem, and fine-tunes on those.
"""

import random
from statistics import fmean

import surefoot
from surefoot.cli.problems import make_problems, right_and_finished

ROUNDS = 3
BATCH = 6


def accuracy(trainer: surefoot.Trainer, rows: list[dict]) -> float:
    return fmean(group.trajectories[0].reward for group in trainer.sample(rows, greedy=True))


problems = make_problems(seed=0, train=24, held_out=100)
best: dict[int, surefoot.Group] = {}
with surefoot.Trainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    rewards=right_and_finished,
    rollout={"samples": 8, "max_tokens": 32, "temperature": 0.8},
    optim={"lr": 5e-5},
) as trainer:
    before = accuracy(trainer, problems.held_out)
    for number in range(ROUNDS):
        for index, group in enumerate(trainer.sample(problems.train)):
            right = [trajectory for trajectory in group.trajectories if trajectory.reward]
            if index in best:
                right += best[index].trajectories
            if right:
                best[index] = group.with_trajectories([min(right, key=lambda trajectory: len(trajectory.tokens))])
        solved = random.Random(number).sample(list(best.values()), len(best))
        for start in range(0, len(solved), BATCH):
            batch = solved[start : start + BATCH]
            trainer.forward_backward(batch, advantages=[[1.0]] * len(batch))
            trainer.optim_step()
        print(f"round {number + 1}: {len(best)} of {len(problems.train)} problems have an answer", flush=True)
    print(f"Held-out accuracy: {before:.0%} before, {accuracy(trainer, problems.held_out):.0%} after")
