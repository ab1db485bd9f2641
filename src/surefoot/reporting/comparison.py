"""The table of `surefoot compare`: the settings that differ, the best and last scores, and paired differences."""

import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, zip_longest
from pathlib import Path

from surefoot.config.parse import settings_matching
from surefoot.config.presets import OFFLINE, Method
from surefoot.reporting.compared_runs import ComparedRun, Scored, labels_of, read_compared_run
from surefoot.reporting.summary import caveats_of, main_figures, repeats_the_score, with_error
from surefoot.runs.changes import differing_digests
from surefoot.runs.ranking import figures_of, is_sound
from surefoot.runs.row_scores import Difference, paired_difference

CELL_CHARACTERS = 48
NOTE = (
    "± is one standard error. A difference is paired over the held-out rows that both runs have, and is called noise "
    "while it is within two standard errors of 0."
)
NARROWEST_CELL = 14
_GAP = "   "
_OF_AN_EVALUATION = (
    "model model_config template prompt system chat_template_kwargs precision rewards environment agent tools teacher "
    "turns.* eval.samples eval.temperature eval.max_tokens rollout.max_tokens rollout.stop"
)
"""The settings that can change the result of `surefoot eval`."""
_NOT_SHOWN = ("output", "resume_from", "date")
Row = list[str]
"""A row of the table: a title, and a cell for each run."""


@dataclass(frozen=True)
class Comparison:
    labels: list[str]
    sections: list[list[Row]]
    note: str

    def as_text(self, width: int = 120) -> str:
        """Returns the table in lines of at most `width` characters, for which the widest columns are wrapped."""
        sections = [[["", *self.labels]], *self.sections]
        columns = zip(*(row for section in sections for row in section), strict=True)
        widths = [max(map(len, column)) for column in columns]
        while sum(widths) + len(_GAP) * len(self.labels) > width and max(widths) > NARROWEST_CELL:
            widths[widths.index(max(widths))] -= 1
        blocks = ["\n".join(line for row in section for line in _lines(row, widths)) for section in sections]
        return "\n\n".join([f"{blocks[0]}\n{blocks[1]}", *blocks[2:], textwrap.fill(self.note, width)]).rstrip()


def _lines(row: Row, widths: Sequence[int]) -> Iterator[str]:
    joined = [re.sub("(?:(?<= vs)|(?<=±)) ", "\0", cell).replace(" ±", "\0±") for cell in row]  # No line ends there.
    cells = [textwrap.wrap(cell, max(1, width)) or [""] for cell, width in zip(joined, widths, strict=True)]
    for parts in zip_longest(*cells, fillvalue=""):
        yield _GAP.join(map(str.ljust, parts, widths)).replace("\0", " ").rstrip()


def compare_runs(folders: Sequence[Path]) -> Comparison:
    runs = list(map(read_compared_run, folders, labels_of(folders)))
    scores = list(_score_sections(runs))
    note = NOTE
    if not scores:
        note = "There are no held-out scores. Train with eval.holdout or eval.data to get some."
    sections = [_fact_rows(runs), _setting_rows(runs) + _code_rows(runs), *scores]
    return Comparison([run.label for run in runs], list(filter(None, sections)), note)


def _fact_rows(runs: Sequence[ComparedRun]) -> list[Row]:
    titles = dict.fromkeys(title for run in runs for title in run.facts)
    rows = [[title, *(run.facts.get(title, "") for run in runs)] for title in titles]
    kinds = [OFFLINE.get(run.settings["algorithm"], Method()).score for run in runs]
    if len(set(kinds)) > 1:
        rows.append(["score is", *kinds])
    return rows


def _setting_rows(runs: Sequence[ComparedRun]) -> list[Row]:
    rows = []
    for name in runs[0].settings:
        is_shared = name in settings_matching(_OF_AN_EVALUATION)
        values = [run.settings[name] if is_shared or not run.is_evaluation else "" for run in runs]
        applied = {value for run, value in zip(runs, values, strict=True) if is_shared or not run.is_evaluation}
        if name not in _NOT_SHOWN and len(applied) > 1:
            rows.append([name, *_shortened(values)])
    return rows


def _code_rows(runs: Sequence[ComparedRun]) -> list[Row]:
    """Returns a comparison table's rows for the user code and reward models whose hashes differ between the runs."""
    names = {name: None for pair in combinations(runs, 2) for name in _changed(*pair)}
    return [[name, *(next(iter(each.digests.get(name, {}).values()), "") for each in runs)] for name in names]


def _changed(first: ComparedRun, second: ComparedRun) -> list[str]:
    names = [name for name in first.digests if name.startswith(("the code of", "the reward model", "the teacher"))]
    return [name for name in names if differing_digests(first.digests[name], second.digests.get(name, {}))]


