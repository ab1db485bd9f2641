"""Times a training step against the machine's matmul limit, and against TRL. See docs/performance.md.

python benchmarks/step.py GSM8K_FOLDER [short long sft dpo ppo images] [key=value ...] [--peer PYTHON_WITH_TRL]
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from workloads import IMAGE_OPTIONS, MODEL, NEW_TOKENS, PROMPTS, SAMPLES, VISION_MODEL, matmul_rate, peak_gb, rows_of

BODY, HEAD, TOWER = 106.2e6, 28.3e6, 85e6 * 1024
"""Weights that a token passes through, and for one image those of the tower times its patches."""
PASSES = {"sft": (6, 6), "dpo": (8, 8), "ppo": (20, 12)}
"""FLOP per weight and token in the body and in the head: 2 for each forward pass, and 4 for each backward one."""


@contextmanager
def trainer_for(workload: str, gsm8k: Path, steps: int, changes: list[str]) -> Iterator[tuple]:
    from surefoot.config import load_config, read_settings
    from surefoot.config.parse import merge
    from surefoot.jobs.build import build_components, build_training_loop
    from surefoot.jobs.setup import prepare
    from surefoot.parallel.world import World

    settings = {"model": MODEL, "batch": {"prompts": PROMPTS[workload], "shuffle": False}, "steps": steps}
    settings |= {"algorithm": workload} if workload in PASSES else {}
    settings |= {"model": VISION_MODEL, "images": {"processor": IMAGE_OPTIONS}} if workload == "images" else {}
    if workload in NEW_TOKENS:
        rollout = {"samples": SAMPLES[workload], "max_tokens": NEW_TOKENS[workload]}
        settings |= {"rewards": "workloads:text_hash", "rollout": rollout}
    settings = merge(settings, read_settings(changes))
    rows = rows_of(workload, gsm8k, steps, int(settings["batch"]["prompts"]))
    with prepare(load_config(settings | {"data": rows}), World(torch.device("cpu"))) as setup:
        yield build_training_loop(setup, build_components(setup)), setup


def run_ours(workload: str, gsm8k: Path, steps: int, changes: list[str]) -> dict:
    from surefoot.memory import estimate

    records = []
    with trainer_for(workload, gsm8k, steps, changes) as (trainer, setup):
        for step in range(steps):
            records.append(trainer.step(step + 1)[0] | {"work": least_work(workload, trainer.current_data.groups)})
        precision = setup.config.precision
        # Measured here too, where freed memory is kept and the product pays for no page faults.
        figures = {"peak_gb": peak_gb(), "precision": precision, "rate": matmul_rate(precision)}
        figures["estimate_gb"] = sum(estimate(setup.config, setup.sizes, setup.workload).values()) / 1e9
    figures["first_work"] = records[0]["work"]
    return max(records, key=lambda record: record["work"] / record["seconds"]) | figures


def least_work(workload: str, groups: list) -> float:
    """In FLOP, with each prompt and image counted once."""
    prompts = sum(len(group.prompt) for group in groups)
    replies = sum(len(each.tokens) for group in groups for each in group.trajectories)
    body, head = PASSES.get(workload, (8, 8))
    return body * BODY * (prompts + replies) + head * HEAD * replies + 2 * TOWER * sum(len(g.images) for g in groups)


def in_own_process(*command: object) -> dict:
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def report(workload: str, arguments: argparse.Namespace, rates: dict[str, float]) -> None:
    changes = [word for word in arguments.words if "=" in word]
    ours = in_own_process(
        sys.executable, __file__, arguments.gsm8k, workload, *changes, "--steps", arguments.steps, "--one"
    )
    print(f"{workload}: {ours['seconds']:.1f} s a step in {ours['precision']}, peak {ours['peak_gb']:.2f} GB")
    print(f"  `surefoot check` estimates {ours['estimate_gb']:.2f} GB")
    if workload in NEW_TOKENS:
        print(f"  sampling {ours['seconds_rollout']:.1f} s, update {ours['seconds_update']:.1f} s")
        print(f"  {ours['prompt_tokens']} prompt and {ours['completion_tokens']} completion tokens")
    rate = max(rates[ours["precision"]], ours["rate"])
    limit = ours["work"] / rate
    print(f"  limit {limit:.1f} s at {rate / 1e9:.0f} GFLOP/s: {limit / ours['seconds']:.0%} reached", flush=True)
    if arguments.peer and workload != "ppo":  # TRL no longer has PPO.
        script, steps = Path(__file__).with_name("trl_step.py"), 1 if workload in NEW_TOKENS else arguments.steps
        peer = in_own_process(arguments.peer, script, arguments.gsm8k, workload, steps, ours["precision"])
        # An update changes the replies' lengths, and TRL samples only from the weights that our first step had.
        ratio = (ours["work"] / ours["seconds"]) / (ours["first_work"] / peer["seconds"])
        print(f"  TRL {peer['version']}: {peer['seconds']:.1f} s, peak {peer['peak_gb']:.2f} GB")
        print(f"  that is {ratio:.2f} times ours for the same work", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="a folder with GSM8K's train.jsonl and test.jsonl")
    parser.add_argument("words", nargs="*", help="workloads, and settings to change on our side")
    parser.add_argument("--peer", help="the Python of an environment with TRL")
    parser.add_argument("--steps", type=int, default=3, help="the fastest counts; TRL's sampled steps run once")
    parser.add_argument("--one", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        print(json.dumps(run_ours(arguments.words[0], arguments.gsm8k, arguments.steps, arguments.words[1:])))
        return
    rates = {precision: matmul_rate(precision) for precision in ("fp32", "bf16")}
    for workload in [word for word in arguments.words if "=" not in word] or PROMPTS:
        report(workload, arguments, rates)


if __name__ == "__main__":
    main()
