"""Times sampling alone, in the native sampler and in vLLM. Starting vLLM and sending it the weights do not count.

python benchmarks/sampling.py GSM8K_FOLDER PYTHON_WITH_VLLM [short long]
"""

import sys
import tempfile
import time
from pathlib import Path

from step import trainer_for

from surefoot.sampling.base import GenerationRequest

ROUNDS = 2


def tokens_per_second(workload: str, gsm8k: Path, changes: list[str]) -> float:
    with trainer_for(workload, gsm8k, 1, changes) as (trainer, setup):
        engine, settings, rates, drawn = trainer.source.rollouts.engine, trainer.config.rollout, [], []
        requests = [
            GenerationRequest(
                group.prompt, range(index * settings.samples, (index + 1) * settings.samples), settings.max_tokens
            )
            for index, group in enumerate(setup.inputs.train[0].groups)
        ]
        for _ in range(ROUNDS):
            drawn.clear()
            with engine.serving(trainer.source.policy) as model:
                began = time.perf_counter()
                engine.generate(model, requests, lambda *given: drawn.append(len(given[2].tokens)))
                rates.append(sum(drawn) / (time.perf_counter() - began))
    return max(rates)


def main(gsm8k: str, python: str, *workloads: str) -> None:
    for workload in workloads or ("short", "long"):
        with tempfile.TemporaryDirectory() as folder:
            vllm = ["rollout.engine=vllm", f"vllm.python={python}", "vllm.options=--enforce-eager", f"output={folder}"]
            ours, theirs = (tokens_per_second(workload, Path(gsm8k), changes) for changes in ([], vllm))
        print(f"{workload}: {ours:.0f} tokens/s, vLLM {theirs:.0f}: {ours / theirs:.2f} times as fast", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
