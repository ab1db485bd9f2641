"""Simulates steps of GRPO on H100s, under each setting that is meant to speed them up. Nothing here is measured.

python benchmarks/simulated/gpu_steps.py [WORKLOAD ...] [key=value ...]

src/surefoot/simulation/h100.py has the assumed rates. Given settings replace the list of changes.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from shapes import config_for

from surefoot.config import load_config, read_settings
from surefoot.config.parse import merge
from surefoot.jobs.checks.fit import planned
from surefoot.memory import estimate
from surefoot.simulation.step import Lengths, simulate_step

GIGABYTES = 80


class Workload(NamedTuple):
    shape: str
    gpus: int
    lengths: Lengths
    settings: dict


NEMO = {
    "batch": {"prompts": 64},
    "rollout": {"samples": 32, "max_tokens": 3968},
    "limits.prompt_tokens": 128,
    "loss.kl": 0.01,
    "parallel.shard": "full",
}
MANY = read_settings([str(Path(__file__).parents[2] / "examples/gpu/many.yaml")])
FEW = {"batch": {"prompts": 16, "recompute": True}, "rollout.max_tokens": 16384, "parallel.shard": "full"}
WORKLOADS = {
    "nemo": Workload("llama-8b", 16, Lengths(128, 1100), NEMO),
    "many": Workload("8b", 8, Lengths(128, 3840), MANY),
    "few": Workload("8b", 8, Lengths(128, 3840), FEW),
}


def changes_for(workload: Workload) -> list[dict]:
    limit = load_config(workload.settings).longest_completion
    carries = [{"rollout.carry": 1024 * -(-limit // 1024) // parts} for parts in (2, 4, 8)]
    fp8 = {"rollout.precision": "fp8"}
    own_gpus = {"rollout": {"engine": "vllm", "lag": 1}, "vllm.gpus_per_worker": 1, "parallel.shard": "full"}
    return [{}, *carries, fp8, *(carry | fp8 for carry in carries[:2]), {"rollout.lag": 1}, own_gpus]


def table_row(workload: Workload, changes: dict) -> str:
    label = " ".join(f"{name}={value}" for name, value in changes.items()) or "As it is"
    with tempfile.TemporaryDirectory() as folder:
        config_for(workload.shape).save_pretrained(folder)
        config = load_config(merge(merge(merge({}, workload.settings), changes), {"model": folder}))
        config, sizes, work = planned(config, workload.gpus, GIGABYTES)
    if sum(estimate(config, sizes, work).values()) > work.device_bytes:
        return f"| {label} | It does not fit | | | | |"
    step = simulate_step(config, sizes, work, workload.lengths)
    # NeMo RL counts each sample's prompt.
    tokens = step.reply_tokens + workload.lengths.prompt * config.batch.prompts * config.rollout.samples
    figures = (tokens / step.seconds / workload.gpus, step.sampling.seconds, step.update_seconds)
    counts = (step.sampling.mean_rows, step.sampling.passes)
    return f"| {label} | {' | '.join(f'{figure:,.0f}' for figure in (*figures, *counts))} |"


if __name__ == "__main__":
    given = read_settings([word for word in sys.argv[1:] if word not in WORKLOADS], takes_file=False)
    for name in [word for word in sys.argv[1:] if word in WORKLOADS] or WORKLOADS:
        print(f"\n| {name}, simulated | Tokens/s per GPU | Sampling, s | Update, s | Replies at once | Passes |")
        for changes in [given] if given else changes_for(WORKLOADS[name]):
            print(table_row(WORKLOADS[name], changes), flush=True)
