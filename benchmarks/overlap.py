"""With a sampler that only waits, a lagged step should take about the longer of its two phases."""

import asyncio
from statistics import fmean

import numpy as np
from shapes import trainer_for

from surefoot.sampling.base import Generation


def waiting_for(seconds: float):
    async def generate(prompt, params, images=()) -> Generation:
        await asyncio.sleep(seconds)
        tokens = np.random.default_rng(params.seed % 2**32).integers(1000, size=params.max_tokens)
        return Generation(tokens, np.full(len(tokens), -7, np.float32), "length")

    return generate


def step_seconds(wait: float, lag: int) -> float:
    with trainer_for("tiny", {"rollout": {"lag": lag, "max_tokens": 64}, "steps": 5}) as trainer:
        trainer.source.rollouts.engine.generate = waiting_for(wait)
        trainer.health.check_logprob_gap = lambda *_: None  # These tokens have no real log-probs.
        seconds = [trainer.step(step)[0]["seconds"] for step in (1, 2, 3, 4)]
        trainer.source.close()
    return fmean(seconds[2:])


update = step_seconds(0, 0)
for wait in (update / 2, update * 2):
    plain, lagged = (step_seconds(wait, lag) for lag in (0, 1))
    print(f"update {update:.1f} s, sampling {wait:.1f} s: a step takes {plain:.1f} s, with a lag {lagged:.1f} s")
