"""GRPO steps on SmolLM2 with replies of very different lengths, with and without `rollout.carry`.

python benchmarks/carry.py [--carry 256] [--steps 3] [key=value ...]

The weights stand still, and each step begins the same prompts. The carried run is measured once it trains as many
groups in a step as it begins.
"""

import argparse
import math

import numpy as np
import torch
from workloads import MODEL

from surefoot.config import load_config, read_settings
from surefoot.config.parse import merge
from surefoot.groups import trajectories_of
from surefoot.jobs.build import build_components, build_training_loop
from surefoot.jobs.setup import prepare
from surefoot.parallel.world import World

LIMIT = 1024
PROMPTS = (
    "What is the capital of France?",
    "What is two plus two?",
    "Write a very long story, in ten chapters, about a lighthouse keeper.",
    "Translate 'good morning' into Spanish.",
    "Which planet is the largest?",
    "Name the author of Hamlet.",
    "In one sentence, why is the sky blue?",
    "What colour is a ripe banana?",
)


def measure(changes: dict, warm_up: int, steps: int) -> tuple[float, float]:
    """Prints a run's figures, and returns its seconds and its decoding passes for each trained token."""
    rows = [{"prompt": [{"role": "user", "content": prompt}]} for prompt in PROMPTS]
    settings = {"model": MODEL, "data": rows, "rewards": "workloads:text_hash", "optim.lr": 1e-30, "steps": 99}
    settings |= {"batch": {"prompts": len(rows), "shuffle": False}, "rollout": {"samples": 2, "max_tokens": LIMIT}}
    with prepare(load_config(merge(merge({}, settings), changes)), World(torch.device("cpu"))) as setup:
        loop = build_training_loop(setup, build_components(setup))
        results = [loop.step(step) for step in range(1, 1 + warm_up + steps)][warm_up:]
    lengths = [each.num_tokens for _, groups in results for each in trajectories_of(groups)]
    seconds, sampling, passes = (
        sum(metrics[name] for metrics, _ in results) for name in ("seconds", "seconds_rollout", "decode_passes")
    )
    least, median, most = np.percentile(lengths, [0, 50, 100])
    print(
        f"rollout.carry={setup.config.rollout.carry}: {sum(lengths)} trained tokens, in replies of {least:.0f} to "
        f"{most:.0f} with a median of {median:.0f}; {passes} passes; {seconds:.0f} s, of which {sampling:.0f} sample"
    )
    return seconds / sum(lengths), passes / sum(lengths)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--carry", type=int, default=256)
    parser.add_argument("--steps", type=int, default=3)
    arguments, words = parser.parse_known_args()
    given = read_settings(words, takes_file=False)
    warm_up = math.ceil(LIMIT / arguments.carry) - 1
    plain = measure(given, 0, arguments.steps)
    carried = measure(merge(given, {"rollout.carry": arguments.carry}), warm_up, arguments.steps)
    print(f"Per trained token: {plain[0] / carried[0]:.2f} times as fast, in {carried[1] / plain[1]:.2f} of the passes")
