"""`make gpu-report`: tests, a run that must learn, and speeds, as Markdown. It needs no network and installs nothing.

python benchmarks/gpu_report.py [PART ...] [--output FOLDER] [--deadline SECONDS]

Each part is a process of its own. One that fails or runs out of time is recorded, and the next goes on.
"""

import argparse
import json
import math
import os
import sys
import tempfile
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
_STORED = "<!-- results: "


def parts_for(shapes: tuple[str, ...]) -> list[str]:
    """Our own times come first, since a deadline may cut the rest."""
    ours = [f"{workload}-surefoot" for workload in (*shapes, "long", "experts", "offload")]
    peers = [f"{shape}-{subject}" for shape in shapes for subject in ("generate", "plain")]
    return ["machine", *ours, "attention", *peers, "learn", *TESTS]


def command_for(part: str, figures: Path) -> list[str]:
    if part in TESTS:
        return [sys.executable, "-m", "pytest", "-q", "--color=no", "-p", "no:cacheprovider", *TESTS[part]]
    return [sys.executable, str(ROOT / "benchmarks" / "gpu_parts.py"), part, str(figures)]


def run_part(part: str, log: Path, seconds: float) -> dict:
    """Runs a part for at most `seconds`, adds its output to the log, and returns its result."""
    paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    environment["TRITON_INTERPRET"] = "0" if HAS_GPU else "1"
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch, log.open("a") as output:
        print(f"\n==== {part}", file=output, flush=True)
        saved = Path(scratch, "figures.json")
        process = psutil.Popen(command_for(part, saved), cwd=ROOT, env=environment, stdout=output, stderr=output)
        try:
            status = process.wait(seconds)
        except psutil.TimeoutExpired:
            status = None
            _kill_with_children(process)
        result = json.loads(saved.read_text()) if saved.exists() else {}  # One that fails may have measured first.
    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
    if status is None:
        result["failure"] = f"It was stopped after {seconds:.0f} s."
    elif status:
        result["failure"] = f"{last_line} (exit status {int(status)})"
    elif part in TESTS:
        result["summary"] = last_line
    return result | {"seconds": time.monotonic() - began}


def _kill_with_children(process: psutil.Popen) -> None:
    for member in [*process.children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def outcome(result: dict) -> str:
    if "failure" in result:
        return f"**Failed:** {result['failure']}"
    return result["summary"]


def figures_of(result: dict) -> dict[str, str]:
    """Returns each measured figure as text, by its column's title, with any simulated one beside it."""
    cells = {}
    for name, (title, form) in COLUMNS.items():
        cells[title] = form.format(result[name]) if name in result else ""
        if name in result.get("simulated", ()):
            cells[title] += f" (simulated H100: {form.format(result['simulated'][name])})"
    return cells


def markdown(results: dict[str, dict]) -> str:
    parts = [["Part", "Seconds", "Result"]]
    speeds = [["Workload", "What runs", *(title for title, _ in COLUMNS.values())]]
    for part in filter(results.get, parts_for(SHAPES)):
        result = results[part]
        parts.append([f"`{part}`", f"{result['seconds']:.0f}", outcome(result)])
        if result.keys() & COLUMNS.keys():
            workload, subject = part.split("-")
            speeds.append([f"`{workload}`", SUBJECTS[subject], *figures_of(result).values()])
    return "\n".join(_table(rows) for rows in (speeds, parts) if len(rows) > 1)


def save(results: dict[str, dict], report: Path) -> None:
    """The report ends with its own results, so that parts can be taken again one at a time."""
    stored = json.dumps(results).replace(">", r"\u003e")
    report.write_text(f"{markdown(results)}\n{_STORED}{stored} -->\n")


def stored_in(report: Path) -> dict[str, dict]:
    text = report.read_text() if report.exists() else ""
    return json.loads(text.partition(_STORED)[2].removesuffix(" -->\n") or "{}")


def _table(rows: list[list[str]]) -> str:
    lines = []
    for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]:
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |\n")
    return "".join(lines)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts_for(SHAPES)))
    parser.add_argument("--output", type=Path, default=ROOT / "runs" / "gpu-report")
    parser.add_argument("--deadline", type=float, default=math.inf, help="the seconds that all parts may take")
    options = parser.parse_args(arguments)
    for part in options.parts:
        if part not in parts_for(SHAPES):
            parser.error(f"there is no part {part}. Choose from {', '.join(parts_for(SHAPES))}.")
    folder = options.output.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    report = folder / "report.md"
    log = folder / "report.log"
    results = stored_in(report) if options.parts else {}
    if not results:
        log.unlink(missing_ok=True)
    parts = options.parts or parts_for(("0.6b", "8b") if HAS_GPU else ("tiny",))
    deadline = time.monotonic() + options.deadline
    for part in parts:
        print(f"{part}: ", end="", flush=True)
        left = deadline - time.monotonic()
        result = {"failure": "The deadline came first.", "seconds": 0}
        if left > 0:
            result = results[part] = run_part(part, log, min(TIME_LIMIT, left))
        results.setdefault(part, result)
        figures = [f" {title}: {cell}." for title, cell in figures_of(result).items() if cell]
        print(outcome(result), *figures, sep="", flush=True)
        save(results, report)
    print(f"\n{markdown(results)}\nThis is saved as {report}, beside its log.")
    return int(any("failure" in results[part] for part in parts))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
