"""Samples a long tail of lengths on real weights, with and without `rollout.speculate`.

python benchmarks/speculation.py GSM8K_FOLDER [key=value ...]
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from sampling import Request, timed
from step import trainer_for

from surefoot.groups import Group
from surefoot.sampling.base import SamplingParams

PROMPTS = 4
SAMPLES = 8
SHORTEST = 16
LONGEST = 1024
TEMPERATURES = (1.0, 0.6)
DRAFTED = 8


def long_tail(groups: list[Group], temperature: float) -> list[Request]:
    """Lengths are spread evenly on a log scale, and each prompt has short and long ones."""
    lengths = np.geomspace(SHORTEST, LONGEST, PROMPTS * SAMPLES).round().astype(int).tolist()
    requests = []
    for seed, length in enumerate(lengths):
        index = seed % PROMPTS
        requests.append((groups[index].prompt, SamplingParams(seed, length, temperature, group=index)))
    return requests


def main(gsm8k: str, *changes: str) -> None:
    with trainer_for("short", Path(gsm8k), 1, [f"rollout.max_tokens={LONGEST}", *changes]) as (trainer, setup):
        engine = trainer.source.rollouts.engine
        # With no way to stop, each completion has the length that it was given.
        policy = replace(trainer.source.policy, banned=torch.tensor(sorted(engine.stop_rules.token_ids)))
        print("| Temperature | `rollout.speculate` | Passes | Drafted | Accepted | Per pass with a draft | Seconds |")
        for temperature in TEMPERATURES:
            requests = long_tail(setup.inputs.train[0].groups, temperature)
            for engine.speculate in (0, DRAFTED):
                _, seconds = timed(engine, policy, requests)
                stats = engine.stats
                per_pass = 1 + stats.accepted / max(1, stats.drafting_rows)
                cells = (temperature, engine.speculate, stats.passes, stats.drafted, stats.accepted)
                print("|", " | ".join(map(str, cells)), f"| {per_pass:.2f} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
