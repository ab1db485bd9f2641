"""The episodes that a tiny model needs to learn a quiz of six turns, with and without `advantage.turn_discount`.

python benchmarks/racing/race_turns.py FOLDER [--seeds 5] [--rates 1e-3 3e-3] [--discounts null 0 0.5]
"""

import argparse
from itertools import product
from pathlib import Path
from statistics import fmean, geometric_mean

import torch
from race_tasks import tiny_model

from surefoot.config import load_config, read_settings
from surefoot.jobs.build import build_components, build_training_loop
from surefoot.jobs.setup import prepare
from surefoot.parallel.world import World

TARGET = 0.8
MOST_STEPS = 60
WINDOW = 3
"""The steps over which the reward is averaged. Every quiz is new, so it needs no held-out rows."""


def episodes_needed(model: str, output: Path, words: list[str]) -> int:
    """Returns the episodes that are played until the target is reached, or the budget if it is not."""
    settings = {"model": model, "data": [{"prompt": "o"}] * 2, "environment": "race_rewards:Quiz", "output": output}
    settings |= {"template": "{prompt}{response}", "rollout.stop": list("abcdefghijklmno"), "steps": MOST_STEPS}
    config = load_config(settings | {"batch.prompts": 2, "precision": "fp32"} | read_settings(words, takes_file=False))
    rewards = []
    with prepare(config, World(torch.device("cpu"))) as setup:
        loop = build_training_loop(setup, build_components(setup))
        while len(rewards) < MOST_STEPS and fmean(rewards[-WINDOW:] or [0]) < TARGET:
            rewards.append(loop.step(len(rewards) + 1)[0]["reward"])
    return len(rewards) * config.batch.prompts * config.rollout.samples


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--rates", nargs="+", default=["1e-3", "3e-3"])
    parser.add_argument("--discounts", nargs="+", default=["null", "0", "0.5"])
    given = parser.parse_args()
    for rate, discount in product(given.rates, given.discounts):
        words = [f"optim.lr={rate}", f"advantage.turn_discount={discount}"]
        runs = [[*words, f"seed={seed}"] for seed in range(given.seeds)]
        needed = [episodes_needed(tiny_model(given.folder), given.folder / "unused", run) for run in runs]
        print(*words, f"{geometric_mean(needed):.0f} episodes", needed, flush=True)
