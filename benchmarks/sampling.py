"""Times sampling alone, in the native sampler and in vLLM. Starting vLLM and sending it the weights do not count.

python benchmarks/sampling.py GSM8K_FOLDER PYTHON_WITH_VLLM [short long]
"""

import sys
import tempfile
import time
from pathlib import Path

from step import trainer_for

from surefoot.sampling.base import Request

ROUNDS = 2


def tokens_per_second(workload: str, gsm8k: Path, changes: list[str]) -> float:
    with trainer_for(workload, gsm8k, 1, changes) as (trainer, _):
        session, settings, rates, drawn = trainer.session, trainer.config.rollout, [], []
        requests = [
            Request(group.prompt, range(index * settings.samples, (index + 1) * settings.samples), settings.max_tokens)
            for index, group in enumerate(session.inputs.train[0].groups)
        ]
        for _ in range(ROUNDS):
            drawn.clear()
            with session.rollouts.sampler.serving(session.policy) as model:
                began = time.perf_counter()
                session.rollouts.sampler.generate(model, requests, lambda *given: drawn.append(len(given[2].tokens)))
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
