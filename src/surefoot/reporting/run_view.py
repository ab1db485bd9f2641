"""One run's data for the report, in the form that report.js reads. Asked again, it reads only what is new."""

import json
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

from surefoot.config.parse import dump_settings
from surefoot.redaction import hide_secrets
from surefoot.reporting.answers import shown_answers
from surefoot.reporting.curves import Curve, extend_curves
from surefoot.reporting.rollouts import shown_groups, shown_steps
from surefoot.reporting.summary import IN_TRAINING, best_in_words, changes_in_figures, main_figures
from surefoot.runs.changes import Change
from surefoot.runs.excerpts import as_text
from surefoot.runs.folder import DIAGNOSIS, Run, read_lines, samples_file

PHASES = ("seconds_rollout", "seconds_update")
CHANGE_CHARACTERS = 200


class _FollowedRun(Run):
    """A run whose metrics are those that the view has read so far, with only the fields that summaries use."""

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        return []


class RunView:
    def __init__(self, folder: Path, label: str) -> None:
        self.run = _FollowedRun(folder)
        self.label = label
        self._bytes_read = 0
        self._curves: dict[str, Curve] = {}
        self._groups: dict[int, list[dict[str, Any]]] = {}
        """The shown samples, by step."""
        self._answers: tuple[int, list[dict[str, Any]]] = (0, [])
        """The number of evaluations, and the held-out rows that are shown for them."""

    def data(self) -> dict[str, Any]:
        run = self.run
        self._read_new_metrics()
        evaluations = run.evaluations
        if len(evaluations) != self._answers[0]:
            self._answers = (len(evaluations), shown_answers(run))
        held_out, errors = _held_out_curves(evaluations, run.metric)
        outcome = list(changes_in_figures(run))
        if verdict := best_in_words(run, f"{Path(run.best or '').name}."):
            outcome.append(verdict)
        return {
            "name": self.label,
            "steps": len(run.metrics),
            "state": run.state,
            "outcome": outcome,
            "marks": _marks(run),
            "diagnosis": next((stop["message"] for stop in read_lines(run.path / DIAGNOSIS)), None),
            "seconds": {phase: self._curves[phase].total if phase in self._curves else 0 for phase in PHASES},
            "curves": {name: curve.columns() for name, curve in (held_out | self._curves).items()},
            "held_out": list(held_out),
            "errors": errors,
            "warnings": read_lines(run.path / "warnings.jsonl")[:200],
            "answers": self._answers[1],
            "rollouts": self._rollouts(),
            "settings": dump_settings(hide_secrets(run.settings)),
        }

    def _read_new_metrics(self) -> None:
        with (self.run.path / "metrics.jsonl").open("rb") as file:
            file.seek(self._bytes_read)
            for text in file:
                if not text.endswith(b"\n"):  # The run is writing it.
                    break
                self._bytes_read += len(text)
                line = json.loads(text)
                extend_curves(self._curves, line)
                self.run.metrics.append({name: line.get(name) for name in (*IN_TRAINING, "completions", "failed")})

    def _rollouts(self) -> list[dict[str, Any]]:
        earlier = self._groups
        self._groups = {}
        for step in shown_steps(len(self.run.metrics)):
            file = samples_file(self.run.path, step)
            if step in earlier:
                self._groups[step] = earlier[step]
            elif file.is_file():
                self._groups[step] = shown_groups(file, bool(self.run.metrics[step - 1]["failed"]))
        return [{"step": step, "groups": groups} for step, groups in self._groups.items()]


def _marks(run: Run) -> list[dict[str, Any]]:
    """Returns the steps after which the run branched or was changed, each with what happened."""
    texts = defaultdict(list)
    if run.origin:
        texts[run.origin["step"]].append(f"branched from {run.origin['run']}")
    for record in run.changes:
        texts[record["step"] - 1].append(as_text(Change(**record).text, CHANGE_CHARACTERS))
    return [{"step": step, "text": "; ".join(texts[step])} for step in sorted(texts)]


def _held_out_curves(
    evaluations: list[dict[str, Any]], metric: str
) -> tuple[dict[str, Curve], dict[str, dict[int, float]]]:
    """Returns the curves of a run's held-out figures, and their standard errors by step."""
    has_failures = any(evaluation.get("failed") for evaluation in evaluations)
    curves: dict[str, Curve] = {}
    errors: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for evaluation in evaluations:
        figures = main_figures(evaluation, metric)
        if has_failures and "failed" in evaluation:
            figures["failed"] = evaluation["failed"]
        for name, value in figures.items():
            title = f"{name} on {evaluation['data']}"
            extend_curves(curves, {"step": evaluation["step"], title: value})
            if error := evaluation.get(f"{name}_stderr"):
                errors[title][evaluation["step"]] = error
    return curves, errors
