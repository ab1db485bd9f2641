"""Says how far the work on a large data set has got."""

import glob
import os
import time
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import TypeVar

from surefoot.config import DataSpec
from surefoot.errors import log

T = TypeVar("T")

SECONDS = 2.0
ROWS_PER_CLOCK_CHECK = 250
MANY_ROWS = 20_000
MANY_BYTES = 2_000_000


def announce_large_data(specs: Sequence[DataSpec]) -> None:
    """Logs that large data is about to be read, before the slow imports and the reading itself."""
    for spec in specs:
        if isinstance(spec.rows, Sized) and len(spec.rows) > MANY_ROWS:
            log.info(f"Starting, with {len(spec.rows):,} rows to read.")
        elif spec.rows is None and (size := _bytes_in(spec.name)) > MANY_BYTES:
            log.info(f"Starting, with {size / 1e6:,.0f} MB to read in {spec.name}.")


def _bytes_in(name: str) -> int:
    pattern = os.path.expanduser(name)
    if os.path.isdir(pattern):
        pattern = os.path.join(glob.escape(pattern), "**")
    return sum(os.path.getsize(file) for file in glob.iglob(pattern, recursive=True) if os.path.isfile(file))


def with_progress(rows: Iterable[T], name: str, done: str, total: int | None = None) -> Iterator[T]:
    """Yields the rows, and logs progress once `SECONDS` have passed, at growing intervals."""
    started = time.monotonic()
    due = started + SECONDS
    for count, row in enumerate(rows):
        if count and count % ROWS_PER_CLOCK_CHECK == 0 and (now := time.monotonic()) >= due:
            share = f"{count:,}"
            if total:
                share += f" of {total:,}"
            log.info(f"{name}: {share} rows {done}")
            due = now + max(SECONDS, (now - started) / 5)
        yield row
