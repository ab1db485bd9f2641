"""From a data setting to its raw rows: finds the files or the Hub data set, and picks the reader for each."""

import base64
import difflib
import glob
import gzip
import json
import os
import pickle
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from surefoot.config import DataSpec
from surefoot.config.specs import FROM_PYTHON
from surefoot.data import text
from surefoot.data.shapes import COLUMN_NAMES
from surefoot.data.text import Numbered, column_key, read_text, too_large
from surefoot.errors import InputError, first_line

_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|pkl|pickle)(\.gz)?$", re.IGNORECASE)
_OTHER_FILE = re.compile(r"\.(txt|gz|xlsx?|zip|arrow|ya?ml)$", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")


def read_rows(spec: DataSpec, columns: Mapping[str, str] | None = None) -> Iterator[tuple[str, int, dict[str, Any]]]:
    """Every row as (file, line, columns). The column mapping only helps to find a table's header."""
    names = COLUMN_NAMES | {column_key(name) for name in (columns or {}).values()}
    for file, rows in _sources(spec, names):
        line = 0
        for line, row in rows:
            yield file, line, row if type(row) is dict else _as_columns(row)
        if not line:
            raise InputError(f"{file} holds no rows. Give data with at least one.")


def data_name(spec: DataSpec) -> str:
    if spec.name.startswith(FROM_PYTHON):
        return "data" + spec.name.removeprefix(FROM_PYTHON)
    if spec.rows is not None or _is_hub_name(spec.name):
        return spec.name
    path = Path(os.path.abspath(os.path.expanduser(spec.name)))
    while not path.exists() and re.search(r"[*?[]", path.name):
        path = path.parent
    return path.name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem


def write_rows(path: str | os.PathLike[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """JSON Lines, gzipped if the name ends in .gz."""
    path = Path(path).expanduser()
    opener: Any = gzip.open if path.suffix == ".gz" else open
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with opener(path, "wt", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(json.dumps(dict(row), ensure_ascii=False, default=_jsonable) + "\n" for row in rows)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


def _jsonable(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _as_columns(row: Any) -> dict[str, Any]:
    if isinstance(row, Mapping):
        return dict(row)
    return {str(number): cell for number, cell in enumerate(row if isinstance(row, list | tuple) else [row], 1)}


def _sources(spec: DataSpec, names: Collection[str]) -> Iterator[tuple[str, Numbered]]:
    path = Path(os.path.expanduser(spec.name))
    if spec.rows is not None:
        yield spec.name, _objects(spec.rows, spec)
    elif spec.name.startswith(FROM_PYTHON):
        raise InputError(f"{spec.name} stands for rows that were passed from Python. Pass them again, or name a file.")
    elif _is_hub_name(spec.name) or any(os.path.isfile(path / name) for name in ("state.json", "dataset_dict.json")):
        yield spec.name, _objects(_load_dataset(spec, path), spec)
    else:
        yield from ((str(file), _read_file(file, names)) for file in _find_files(spec, path))


def _is_hub_name(name: str) -> bool:
    """Only owner/name is sent to the Hub, and only if nothing about it looks like a path."""
    is_file_name = _DATA_FILE.search(name) or _OTHER_FILE.search(name)
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not is_file_name and not Path(name).parent.exists()


def _find_files(spec: DataSpec, path: Path) -> list[Path]:
    if os.path.isdir(path):
        files = _in_folder(spec, path)
    elif os.path.exists(path):
        files = [path]
    else:
        files = [Path(name) for name in sorted(glob.glob(str(path), recursive=True)) if os.path.isfile(name)]
    if files:
        return files
    missing = next(part for part in [path, *path.parents] if os.path.isdir(part.parent))
    nearest = difflib.get_close_matches(missing.name, [Path(name).name for name in glob.glob(f"{missing.parent}/*")], 1)
    advice = "Check the path; a Hub data set is written owner/name."
    if nearest:
        advice = f"Did you mean {missing.parent / nearest[0] / path.relative_to(missing)}?"
    raise InputError(f"There is no data file {spec.name} (looked in {missing.parent.resolve()}). {advice}")


def _in_folder(spec: DataSpec, folder: Path) -> list[Path]:
    # glob, unlike Path.rglob, leaves out hidden files and folders.
    names = sorted(name for name in glob.glob("**", root_dir=folder, recursive=True) if _DATA_FILE.search(name))
    for part in filter(None, (spec.subset, spec.split)):
        names = [name for name in names if re.search(rf"(?<![a-z]){re.escape(part)}(?![a-z])", name, re.IGNORECASE)]
    if not names:
        wanted = f" for {spec.split or spec.subset!r}" if spec.split or spec.subset else ""
        raise InputError(f"{folder} holds no JSON, CSV, TSV, parquet or pickle file{wanted}. Name a file or a glob.")
    splits = sorted({split for name in names for split in _SPLIT.findall(name.lower())})
    if len(splits) > 1 and not spec.split:  # Or the test set would be trained on.
        raise _needs_split(spec, splits)
    return [folder / name for name in names]


def _needs_split(spec: DataSpec, splits: list[str]) -> InputError:
    example = f"'{{name: {spec.name}, split: {splits[0]}}}'"
    return InputError(f"{spec.name} has the splits {', '.join(splits)}. Choose one, as in data={example}.")


def _load_dataset(spec: DataSpec, path: Path) -> Any:
    try:
        import datasets
    except ImportError:
        raise InputError(f"Reading {spec.name} needs the datasets package: pip install '.[hub]'.") from None
    try:
        if path.is_dir():
            return datasets.load_from_disk(str(path))
        return datasets.load_dataset(spec.name, spec.subset, split=spec.split)
    except Exception as error:
        raise InputError(
            f"{spec.name} is no local file, and loading it as a data set failed with {first_line(error)} "
            f"Check the name; choose a part as data='{{name: {spec.name}, subset: NAME, split: train}}'."
        ) from None


def _objects(rows: Any, spec: DataSpec) -> Numbered:
    """The rows of a list, a data frame, an Arrow table, a `datasets.Dataset`, or a dict of splits or of columns."""
    if isinstance(rows, Mapping) and all(isinstance(cells, list) for cells in rows.values()):
        if len({len(cells) for cells in rows.values()}) > 1:
            raise InputError(f"{spec.name}: the columns differ in length. Pass a list with one dict per row.")
        rows = [dict(zip(rows, cells, strict=True)) for cells in zip(*rows.values(), strict=True)]
    elif isinstance(rows, Mapping):
        if not all(hasattr(split, "features") for split in rows.values()):
            raise InputError(f"{spec.name}: this is one dict. Pass a list with one dict per row.")
        split = spec.split or (next(iter(rows)) if len(rows) == 1 else "train")
        if split not in rows:
            raise _needs_split(spec, list(rows))
        rows = rows[split]
    if hasattr(rows, "cast_column"):
        rows = _with_closed_images(rows)
    elif hasattr(rows, "to_pylist"):
        rows = rows.to_pylist()
    elif hasattr(rows, "iterrows"):
        rows = rows.to_dict("records")
    return _within_limit(rows, spec.name)


def _with_closed_images(dataset: Any) -> Any:
    for name, feature in (dataset.features or {}).items():
        item = getattr(feature, "feature", feature)
        if type(item).__name__ == "Image":
            closed = replace(item, decode=False)
            dataset = dataset.cast_column(name, closed if item is feature else type(feature)(closed))
    return dataset


def _within_limit(rows: Iterable[Any], file: str) -> Numbered:
    for number, row in enumerate(rows, 1):
        size, waiting = 0, [row]
        while waiting:  # Ends for a row that contains itself, too.
            value = waiting.pop()
            if isinstance(value, str | bytes):
                size += len(value)
            elif isinstance(value, dict | list | tuple):
                size += 8 * len(value)
                waiting += value.values() if isinstance(value, dict) else value
            if size > text.ROW_LIMIT:
                raise too_large(file, number)
        yield number, row


def _read_file(path: Path, names: Collection[str]) -> Numbered:
    file, suffix, line = str(path), Path(path.name.lower().removesuffix(".gz")).suffix, 0
    try:
        with path.open("rb") as raw:
            stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            magic = stream.peek(64)
            if magic.startswith(b"version https://git-lfs"):
                raise InputError(f"{file} is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")
            if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                raise InputError(f"{file} is a spreadsheet or a zip archive. Save it as CSV, or unpack it.")
            if magic.startswith(b"PAR1") or (magic and suffix == ".parquet"):
                rows = _within_limit(_parquet(stream, file), file)
            elif re.match(rb"\x80[\x02-\x05]", magic) or (magic and suffix in (".pkl", ".pickle")):
                rows = _within_limit(_pickled(stream, file), file)
            else:
                rows = read_text(stream.read, file, suffix, names)
            for line, row in rows:
                yield line, row
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{file}:{line + 1}: the gzip file is cut off or damaged ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check the path and its permissions.") from None


def _parquet(stream: Any, file: str) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(stream).iter_batches(batch_size=256, use_threads=False):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{file} is cut off or is not parquet ({first_line(error)}). Copy it again.") from None


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would import {module}.{name}, which can run code")


def _pickled(stream: Any, file: str) -> list[Any] | tuple[Any, ...]:
    fix = "A pickle must be a list of dicts of strings, numbers and lists. Save the rows as JSON Lines or parquet."
    try:
        rows = _PlainUnpickler(stream).load()
        followed = stream.read(1)
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise InputError(f"Cannot read {file} ({first_line(error)}). {fix}") from None
    if followed or not isinstance(rows, list | tuple):
        raise InputError(f"{file} holds {'several pickles' if followed else f'a {type(rows).__name__}'}. {fix}")
    return rows
