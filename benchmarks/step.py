"""Times a training step against the machine's matmul limit, and against TRL. See docs/performance.md.

python benchmarks/step.py GSM8K_FOLDER [short long sft dpo] [--peer PYTHON_WITH_TRL] [--steps N]
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import torch
from workloads import MODEL, NEW_TOKENS, PROMPTS, SAMPLES, peak_gb, rows_of

BODY, WHOLE = 106.2e6, 134.5e6
"""Weights that a prompt token and a completion token pass through."""


def matmul_rate(dtype: torch.dtype) -> float:
    inputs, weight = torch.randn(2048, 576, dtype=dtype), torch.randn(3072, 576, dtype=dtype)
    best = float("inf")
    for _ in range(20):
        began = time.perf_counter()
        torch.nn.functional.linear(inputs, weight)
        best = min(best, time.perf_counter() - began)
    return 2 * 2048 * 576 * 3072 / best


def run_ours(workload: str, gsm8k: Path, steps: int) -> dict:
    from surefoot.config import load_config
    from surefoot.parallel.world import World
    from surefoot.training.loop import Trainer
    from surefoot.training.session import Session, prepare

    settings = {"model": MODEL, "data": rows_of(workload, gsm8k, steps), "batch.prompts": PROMPTS[workload]}
    if workload in NEW_TOKENS:
        settings |= {
            "rewards": "workloads:text_hash",
            "rollout": {"samples": SAMPLES, "max_tokens": NEW_TOKENS[workload]},
        }
    else:
        settings["algorithm"] = workload
    with prepare(load_config(settings | {"batch.shuffle": False}), World(torch.device("cpu"))) as prepared:
        trainer = Trainer(Session(prepared))
        records = [trainer.step(step + 1)[0] for step in range(steps)]
        # Measured here too, where freed memory is kept and the product pays for no page faults.
        figures = {"peak_gb": peak_gb(), "precision": prepared.config.precision}
        rate = max(matmul_rate(dtype) for dtype in (torch.float32, torch.bfloat16))
    return min(records, key=lambda record: record["seconds"]) | figures | {"rate": rate}


def in_own_process(*command: object) -> dict:
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def report(workload: str, arguments: argparse.Namespace, rate: float) -> None:
    ours = in_own_process(sys.executable, __file__, arguments.gsm8k, workload, "--steps", arguments.steps, "--one")
    print(f"{workload}: {ours['seconds']:.1f} s a step in {ours['precision']}, peak {ours['peak_gb']:.2f} GB")
    if workload in NEW_TOKENS:
        rate = max(rate, ours["rate"])
        limit = 8 * (BODY * ours["prompt_tokens"] + WHOLE * ours["completion_tokens"]) / rate
        print(f"  sampling {ours['seconds_rollout']:.1f} s, update {ours['seconds_update']:.1f} s")
        print(f"  {ours['prompt_tokens']} prompt and {ours['completion_tokens']} completion tokens")
        print(f"  limit {limit:.1f} s at {rate / 1e9:.0f} GFLOP/s: {limit / ours['seconds']:.0%} reached", flush=True)
    if arguments.peer:
        script = Path(__file__).with_name("trl_step.py")
        peer = in_own_process(arguments.peer, script, arguments.gsm8k, workload, arguments.steps, ours["precision"])
        ratio = peer["seconds"] / ours["seconds"]
        print(
            f"  TRL {peer['version']}: {peer['seconds']:.1f} s, peak {peer['peak_gb']:.2f} GB: {ratio:.2f} times ours"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="a folder with GSM8K's train.jsonl and test.jsonl")
    parser.add_argument("workloads", nargs="*", default=list(PROMPTS))
    parser.add_argument("--peer", help="the Python of an environment with TRL")
    parser.add_argument("--steps", type=int, default=2, help="the fastest counts")
    parser.add_argument("--one", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        print(json.dumps(run_ours(arguments.workloads[0], arguments.gsm8k, arguments.steps)))
        return
    rate = max(matmul_rate(dtype) for dtype in (torch.float32, torch.bfloat16))
    for workload in arguments.workloads:
        report(workload, arguments, rate)


if __name__ == "__main__":
    main()
