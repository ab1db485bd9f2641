"""Writes report.html: one page that needs no network. Its size is bounded, however long the run."""

import base64
import json
import math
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
# How much of the rollouts is shown.
STEPS = 24
PROMPTS = 4
SAMPLES = 8
CHARACTERS = 3000
TURNS = 24
TURN_CHARACTERS = 600

PHASES = ("seconds_rollout", "seconds_update")


def write_report(runs: Sequence[Path], target: Path | None = None) -> Path:
    for run in runs:
        if not (run / "metrics.jsonl").is_file():
            raise InputError(f"{run} has no metrics.jsonl, so it is no run's folder.")
    labels = [run.resolve().name for run in runs]
    if len(set(labels)) < len(labels):
        labels = list(map(str, runs))
    content = json.dumps([_describe(run, label) for run, label in zip(runs, labels, strict=True)])
    parts = {
        # With no "<", nothing in the data can end its script element.
        "RUNS": content.replace("<", "\\u003c"),
        "PLOTLY": (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"),
        "SCRIPT": (files(__package__) / "report.js").read_text("utf-8"),
    }
    pieces = re.split(r"@(RUNS|PLOTLY|SCRIPT)@", (files(__package__) / "report.html").read_text("utf-8"))
    if target is None:
        target = Path("report.html")
        if len(runs) == 1:
            target = runs[0] / "report.html"
    write_atomically(target, (parts.get(piece, piece) for piece in pieces))
    return target


def _describe(path: Path, label: str) -> dict[str, Any]:
    """One run, as report.js reads it."""
    metrics = Run(path).metrics
    series = _series(metrics, Run(path).evaluations)

    stops = read_lines(path / DIAGNOSIS)
    diagnosis = None
    if stops:
        state = "stopped"
        diagnosis = stops[0]["message"]
    elif (path / "final").is_dir():
        state = "finished"
    else:
        state = "not finished"

    seconds = {}
    for phase in PHASES:
        seconds[phase] = sum(value for _, value in series.get(phase, ()))
    curves = {}
    for name, points in series.items():
        curves[name] = list(zip(*_downsample(points), strict=True))  # [steps, values]
    sample_files = _evenly_spaced(sorted(path.glob("samples/step-*.jsonl")), STEPS)
    settings = ""
    if (path / "config.yaml").exists():
        settings = (path / "config.yaml").read_text("utf-8")
    return {
        "name": label,
        "steps": len(metrics),
        "state": state,
        "diagnosis": diagnosis,
        "seconds": seconds,
        "curves": curves,
        "warnings": read_lines(path / "warnings.jsonl")[:200],
        "rollouts": [_rollout(file) for file in sample_files],
        "settings": settings,
    }


def _series(metrics: list[dict[str, Any]], evaluations: list[dict[str, Any]]) -> dict[str, list[tuple[int, float]]]:
    """The (step, value) points of each evaluation score and numeric metric."""
    scores = [{"step": line["step"], f"score on {line['data']}": line["score"]} for line in evaluations]
    scores += [{"step": line["step"], f"teacher_kl on {line['data']}": line.get("teacher_kl")} for line in evaluations]
    series = defaultdict(list)
    for line in (*scores, *metrics):
        for name, value in line.items():
            if name != "step" and isinstance(value, int | float):
                series[name].append((line["step"], value))
    return series


def _downsample(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Keeps both ends, and the lowest and highest point of each bin, so that no spike is lost."""
    bin_size = math.ceil(len(points) / BINS)
    kept = {points[0], points[-1]}
    for start in range(0, len(points), bin_size):
        in_bin = points[start : start + bin_size]
        kept.add(min(in_bin, key=lambda point: point[1]))
        kept.add(max(in_bin, key=lambda point: point[1]))
    return sorted(kept)


def _evenly_spaced(items: list[Path], count: int) -> list[Path]:
    if len(items) <= count:
        return items
    return [items[round(index * (len(items) - 1) / (count - 1))] for index in range(count)]


def _rollout(file: Path) -> dict[str, Any]:
    groups = []
    with file.open("rb") as lines:
        by_group = groupby(map(json.loads, lines), lambda sample: sample["group"])
        for _, samples in islice(by_group, PROMPTS):
            groups.append(_group(list(islice(samples, SAMPLES)), file.parent / "images"))
    return {"step": int(file.stem.rpartition("-")[2]), "groups": groups}


def _group(samples: list[dict[str, Any]], image_folder: Path) -> dict[str, Any]:
    first = samples[0]
    about = first["row"]
    if first["answer"] is not None:
        about += f" · answer {first['answer']}"
    images = []
    for name in first.get("images", ()):
        thumbnail = image_folder / Path(name).name
        if thumbnail.exists():
            images.append(base64.b64encode(thumbnail.read_bytes()).decode())
    return {
        "prompt": _text(first["prompt"]),
        "about": about,
        "images": images,
        "samples": [_sample(sample) for sample in samples],
    }


def _sample(line: dict[str, Any]) -> dict[str, Any]:
    shown = {key: line[key] for key in ("reward", "rewards", "stop", "tokens")}
    if "turns" in line:
        turns = line["turns"]
        if len(turns) > TURNS:
            gap = {"role": "", "content": f"[{len(turns) - TURNS} messages left out]"}
            turns = [*turns[: TURNS // 2], gap, *turns[-TURNS // 2 :]]
        shown["turns"] = list(map(_turn, turns))
        if line["completion"] != turns[-1]["content"]:  # An agent's result need not be its last reply.
            shown["turns"].append(_turn({"role": "result", "content": line["completion"]}))
        return shown
    if "reply" not in line:
        shown["text"] = _text(line["completion"])
        return shown
    reply = line["reply"]
    parts = [reply["answer"]]
    for call in reply["calls"]:
        parts.append(f"[call] {json.dumps(call, ensure_ascii=False)}")
    shown["reasoning"] = _text(reply["reasoning"])
    shown["text"] = _text("\n".join(parts).strip())
    return shown


def _turn(message: dict[str, Any]) -> dict[str, Any]:
    parts = [message["content"]]
    for call in message.get("tool_calls", ()):
        parts.append(f"[call] {json.dumps(call['function'], ensure_ascii=False)}")
    return {
        "role": message["role"],
        "fork": message.get("fork"),
        "reasoning": _text(message.get("reasoning_content"), TURN_CHARACTERS),
        "text": _text("\n".join(parts).strip(), TURN_CHARACTERS),
    }


def _text(content: Any, limit: int = CHARACTERS) -> str:
    """Text or a list of turns, without its middle if it is too long."""
    if isinstance(content, list):
        text = "\n".join(f"[{turn['role']}] {turn['content']}" for turn in content)
    else:
        text = content or ""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - limit} characters left out]\n{text[-half:]}"
