"""Rows from text as people save it: JSON, JSON Lines, tables and plain lines, in any common encoding."""

import codecs
import csv
import io
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from statistics import median_low
from typing import Any

from surefoot.errors import InputError, first_line, log

ROW_LIMIT = 64 * 2**20
"""Most characters in one row. Files are read in pieces, so a longer row is refused before it fills the memory."""
Numbered = Iterator[tuple[int, Any]]

_PIECE = 2**20
_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # Joined files have byte-order marks inside; DOS tools end with Ctrl-Z.
_WRAPPERS = {"data", "rows", "records", "examples", "items", "instances", "train"}
# Rows share one copy of each key, which is a third of the memory of short rows.
_JSON = json.JSONDecoder(object_pairs_hook=lambda pairs: {sys.intern(key): value for key, value in pairs})


def too_large(file: str, line: int) -> InputError:
    return InputError(f"{file}:{line}: the row is over the limit of {ROW_LIMIT // 2**20} MB. Split or remove it.")


def column_key(name: object) -> str:
    """Column names match whatever their letter case and spacing."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def read_text(read: Callable[[int], bytes], file: str, suffix: str, names: Collection[str]) -> Numbered:
    """Each row with its first line. `names` are the columns that a table's header is known by."""
    pieces = _decode(read, file)
    head = next(pieces, "")
    pieces = chain([head], pieces)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', head):
        return _unwrap(_JsonReader(pieces, file).values())
    lines = _lines(pieces, file)
    sample = [line for line in head[:100_000].split("\n")[:200] if line.strip()]
    if suffix in (".csv", ".tsv") or sum("\t" in line.strip() for line in sample) > 0.8 * len(sample):
        return _table(lines, file, suffix, names)
    return ((number, {"text": line.rstrip("\n")}) for number, line in enumerate(lines, 1) if line.strip())


