"""Shows a run to its user while it trains: in its trackers, in its report, and with a sample now and then."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from surefoot.errors import log
from surefoot.reporting.loggers import Loggers
from surefoot.reporting.report import LiveReport
from surefoot.reporting.rollouts import quoted, sample_table
from surefoot.runs.folder import samples_file
from surefoot.runs.writer import RunWriter

SAMPLE_SECONDS = 60


class Publisher:
    """Only the main worker publishes anything."""

    def __init__(self, writer: RunWriter) -> None:
        self.writer = writer
        self.loggers = Loggers()
        self.report = LiveReport(writer.path)
        self.next_sample_at = 0.0

    def keep_up(self) -> None:
        if self.writer.has_begun:
            self.report.keep_up()

    def step(self, metrics: Mapping[str, Any]) -> None:
        self.loggers.send(metrics)
        self.keep_up()
        if self.writer.has_begun and metrics.get("sampled") and time.monotonic() >= self.next_sample_at:
            self.next_sample_at = time.monotonic() + SAMPLE_SECONDS
            table = sample_table(samples_file(self.writer.path, metrics["step"]))
            log.info(f"  {quoted(table[0])}")
            self.loggers.send_table(table, metrics["step"])


@contextmanager
def publishing(writer: RunWriter) -> Iterator[Publisher]:
    publisher = Publisher(writer)
    ending = None
    try:
        yield publisher
    except BaseException as error:
        ending = error
        raise
    finally:
        publisher.loggers.close(ending)
        if writer.has_begun:
            publisher.report.write()
