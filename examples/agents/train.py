"""Trains SmolLM2 inside a LangGraph agent (SFT, then GRPO), and runs the same agent on `surefoot serve`.

python examples/agents/train.py [--output runs/parcels]
"""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

import on_langgraph
from langchain_core.utils.function_calling import convert_to_openai_tool
from parcels import HELD_OUT, INSTRUCTION, tasks, truck_of, write_tasks

import surefoot


def lookup(name: str, result: object, **arguments: int) -> list[dict]:
    call = {"name": name, "arguments": arguments}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(result)}]


def demonstration(task: dict, is_thorough: bool) -> dict:
    """A hasty one finds the truck, and stops there."""
    truck = truck_of(task["parcel"])
    messages = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": task["question"]}]
    messages += lookup("truck_of", truck, parcel=task["parcel"])
    answer = f"On truck {truck}."
    if is_thorough:
        answer = task["answer"]
        messages += lookup("city_of", answer, truck=truck)
    tools = [convert_to_openai_tool(tool) for tool in on_langgraph.TOOLS]
    return {"messages": [*messages, {"role": "assistant", "content": answer}], "tools": tools}


def train(folder: Path) -> surefoot.Run:
    """Only every third demonstration is thorough. SFT teaches how to call the tools, and GRPO that it pays."""
    shown = [demonstration(task, at % 3 == 0) for at, task in enumerate(tasks(range(1001, 9999, 250)))]
    sft = surefoot.train(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        algorithm="sft",
        data=shown,
        batch={"prompts": 3, "shuffle": False},
        optim={"lr": 1e-4, "schedule": "linear"},
        output=folder / "sft",
    )
    write_tasks(folder / "data")
    return surefoot.train(
        Path(__file__).with_name("grpo.yaml"),
        model=sft,
        agent=f"{on_langgraph.__file__}:solve",
        data=folder / "data" / "train.jsonl",
        eval={"data": folder / "data" / "held-out.jsonl"},
        output=folder / "grpo",
    )


def score_when_served(run: surefoot.Run) -> float:
    command = [sys.executable, "-m", "surefoot", "serve", str(run.final), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            base_url = server.stdout.readline().strip()
            key = server.stdout.readline().strip()
            with ThreadPoolExecutor(len(HELD_OUT)) as threads:
                cities = threads.map(lambda task: on_langgraph.solve(task["question"], base_url, key, "-"), HELD_OUT)
                return fmean(city.strip() == task["answer"] for city, task in zip(cities, HELD_OUT, strict=True))
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/parcels"))
    run = train(parser.parse_args().output)
    after_sft, after_grpo = (line["score"] for line in run.evaluations)
    print(f"{after_sft:.0%} of held-out parcels are found after SFT, and {after_grpo:.0%} after GRPO.")
    print(f"Through `surefoot serve`, {score_when_served(run):.0%} are.")


if __name__ == "__main__":
    main()
