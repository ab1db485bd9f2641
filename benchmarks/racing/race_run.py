"""One run of the race: surefoot's own step, with an evaluation whenever its FLOP have grown by a share."""

import json
from itertools import pairwise
from pathlib import Path

import torch
from race_tasks import TASKS, Task

GROWTH = 1.2
NEAR = 0.25
"""Evaluations begin once the training reward has come within this share of the target."""


def settings_of(task: Task, changes: list[str], seed: int, folder: Path) -> dict:
    from surefoot.config import load_config, read_settings
    from surefoot.config.parse import merge

    train, held_out = task.rows()
    settings = {"model": task.model(folder), "data": train, "eval.data": held_out, "seed": seed}
    settings["output"] = str(folder / "unused")  # Or a run in the default folder would be taken for this one.
    settings = merge(merge(settings, task.settings), read_settings(changes, takes_file=False))
    config = load_config(settings)
    steps = task.completions // (config.batch.prompts * config.rollout.samples)
    # Greedy scores jump by tens of points in a step, so the policy is scored as it samples.
    return merge({"steps": steps, "eval.samples": 2}, settings)


def run(name: str, changes: list[str], seed: int, folder: Path, to_end: bool) -> dict:
    """Returns the run's curve of step, FLOP, seconds and held-out score, which ends at the target or the budget."""
    from surefoot.config import load_config
    from surefoot.errors import RunError
    from surefoot.jobs.build import build_components, build_training_loop
    from surefoot.jobs.setup import prepare
    from surefoot.parallel.world import World

    task = TASKS[name]
    curve, steps, signs = [], [], {}
    with prepare(load_config(settings_of(task, changes, seed, folder)), World(torch.device("cpu"))) as setup:
        loop = build_training_loop(setup, build_components(setup))
        flop = seconds = evaluated_at = 0
        for step in range(1, loop.steps + 1):
            try:
                metrics, _ = loop.step(step)
            except RunError:  # It has diverged.
                curve.append([step, flop, seconds, 0.0])
                break
            steps.append([metrics[key] for key in ("reward", "lr", "step_kl", "signal", "sampled")])
            signs |= {sign.name: sign.cause for sign in loop.health.hacking.observe(metrics) if sign.name not in signs}
            flop += metrics["flop"]
            seconds += metrics["seconds"]
            has_arrived = any(point[-1] >= task.target for point in curve)
            is_near = bool(curve) or (metrics["reward"] or 0) >= (1 - NEAR) * task.target
            is_due = is_near and flop >= GROWTH * evaluated_at and not has_arrived
            if is_due or step == loop.steps:
                (evaluation,) = loop.evaluator.run().values()
                curve.append([step, flop, seconds, evaluation.metrics["score"]])
                evaluated_at = flop
                if curve[-1][-1] >= task.target and not to_end:
                    break
    return {"curve": curve, "steps": steps, "signs": signs, "has_ended": step == loop.steps}


def cost_of(curve: list[list[float]], target: float) -> tuple[float, float] | None:
    """Returns the FLOP and seconds at which a curve first crosses the target, by interpolation."""
    if curve[0][-1] >= target:
        return curve[0][1], curve[0][2]
    for before, after in pairwise(curve):
        if after[-1] >= target:
            share = (target - before[-1]) / (after[-1] - before[-1])
            return before[1] + share * (after[1] - before[1]), before[2] + share * (after[2] - before[2])
    return None


def stored_run(name: str, changes: list[str], seed: int, folder: Path, to_end: bool) -> dict:
    """Returns a run's result from the folder, and makes it first if it is not there."""
    file = folder / name / f"{' '.join(sorted(changes)).replace('/', '_')} seed={seed}.json"
    if file.exists() and (json.loads(file.read_text())["has_ended"] or not to_end):
        return json.loads(file.read_text())
    result = run(name, changes, seed, folder, to_end)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(result))
    return result
