"""With a sampler that only waits, a lagged step should take about the longer of its two phases."""

import time

import numpy as np
from shapes import trainer_for

from surefoot.groups import Completion


def waiting_for(seconds: float):
    def generate(model, requests, deliver, greedy) -> None:
        time.sleep(seconds)
        for index, request in enumerate(requests):
            for sibling, key in enumerate(request.keys):
                tokens = np.random.default_rng(key % 2**32).integers(1000, size=request.max_tokens)
                columns = {"sampler": np.full(len(tokens), -7, np.float32)}
                deliver(index, sibling, Completion(tokens, np.ones(len(tokens), bool), "length", columns=columns))

    return generate


for wait, lag in [(0, 0), (1, 0), (1, 1), (3, 0), (3, 1)]:
    with trainer_for("tiny", {"rollout": {"lag": lag}, "steps": 5}) as trainer:
        trainer.session.rollouts.sampler.generate = waiting_for(wait)
        trainer.watch.accepts = lambda *_: True  # These tokens have no real log-probs.
        seconds = [trainer.step(step)[0]["seconds"] for step in (1, 2, 3)]
        trainer.source.close()
    print(f"sampling waits {wait} s, rollout.lag={lag}: {seconds[-1]:.2f} s a step")
