"""What an evaluation measured on each held-out row, and the standard errors that follow from that."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.data.rows.digests import plain
from surefoot.groups import Example
from surefoot.runs.folder import as_line, read_lines, write_atomically


class Measure(NamedTuple):
    mean: float
    weight: float = 1.0
    """How many tokens or pairs the mean was taken over."""


@dataclass
class RowScores:
    key: str
    """The row's identity, which is the same in any run, file or prompt format."""
    row: str
    figures: dict[str, Measure]
    shown: dict[str, Any] = field(default_factory=dict)
    """The prompt and the supplied replies, which the report shows if nothing was sampled."""


class Difference(NamedTuple):
    value: float
    stderr: float | None
    rows: int

    def __str__(self) -> str:
        if self.stderr is None:
            return f"{self.value:+.3f}"
        return f"{self.value:+.3f} ± {self.stderr:.3f}"


def row_keys(examples: Iterable[Example]) -> list[str]:
    seen: Counter[str] = Counter()
    keys = []
    for example in examples:
        content = json.dumps(plain(example.row), sort_keys=True)
        digest = hashlib.blake2b(content.encode(), digest_size=8).hexdigest()
        seen[digest] += 1
        keys.append(f"{digest}-{seen[digest]}")
    return keys


def write_row_scores(path: Path, rows: Sequence[RowScores]) -> None:
    write_atomically(path, (as_line(asdict(row)) for row in rows))


def read_row_scores(path: Path) -> list[RowScores]:
    rows = []
    for record in read_lines(path):
        figures = {name: Measure(*pair) for name, pair in record["figures"].items()}
        rows.append(RowScores(record["key"], record["row"], figures, record["shown"]))
    return rows


def standard_error(rows: Sequence[RowScores], figure: str) -> float | None:
    """Returns the standard error of an evaluation metric's mean, with held-out rows as the independent draws."""
    measures = [row.figures[figure] for row in rows if figure in row.figures]
    if not measures:
        return None
    return _spread(_influences(measures))


def paired_difference(before: Sequence[RowScores], after: Sequence[RowScores], figure: str) -> Difference | None:
    """Returns a metric's change between two evaluations, paired over the held-out rows that both have scored."""
    earlier = {row.key: row.figures[figure] for row in before if figure in row.figures}
    shared = [row for row in after if figure in row.figures and row.key in earlier]
    if not shared:
        return None
    olds = [earlier[row.key] for row in shared]
    news = [row.figures[figure] for row in shared]
    influences = [new - old for new, old in zip(_influences(news), _influences(olds), strict=True)]
    return Difference(_mean(news) - _mean(olds), _spread(influences), len(shared))


def _mean(measures: Sequence[Measure]) -> float:
    return math.fsum(mean * weight for mean, weight in measures) / math.fsum(weight for _, weight in measures)


def _influences(measures: Sequence[Measure]) -> list[float]:
    """Returns each held-out row's weighted deviation from a metric's weighted mean, for its standard error."""
    overall = _mean(measures)
    total_weight = math.fsum(weight for _, weight in measures)
    return [(mean - overall) * weight / total_weight for mean, weight in measures]


def _spread(influences: Sequence[float]) -> float | None:
    count = len(influences)
    if count < 2:
        return None
    return math.hypot(*influences) * math.sqrt(count / (count - 1))
