"""Starts the command as users do, and finds every process that descends from it, even an orphan."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import psutil
import yaml

from surefoot import Run


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


class Command:
    def __init__(self, settings, folder, before=(), environment=None):
        self.mark, self.run = uuid4().hex, Run(Path(settings["output"]))
        self.log, config = folder / f"{self.mark}.log", folder / f"{self.mark}.yaml"
        config.write_text(yaml.safe_dump(settings))
        paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": paths, "STARTED_BY": self.mark} | (environment or {})
        with self.log.open("w") as log:
            line = [sys.executable, *before, "-m", "surefoot", "train", config]
            self.process = subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=log, env=environment, cwd=folder)

    def family(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("STARTED_BY") == self.mark and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def worker(self, rank):
        return next(
            each for each in psutil.Process(self.process.pid).children() if each.environ().get("RANK") == str(rank)
        )

    def reach(self, step):
        wait_until(lambda: len(self.run.metrics) >= step or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def finish(self):
        """(exit status, stderr), once no process is left."""
        status = self.process.wait(timeout=300)
        wait_until(lambda: not self.family(), 20)
        return status, self.log.read_text()


@contextmanager
def started(*arguments, **options):
    command = Command(*arguments, **options)
    try:
        yield command
    finally:
        for process in command.family():
            with suppress(psutil.Error):
                process.kill()
        command.process.wait()
