"""Held-out rows before and after training, as the report shows them: those that got worse first."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.config import RewardSpec
from surefoot.reporting.rollouts import groups_in, shown_group
from surefoot.reporting.summary import comparable_evaluations
from surefoot.rewards.names import rewards_by_name
from surefoot.runs.folder import Run, samples_file, scores_file
from surefoot.runs.ranking import sign_of
from surefoot.runs.row_scores import RowScores, read_row_scores

ROWS = 12
"""How many rows are shown of each kind: worse, better and unchanged."""
SAME = 1e-4
"""The largest change in a row's score that counts as rounding."""


class _RowChange(NamedTuple):
    gain: float
    before: RowScores
    after: RowScores
    indices: tuple[int, int]
    """The row's index in each of the two evaluations."""

    @property
    def kind(self) -> str:
        if self.gain < -SAME:
            return "worse"
        if self.gain > SAME:
            return "better"
        return "same"


def shown_answers(run: Run) -> list[dict[str, Any]]:
    """Returns the report's before-and-after rows for each data set that has been evaluated at least twice."""
    shown = []
    for data, evaluations in comparable_evaluations(run).items():
        steps = [evaluations[0]["step"], evaluations[-1]["step"]]
        before, after = (read_row_scores(scores_file(run.path, step, data)) for step in steps)
        figure = _deciding_figure(after, run, data)
        changes = _changes(before, after, figure)
        if len(evaluations) > 1 and changes:
            files = [samples_file(run.path, step, data) for step in steps]
            shown.append({"data": data, "steps": steps, "figure": figure} | _describe(changes, figure, files))
    return shown


def _deciding_figure(rows: Sequence[RowScores], run: Run, data: str) -> str:
    """Returns the figure by which rows are compared: `eval.metric` if it was given, or else a reward that watches."""
    specs = rewards_by_name([RewardSpec(**reward) for reward in run.settings.get("rewards", ())])
    watched = [f"reward/{name}" for name, spec in specs.items() if not spec.weight and run.metric == "score"]
    for name in (*watched, run.metric.removeprefix(f"{data}/"), "score"):
        if any(name in row.figures for row in rows):
            return name
    return "loss"


def _changes(before: Sequence[RowScores], after: Sequence[RowScores], figure: str) -> list[_RowChange]:
    """Returns how a metric changed on each held-out row that two evaluations share, largest change first."""
    earlier = {row.key: index for index, row in enumerate(before) if figure in row.figures}
    changes = []
    for index, row in enumerate(after):
        if figure in row.figures and row.key in earlier:
            old = before[earlier[row.key]]
            rise = row.figures[figure].mean - old.figures[figure].mean
            changes.append(_RowChange(sign_of(figure) * rise, old, row, (earlier[row.key], index)))
    return sorted(changes, key=lambda change: -abs(change.gain))


def _describe(changes: Sequence[_RowChange], figure: str, files: Sequence[Path]) -> dict[str, Any]:
    is_sampled = files[1].is_file()
    counts = {}
    picked = []
    for kind in ("worse", "better", "same"):
        own = [change for change in changes if change.kind == kind]
        counts[kind] = len(own)
        picked += [change for change in own if is_sampled or change.after.shown][:ROWS]
    before = _sampled(files[0], {change.indices[0] for change in picked})
    after = _sampled(files[1], {change.indices[1] for change in picked})
    rows = []
    for change in picked:
        sides = []
        for row, index, sampled in zip((change.before, change.after), change.indices, (before, after), strict=True):
            sides.append({"about": row.row, "value": row.figures[figure].mean} | sampled.get(index, row.shown))
        rows.append({"kind": change.kind, "sides": sides})
    return {"counts": counts, "rows": rows}


def _sampled(file: Path, indices: Collection[int]) -> dict[int, dict[str, Any]]:
    """Returns the first sampled completion of each of these held-out rows, from a samples file, for the report."""
    found = {}
    if file.is_file():
        for samples in groups_in(file):
            if samples[0]["group"] in indices:
                found[samples[0]["group"]] = shown_group(samples[:1], file.parent / "images")
    return found
