"""Teaches SmolLM2 to repair code in a sandboxed shell: SFT for the commands, and then GRPO on hidden tests.

python examples/coding/train.py [--output runs/repairs]
"""

import argparse
import random
import tempfile
from pathlib import Path

import shell_agent
from repairs import HELD_OUT_NAMES, KINDS, NAMES, repairs

import surefoot


def demonstration(task: dict, rng: random.Random) -> dict:
    """A fifth of them know the right edit and the others guess, so that SFT leaves GRPO something to find."""
    edit = task["solution"] if rng.random() < 0.2 else rng.choice(sorted(KINDS))
    messages = [{"role": "system", "content": shell_agent.INSTRUCTION}, {"role": "user", "content": shell_agent.TASK}]
    with tempfile.TemporaryDirectory() as scratch:
        shell_agent.set_up(Path(scratch), task["source"], task["shown_test"])
        for command in ("cat calc.py", f"sed -i 's/return .*/return {edit}/' calc.py && pytest"):
            output = shell_agent.in_sandbox(Path(scratch), command)
            messages += [{"role": "assistant", "content": command}, {"role": "user", "content": output}]
    return {"messages": [*messages, {"role": "assistant", "content": "done"}]}


def train(folder: Path) -> surefoot.Run:
    rng = random.Random(0)
    sft = surefoot.train(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        algorithm="sft",
        data=[demonstration(task, rng) for task in repairs(NAMES, 64, seed=0)],
        batch={"prompts": 4},
        optim={"lr": 1e-4, "schedule": "linear"},
        output=folder / "sft",
    )
    return surefoot.train(
        model=sft,
        agent=f"{shell_agent.__file__}:solve",
        data=repairs(NAMES, 72, seed=1),
        eval={"data": repairs(HELD_OUT_NAMES, 40, seed=2)},
        batch={"prompts": 6},
        rollout={"samples": 6, "max_tokens": 32},
        output=folder / "grpo",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/repairs"))
    after_sft, after_grpo = (line["score"] for line in train(parser.parse_args().output).evaluations)
    print(f"{after_sft:.0%} of held-out repairs are right after SFT, and {after_grpo:.0%} after GRPO.")
