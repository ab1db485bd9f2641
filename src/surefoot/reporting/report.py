"""Writes report.html: one page that needs no network. Its size is bounded, however long the run."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any

from surefoot.config.parse import dump_settings
from surefoot.errors import InputError
from surefoot.redaction import hide_secrets
from surefoot.reporting.answers import shown_answers
from surefoot.reporting.compared_runs import labels_of
from surefoot.reporting.comparison import compare_runs
from surefoot.reporting.rollouts import shown_rollouts
from surefoot.reporting.summary import best_in_words, changes_in_figures, main_figures
from surefoot.runs.changes import Change
from surefoot.runs.excerpts import as_text
from surefoot.runs.folder import DIAGNOSIS, Run, read_lines, write_atomically

BINS = 400
PHASES = ("seconds_rollout", "seconds_update")
CHANGE_CHARACTERS = 200

Points = list[tuple[int, float]]


def write_report(runs: Sequence[Path], target: Path | None = None) -> Path:
    for run in runs:
        if not (run / "metrics.jsonl").is_file():
            raise InputError(f"{run} has no metrics.jsonl, so it is no run's folder.")
    comparison = None
    if len(runs) > 1:
        comparison = asdict(compare_runs(runs))
    parts = {
        "RUNS": _script_data(list(map(_describe, map(Run, runs), labels_of(runs)))),
        "COMPARISON": _script_data(comparison),
        "PLOTLY": (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"),
        "SCRIPT": (files(__package__) / "report.js").read_text("utf-8"),
    }
    pieces = re.split(f"@({'|'.join(parts)})@", (files(__package__) / "report.html").read_text("utf-8"))
    if target is None:
        target = Path("report.html")
        if len(runs) == 1:
            target = runs[0] / "report.html"
    write_atomically(target, (parts.get(piece, piece) for piece in pieces))
    return target


def _script_data(value: Any) -> str:
    """Returns JSON with "<" escaped, so that nothing in it can end its script element."""
    return json.dumps(value).replace("<", "\\u003c")


def _describe(run: Run, label: str) -> dict[str, Any]:
    """Returns one run's data for the HTML report, such as its metrics' curves, in the form that report.js reads."""
    metrics = run.metrics
    held_out = _series(_held_out_lines(run))
    series = held_out | _series(metrics)
    seconds = {}
    for phase in PHASES:
        seconds[phase] = sum(value for _, value in series.get(phase, ()))
    curves = {}
    for name, points in series.items():
        curves[name] = list(zip(*_downsample(points), strict=True))  # [steps, values]
    outcome = list(changes_in_figures(run))
    if verdict := best_in_words(run, f"{Path(run.best or '').name}."):
        outcome.append(verdict)
    return {
        "name": label,
        "steps": len(metrics),
        "state": run.state,
        "outcome": outcome,
        "marks": _marks(run),
        "diagnosis": next((stop["message"] for stop in read_lines(run.path / DIAGNOSIS)), None),
        "seconds": seconds,
        "curves": curves,
        "held_out": list(held_out),
        "warnings": read_lines(run.path / "warnings.jsonl")[:200],
        "answers": shown_answers(run),
        "rollouts": shown_rollouts(run.path),
        "settings": dump_settings(hide_secrets(run.settings)),
    }


def _marks(run: Run) -> list[dict[str, Any]]:
    """Returns the steps after which the run branched or was changed, each with what happened."""
    texts = defaultdict(list)
    if run.origin:
        texts[run.origin["step"]].append(f"branched from {run.origin['run']}")
    for record in run.changes:
        texts[record["step"] - 1].append(as_text(Change(**record).text, CHANGE_CHARACTERS))
    return [{"step": step, "text": "; ".join(texts[step])} for step in sorted(texts)]


def _held_out_lines(run: Run) -> list[dict[str, Any]]:
    metric = run.metric
    has_failures = any(evaluation.get("failed") for evaluation in run.evaluations)
    lines = []
    for evaluation in run.evaluations:
        line = {"step": evaluation["step"]}
        for name, value in main_figures(evaluation, metric).items():
            line[f"{name} on {evaluation['data']}"] = value
        if has_failures and "failed" in evaluation:
            line[f"failed on {evaluation['data']}"] = evaluation["failed"]
        lines.append(line)
    return lines


def _series(lines: Iterable[Mapping[str, Any]]) -> dict[str, Points]:
    """Returns the (step, value) points of each metric."""
    series = defaultdict(list)
    for line in lines:
        for name, value in line.items():
            if name != "step" and isinstance(value, int | float):
                series[name].append((line["step"], value))
    return dict(series)


def _downsample(points: Points) -> Points:
    """Thins a metric's curve to its ends and each bin's lowest and highest point, so that no spike is lost."""
    bin_size = math.ceil(len(points) / BINS)
    kept = {points[0], points[-1]}
    for start in range(0, len(points), bin_size):
        in_bin = points[start : start + bin_size]
        kept.add(min(in_bin, key=lambda point: point[1]))
        kept.add(max(in_bin, key=lambda point: point[1]))
    return sorted(kept)
