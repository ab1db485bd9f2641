"""Reads rows from CSV and TSV, working out the delimiter, the quoting and where the header is."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from statistics import median_low
from typing import Any

from surefoot.data.readers import text
from surefoot.data.readers.text import NumberedRows, column_key, too_large
from surefoot.errors import InputError


def read_table(lines: Iterator[str], file: str, suffix: str, names: Collection[str]) -> NumberedRows:
    csv.field_size_limit(max(csv.field_size_limit(), text.ROW_LIMIT))
    sample = list(islice(lines, 1000))
    candidates = ",\t;|" if suffix == ".csv" else "\t,;|"  # In a tie the first wins.
    delimiter = max(candidates, key=lambda candidate: _delimiter_score(sample, candidate, names))
    quoting: Any = csv.QUOTE_MINIMAL
    if delimiter == "\t" and not _is_quoted(sample):
        quoting = csv.QUOTE_NONE
    first = next((line for line in sample if delimiter in line), "")
    reader = csv.reader(
        chain(sample, lines),
        delimiter=delimiter,
        quoting=quoting,
        skipinitialspace=first.count(delimiter) == first.count(delimiter + " ") > 0,  # Typed as "a, b, c".
        strict=True,
    )
    records = _records(reader, file)
    head = list(islice(records, 20))
    if not head:
        return
    header, start = _find_header([cells for _, cells in head], names)
    for name, count in Counter(header).items():
        if count > 1:
            header_line, _ = head[start - 1]
            raise InputError(f"{file}:{header_line}: two columns are named {name!r}. Rename one.")
    end_marker: tuple[int, list[str]] = (0, [])
    for (line, cells), following in pairwise(chain(head[start:], records, [end_marker])):
        if len(cells) < len(header) and following is end_marker:
            raise InputError(
                f"{file}:{line}: the last row is cut off: it has {len(cells)} of {len(header)} cells. "
                "Complete or remove it."
            )
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{file}:{line}: {len(cells)} cells, but the table has {len(header)} columns. "
                f"Put double quotes around text that holds {delimiter!r}."
            )
        if cells != header:  # Joined files repeat their header.
            yield line, dict(zip(header, chain(cells, [""] * len(header)), strict=False))


def _delimiter_score(sample: list[str], delimiter: str, names: Collection[str]) -> tuple[int, float]:
    """Scores a CSV delimiter by the known column names that it finds, then by the share of rows with one width."""
    records = [cells for cells in csv.reader(sample, delimiter=delimiter) if cells] or [[]]
    known_names = max(_count_names(cells, names) for cells in records[:10])
    width, count = Counter(map(len, records)).most_common(1)[0]
    if width <= 1:
        return known_names, 0
    return known_names, round(count / len(records), 1)


def _count_names(cells: list[str], names: Collection[str]) -> int:
    return sum(column_key(cell) in names for cell in cells if not cell.isdigit())


def _is_quoted(sample: list[str]) -> bool:
    """Whether a TSV sample parses with quoting. Many have none, and then a cell may begin with a quotation mark."""
    with suppress(csv.Error):
        # The extra line closes a cell that the end of the sample cut.
        return bool(list(csv.reader([*sample, '"\n'], delimiter="\t", strict=True)))
    with suppress(csv.Error):
        return bool(list(csv.reader(sample, delimiter="\t", strict=True)))
    return False


def _records(reader: Any, file: str) -> Iterator[tuple[int, list[str]]]:
    line = 1
    try:
        for cells in reader:
            if sum(map(len, cells)) > text.ROW_LIMIT:
                raise too_large(file, line)
            if any(cell.strip() for cell in cells) and not (line == 1 and cells[0].startswith("sep=")):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(file, line) from None
        raise InputError(
            f"{file}:{line}: a quoted cell is cut off or not closed ({error}). "
            'Complete or remove the row; write a quotation mark inside a cell as "".'
        ) from None


def _find_header(head: list[list[str]], names: Collection[str]) -> tuple[list[str], int]:
    """Returns a CSV table's column names (numbers from 1 if it has no header) and the index of its first data row."""
    filled = [_count_filled(cells) for cells in head]
    # Titles and notes above the table fill one cell, or fewer than most rows do.
    usual_width = max(min(2, max(filled)), median_low(filled))
    first_full_row = next(index for index, count in enumerate(filled) if count >= usual_width)
    known_names = [_count_names(cells, names) for cells in head[: first_full_row + 1]]
    header_row = max(range(len(known_names)), key=lambda index: (known_names[index], index))
    if not known_names[header_row]:
        header_row = next((index for index, count in enumerate(filled) if count > 1), 0)
        cells = head[header_row]
        look_like_names = all(re.fullmatch(r"([^\W\d][\w -]{0,30})?", cell.strip()) for cell in cells)
        if not look_like_names or any(name.isdigit() for name in names):
            return [str(number + 1) for number in range(len(cells))], header_row
    header = [cell.strip() or str(number) for number, cell in enumerate(head[header_row], 1)]
    return header, header_row + 1


def _count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
