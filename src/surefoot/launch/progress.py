"""How far each worker has got, so that after a hang the one that the others waited for can be named."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from surefoot.internals import collectives_entered

INTERVAL_SECONDS = 1.0


class Progress(NamedTuple):
    collectives: int
    """How many collectives the worker has entered. All workers enter the same ones in the same order."""
    idle_seconds: float
    """The time since the worker entered its last collective."""


def report_progress(send: Callable[[Progress], object]) -> None:
    """Starts a daemon thread that reports this worker's progress to `send` every second, to diagnose hangs."""
    threading.Thread(target=_report, args=[send], daemon=True).start()


def _report(send: Callable[[Progress], object]) -> None:
    last_count = 0
    changed_at = time.monotonic()
    while True:
        time.sleep(INTERVAL_SECONDS)
        count = collectives_entered()
        if count != last_count:
            last_count = count
            changed_at = time.monotonic()
        try:
            send(Progress(count, time.monotonic() - changed_at))
        except OSError:
            continue  # A full disk is for the run itself to report.
