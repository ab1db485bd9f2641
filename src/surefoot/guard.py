"""Keeps child processes from outliving us."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

_SCRIPT = """trap '' HUP INT TERM; read _; [ -z "$1" ] || rm -rf -- "$1"; kill -s KILL 0"""


class Guard:
    """Leads a process group, and kills it when its own input ends, as that does when we end, even by SIGKILL.

    A thread in the child could not: one that is stuck in C code holds the interpreter lock. The terminal's Ctrl-C does
    not reach the group.
    """

    def __init__(self, scratch: Path | None = None) -> None:
        """If we end first, `scratch` is removed too."""
        command = ["/bin/sh", "-c", _SCRIPT, "guard", str(scratch or "")]
        self._leader = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
        self.group = self._leader.pid

    @property
    def is_over(self) -> bool:
        return self._leader.returncode is not None

    def kill(self) -> None:
        if not self.is_over:  # Afterwards the number may be another group's.
            with suppress(ProcessLookupError):
                os.killpg(self.group, signal.SIGKILL)
            self._leader.communicate()
