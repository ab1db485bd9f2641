"""Times sampling alone: plain, in int8 and with LoRA, beside vLLM and llama.cpp. Loading the weights does not count.

python benchmarks/sampling.py GSM8K_FOLDER [short long one] [key=value ...] [--vllm PYTHON] [--gguf Q8_0_FILE]

`one` is a single request. With --gguf, llama.cpp's llama-bench must be on PATH.
"""

import argparse
import asyncio
import json
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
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


def tokens_per_second(trainer, setup, alone: bool, precision: str | None = None) -> float:
    settings = trainer.config.rollout
    requests = []
    for index, group in enumerate(setup.inputs.train[0].groups):
        for _ in range(settings.samples):
            requests.append((group.prompt, SamplingParams(len(requests), settings.max_tokens, group=index)))
    if alone:
        requests = requests[:1]
    policy = replace(trainer.source.policy, sampled_in=precision)
    generations, seconds = timed(trainer.source.rollouts.engine, policy, requests)
    return sum(len(generation.tokens) for generation in generations) / seconds


def llama_cpp_rate(gguf: str, prompt: int, tokens: int) -> float:
    """The tokens that are generated per second, with the time to read the prompt, as ours are counted."""
    options = ["-p", "0", "-n", "0", "-pg", f"{prompt},{tokens}", "-r", "1", "-t", str(torch.get_num_threads())]
    done = subprocess.run(["llama-bench", "-m", gguf, *options, "-o", "json"], capture_output=True, check=True)
    return tokens / (json.loads(done.stdout)[0]["avg_ns"] / 1e9)


def compare(workload: str, arguments: argparse.Namespace, stack: ExitStack) -> None:
    alone = workload == "one"
    changes = ["optim.name=adafactor", *(word for word in arguments.words if "=" in word)]

    def load(*more: str) -> tuple:
        return stack.enter_context(trainer_for("short" if alone else workload, arguments.gsm8k, 1, [*changes, *more]))

    trainer, setup = load()
    rates = {
        "native": partial(tokens_per_second, trainer, setup, alone),
        "int8": partial(tokens_per_second, trainer, setup, alone, "int8"),
        "LoRA": partial(tokens_per_second, *load("lora.rank=16"), alone),
    }
    if arguments.vllm:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        vllm = ["rollout.engine=vllm", f"vllm.python={arguments.vllm}", "vllm.options=--enforce-eager"]
        rates["vLLM"] = partial(tokens_per_second, *load(*vllm, f"output={folder}"), alone)
    if arguments.gguf and alone:
        prompt = len(setup.inputs.train[0].groups[0].prompt)
        rates["llama.cpp"] = partial(llama_cpp_rate, arguments.gguf, prompt, trainer.config.rollout.max_tokens)
    # They take turns, so that a drift in the machine's speed meets all.
    best = np.max([[rate() for rate in rates.values()] for _ in range(ROUNDS)], axis=0)
    figures = ", ".join(f"{name} {rate:.0f}" for name, rate in zip(rates, best, strict=True))
    print(f"{workload}, in tokens/s: {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("words", nargs="*", help="workloads, and settings to change")
    parser.add_argument("--vllm", help="the Python of an environment with vLLM")
    parser.add_argument("--gguf", help="the model as llama.cpp's Q8_0")
    arguments = parser.parse_args()
    for workload in [word for word in arguments.words if "=" not in word] or ("short", "long", "one"):
        with ExitStack() as stack:
            compare(workload, arguments, stack)


if __name__ == "__main__":
    main()
