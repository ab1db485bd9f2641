"""Kills a tiny PPO run again and again, resumes it on 1 to 3 workers, and compares it with an unbroken one.

python tests/soak.py NEW_FOLDER [--kills 50] [--seed 0]
"""

import argparse
import os
import random
import time
from collections import Counter
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

from processes import started, wait_until
from tiny import assert_same_metrics, assert_same_tensors, load_plain, rows_for, save_model, settings_for

import surefoot


def saved_step(run):
    return max((int(path.name[5:]) for path in run.path.glob("checkpoints/step-*")), default=0)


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
        workers = [each for each in family if "surefoot.launch" in " ".join(each.cmdline())] if moment == "step" else []
        # One worker or the command alone, so that the rest must end by themselves; during a save, all at once.
        for victim in family if moment == "save" else [rng.choice([command.process, *workers])]:
            victim.kill()
        _, said = command.finish()
        assert "damaged" not in said and saved_step(command.run) >= before, said
        return moment != "start" and draft.exists()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    folder, rng = arguments.folder.absolute(), random.Random(arguments.seed)
    changes = {"batch.prompts": 3, "checkpoint.every": 1, "optim.lr": 1e-4, "loss.kl_target": 0.01, "steps": 10**6}
    changes |= {"eval": {"data": rows_for("ppo", 2, seed=1), "every": 3}, "output": str(folder / "run")}
    settings = settings_for(save_model(folder / "model"), "ppo", **changes)
    moments = Counter(("save", "step", "start", "step", "save")[kill % 5] for kill in range(arguments.kills))
    order = rng.sample(list(moments.elements()), arguments.kills)
    in_saves = sum(kill_once(settings, folder, rng, moment) for moment in order)

    settings["steps"] = steps = saved_step(surefoot.Run(folder / "run")) + 2
    broken, unbroken = (surefoot.train(**settings | {"output": folder / name}) for name in ("run", "unbroken"))
    assert [line["step"] for line in broken.metrics] == list(range(1, steps + 1))
    assert_same_metrics(broken.metrics, unbroken.metrics)
    assert broken.evaluations == unbroken.evaluations
    assert_same_tensors(load_plain(broken.final).state_dict(), load_plain(unbroken.final).state_dict())
    print(f"{arguments.kills} kills, {in_saves} inside a save: all {steps} steps equal those of an unbroken run.")


if __name__ == "__main__":
    main()