def _decode(read: Callable[[int], bytes], file: str) -> Iterator[str]:
    """The text in pieces, with every line ending as \\n. The first piece that is not ASCII settles the encoding."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    decoder, line, data = None, 1, read(_PIECE)
    encoding = _wide_encoding(data)
    while data:
        following = read(_PIECE)
        if decoder is None and (encoding or not data.isascii()):
            encoding = encoding or _narrow_encoding(data + following, file)
            decoder = codecs.getincrementaldecoder(encoding)()
        try:
            text = decoder.decode(data, final=not following) if decoder else data.decode("ascii")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            cause = "the file ends inside a character" if "end of data" in error.reason else f"not {error.encoding}"
            raise InputError(f"{file}:{line}: {cause}. Repair the line, or save the file again as UTF-8.") from None
        text = newlines.decode(text, final=not following)
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(f"{file}:{line}: this is not text. Save the rows as JSON Lines, CSV or parquet.")
        yield text.lstrip("\ufeff") if line == 1 else text
        line, data = line + text.count("\n"), following


def _wide_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith(codecs.BOM_UTF16_LE) or re.match(rb"[^\0]\0[^\0]\0", head):
        return "utf-16-le"
    return "utf-16-be" if head.startswith(codecs.BOM_UTF16_BE) or re.match(rb"\0[^\0]\0[^\0]", head) else None


def _narrow_encoding(sample: bytes, file: str) -> str:
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample)
    damaged = len(re.findall("[\udc80-\udcff]", text))
    if damaged <= len(text) - len(text.encode("ascii", "ignore")) - damaged:
        return "utf-8"  # Mostly valid, so a stray byte is an error on its line, and no sign of another encoding.
    # Western text has single accented letters among ASCII ones; Chinese has runs of two-byte characters.
    runs = re.findall(rb"[\x80-\xff]+", sample)
    encoding = "cp1252" if sum(len(run) == 1 for run in runs) > len(runs) / 2 else "gb18030"
    log.warning(f"{file} is not UTF-8 and is read as {encoding}. If its text looks wrong, save it as UTF-8.")
    return encoding


class _JsonReader:
    """The items of a JSON array, or a series of values, one at a time and with their line numbers."""

    def __init__(self, pieces: Iterator[str], file: str) -> None:
        self.pieces, self.file = pieces, file
        self.text, self.at, self.line = "", 0, 1

    def values(self) -> Numbered:
        while first := self._peek():
            if first != "[":
                yield self.line, self._value()
                continue
            self.at += 1
            while self._peek() != "]":
                yield self.line, self._value()
                if self._peek() == ",":
                    self.at += 1
            self.at += 1

    def _peek(self) -> str:
        """Moves to the next character that is not white space, and returns it; "" at the end."""
        while True:
            space = _SPACE.match(self.text, self.at)
            assert space
            self._move(space.end())
            if self.at < len(self.text) or not self._extend():
                return self.text[self.at : self.at + 1]

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _extend(self) -> bool:
        """Doubles the unread text, so that parsing a long row again and again stays linear."""
        unread = len(self.text) - self.at
        if unread > ROW_LIMIT:
            raise too_large(self.file, self.line)
        if more := "".join(islice(self.pieces, 1 + min(unread, ROW_LIMIT - unread) // _PIECE)):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def _value(self) -> Any:
        while True:
            try:
                value, end = _JSON.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or len(self.text) - error.pos < 12
                if not (unfinished and self._extend()):
                    raise self._explain(error) from None
            except (RecursionError, ValueError) as error:
                raise InputError(f"{self.file}:{self.line}: {first_line(error)}. Simplify or remove the row.") from None
            else:
                if end - self.at > ROW_LIMIT:
                    raise too_large(self.file, self.line)
                self._move(end)
                return value

    def _explain(self, error: json.JSONDecodeError) -> InputError:
        where, rest = f"{self.file}:{self.line}", self.text[error.pos :].strip()
        if not rest or (error.msg.startswith(("Unterminated", "Invalid control")) and "\n" not in rest):
            return InputError(f"{where}: the JSON is cut off or lacks a closing quote. Complete or remove this row.")
        line = self.line + self.text.count("\n", self.at, error.pos)
        return InputError(
            f"{where}: not valid JSON ({error.msg.removesuffix(' at')} on line {line}, at {rest[:30]!r}). "
            "Repair or remove the row. JSON has double quotes, no comments, and no comma before a closing brace."
        )


def _unwrap(values: Numbered) -> Numbered:
    """A file that is one object, such as {"data": [...]}, stands for the rows inside."""
    head = list(islice(values, 2))
    if len(head) == 1 and isinstance(only := head[0][1], dict):
        lists = [key for key, value in only.items() if isinstance(value, list)]
        if len(lists) == 1 and lists[0] in _WRAPPERS and all(isinstance(row, dict) for row in only[lists[0]]):
            return enumerate(only[lists[0]], 1)
    return chain(head, values)


def _lines(pieces: Iterator[str], file: str) -> Iterator[str]:
    unfinished: list[str] = []
    number = 1
    for piece in pieces:
        *ends, rest = piece.split("\n")
        if sum(map(len, unfinished)) + len(ends[0] if ends else rest) > ROW_LIMIT:
            raise too_large(file, number)
        for end in ends:
            yield "".join([*unfinished, end, "\n"])
            unfinished.clear()
        unfinished.append(rest)
        number += len(ends)
    if last := "".join(unfinished).rstrip("\x1a"):
        yield last


def _table(lines: Iterator[str], file: str, suffix: str, names: Collection[str]) -> Numbered:
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
    sample = list(islice(lines, 1000))
    delimiter = max(",\t;|" if suffix == ".csv" else "\t,;|", key=lambda mark: _fit(sample, mark, names))
    first = next((line for line in sample if delimiter in line), "")
    reader = csv.reader(
        chain(sample, lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if delimiter != "\t" or _is_quoted(sample) else csv.QUOTE_NONE,
        skipinitialspace=first.count(delimiter) == first.count(delimiter + " ") > 0,  # Typed as "a, b, c".
        strict=True,
    )
    records = _records(reader, file)
    head = list(islice(records, 20))
    if not head:
        return
    header, start = _header([cells for _, cells in head], names)
    if repeated := [name for name, count in Counter(header).items() if count > 1]:
        raise InputError(f"{file}:{head[start - 1][0]}: two columns are named {repeated[0]!r}. Rename one.")
    for (line, cells), following in pairwise(chain(head[start:], records, [(0, [])])):
        if len(cells) < len(header) and not following[0]:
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


def _fit(sample: list[str], delimiter: str, names: Collection[str]) -> tuple[int, float]:
    """How well a delimiter explains the lines: by the column names it finds, then by rows of one width."""
    records = [cells for cells in csv.reader(sample, delimiter=delimiter) if cells] or [[]]
    named = max(_count_names(cells, names) for cells in records[:10])
    width, count = Counter(map(len, records)).most_common(1)[0]
    return named, round(count / len(records), 1) if width > 1 else 0


def _count_names(cells: list[str], names: Collection[str]) -> int:
    return sum(column_key(cell) in names for cell in cells if not cell.isdigit())


def _is_quoted(sample: list[str]) -> bool:
    """Tab-separated files often have no quoting, and then a cell may begin with a quotation mark of its own."""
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
            if sum(map(len, cells)) > ROW_LIMIT:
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


def _header(head: list[list[str]], names: Collection[str]) -> tuple[list[str], int]:
    """The column names, or their numbers from 1 if there is no header, and the index of the first row of data."""
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in head]
    # Titles and notes above the table fill one cell, or fewer than most rows do.
    usual = max(min(2, max(filled)), median_low(filled))
    above = head[: 1 + next(index for index, count in enumerate(filled) if count >= usual)]
    named = [_count_names(cells, names) for cells in above]
    at = max(range(len(above)), key=lambda index: (named[index], index))
    if not named[at]:
        at = next((index for index, count in enumerate(filled) if count > 1), 0)
        like_names = all(re.fullmatch(r"([^\W\d][\w -]{0,30})?", cell.strip()) for cell in head[at])
        if not like_names or any(name.isdigit() for name in names):
            return [str(number + 1) for number in range(len(head[at]))], at
    return [cell.strip() or str(number) for number, cell in enumerate(head[at], 1)], at + 1
