"""Reads a data setting's raw rows: it finds the files or the Hub data set, and picks the reader for each."""

import base64
import difflib
import glob
import gzip
import json
import os
import random
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from surefoot.config import DataSpec
from surefoot.config.revisions import DATASETS, by_repository
from surefoot.config.specs import REASONING_GYM
from surefoot.data.readers.formats import check_row_sizes, read_file
from surefoot.data.readers.text import NumberedRows, column_key
from surefoot.data.reasoning_gym import SPLIT_SEEDS, generate_rows, task_of
from surefoot.data.rows.columns import COLUMN_NAMES
from surefoot.data.task_sets import task_rows
from surefoot.errors import InputError, first_line, import_extra, log
from surefoot.plugins import FROM_PYTHON, VERIFIERS

_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|pkl|pickle)(\.gz)?$", re.IGNORECASE)
_OTHER_FILE = re.compile(r"\.(txt|gz|xlsx?|zip|arrow|ya?ml)$", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")

Row = tuple[str, int, dict[str, Any]]
"""A raw row, as (file, line, columns)."""


def read_rows(spec: DataSpec, columns: Iterable[str] = (), revisions: Sequence[str] = ()) -> Iterator[Row]:
    """Yields the raw rows of a data set. The names in `columns` only help to find a table's header."""
    names = COLUMN_NAMES | set(map(column_key, columns))
    rows = _all_rows(spec, names, by_repository(revisions).get(DATASETS + spec.name))
    if spec.sample:
        return _sample(list(rows), spec.sample, spec.name)
    return rows


def _sample(rows: list[Row], count: int, name: str) -> Iterator[Row]:
    """Picks `count` random rows, in their original order. They are the same whatever the run's `seed`."""
    if count > len(rows):
        log.warning(f"{name} has {len(rows)} rows, fewer than its sample of {count}. A weight repeats rows: name@2.")
    chosen = random.Random(0).sample(range(len(rows)), min(count, len(rows)))
    return (rows[index] for index in sorted(chosen))


def _all_rows(spec: DataSpec, names: Collection[str], revision: str | None) -> Iterator[Row]:
    for file, rows in _sources(spec, names, revision):
        line = 0
        for line, row in rows:
            if type(row) is not dict:
                row = _as_columns(row)
            yield file, line, row
        if not line:
            raise InputError(f"{file} holds no rows. Give data with at least one.")


def data_name(spec: DataSpec) -> str:
    if spec.name.startswith(FROM_PYTHON):
        return "data" + spec.name.removeprefix(FROM_PYTHON)
    if spec.name.startswith(REASONING_GYM):
        return task_of(spec)
    if spec.name.startswith(VERIFIERS):
        return spec.name.removeprefix(VERIFIERS).partition("?")[0]
    if spec.rows is not None or is_hub_name(spec.name):
        return spec.name
    path = Path(os.path.abspath(os.path.expanduser(spec.name)))
    while not path.exists() and re.search(r"[*?[]", path.name):
        path = path.parent
    if path.is_dir():
        return path.name
    return Path(path.name.removesuffix(".gz")).stem


def write_rows(path: str | os.PathLike[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Writes rows as JSON Lines, gzipped if the name ends in .gz."""
    path = Path(path).expanduser()
    opener: Any = open
    if path.suffix == ".gz":
        opener = gzip.open
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with opener(path, "wt", encoding="utf-8", errors="backslashreplace") as file:
            for row in rows:
                file.write(json.dumps(dict(row), ensure_ascii=False, default=jsonable) + "\n")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


def jsonable(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value)


def _as_columns(row: Any) -> dict[str, Any]:
    if isinstance(row, Mapping):
        return dict(row)
    if not isinstance(row, list | tuple):
        row = [row]
    return {str(number): cell for number, cell in enumerate(row, 1)}


def _sources(spec: DataSpec, names: Collection[str], revision: str | None) -> Iterator[tuple[str, NumberedRows]]:
    path = Path(os.path.expanduser(spec.name))
    if spec.name.startswith(REASONING_GYM):
        split = _chosen_split(spec, list(SPLIT_SEEDS))
        yield spec.name, check_row_sizes(generate_rows(spec, split), spec.name)
    elif spec.options:
        raise InputError(f"{spec.name} takes no options: only {REASONING_GYM}TASK does. Remove them.")
    elif spec.name.startswith(VERIFIERS):
        yield spec.name.partition("?")[0], task_rows(spec.name)
    elif spec.rows is not None:
        yield spec.name, _python_rows(spec.rows, spec)
    elif spec.name.startswith(FROM_PYTHON):
        raise InputError(f"{spec.name} stands for rows that were passed from Python. Pass them again, or name a file.")
    elif is_hub_name(spec.name) or _is_saved_dataset(path):
        yield spec.name, _python_rows(_load_dataset(spec, path, revision), spec)
    else:
        for file in _find_files(spec, path):
            yield str(file), read_file(file, names, spec.encoding)


def _is_saved_dataset(path: Path) -> bool:
    """Whether this is a folder that `datasets` wrote with `save_to_disk`."""
    return os.path.isfile(path / "state.json") or os.path.isfile(path / "dataset_dict.json")


def is_hub_name(name: str) -> bool:
    """Whether a name is a Hub data set: it has the form owner/name, and nothing about it looks like a path."""
    is_file_name = _DATA_FILE.search(name) or _OTHER_FILE.search(name)
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not is_file_name and not Path(name).parent.exists()


def _find_files(spec: DataSpec, path: Path) -> list[Path]:
    if os.path.isdir(path):
        files = _files_in_folder(spec, path)
    elif os.path.exists(path):
        files = [path]
    else:
        matches = sorted(glob.glob(str(path), recursive=True))
        files = [Path(name) for name in matches if os.path.isfile(name)]
    if files:
        return files
    missing = next(part for part in [path, *path.parents] if os.path.isdir(part.parent))
    neighbours = [Path(name).name for name in glob.glob(f"{missing.parent}/*")]
    nearest = difflib.get_close_matches(missing.name, neighbours, 1)
    advice = "Check the path; a Hub data set is written owner/name."
    if nearest:
        advice = f"Did you mean {missing.parent / nearest[0] / path.relative_to(missing)}?"
    raise InputError(f"There is no data file {spec.name} (looked in {missing.parent.resolve()}). {advice}")


def _files_in_folder(spec: DataSpec, folder: Path) -> list[Path]:
    # glob, unlike Path.rglob, leaves out hidden files and folders.
    names = sorted(filter(_DATA_FILE.search, glob.glob("**", root_dir=folder, recursive=True)))
    for part in (spec.subset, spec.split):
        if part:
            as_word = re.compile(rf"(?<![a-z]){re.escape(part)}(?![a-z])", re.IGNORECASE)
            names = [name for name in names if as_word.search(name)]
    if not names:
        wanted = ""
        if spec.split or spec.subset:
            wanted = f" for {spec.split or spec.subset!r}"
        raise InputError(f"{folder} holds no JSON, CSV, TSV, parquet or pickle file{wanted}. Name a file or a glob.")
    splits = set()
    for name in names:
        splits.update(_SPLIT.findall(name.lower()))
    if len(splits) > 1 and not spec.split:  # Or the test set would be trained on.
        raise _needs_split(spec, sorted(splits))
    return [folder / name for name in names]


def _chosen_split(spec: DataSpec, splits: list[str]) -> str:
    wanted = spec.default_splits or ("train",)
    if spec.split:
        wanted = (spec.split,)
    elif len(splits) == 1 and "train" in wanted:
        return splits[0]
    elif spec.default_splits[1:]:  # Another split, such as `test_sft`, may be the one that is meant to be scored.
        wanted = tuple(name for name in wanted if name != "train")
    for name in wanted:
        if name in splits:
            return name
    if len(splits) == 1 and not spec.split:
        raise InputError(f"{spec.name} has only the split {splits[0]}, which is trained on. Set eval.holdout instead.")
    raise _needs_split(spec, splits)


def _needs_split(spec: DataSpec, splits: list[str]) -> InputError:
    example = f"'{{name: {spec.name}, split: {splits[0]}}}'"
    return InputError(f"{spec.name} has the splits {', '.join(splits)}. Choose one, as in data={example}.")


def _load_dataset(spec: DataSpec, path: Path, revision: str | None) -> Any:
    datasets = import_extra("datasets", "hub", f"Reading {spec.name}")
    try:
        if path.is_dir():
            return datasets.load_from_disk(str(path))
        return datasets.load_dataset(spec.name, spec.subset, split=spec.split, revision=revision)
    except Exception as error:
        raise InputError(
            f"{spec.name} is no local file, and loading it as a data set failed with {first_line(error)} "
            f"Check the name; choose a part as data='{{name: {spec.name}, subset: NAME, split: train}}'."
        ) from None


def _python_rows(rows: Any, spec: DataSpec) -> NumberedRows:
    """Numbers the rows of a list, a data frame, an Arrow table, a `Dataset`, or a dict of splits or of columns."""
    if isinstance(rows, Mapping) and all(isinstance(cells, list) for cells in rows.values()):
        if len({len(cells) for cells in rows.values()}) > 1:
            raise InputError(f"{spec.name}: the columns differ in length. Pass a list with one dict per row.")
        rows = [dict(zip(rows, cells, strict=True)) for cells in zip(*rows.values(), strict=True)]
    elif isinstance(rows, Mapping):
        if not all(hasattr(split, "features") for split in rows.values()):
            raise InputError(f"{spec.name}: this is one dict. Pass a list with one dict per row.")
        rows = rows[_chosen_split(spec, list(rows))]
    if hasattr(rows, "cast_column"):
        rows = _with_undecoded_images(rows)
    elif hasattr(rows, "to_pylist"):
        rows = rows.to_pylist()
    elif hasattr(rows, "iterrows"):
        rows = rows.to_dict("records")
    return check_row_sizes(rows, spec.name)


def _with_undecoded_images(dataset: Any) -> Any:
    for name, feature in (dataset.features or {}).items():
        item = getattr(feature, "feature", feature)
        if type(item).__name__ == "Image":
            undecoded = replace(item, decode=False)
            if item is not feature:  # A list of images.
                undecoded = type(feature)(undecoded)
            dataset = dataset.cast_column(name, undecoded)
    return dataset
