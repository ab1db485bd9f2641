"""Seconds from `surefoot train` to its first step, beside those of only reading the rows.

python benchmarks/loading/startup.py [ROWS ...] [--model NAME]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from reading import write_sample

from surefoot.collector import gc_paused
from surefoot.config import DataSpec
from surefoot.data import load_data

UNUSABLE = {"messages": [{"role": "user", "content": "word " * 2000}, {"role": "assistant", "content": "Yes."}]}


def seconds_to_read(path: Path) -> float:
    start = time.perf_counter()
    with gc_paused():
        load_data(DataSpec(name=str(path)), "demonstrations", {}, 0)
    return time.perf_counter() - start


def measure(count: int, model: str, folder: Path) -> dict[str, object]:
    path = write_sample(folder, count - 1, "chat")
    with path.open("a") as file:
        file.write(json.dumps(UNUSABLE) + "\n")
    settings = [f"model={model}", f"data={path}", f"output={folder / 'run'}", "limits.tokens=1024"]
    command = [sys.executable, "-m", "surefoot", "train", "algorithm=sft", "lora.rank=16", "steps=1", *settings]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        lines = [(time.perf_counter() - start, line) for line in process.stderr]
    if process.returncode:
        sys.exit("".join(line for _, line in lines))
    step_seconds = json.loads((folder / "run" / "metrics.jsonl").read_text())["seconds"]
    step_ended = next(seconds for seconds, line in lines if line.startswith("step 1/"))
    return {
        "rows": count,
        "first_line": round(lines[0][0], 1),
        "first_step": round(step_ended - step_seconds, 1),
        "reading_alone": round(seconds_to_read(path), 1),
        "names_the_skipped_row": any(f"{path.name}:{count}" in line for _, line in lines),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[200_000, 2_000_000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    for count in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(measure(count, arguments.model, Path(folder))), flush=True)


if __name__ == "__main__":
    main()
