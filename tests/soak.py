"""Kills tiny runs again and again, resumes them on 1 to 3 workers, and compares each with an unbroken one.

python tests/soak.py NEW_FOLDER [JOB ...] [--kills 200] [--seed 0]
"""

import argparse
import os
import random
import time
from contextlib import suppress
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import psutil
from processes import started, wait_until
from safetensors.torch import load_file
from tiny import assert_same_metrics, assert_same_tensors, rows_for, save_model, settings_for

import surefoot
from surefoot.runs.folder import read_lines

TASKS = [{"kind": kind, "prompt": "c"} for kind in ("converses", "summarises", "delegates", "drops_reasoning")]
AGENT = {"agent": "toy_agents:any_kind", "data": TASKS, "eval.data": TASKS[:1], "rollout.samples": 2}
STEERED = {"optim.lr": "auto", "optim.target_kl": 1e-5}
JOBS = ("ppo", "agent", "distill", "lag", "carry", "carried-agent")


def saved_step(run):
    return max((int(path.name[5:]) for path in run.path.glob("checkpoints/step-*")), default=0)


def is_worker(process):
    with suppress(psutil.NoSuchProcess):
        return "surefoot.launch" in process.cmdline()


def kill_once(settings, folder, rng, moment):
    """Returns whether a checkpoint was being written when the run died."""
    changes = {
        "workers": rng.randint(1, 3),
        "parallel": {"shard": rng.choice(["none", "optimizer", "full"]), "restarts": 0},
    }
    with started(settings | changes, folder) as command:
        before, draft = saved_step(command.run), command.run.path / "checkpoints" / ".partial"
        if moment == "start":
            time.sleep(rng.uniform(0, 8))
        else:
            wait_until(lambda: saved_step(command.run) > before or command.process.poll() is not None)
            time.sleep(rng.uniform(0, 0.5))
        assert command.process.poll() is None, command.log.read_text()
        family = command.family()
        while moment == "save" and not draft.exists():
            time.sleep(0.001)
        workers = list(filter(is_worker, family)) if moment == "step" else []
        # One worker or the command alone, so that the rest must end by themselves; during a save, all at once.
        for victim in family if moment == "save" else [rng.choice([command.process, *workers])]:
            with suppress(psutil.NoSuchProcess):  # An episode's process may have ended since.
                victim.kill()
        _, said = command.finish()
        assert "damaged" not in said and saved_step(command.run) >= before, said
        return moment != "start" and draft.exists()


def settings_of(job, folder):
    model = save_model(folder / "model")
    shared = {"batch.prompts": 3, "checkpoint.every": 1, "optim.lr": 1e-4, "steps": 10**6}
    shared |= {"eval": {"data": rows_for("ppo", 2, seed=1), "every": 3}, "output": str(folder / "run")}
    if job == "ppo":
        return settings_for(model, "ppo", **shared, loss={"kl_target": 0.01})
    if job == "agent":
        return settings_for(model, **shared | AGENT | STEERED)
    if job == "carried-agent":
        return settings_for(model, **shared | AGENT | {"rollout.carry": 10, "rollout.lag": 1})
    if job == "carry":
        return settings_for(model, **shared | STEERED | {"rollout.carry": 9, "environment": "toy_rewards:Nagging"})
    if job == "distill":
        return settings_for(model, "distill", **shared, teacher=save_model(folder / "teacher", "qwen3"))
    return settings_for(model, **shared | {"rollout.lag": 1, "lora.rank": 2, "environment": "toy_rewards:Nagging"})


def soak(job, folder, kills, rng):
    settings = settings_of(job, folder)
    moments = [("save", "step", "start", "step", "save")[kill % 5] for kill in range(kills)]
    rng.shuffle(moments)
    in_saves = sum(kill_once(settings, folder, rng, moment) for moment in moments)

    steps = saved_step(surefoot.Run(folder / "run")) + 2
    broken = surefoot.train(**settings | {"steps": steps})
    unbroken = surefoot.train(**settings | {"steps": steps, "output": folder / "unbroken"})
    assert [line["step"] for line in broken.metrics] == list(range(1, steps + 1))
    assert_same_metrics(broken.metrics, unbroken.metrics)
    assert_same_metrics(broken.evaluations, unbroken.evaluations)
    assert completions(broken) == completions(unbroken)
    assert_same_tensors(final_weights(broken), final_weights(unbroken))
    print(f"{job}: {kills} kills, {in_saves} inside a save: all {steps} steps equal those of an unbroken run.")


def completions(run):
    return {file.name: [line["completion"] for line in read_lines(file)] for file in run.path.glob("samples/*.jsonl")}


def final_weights(run):
    return {name: weight for file in run.final.glob("*.safetensors") for name, weight in load_file(file).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", default=JOBS, help=f"some of {', '.join(JOBS)}")
    parser.add_argument("--kills", type=int, default=200, help="over all jobs")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not set(arguments.jobs) <= set(JOBS):
        parser.error(f"the jobs are {', '.join(JOBS)}")
    for job in arguments.jobs:
        rng = random.Random(f"{job} {arguments.seed}")
        soak(job, arguments.folder.absolute() / job, arguments.kills // len(arguments.jobs), rng)


if __name__ == "__main__":
    main()
