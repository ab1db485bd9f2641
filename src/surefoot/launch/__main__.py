"""The entry point of a local worker process. It reads its job from a folder, and writes its outcome there."""

import os
import pickle
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

from surefoot.collector import gc_paused
from surefoot.launch.failures import FailureReport
from surefoot.launch.job import StopSignal
from surefoot.launch.progress import report_progress


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(0.1)
    os._exit(1)


def _write_pickle(file: Path, item: object) -> None:
    """Pickles `item` to `file` atomically, for the parent process to read."""
    draft = file.with_suffix(".draft")
    draft.write_bytes(pickle.dumps(item))
    draft.replace(file)


def main() -> None:
    folder = Path(sys.argv[1])
    parent_pid = int(sys.argv[2])
    rank = os.environ["RANK"]
    threading.Thread(target=_exit_with_parent, args=[parent_pid], daemon=True).start()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The command decides what a hang-up means, and tells its workers.
    with StopSignal() as stop:
        try:
            with gc_paused():
                from surefoot.launch.worker import run_in_group

            report_progress(partial(_write_pickle, folder / f"progress-{rank}"))
            job = pickle.loads((folder / "job").read_bytes())
            outcome = run_in_group(job, stop, (folder / "store").as_uri())
        except BaseException as error:
            outcome = FailureReport.of(error)
        stop.is_read = True
        _write_pickle(folder / f"outcome-{rank}", outcome)
        sys.stdout.flush()
        exit_code = 0
        if isinstance(outcome, FailureReport):
            exit_code = 1
        os._exit(exit_code)  # An orderly exit waits for the others, who may be gone.


if __name__ == "__main__":
    main()
