"""`make gpu-report`: tests, a run that must learn, and speeds, as Markdown. It needs no network and installs nothing.

python benchmarks/gpu_report.py [PART ...] [--output FOLDER]

Each part is a process of its own. One that fails or runs out of time is recorded, and the next goes on.
"""

import argparse
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

ROOT = Path(__file__).resolve().parents[1]
TIME_LIMIT = 470
"""Seconds for each part."""
TESTS = {
    "kernel-tests": ["tests/ops/test_attention.py", "tests/ops/test_compiled.py"],
    "engine-tests": ["tests/ops/test_paged_attention.py", "tests/sampling/test_cuda_graphs.py"],
    "sample-tests": ["tests/test_gpu.py", "-k", "engine"],
    "step-tests": ["tests/test_gpu.py", "-k", "not engine"],
}
"""pytest's arguments."""
HAS_GPU = torch.cuda.is_available()
SHAPES = ("tiny", "0.6b", "8b")
SUBJECTS = {"surefoot": "surefoot", "generate": "transformers' `generate`", "plain": "A plain training step"}
COLUMNS = {
    "decode_rate": ("Decoding, tokens/s", "{:,.0f}"),
    "bandwidth_share": ("Of the bandwidth limit", "{:.0%}"),
    "update_rate": ("Update, tokens/s", "{:,.0f}"),
    "flop_share": ("Of peak FLOP", "{:.0%}"),
    "peak_gb": ("Peak memory, GB", "{:.1f}"),
}


def parts_for(shapes: tuple[str, ...]) -> list[str]:
    parts = ["machine", *TESTS, "learn"]
    for shape in shapes:
        parts += [f"{shape}-{subject}" for subject in SUBJECTS]
    return parts


def command_for(part: str, figures: Path) -> list[str]:
    if part in TESTS:
        return [sys.executable, "-m", "pytest", "-q", "--color=no", "-p", "no:cacheprovider", *TESTS[part]]
    return [sys.executable, str(ROOT / "benchmarks" / "gpu_parts.py"), part, str(figures)]


def run_part(part: str, folder: Path) -> dict:
    """Leaves its output in PART.log, and its result in PART.json."""
    saved = folder / f"{part}.json"
    saved.unlink(missing_ok=True)
    log = folder / f"{part}.log"
    paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    environment["TRITON_INTERPRET"] = "0" if HAS_GPU else "1"
    began = time.monotonic()
    with log.open("w") as output:
        process = psutil.Popen(command_for(part, saved), cwd=ROOT, env=environment, stdout=output, stderr=output)
        try:
            status = process.wait(TIME_LIMIT)
        except psutil.TimeoutExpired:
            status = None
            _kill_with_children(process)
    result = {}
    if saved.exists():  # A part that fails may have measured something first.
        result = json.loads(saved.read_text())
    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
    if status is None:
        result["failure"] = f"It was stopped after {TIME_LIMIT} s."
    elif status:
        result["failure"] = f"{last_line} (exit status {int(status)})"
    elif part in TESTS:
        result["summary"] = last_line
    result["seconds"] = time.monotonic() - began
    saved.write_text(json.dumps(result))
    return result


def _kill_with_children(process: psutil.Popen) -> None:
    for member in [*process.children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def outcome(result: dict) -> str:
    if "failure" in result:
        return f"**Failed:** {result['failure']}"
    return result["summary"]


def markdown(folder: Path) -> str:
    """Of every part that has a result in the folder, so that parts can be taken one at a time."""
    parts = [["Part", "Seconds", "Result"]]
    speeds = [["Shape", "What runs", *(title for title, _ in COLUMNS.values())]]
    for part in parts_for(SHAPES):
        if not (folder / f"{part}.json").exists():
            continue
        result = json.loads((folder / f"{part}.json").read_text())
        if "seconds" not in result:  # The report itself was stopped during this part.
            continue
        parts.append([f"`{part}`", f"{result['seconds']:.0f}", outcome(result)])
        if not result.keys() & COLUMNS.keys():
            continue
        shape, subject = part.split("-")
        row = [f"`{shape}`", SUBJECTS[subject]]
        for name, (_, form) in COLUMNS.items():
            row.append(form.format(result[name]) if name in result else "")
        speeds.append(row)
    return "\n".join(_table(rows) for rows in (speeds, parts) if len(rows) > 1)


def _table(rows: list[list[str]]) -> str:
    lines = []
    for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]:
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |\n")
    return "".join(lines)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts_for(SHAPES)))
    parser.add_argument("--output", type=Path, default=ROOT / "runs" / "gpu-report")
    options = parser.parse_args(arguments)
    for part in options.parts:
        if part not in parts_for(SHAPES):
            parser.error(f"there is no part {part}. Choose from {', '.join(parts_for(SHAPES))}.")
    folder = options.output.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    parts = options.parts
    if not parts:
        for part in parts_for(SHAPES):
            (folder / f"{part}.json").unlink(missing_ok=True)
        parts = parts_for(("0.6b", "8b") if HAS_GPU else ("tiny",))
    results = []
    for part in parts:
        print(f"{part}: ", end="", flush=True)
        results.append(run_part(part, folder))
        print(outcome(results[-1]), flush=True)
        (folder / "report.md").write_text(markdown(folder))
    print(f"\n{markdown(folder)}\nThis is saved as {folder / 'report.md'}, beside each part's log.")
    return int(any("failure" in result for result in results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