def _shortened(values: Sequence[str]) -> list[str]:
    """Shortens long values to fit a table's cell, by dropping their shared prefix and then their middle."""
    half = CELL_CHARACTERS // 2
    shared = len(os.path.commonprefix(list(values)))  # noqa: RUF071  They are any text.
    cells = []
    for value in values:
        if len(value) > CELL_CHARACTERS and shared > half:
            value = "…" + value[min(shared - half // 2, len(value) - CELL_CHARACTERS + 1) :]
        if len(value) > CELL_CHARACTERS:
            value = f"{value[: half - 1]}…{value[-half:]}"
        cells.append(value)
    return cells


def _score_sections(runs: Sequence[ComparedRun]) -> Iterator[list[Row]]:
    for which in ("best", "last"):
        evaluations: list[dict[str, Scored]] = [getattr(run, which) for run in runs]
        titles: dict[tuple[str, str], None] = {}
        for run, by_data in zip(runs, evaluations, strict=True):
            for data, scored in by_data.items():
                titles |= {(data, figure): None for figure in main_figures(scored.record, run.metric)}
        rows = []
        for data, figure in titles:
            records = [by_data[data].record if data in by_data else {} for by_data in evaluations]
            differences = _differences(runs, evaluations, data, figure)
            is_the_score = all(repeats_the_score(record, figure) for record in records if figure in figures_of(record))
            if is_the_score and differences == _differences(runs, evaluations, data, "score"):
                continue
            rows.append([f"{which} {figure} on {data}", *(with_error(record, figure) for record in records)])
            if any(differences):
                rows.append(["  difference", *differences])
        for data in dict.fromkeys(data for data, _ in titles):
            caveats = [caveats_of(by_data[data].record) if data in by_data else "" for by_data in evaluations]
            if any(caveats):
                rows.append([f"{which} attempts on {data}", *caveats])
        if rows:
            yield rows


def _differences(
    runs: Sequence[ComparedRun], evaluations: Sequence[dict[str, Scored]], data: str, figure: str
) -> list[str]:
    return [_difference(runs, evaluations, index, data, figure) for index in range(len(runs))]


def _difference(
    runs: Sequence[ComparedRun], evaluations: Sequence[dict[str, Scored]], index: int, data: str, figure: str
) -> str:
    """Formats a run's paired difference in a held-out metric from the first earlier run that scored shared rows."""
    if data not in evaluations[index]:
        return ""
    own = evaluations[index][data]
    obstacle = ""
    for other, by_data in zip(runs[:index], evaluations, strict=False):
        if _meaning(other, figure) != _meaning(runs[index], figure):
            continue
        compared = list(by_data.values())
        if data in by_data:
            compared = [by_data[data]]
        difference = paired_difference([row for scored in compared for row in scored.rows], own.rows, figure)
        if not difference:
            continue
        records = [scored.record for scored in (own, *compared)]
        changed = [name for name in _changed(other, runs[index]) if _depends_on(figure, name)]
        if changed:
            obstacle = f"none, as {changed[0]} has changed"
        elif not all(is_sound(record, records) for record in records):
            obstacle = "none, as some attempts were not graded"
        else:
            return f"{difference} vs {other.label} ({_remark(difference)})"
    return obstacle


def _depends_on(figure: str, digested: str) -> bool:
    """Tells whether a change to the named code or model, such as a reward, alters an evaluation metric's meaning."""
    if digested.endswith(".function"):  # Such a function changes only the update.
        return False
    if digested == "the teacher":
        return figure == "teacher_kl"
    if figure.startswith("reward/") and " reward " in digested:
        return digested.endswith(f" {figure.removeprefix('reward/')}")
    return True


def _meaning(run: ComparedRun, figure: str) -> list[str]:
    """Returns the values of a run's settings that decide what an evaluation metric measures."""
    settings = run.settings
    if settings["algorithm"] in OFFLINE:
        names = ["algorithm", "algorithm_class"]
        if figure == "loss":
            names += ["loss.preference", "loss.beta", "loss.margin"]
        return [settings[name] for name in names]
    if figure.startswith("reward/"):
        return [run.reward_options.get(figure.removeprefix("reward/"), "")]
    if figure == "teacher_kl":
        return [settings["teacher"], settings["distill.divergence"]]
    names = ["rewards", "environment", "agent"]
    if all(settings[name] in ("none", "not set") for name in names):  # Then the score is the divergence.
        names = ["teacher", "distill.divergence"]
    return [settings[name] for name in names]


def _remark(difference: Difference) -> str:
    if difference.stderr is None:
        return "1 row"
    if difference.value and abs(difference.value) <= 2 * difference.stderr:
        return f"{difference.rows} rows, noise"
    return f"{difference.rows} rows"
