"""Held-out rows before and after training, as the report shows them: those that got worse first."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.reporting.folder import Run, samples_file, scores_file
from surefoot.reporting.ranking import sign_of
from surefoot.reporting.rollouts import groups_in, shown_group
from surefoot.reporting.row_scores import RowScores, read_row_scores
from surefoot.reporting.summary import comparable_evaluations

ROWS = 12
"""Shown of those that got worse, of those that got better, and of the rest."""
SAME = 1e-4
"""A smaller change is rounding."""


class _RowChange(NamedTuple):
    gain: float
    before: RowScores
    after: RowScores

    @property
    def kind(self) -> str:
        if self.gain < -SAME:
            return "worse"
        if self.gain > SAME:
            return "better"
        return "same"


def shown_answers(run: Run) -> list[dict[str, Any]]:
    """One entry for each data set that has been evaluated twice."""
    shown = []
    for data, evaluations in comparable_evaluations(run).items():
        steps = [evaluations[0]["step"], evaluations[-1]["step"]]
        before, after = (read_row_scores(scores_file(run.path, step, data)) for step in steps)
        figure = _deciding_figure(after, run.metric.removeprefix(f"{data}/"))
        changes = _changes(before, after, figure)
        if len(evaluations) > 1 and changes:
            files = [samples_file(run.path, step, data) for step in steps]
            shown.append({"data": data, "steps": steps, "figure": figure} | _describe(changes, figure, files))
    return shown


def _deciding_figure(rows: Sequence[RowScores], metric: str) -> str:
    for name in (metric, "score"):
        if any(name in row.figures for row in rows):
            return name
    return "loss"


def _changes(before: Sequence[RowScores], after: Sequence[RowScores], figure: str) -> list[_RowChange]:
    """The largest first."""
    earlier = {row.key: row for row in before if figure in row.figures}
    changes = []
    for row in after:
        if figure in row.figures and row.key in earlier:
            rise = row.figures[figure].mean - earlier[row.key].figures[figure].mean
            changes.append(_RowChange(sign_of(figure) * rise, earlier[row.key], row))
    return sorted(changes, key=lambda change: -abs(change.gain))


def _describe(changes: Sequence[_RowChange], figure: str, files: Sequence[Path]) -> dict[str, Any]:
    is_sampled = files[1].is_file()
    counts = {}
    picked = []
    for kind in ("worse", "better", "same"):
        own = [change for change in changes if change.kind == kind]
        counts[kind] = len(own)
        picked += [change for change in own if is_sampled or change.after.shown][:ROWS]
    before = _sampled(files[0], {change.before.row for change in picked})
    after = _sampled(files[1], {change.after.row for change in picked})
    rows = []
    for change in picked:
        sides = []
        for row, sampled in ((change.before, before), (change.after, after)):
            sides.append({"about": row.row, "value": row.figures[figure].mean} | sampled.get(row.row, row.shown))
        rows.append({"kind": change.kind, "sides": sides})
    return {"counts": counts, "rows": rows}


def _sampled(file: Path, rows: Collection[str]) -> dict[str, dict[str, Any]]:
    """Each of those rows with its first sample."""
    found = {}
    if file.is_file():
        for samples in groups_in(file):
            if samples[0]["row"] in rows:
                found[samples[0]["row"]] = shown_group(samples[:1], file.parent / "images")
    return found
