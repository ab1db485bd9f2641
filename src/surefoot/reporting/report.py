"""Writes report.html: one page that needs no network. Its size is bounded, however long the run."""

import json
import re
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from surefoot.errors import InputError, first_line, log
from surefoot.reporting.compared_runs import labels_of
from surefoot.reporting.comparison import compare_runs
from surefoot.reporting.run_view import RunView
from surefoot.runs.folder import write_atomically

PAGE = "report.html"
UPDATE = "report-update.js"
"""The file that an open page loads again and again. A page from a file may load a script, but may not fetch."""
REFRESH_SECONDS = 20
TIME_SHARE = 0.008
"""The most of a run's time that its report may take."""


def write_report(runs: Sequence[Path], target: Path | None = None) -> Path:
    for run in runs:
        if not (run / "metrics.jsonl").is_file():
            raise InputError(f"{run} has no metrics.jsonl, so it is no run's folder.")
    comparison = None
    if len(runs) > 1:
        comparison = asdict(compare_runs(runs))
    own_page = runs[0] / PAGE if len(runs) == 1 else Path(PAGE)
    data = _script_data([RunView(run, label).data() for run, label in zip(runs, labels_of(runs), strict=True)])
    _write_page(target or own_page, data, comparison, follows=len(runs) == 1 and target is None)
    return target or own_page


class LiveReport:
    """Keeps the report of a run that is under way up to date, between its steps."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.view = RunView(folder, folder.resolve().name)
        self.written_at: float | None = None
        self.asked_at: float | None = None
        self.longest_wait = 0.0
        self.cost = 0.0
        self.has_failed = False

    def keep_up(self) -> None:
        """Writes the report if it would be too far behind after the next step or evaluation."""
        now = time.monotonic()
        self.longest_wait = max(self.longest_wait, now - (self.asked_at or now))
        self.asked_at = now
        if self.written_at is None:
            self.write()  # Its cost is mostly that of catching up with a resumed run.
        elif now - self.written_at >= max(REFRESH_SECONDS - self.longest_wait, self.cost / TIME_SHARE):
            self.write()
            self.cost = time.monotonic() - now

    def write(self) -> None:
        try:
            data = _script_data([self.view.data()])
            _write_page(self.folder / PAGE, data, None, follows=True)
            write_atomically(self.folder / UPDATE, ["update(", data, ");\n"])
        except Exception as error:
            if not self.has_failed:
                log.warning(f"{PAGE} could not be written. {first_line(error)}")
            self.has_failed = True
        self.written_at = time.monotonic()


def _write_page(target: Path, runs: str, comparison: Any, follows: bool) -> None:
    parts = {"RUNS": runs, "COMPARISON": _script_data(comparison), "UPDATE": UPDATE * follows, **_scripts()}
    pieces = re.split(f"@({'|'.join(parts)})@", (files(__package__) / PAGE).read_text("utf-8"))
    write_atomically(target, (parts.get(piece, piece) for piece in pieces))


@cache
def _scripts() -> dict[str, str]:
    own = [(files(__package__) / f"report{part}.js").read_text("utf-8") for part in ("_charts", "_samples", "")]
    return {"PLOTLY": (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"), "SCRIPT": "\n".join(own)}


def _script_data(value: Any) -> str:
    """Returns JSON with "<" escaped, so that nothing in it can end its script element."""
    return json.dumps(value).replace("<", "\\u003c")
