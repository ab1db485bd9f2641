"""The process of one local worker. It finds its job in a folder, and leaves its result or report there."""

import os
import pickle
import sys
import threading
import time
from pathlib import Path

from surefoot.launch.failures import Report
from surefoot.launch.job import StopSignal


def _end_with(launcher: int) -> None:
    while os.getppid() == launcher:
        time.sleep(0.1)
    os._exit(1)


def main() -> None:
    folder, rank = Path(sys.argv[1]), os.environ["RANK"]
    threading.Thread(target=_end_with, args=[int(sys.argv[2])], daemon=True).start()
    with StopSignal() as stop:
        try:
            from surefoot.launch.worker import run_in_group

            outcome = run_in_group(pickle.loads((folder / "job").read_bytes()), stop, (folder / "store").as_uri())
        except BaseException as error:
            outcome = Report.of(error)
        stop.is_read = True
        (folder / f"draft-{rank}").write_bytes(pickle.dumps(outcome))
        (folder / f"draft-{rank}").replace(folder / f"outcome-{rank}")
        sys.stdout.flush()
        os._exit(isinstance(outcome, Report))  # An orderly exit waits for the others, who may be gone.


if __name__ == "__main__":
    main()
