"""What a run may tell the public about itself: its method, data and scores, with no secret and no local path."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from surefoot.config.revisions import DATASETS, by_repository
from surefoot.redaction import hide_in_message
from surefoot.reporting.summary import caveats_of, comparable_evaluations, main_figures, with_error
from surefoot.runs.folder import Run

TRAINING_RECORD = "training_record.json"
"""This file says how a model was trained, so that an export of an export has the same card."""
_SETTINGS = ("optim.lr", "lora.rank", "lora.base_bits", "batch.prompts", "seed", "precision")
_CODE = ("algorithm_class", "environment", "teacher")


def record_of(run: Run, step: int | None, is_averaged: bool) -> dict[str, Any]:
    """Describes a run's method, data and scores at `step` for its model card. EMA weights have no scores."""
    settings = run.settings
    on_hub = by_repository(settings.get("revisions") or ())

    def public(name: object) -> str:
        if name in on_hub or f"{DATASETS}{name}" in on_hub:
            return str(name)
        return _last_part(str(name))

    facts: dict[str, Any] = {"algorithm": public(settings.get("algorithm")), "model": public(settings.get("model"))}
    facts |= {name: public(settings[name]) for name in _CODE if settings.get(name)}
    facts["data"] = ", ".join(public(data["name"]) for data in settings.get("data") or ())
    facts["rewards"] = ", ".join(public(reward["name"]) for reward in settings.get("rewards") or ())
    for key in _SETTINGS:
        section, _, name = key.rpartition(".")
        facts[key] = (settings.get(section, {}) if section else settings).get(name)
    facts = {key: value for key, value in facts.items() if value or (key == "seed" and value == 0)}
    record: dict[str, Any] = {"step": step, "is_averaged": is_averaged, "settings": facts, "scores": []}
    if not is_averaged:
        record |= {"scores": _scores(run, step), "has_not_improved": run.ranking.has_not_improved}
    return record


def _last_part(name: str) -> str:
    """Returns a path's or function's last part, for a model card. A URL may be private, so it becomes "a server"."""
    if "://" in name:
        return "a server"
    path = Path(name)
    if re.fullmatch(r"final(-ema)?|step-\d+", path.name):
        path = path.parent.parent if path.parent.name == "checkpoints" else path.parent
    return hide_in_message(path.name)


def _scores(run: Run, step: int | None) -> list[dict[str, Any]]:
    rows = []
    for data, evaluations in comparable_evaluations(run).items():
        by_step = {evaluation["step"]: evaluation for evaluation in evaluations}
        if step not in by_step:
            continue
        for figure in main_figures(by_step[step], run.metric):
            row = {"data": _last_part(data), "rows": by_step[step]["prompts"], "figure": hide_in_message(figure)}
            rows.append(row | {"before": _cell(by_step.get(0, {}), figure), "after": _cell(by_step[step], figure)})
    return rows


def _cell(evaluation: Mapping[str, Any], figure: str) -> str:
    text = with_error(evaluation, figure)
    if text and (caveats := caveats_of(evaluation)):
        return f"{text} ({caveats})"
    return text
