"""Times an update on a tree of 8 episodes of 6 turns under a 600-token system prompt, against its flat sequences.

python benchmarks/trees.py [TOKEN_BUDGET ...]
"""

import sys
import time

import numpy as np
import torch
from workloads import MODEL

from surefoot.algorithms import Term
from surefoot.config.sections import Optim
from surefoot.data.prefixes import share_prompt
from surefoot.groups import Example, Trajectory
from surefoot.learner.learner import Learner
from surefoot.learner.microbatches import MicrobatchRunner
from surefoot.learner.optimizer import Optimizer
from surefoot.models.loader import LoadOptions, load_model
from surefoot.models.spec import resolve_model
from surefoot.ops.host import keep_freed_memory
from surefoot.parallel.shard import Placement
from surefoot.parallel.world import World

SYSTEM, EPISODES, TURNS = 600, 8, 6
OBSERVATION, REASONING, ANSWER = 20, 40, 20
rng = np.random.default_rng(0)


def tokens(count: int) -> np.ndarray:
    return rng.integers(100, 40_000, count)


def episode(system: np.ndarray) -> list[Trajectory]:
    """One sequence per turn, as under a template that drops the reasoning from earlier turns."""
    history, sequences = system, []
    for _ in range(TURNS):
        history, answer = np.concatenate([history, tokens(OBSERVATION)]), tokens(ANSWER)
        whole = np.concatenate([history, tokens(REASONING), answer])
        sequences.append(Trajectory(whole, np.arange(len(whole)) >= len(history)))
        history = np.concatenate([history, answer])
    return sequences


def timed(learner: Learner, episodes: list, budget: int) -> tuple:
    learner.runner.budget = budget
    groups = [share_prompt(Example(""), episodes)]
    began = time.perf_counter()
    term = Term("loss", "policy", groups, 1, lambda _, scores: (-scores.values.sum(), {}), per_token=True)
    result = learner.forward_backward([term])
    return time.perf_counter() - began, result


def main(budgets: list[int]) -> None:
    keep_freed_memory()
    world = World(torch.device("cpu"))
    model = load_model(resolve_model(MODEL), Placement(world), LoadOptions(trainable=True))
    optimizer = Optimizer(model.trained_weights(), Optim(), 1e-6, world)
    learner = Learner({"policy": model}, MicrobatchRunner(world, 1, 1, lockstep=False), {"policy": optimizer})
    system = tokens(SYSTEM)
    episodes = [episode(system) for _ in range(EPISODES)]
    timed(learner, [episodes[0][-1:]], 1)  # Warms up.
    # With a budget of 1, each sequence runs alone. All episodes have one shape, so one gives the rate.
    seconds, flat = timed(learner, episodes[:1], 1)
    assert flat.tokens_computed == flat.tokens_flat
    rate = flat.tokens_flat / seconds
    print(f"flat: {rate:.0f} tokens/s, so {seconds * EPISODES:.0f} s for {flat.tokens_flat * EPISODES}", flush=True)
    for budget in budgets:
        seconds, tree = timed(learner, episodes, budget)
        predicted = tree.tokens_computed / rate
        print(
            f"batch.tokens={budget}: {tree.tokens_computed} of {tree.tokens_flat} tokens in {seconds:.1f} s, "
            f"{seconds / predicted:.2f} times the {predicted:.1f} s that their share predicts",
            flush=True,
        )


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]] or [1280, 3072])
