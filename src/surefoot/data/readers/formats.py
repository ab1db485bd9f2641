"""Reads the rows of one file, with the reader that its content or its suffix calls for."""

import gzip
import os
import pickle
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

import psutil

from surefoot.data.readers import text
from surefoot.data.readers.json_rows import JsonReader, unwrap_rows
from surefoot.data.readers.tables import read_table
from surefoot.data.readers.text import NumberedRows, decode_pieces, split_lines, too_large
from surefoot.errors import InputError, first_line


def read_file(path: Path, names: Collection[str], encoding: str | None) -> NumberedRows:
    file = str(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    line = 0
    try:
        with path.open("rb") as raw:
            stream: Any = raw
            if raw.peek(2).startswith(b"\x1f\x8b"):
                stream = gzip.GzipFile(fileobj=raw)
            magic = stream.peek(64)
            if magic.startswith(b"version https://git-lfs"):
                raise InputError(f"{file} is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")
            if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                raise InputError(f"{file} is a spreadsheet or a zip archive. Save it as CSV, or unpack it.")
            if magic.startswith(b"PAR1") or (magic and suffix == ".parquet"):
                rows = check_row_sizes(_read_parquet(stream, file), file)
            elif re.match(rb"\x80[\x02-\x05]", magic) or (magic and suffix in (".pkl", ".pickle")):
                rows = check_row_sizes(_read_pickle(stream, file), file)
            else:
                rows = _read_text(decode_pieces(stream.read, file, encoding), file, suffix, names)
            for line, row in rows:
                yield line, row
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{file}:{line + 1}: the gzip file is cut off or damaged ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check the path and its permissions.") from None


def check_row_sizes(rows: Iterable[Any], file: str) -> NumberedRows:
    """Yields a data file's rows with their numbers, and refuses a row that is over the size limit."""
    for number, row in enumerate(rows, 1):
        size = 0
        pending = [row]
        while pending:  # Ends for a row that contains itself, too.
            value = pending.pop()
            if isinstance(value, str | bytes):
                size += len(value)
            elif isinstance(value, dict):
                size += 8 * len(value)
                pending += value.values()
            elif isinstance(value, list | tuple):
                size += 8 * len(value)
                pending += value
            if size > text.ROW_LIMIT:
                raise too_large(file, number)
        yield number, row


def _read_text(pieces: Iterator[str], file: str, suffix: str, names: Collection[str]) -> NumberedRows:
    """Reads a text file's rows as JSON, CSV, TSV or plain lines. A table's header is recognised by `names`."""
    head = next(pieces, "")
    pieces = chain([head], pieces)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', head):
        return unwrap_rows(JsonReader(pieces, file).values())
    lines = split_lines(pieces, file)
    sample = [line for line in head[:100_000].split("\n")[:200] if line.strip()]
    lines_with_tabs = sum("\t" in line.strip() for line in sample)
    if suffix in (".csv", ".tsv") or lines_with_tabs > 0.8 * len(sample):
        return read_table(lines, file, suffix, names)
    return _read_plain_lines(lines)


def _read_plain_lines(lines: Iterable[str]) -> NumberedRows:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield number, {"text": line.rstrip("\n")}


def _read_parquet(stream: Any, file: str) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(stream).iter_batches(batch_size=256, use_threads=False):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{file} is cut off or is not parquet ({first_line(error)}). Copy it again.") from None


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would import {module}.{name}, which can run code")


class _BoundedReader:
    """A stream for the unpickler that refuses any single read larger than a row may be."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.most_bytes = 4 * text.ROW_LIMIT  # In UTF-8.

    def read(self, size: int) -> bytes:
        self._check(size)
        return self.stream.read(size)

    def readline(self) -> bytes:
        line = self.stream.readline(self.most_bytes + 1)
        self._check(len(line))
        return line

    def _check(self, size: int) -> None:
        if size > self.most_bytes:
            raise pickle.UnpicklingError(f"a row is over the limit of {text.ROW_LIMIT // 2**20} MB")


def _check_pickle_size(stream: Any, file: str) -> None:
    """Refuses a pickle over half the free memory, since it is loaded whole and its rows need as much again."""
    most_bytes = psutil.virtual_memory().available // 2
    stream.seek(most_bytes)  # gzip unpacks what it passes over, and keeps none of it.
    if stream.read(1):
        raise InputError(
            f"{file} unpacks to more than {most_bytes / 2**30:.1f} GB, half of the free memory, and a pickle is loaded "
            "whole. Save fewer rows, or save them as JSON Lines or parquet."
        )
    stream.seek(0)


def _read_pickle(stream: Any, file: str) -> list[Any] | tuple[Any, ...]:
    fix = "A pickle must be a list of dicts of strings, numbers and lists. Save the rows as JSON Lines or parquet."
    if os.path.isfile(file):  # A pipe can be read only once.
        _check_pickle_size(stream, file)
    try:
        rows = _PlainUnpickler(_BoundedReader(stream)).load()
        trailing_bytes = stream.read(1)
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise InputError(f"Cannot read {file} ({first_line(error)}). {fix}") from None
    if trailing_bytes:
        raise InputError(f"{file} holds several pickles. {fix}")
    if not isinstance(rows, list | tuple):
        raise InputError(f"{file} holds a {type(rows).__name__}. {fix}")
    return rows
