"""Races the defaults against plain GRPO at its best rate, in FLOP and seconds to a held-out score.

python benchmarks/race.py [TASK ...] [--also "key=value ..."] [--with "key=value ..."] [--batches 4 8] [--to-end]

Each result is kept in --folder, so the same command goes on. Delete that folder when the code has changed.
"""

import argparse
import json
import math
import subprocess
import sys
from itertools import accumulate, product
from pathlib import Path
from statistics import fmean, geometric_mean, variance

sys.path.insert(0, str(Path(__file__).with_name("racing")))  # Reward processes import from there too.

from race_run import cost_of, stored_run
from race_tasks import KEPT_OUT, REAL, TASKS

MISSED = 2
"""A run that misses its target counts as this many times what it has spent."""
WINDOW = 0.05
"""The share of a run's steps over which its training reward is averaged, to see a collapse."""


def has_collapsed(result: dict) -> bool:
    """Returns whether the training reward has risen, and then lost half of its highest value."""
    rewards = [step[0] for step in result["steps"] if step[0] is not None]
    size = max(4, round(WINDOW * len(rewards)))
    means = [fmean(rewards[start : start + size]) for start in range(0, len(rewards) - size + 1, size)]
    peaks = accumulate(means, max)
    return any(mean < peak / 2 and peak > max(means) / 2 for mean, peak in zip(means, peaks, strict=True))


def costs(result: dict, target: float) -> tuple[float, float]:
    """Returns a run's FLOP and seconds."""
    _, flop, seconds, _ = result["curve"][-1]
    return cost_of(result["curve"], target) or (MISSED * flop, MISSED * seconds)


def log_flops(results: list[dict], target: float) -> list[float]:
    return [math.log(costs(result, target)[0]) for result in results]


def table_row(label: str, results: list[dict], target: float) -> str:
    flop, seconds = map(geometric_mean, zip(*(costs(result, target) for result in results), strict=True))
    arrived = sum(cost_of(result["curve"], target) is not None for result in results)
    last = "|"
    if all(result["has_ended"] for result in results):
        last = f"{fmean(result['curve'][-1][-1] for result in results):.2f} | {sum(map(has_collapsed, results))}"
    return f"| {label} | {flop / 1e12:.3g} | {seconds:.0f} | {arrived} of {len(results)} | {last} |"


def trl_run(name: str, rate: float, prompts: int, seed: int, arguments: argparse.Namespace) -> dict:
    file = arguments.folder / name / f"TRL optim.lr={rate:g} batch.prompts={prompts} seed={seed}.json"
    if not file.exists():
        script = Path(__file__).with_name("racing") / "race_trl.py"
        command = map(str, [arguments.peer, script, name, rate, prompts, seed, arguments.folder])
        file.write_bytes(subprocess.check_output(list(command)).splitlines()[-1])
    return json.loads(file.read_text())


def race(name: str, arguments: argparse.Namespace) -> dict[str, tuple[float, float]]:
    """Prints a task's table. Returns each entrant's log of the baseline's FLOP over its own, with the variance."""
    task = TASKS[name]

    def enter(changes: str) -> list[float]:
        words = f"{arguments.shared} {changes}".split()
        results = [stored_run(name, words, seed, arguments.folder, arguments.to_end) for seed in range(arguments.seeds)]
        print(table_row(changes or "The defaults", results, task.target), flush=True)
        return log_flops(results, task.target)

    print(f"\n| {name}, to {task.target} | TFLOP | Seconds | Arrived | Last score | Collapsed |")
    grid = product(arguments.rates or task.rates, arguments.batches)
    swept = {(rate, prompts): enter(f"optim.lr={rate:g} batch.prompts={prompts}") for rate, prompts in grid}
    best = min(swept, key=lambda point: fmean(swept[point]))
    baseline = swept[best]
    if arguments.peer:
        results = [trl_run(name, *best, seed, arguments) for seed in range(arguments.seeds)]
        print(f"| TRL | | {geometric_mean(costs(result, task.target)[1] for result in results):.0f} | | | |")
    gains = {}
    for changes in ["", *arguments.also]:
        own = enter(changes)
        spread = math.nan
        if arguments.seeds > 1:
            spread = (variance(baseline) + variance(own)) / arguments.seeds
        gains[changes] = fmean(baseline) - fmean(own), spread
    return gains


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", help=f"of {', '.join(TASKS)}; by default the real ones for tuning")
    parser.add_argument("--also", action="append", default=[], help="the settings of one more entrant")
    parser.add_argument("--with", dest="shared", default="", help="settings for all, such as lora.rank=16")
    parser.add_argument("--rates", type=float, nargs="+", help="the baseline's, in place of the task's")
    parser.add_argument("--batches", type=int, nargs="+", default=[4, 8], help="the baseline's values of batch.prompts")
    parser.add_argument("--peer", help="the Python of an environment with TRL, for tasks with no tool or reward model")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--to-end", action="store_true", help="train on after the target, for the last score")
    parser.add_argument("--folder", type=Path, default=Path("runs/race"))
    arguments = parser.parse_args()
    by_task = [race(name, arguments) for name in arguments.tasks or [name for name in REAL if name not in KEPT_OUT]]
    print("\nThe baseline's FLOP over each entrant's, with one standard error to each side:")
    for changes in by_task[0]:
        gains, spreads = zip(*(each[changes] for each in by_task), strict=True)
        error = math.sqrt(sum(spreads)) / len(spreads)
        low, middle, high = (math.exp(fmean(gains) + sign * error) for sign in (-1, 0, 1))
        print(f"{changes or 'The defaults'}: {middle:.2f} ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
