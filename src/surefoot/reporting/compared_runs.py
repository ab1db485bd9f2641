"""Reads the runs to compare: training runs, and output folders of `surefoot eval`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.config import Config, RewardSpec
from surefoot.config.parse import setting_names
from surefoot.errors import InputError
from surefoot.redaction import hide_secrets
from surefoot.rewards.names import rewards_by_name
from surefoot.runs.folder import EVALUATION, Run, read_lines, scores_file
from surefoot.runs.row_scores import RowScores, read_row_scores
from surefoot.runs.stored import MANIFEST


class Scored(NamedTuple):
    """One evaluation on one data set."""

    record: Mapping[str, Any]
    rows: list[RowScores]


@dataclass(frozen=True)
class ComparedRun:
    label: str
    facts: dict[str, str]
    """Other facts to show besides settings and scores, such as the run's state and best step."""
    stored_settings: Mapping[str, Any]
    metric: str
    best: dict[str, Scored]
    """The evaluation at the best step, by data set."""
    last: dict[str, Scored]
    digests: Mapping[str, Mapping[str, str]]
    """The known digests of the run's code and reward models, keyed by what was hashed."""
    is_evaluation: bool = False

    @cached_property
    def settings(self) -> dict[str, str]:
        """The run's settings as text, by their dotted names."""
        return _as_text(hide_secrets(self.stored_settings))

    @cached_property
    def reward_options(self) -> dict[str, str]:
        """The options of each reward as text, by its name."""
        specs = [RewardSpec(**reward) for reward in hide_secrets(self.stored_settings.get("rewards", ()))]
        return {name: _value_text(spec.options) for name, spec in rewards_by_name(specs).items()}


def labels_of(folders: Sequence[Path]) -> list[str]:
    labels = [folder.resolve().name for folder in folders]
    if len(set(labels)) < len(labels):
        return list(map(str, folders))
    return labels


def read_compared_run(folder: Path, label: str) -> ComparedRun:
    if (folder / "metrics.jsonl").is_file():
        return _of_run(Run(folder), label)
    records = read_lines(folder / EVALUATION)
    if not records:
        raise InputError(f"{folder} has no metrics.jsonl or {EVALUATION}. Give the `output` of a run or an evaluation.")
    last = {}
    for data, metrics in records[0]["data_sets"].items():
        last[data] = Scored(metrics, read_row_scores(scores_file(folder, None, data)))
    digests = records[0].get("digests", {})
    facts = {"state": "an evaluation"}
    return ComparedRun(label, facts, records[0]["settings"], "score", {}, last, digests, is_evaluation=True)


def _of_run(run: Run, label: str) -> ComparedRun:
    evaluations = run.evaluations
    facts = {"state": f"{len(run.metrics)} steps, {run.state}"}
    if run.origin:
        facts["branched from"] = f"{Path(run.origin['run']).name}, step {run.origin['step']}"
    best_step = run.best_step or run.ranking.best()
    if best_step:
        facts["best step"] = f"{best_step}, by {run.metric}"
        if run.ranking.has_not_improved:
            facts["best step"] += "; no step beat step 0"
    last_step = max((evaluation["step"] for evaluation in evaluations), default=None)
    best = _scored_at(run, best_step)
    return ComparedRun(label, facts, run.settings, run.metric, best, _scored_at(run, last_step), _digests(run))


def _digests(run: Run) -> dict[str, dict[str, str]]:
    """Returns the hashes of a run's code and data from its newest checkpoint, with any changes made since."""
    if not run.checkpoints:
        return {}
    step = max(run.checkpoints)
    state = json.loads((run.checkpoints[step] / MANIFEST).read_bytes())["state"]
    digests = state.get("definition", {}).get("contents", {})
    for change in run.changes:
        if change["step"] > step and change["name"] in digests:
            digests[change["name"]] = dict.fromkeys(digests[change["name"]], change["new"])
    return digests


def _scored_at(run: Run, step: int | None) -> dict[str, Scored]:
    scored = {}
    for record in run.evaluations:
        if record["step"] == step:
            scored[record["data"]] = Scored(record, read_row_scores(scores_file(run.path, step, record["data"])))
    return scored


def _as_text(settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns each of a run's settings as text by its dotted name. One that is newer than the run gets its default."""
    defaults = Config().model_dump(mode="json", by_alias=True)
    texts = {}
    for name in setting_names():
        section, _, key = name.rpartition(".")
        if section:
            value = settings.get(section, {}).get(key, defaults[section][key])
        else:
            value = settings.get(key, defaults[key])
        # Each run has its own copy of rows from Python.
        texts[name] = _value_text(value).replace(f"{settings.get('output')}/rows/", "rows/")
    return texts


def _value_text(value: Any) -> str:
    if value is None:
        return "not set"
    if isinstance(value, list):
        return ", ".join(map(_item_text, value)) or "none"
    return json.dumps(value, ensure_ascii=False).removeprefix('"').removesuffix('"')


def _item_text(item: Any) -> str:
    """Formats an item of a list setting as text. A reward or a data set shows its name and its other given fields."""
    if not isinstance(item, dict):
        return _value_text(item)
    parts = [str(item.get("name"))]
    for key, value in item.items():
        is_given = value != 1 if key == "weight" else bool(value)
        if key != "name" and is_given:
            parts.append(f"{key}={_value_text(value)}")
    return " ".join(parts)
