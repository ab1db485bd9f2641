"""Writes report.html: one page that needs no network. Its size is bounded, however long the run."""

import base64
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from surefoot.errors import InputError
from surefoot.reporting.folder import DIAGNOSIS, Run, read_lines, write_atomically

BINS = 400
STEPS, PROMPTS, SAMPLES, CHARACTERS = 24, 4, 8, 3000
"""How much of the rollouts is shown."""
PHASES = ("seconds_rollout", "seconds_update")


def write_report(runs: Sequence[Path], target: Path | None = None) -> Path:
    for run in runs:
        if not (run / "metrics.jsonl").is_file():
            raise InputError(f"{run} has no metrics.jsonl, so it is no run's folder.")
    names = [run.resolve().name for run in runs]
    labels = names if len(set(names)) == len(names) else list(map(str, runs))
    content = json.dumps([_describe(run, label) for run, label in zip(runs, labels, strict=True)])
    parts = {
        # With no "<", nothing in the data can end its script element.
        "RUNS": content.replace("<", "\\u003c"),
        "PLOTLY": (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"),
        "SCRIPT": (files(__package__) / "report.js").read_text("utf-8"),
    }
    pieces = re.split(r"@(RUNS|PLOTLY|SCRIPT)@", (files(__package__) / "report.html").read_text("utf-8"))
    target = target or (runs[0] if len(runs) == 1 else Path()) / "report.html"
    write_atomically(target, (parts.get(piece, piece) for piece in pieces))
    return target


def _describe(path: Path, label: str) -> dict[str, Any]:
    metrics, series = Run(path).metrics, defaultdict(list)
    scores = [{"step": line["step"], f"score on {line['data']}": line["score"]} for line in Run(path).evaluations]
    for line in (*scores, *metrics):
        for name, value in line.items():
            if name != "step" and isinstance(value, int | float):
                series[name].append((line["step"], value))
    stops = read_lines(path / DIAGNOSIS)
    return {
        "name": label,
        "steps": len(metrics),
        "state": "stopped" if stops else "finished" if (path / "final").is_dir() else "not finished",
        "diagnosis": stops[0]["message"] if stops else None,
        "seconds": {name: sum(value for _, value in series.get(name, ())) for name in PHASES},
        "curves": {name: list(zip(*_thinned(points), strict=True)) for name, points in series.items()},
        "warnings": read_lines(path / "warnings.jsonl")[:200],
        "rollouts": [_rollout(file) for file in _spread(sorted(path.glob("samples/step-*.jsonl")), STEPS)],
        "settings": (path / "config.yaml").read_text("utf-8") if (path / "config.yaml").exists() else "",
    }


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """The lowest and highest of each stretch, so that no spike is lost."""
    size = -(-len(points) // BINS)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    extremes = {pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)}
    return sorted({points[0], points[-1], *extremes})


def _spread(items: list[Path], count: int) -> list[Path]:
    return items if len(items) <= count else [items[round(at * (len(items) - 1) / (count - 1))] for at in range(count)]


def _rollout(file: Path) -> dict[str, Any]:
    groups = []
    with file.open("rb") as lines:
        samples = map(json.loads, lines)
        for _, own in islice(groupby(samples, lambda sample: sample["group"]), PROMPTS):
            shown = list(islice(own, SAMPLES))
            thumbnails = [file.parent / "images" / Path(name).name for name in shown[0].get("images", ())]
            groups.append(
                {
                    "prompt": _text(shown[0]["prompt"]),
                    "about": shown[0]["row"]
                    + ("" if shown[0]["answer"] is None else f" · answer {shown[0]['answer']}"),
                    "images": [base64.b64encode(each.read_bytes()).decode() for each in thumbnails if each.exists()],
                    "samples": [_sample(each) for each in shown],
                }
            )
    return {"step": int(file.stem.rpartition("-")[2]), "groups": groups}


def _sample(line: dict[str, Any]) -> dict[str, Any]:
    shown = {key: line[key] for key in ("reward", "rewards", "stop", "tokens")}
    if "turns" in line or "reply" not in line:
        return shown | {"text": _text(line.get("turns") or line["completion"])}
    reply = line["reply"]
    calls = [f"[call] {json.dumps(call, ensure_ascii=False)}" for call in reply["calls"]]
    return shown | {"reasoning": _text(reply["reasoning"]), "text": _text("\n".join([reply["answer"], *calls]).strip())}


def _text(content: Any) -> str:
    text = (
        "\n".join(f"[{turn['role']}] {turn['content']}" for turn in content)
        if isinstance(content, list)
        else content or ""
    )
    half = CHARACTERS // 2
    return (
        text
        if len(text) <= CHARACTERS
        else f"{text[:half]}\n[{len(text) - CHARACTERS} characters left out]\n{text[-half:]}"
    )
