"""What one worker receives and holds of a GRPO step. Threads stand in for the workers, and no model runs.

The exchange, the advantages and the plan are the real ones. Sizes are those of the pickles that would be sent.
"""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch

from surefoot.algorithms import choose_algorithm
from surefoot.config import load_config
from surefoot.groups import Example, Group, Score, Trajectory, trajectories_of
from surefoot.learner.microbatches import MicrobatchRunner
from surefoot.parallel import exchange
from surefoot.parallel.world import World

PROMPT, REPLY, SAMPLES, BUDGET = 256, 8192, 16, 34_816
STEPS = [(2048, 64), (8192, 64), (8192, 256)]
"""(trajectories, workers)"""
ALGORITHM = choose_algorithm(load_config({"rewards": "math", "rollout.max_tokens": REPLY}))


@dataclass(frozen=True)
class PaperWorld(World):
    barrier: threading.Barrier = None
    board: list = None
    received: dict = field(default_factory=lambda: {"stubs": 0, "tokens": 0})

    def _post(self, message):
        self.board[self.rank] = message
        self.barrier.wait()
        messages = list(self.board)
        self.barrier.wait()
        return messages

    def _receive(self, kind, messages):
        self.received[kind] += sum(size for rank, (_, size) in enumerate(messages) if rank != self.rank)
        return [item for item, _ in messages]

    def all_gather_object(self, item):
        return self._receive("stubs", self._post((item, len(pickle.dumps(item)))))

    def all_to_all(self, outgoing):
        posted = self._post([(item, len(pickle.dumps(item))) for item in outgoing])
        return self._receive("tokens", [messages[self.rank] for messages in posted])


def sampled_trajectory(number: int) -> Trajectory:
    """Its arrays take no memory here, and their full size in a pickle."""
    tokens, mask, logprobs = (np.broadcast_to(kind(1), REPLY) for kind in (np.int32, np.bool_, np.float32))
    reward = float(number % 3 == 0)
    return Trajectory(tokens, mask, reward=reward, scores={"math": Score(reward)}, columns={"sampler": logprobs})


def one_worker(world: PaperWorld, prompts: list[Group]) -> tuple[float, ...]:
    sampled = {
        divmod(number, SAMPLES): sampled_trajectory(number) for number in world.local_range(len(prompts) * SAMPLES)
    }
    groups = exchange.share_stubs(world, exchange.assemble_groups(world, prompts, SAMPLES, sampled))
    groups = exchange.share_stubs(world, ALGORITHM.advantages(groups, 1)[0])
    (term,) = ALGORITHM.terms(ALGORITHM.normalize(groups)[0], 1)
    schedule = MicrobatchRunner(world, BUDGET, PROMPT + REPLY, lockstep=False).schedule(term.groups, packed=True)
    held = [trajectory for trajectory in trajectories_of(schedule.groups) if not trajectory.is_remote]
    stubs = [trajectory for trajectory in trajectories_of(schedule.groups) if trajectory.is_remote]
    return world.received["tokens"], world.received["stubs"], len(pickle.dumps(held)), len(pickle.dumps(stubs))


for trajectories, workers in STEPS:
    prompts = [Group(Example(""), np.full(PROMPT, index, np.int32)) for index in range(trajectories // SAMPLES)]
    barrier, board = threading.Barrier(workers), [None] * workers
    worlds = [PaperWorld(torch.device("cpu"), rank, workers, barrier=barrier, board=board) for rank in range(workers)]
    with ThreadPoolExecutor(workers) as threads:
        most = np.max(list(threads.map(one_worker, worlds, [prompts] * workers)), axis=0) / 1e6
    everything = trajectories * len(pickle.dumps(sampled_trajectory(0))) / 1e6
    print(
        f"{trajectories} trajectories ({everything:.0f} MB as sampled) on {workers} workers: one receives at most "
        f"{most[0]:.1f} MB of tokens and {most[1]:.1f} MB of stubs, and holds {most[2]:.1f} MB and {most[3]:.1f} MB",
        flush=True,
    )
