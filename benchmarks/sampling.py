"""Times sampling alone, in the native engine and in vLLM. Starting vLLM and sending it the weights do not count.

python benchmarks/sampling.py GSM8K_FOLDER PYTHON_WITH_VLLM [short long]
"""

import asyncio
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from step import trainer_for

from surefoot.models.model import Model
from surefoot.sampling.base import Engine, Generation, SamplingParams, run_to_completion

ROUNDS = 3

Request = tuple[np.ndarray, SamplingParams]


def timed(engine: Engine, policy: Model, requests: Sequence[Request]) -> tuple[list[Generation], float]:
    """From an empty cache."""

    async def generate_all() -> list[Generation]:
        return await asyncio.gather(*(engine.generate(*request) for request in requests))

    with engine.serving(policy):
        began = time.perf_counter()
        generations = run_to_completion(generate_all())
        return generations, time.perf_counter() - began


def tokens_per_second(trainer, setup) -> float:
    settings = trainer.config.rollout
    requests = []
    for index, group in enumerate(setup.inputs.train[0].groups):
        for _ in range(settings.samples):
            requests.append((group.prompt, SamplingParams(len(requests), settings.max_tokens, group=index)))
    generations, seconds = timed(trainer.source.rollouts.engine, trainer.source.policy, requests)
    return sum(len(generation.tokens) for generation in generations) / seconds


def main(gsm8k: str, python: str, *workloads: str) -> None:
    for workload in workloads or ("short", "long"):
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            vllm = ["rollout.engine=vllm", f"vllm.python={python}", "vllm.options=--enforce-eager", f"output={folder}"]
            runs = [stack.enter_context(trainer_for(workload, Path(gsm8k), 1, changes)) for changes in ([], vllm)]
            # They take turns, so that a drift in the machine's speed meets both.
            ours, theirs = np.max([[tokens_per_second(*run) for run in runs] for _ in range(ROUNDS)], axis=0)
        print(f"{workload}: {ours:.0f} tokens/s, vLLM {theirs:.0f}: {ours / theirs:.2f} times as fast", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
