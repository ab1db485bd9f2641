"""`make performance`: takes every figure of docs/performance.md, one benchmark at a time.

python benchmarks/performance.py DATA_FOLDER [PART ...] [--vllm PYTHON_WITH_VLLM] [--output FOLDER]

DATA_FOLDER holds gsm8k/, mbpp/ and apps/. Each part's output is kept, so parts can be taken again one by one.
"""

import argparse
import platform
import shlex
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import psutil

HERE = Path(__file__).parent
PARTS = {
    "steps": ["step.py {data}/gsm8k --steps 2 --peer {python}"],
    "fp32": ["step.py {data}/gsm8k short long precision=fp32 --steps 1"],
    "lora": ["lora.py {data}/gsm8k"],
    "sampling": ["sampling.py {data}/gsm8k --vllm {vllm}"],
    "commands": ["commands.py {data}/gsm8k HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolLM2-360M-Instruct"],
    "speculation": ["speculation.py {data}/gsm8k precision=fp32"],
    "families": ["families.py {data}/gsm8k"],
    "trees": ["trees.py", "agent_episodes.py tree"],
    "overlap": ["overlap.py"],
    "episodes": ["episodes.py"],
    "workers": ["memory.py", "simulated/planner.py", "simulated/exchange.py"],
    "lengths": [
        f"shapes.py tiny batch.prompts=1 rollout.samples=4 steps=1 rollout.max_tokens={tokens}"
        for tokens in (2048, 4096, 8192)
    ],
    "data": ["loading/reading.py 1000000", "loading/reading.py 1000000 chat", "loading/startup.py"],
    "graders": ["graders/math_grader.py {data}/gsm8k/test.jsonl", "graders/code_grader.py {data}"],
}


def describe_machine() -> str:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    memory = psutil.virtual_memory().total / 1e9
    return f"{psutil.cpu_count()} {platform.machine()} cores, {memory:.0f} GB, {libraries}."


def run_part(part: str, places: dict[str, str], folder: Path) -> bool:
    """Its figures go to PART.md, and its messages to PART.log. Returns whether it succeeded."""
    sections = [f"## {part}\n\n{describe_machine()}\n"]
    succeeded = True
    with (folder / f"{part}.log").open("w") as log:
        for line in PARTS[part]:
            script, *words = (word.format(**places) for word in line.split())
            began = time.monotonic()
            done = subprocess.run(
                [sys.executable, HERE / script, *words], stdout=subprocess.PIPE, stderr=log, text=True
            )
            outcome = f"took {time.monotonic() - began:.0f} s"
            if done.returncode:
                outcome = f"**failed**; see {part}.log"
                succeeded = False
            sections.append(f"`{shlex.join([script, *words])}` {outcome}.\n\n```\n{done.stdout}```\n")
    text = "\n".join(sections)
    (folder / f"{part}.md").write_text(text)
    print(text, flush=True)
    return succeeded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}")
    parser.add_argument("--vllm", help="the Python of an environment with vLLM; without it, `sampling` is left out")
    parser.add_argument("--output", type=Path, default=Path("runs/performance"))
    arguments = parser.parse_args()
    parts = arguments.parts or [part for part in PARTS if arguments.vllm or part != "sampling"]
    if not set(parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if "sampling" in parts and not arguments.vllm:
        parser.error("the part `sampling` needs --vllm")
    folder = arguments.output
    folder.mkdir(parents=True, exist_ok=True)
    places = {"data": str(arguments.data), "python": sys.executable, "vllm": arguments.vllm}
    failed = [part for part in parts if not run_part(part, places, folder)]
    files = [folder / f"{part}.md" for part in PARTS]
    (folder / "report.md").write_text("\n".join(file.read_text() for file in files if file.exists()))
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
