"""Times the planner on 4,096 sequences of up to 32k tokens for 1,024 workers, and says how evenly it divides them."""

import random
import time
from itertools import zip_longest
from statistics import fmean

from surefoot.groups import Leaf
from surefoot.packing.planner import GroupShape, plan_micro_batches

WORKERS, BUDGET = 1024, 34_816
rng = random.Random(0)
LENGTHS = {
    "uniform": lambda: rng.randint(1, 32_768),
    "log-normal around 8k": lambda: min(32_768, round(rng.lognormvariate(9, 0.8))),
}

for name, length in LENGTHS.items():
    shapes = [GroupShape(rng.randint(50, 2048), [[Leaf(length())] for _ in range(16)]) for _ in range(256)]
    began = time.perf_counter()
    plans = plan_micro_batches(shapes, WORKERS, BUDGET)
    seconds = time.perf_counter() - began
    loads = [sum(item.num_tokens for batch in own for item in batch) for own in plans]
    # Under full sharding, workers wait for each other after every micro-batch.
    turns = list(zip_longest(*plans, fillvalue=[]))
    lockstep = sum(max(sum(item.num_tokens for item in batch) for batch in turn) for turn in turns)
    print(
        f"{name}: {seconds * 1000:.0f} ms; the busiest worker has {max(loads) / fmean(loads):.3f} times the mean; "
        f"{len(turns)} micro-batches in lockstep take {lockstep / fmean(loads):.2f} times the mean"
    )
