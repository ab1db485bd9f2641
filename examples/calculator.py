"""Teaches SmolLM2 to add large numbers with a tool (SFT, then GRPO), and runs the same recipe without the tool.

python examples/calculator.py [--output runs/calculator]
"""

import argparse
import random
import re
from pathlib import Path

import surefoot

WORDINGS = ("What is {} + {}?", "Add {} and {}.", "Find the sum of {} and {}.")
SYSTEM = {"role": "system", "content": "Be exact."}


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def right(completion: str, answer: str) -> float:
    return float(re.findall(r"\d+", completion)[-1:] == [answer])


def problems(name: str, count: int) -> list[dict]:
    rng, rows = random.Random(name), []
    for _ in range(count):
        a, b = (rng.randrange(10**6, 10 ** rng.randint(7, 9)) for _ in range(2))
        question = {"role": "user", "content": rng.choice(WORDINGS).format(a, b)}
        rows.append({"prompt": [SYSTEM, question], "answer": str(a + b), "a": a, "b": b})
    return rows


def demonstration(problem: dict, with_tool: bool) -> dict:
    call = {"name": "add", "arguments": {"a": problem["a"], "b": problem["b"]}}
    use = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": problem["answer"]}]
    return {"messages": [*problem["prompt"], *use * with_tool, {"role": "assistant", "content": problem["answer"]}]}


def recipe(folder: Path, tools: list) -> list[float]:
    """Only every third demonstration calls the tool. SFT teaches how to call it, and GRPO that it pays."""
    shown = [demonstration(problem, bool(tools) and at % 3 == 0) for at, problem in enumerate(problems("sft", 36))]
    sft = surefoot.train(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        algorithm="sft",
        data=shown,
        tools=tools,
        batch={"prompts": 3, "shuffle": False},
        optim={"lr": 1e-4, "schedule": "linear"},
        output=folder / "sft",
    )
    grpo = surefoot.train(
        model=sft,
        data=problems("grpo", 12),
        tools=tools,
        rewards=right,
        batch={"prompts": 2},
        rollout={"max_tokens": 128},
        turns={"most": 2},
        eval={"data": problems("held-out", 50)},
        output=folder / "grpo",
    )
    return [line["score"] for line in grpo.evaluations]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/calculator"))
    folder = parser.parse_args().output
    for name, tools in (("with", [add]), ("without", [])):
        after_sft, after_grpo = recipe(folder / name, tools)
        print(f"{name} the tool: {after_sft:.0%} of held-out sums right after SFT, {after_grpo:.0%} after GRPO")


if __name__ == "__main__":
    main()
