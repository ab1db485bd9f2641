"""A data set as a list of examples, with an account of every row that was left out."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from surefoot.config import DataSpec
from surefoot.data.files import data_name, read_rows
from surefoot.data.progress import with_progress
from surefoot.data.readers.text import column_key
from surefoot.data.rows.columns import Ambiguous, check_roles
from surefoot.data.rows.messages import UnusableRow
from surefoot.data.rows.shapes import Purpose, parse_row
from surefoot.data.rows.task import NO_TASK, Task
from surefoot.errors import InputError, log
from surefoot.groups import Example

_PLACES_SHOWN = 3


@dataclass
class DataSet:
    name: str
    weight: float = 1.0
    examples: list[Example] = field(default_factory=list, repr=False)
    skipped: Counter[str] = field(default_factory=Counter)
    """How many rows were left out, by reason."""
    rows_read: int = 0
    _unreported: dict[str, list[str]] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        self.rows_read = self.rows_read or len(self.examples) + self.skipped.total()

    def skip(self, example_or_where: Example | str, reason: str) -> None:
        """Counts a data set's row as skipped for `reason`. The caller takes it out of `examples`."""
        where = example_or_where if isinstance(example_or_where, str) else example_or_where.where
        self.skipped[reason] += 1
        self._unreported.setdefault(reason, []).append(where)

    def report(self, limit: float) -> None:
        """Warns of the rows skipped since the last report, and stops if the share of all skipped is over `limit`."""
        unreported = self._unreported
        self._unreported = {}
        for reason, places in unreported.items():
            shown = ", ".join(places[:_PLACES_SHOWN])
            if len(places) > _PLACES_SHOWN:
                shown += ", ..."
            log.warning(f"{self.name}: skipped {len(places)} of {self.rows_read} rows: {reason} ({shown})")
        total = self.skipped.total()
        summaries = []
        for reason, count in self.skipped.most_common(_PLACES_SHOWN):
            summary = f"{count} for: {reason}"
            if reason in unreported:
                summary += f" (first at {unreported[reason][0]})"
            summaries.append(summary)
        reasons = "; ".join(summaries)
        if not self.examples or total >= self.rows_read:
            raise InputError(f"{self.name}: no row is left to use. Skipped {reasons or 'none'}. Repair the rows.")
        if total / self.rows_read > limit:
            raise InputError(
                f"{self.name}: {total} of {self.rows_read} rows were skipped, more than limits.skipped={limit:g} "
                f"allows: {reasons}. Repair the rows, or raise limits.skipped."
            )


def load_data(
    spec: DataSpec,
    purpose: Purpose | None,
    columns: Mapping[str, str],
    skipped_limit: float,
    revisions: Sequence[str] = (),
    task: Task = NO_TASK,
) -> DataSet:
    """Reads a data set into examples that suit the training `purpose`, or with None, every row that was understood."""
    check_roles(columns)
    dataset = DataSet(data_name(spec), spec.weight)
    all_rows = read_rows(spec, [*columns.values(), *task.columns], revisions)
    for _, rows in groupby(with_progress(all_rows, dataset.name, "read"), key=lambda item: item[0]):
        _add_file(dataset, rows, purpose, columns, task)
    dataset.report(skipped_limit)
    return dataset


def _add_file(
    dataset: DataSet,
    rows: Iterable[tuple[str, int, dict[str, Any]]],
    purpose: Purpose | None,
    columns: Mapping[str, str],
    task: Task,
) -> None:
    count_before = len(dataset.examples)
    seen: dict[str, Any] = {}  # Every column of the file, in order.
    first_problem = ""  # The problem of the first row that a `columns` setting might repair.
    suggested_settings = ""
    for file, line, row in rows:
        dataset.rows_read += 1
        seen.update(row)
        try:
            dataset.examples.append(parse_row(row, file, line, columns, purpose, dataset.name, task))
        except Ambiguous as problem:
            raise InputError(f"{file}:{line}: {problem}. The columns are {_format_names(row)}.") from None
        except RecursionError:
            dataset.skip(f"{file}:{line}", "the row is nested too deeply")
        except UnusableRow as problem:
            dataset.skip(f"{file}:{line}", str(problem))
            if problem.roles and not first_problem:
                first_problem = f"{file}:{line}: {problem}"
                suggested_settings = ", ".join(f"columns.{role}=<column>" for role in problem.roles)
    task.check_columns(file, seen)
    present = set(map(column_key, seen))
    unused_settings = []
    for role, name in columns.items():
        if column_key(name) not in present:
            unused_settings.append(f"columns.{role}={name}")
    unused = ", ".join(unused_settings)
    if first_problem and len(dataset.examples) == count_before:
        message = f"{first_problem}, and no other row can be used"
        if purpose:
            message += f" as {purpose}"
        message += f". The columns are {_format_names(seen)}"
        if unused:
            message += f", so {unused} does not apply"
        if "columns.prompt" in suggested_settings:
            suggested_settings += ", or prompt='{column}: {other column}'"
        raise InputError(
            f"{message}. Say which holds what ({suggested_settings}), or check that the data suits the algorithm."
        )
    if unused:
        log.warning(f"{unused} does not apply to {file}, whose columns are {_format_names(seen)}.")


def _format_names(names: Iterable[Any]) -> str:
    return ", ".join(str(name)[:40] for name in list(names)[:30]) or "none"


def describe(example: Example) -> dict[str, Any]:
    """Returns the parsed parts of an example, ready for JSON. Parts that the row does not have are left out."""
    parts = {
        "replies": [{"content": reply.content, "score": reply.score} for reply in example.replies] or None,
        "gold": example.gold,
        "tools": example.tools,
        "images": example.images or None,
        "train_history": example.train_history or None,
        "prefilled": example.prefilled or None,
        "chat_template_kwargs": example.template_variables,
    }
    present = {key: value for key, value in parts.items() if value is not None}
    return _jsonable({"where": example.where, "source": example.source, "prompt": example.prompt, **present})


def _jsonable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    if isinstance(value, str | int | float | None):
        return value
    return str(value)
