"""Keeps a run's trackers open while it trains, and writes its report when it ends."""

from collections.abc import Iterator
from contextlib import contextmanager

from surefoot.errors import first_line, log
from surefoot.reporting.loggers import Loggers
from surefoot.reporting.report import write_report
from surefoot.runs.writer import RunWriter


@contextmanager
def trackers_and_report(writer: RunWriter) -> Iterator[Loggers]:
    loggers = Loggers()
    ending = None
    try:
        yield loggers
    except BaseException as error:
        ending = error
        raise
    finally:
        loggers.close(ending)
        try:
            if writer.has_begun:
                write_report([writer.path])
        except Exception as error:
            log.warning(f"report.html could not be written. {first_line(error)}")
