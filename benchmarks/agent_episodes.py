"""Times the update on an agent's episodes against training each call alone, and plays many episodes at once.

python benchmarks/agent_episodes.py [tree] [many]
"""

import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import torch
from episodes import save_tiny_model
from workloads import MODEL

from surefoot.algorithms import Term
from surefoot.config import load_config
from surefoot.groups import Group, Trajectory
from surefoot.jobs.build import Components, build_components
from surefoot.jobs.setup import prepare
from surefoot.parallel.world import World
from surefoot.rollout.runner import RolloutRequest

TURNS = 8
EPISODES_IN_A_TREE = 2
EPISODES_AT_ONCE = 1024
AGENT = """
import random, time
import openai

def converse(rules, turns, sleeps, base_url, api_key, model):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "system", "content": " ".join(f"Rule {number}: be exact." for number in range(rules))}]
    for _ in range(turns):
        messages.append({"role": "user", "content": f"The tool says {random.randrange(1000)}. Go on."})
        messages.append(client.chat.completions.create(model=model, messages=messages).choices[0].message)
        time.sleep(random.uniform(0, sleeps))
    return 1.0
"""


@contextmanager
def played(model: str, row: dict, episodes: int) -> Iterator[tuple[Components, Group, float]]:
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/agent.py", "w") as file:
            file.write(AGENT)
        config = load_config({"model": model, "agent": f"{folder}/agent.py:converse", "data": [row]})
        with prepare(config, World(torch.device("cpu"))) as setup:
            components = build_components(setup)
            request = RolloutRequest({0: setup.inputs.train[0].groups[0]}, episodes, max_tokens=16)
            began = time.perf_counter()
            (group,) = components.rollouts.run(components.policy, request)
            yield components, group, time.perf_counter() - began


def calls_alone(group: Group) -> Iterator[Group]:
    """These episodes have no forks, so all that comes before a reply is its prompt."""
    for episode in group.trajectories:
        assert episode.forked_calls == 0 and len(episode.leaves) == 1
        places = np.split(np.flatnonzero(episode.loss_mask), np.cumsum(episode.call_lengths)[:-1])
        for reply in places:
            prompt = np.concatenate([group.prompt, episode.tokens[: reply[0]]])
            yield Group(group.example, prompt, (Trajectory(episode.tokens[reply], np.ones(len(reply), bool)),))


def tree() -> None:
    with played(MODEL, {"rules": 75, "turns": TURNS, "sleeps": 0}, EPISODES_IN_A_TREE) as (components, group, _):

        def update(one_group: Group) -> tuple:
            term = Term("loss", "policy", [one_group], 1, lambda _, scores: (-scores.values.sum(), {}), per_token=True)
            began = time.perf_counter()
            result = components.learner.forward_backward([term])
            return time.perf_counter() - began, result

        alone = [update(call) for call in calls_alone(group)]
        seconds, result = update(group)
    flat_seconds = sum(each for each, _ in alone)
    assert result.tokens_flat == sum(each.tokens_computed for _, each in alone)
    print(f"The prompt that the episodes share has {len(group.prompt)} tokens.")
    print(f"tokens_flat {result.tokens_flat}, tokens_computed {result.tokens_computed}")
    print(
        f"Each call alone: {flat_seconds:.1f} s. As a tree: {seconds:.1f} s, {flat_seconds / seconds:.1f} times as fast"
    )


def many() -> None:
    peaks = {"processes": 0, "descriptors": 0, "bytes": 0}
    finished = threading.Event()
    free_before = psutil.virtual_memory().available

    def watch() -> None:
        while not finished.wait(2):
            with suppress(psutil.Error):
                trainer = psutil.Process()
                found = {"processes": len(trainer.children(recursive=True)), "descriptors": trainer.num_fds()}
                found["bytes"] = free_before - psutil.virtual_memory().available
                peaks.update({name: max(peaks[name], found[name]) for name in peaks})

    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        with played(folder, {"rules": 1, "turns": 4, "sleeps": 2}, EPISODES_AT_ONCE) as (_, group, seconds):
            finished.set()
    lost = sum(episode.reward is None for episode in group.trajectories)
    print(
        f"{len(group.trajectories)} episodes in {seconds:.0f} s, {lost} lost. At most {peaks['processes']} processes,"
    )
    print(f"{peaks['descriptors']} descriptors in the trainer and {peaks['bytes'] / 1e9:.1f} GB in all")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("tree", "many"):
        {"tree": tree, "many": many}[name]()
