"""Keeps child processes from outliving us."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

_SCRIPT = """trap '' HUP INT TERM; read _; [ -z "$1" ] || rm -rf -- "$1"; kill -s KILL 0"""


class Guard:
    """A shell that leads a process group, and kills the group when its stdin closes: when we end, even by SIGKILL.

    A thread in the child could not do this, since a child that is stuck in C code holds the interpreter lock. The
    terminal's Ctrl-C does not reach the group.
    """

    def __init__(self, scratch: Path | None = None) -> None:
        """Starts a watchdog shell that kills its process group and removes `scratch` if this process ends first."""
        command = ["/bin/sh", "-c", _SCRIPT, "guard", str(scratch or "")]
        self._leader = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
        self.group = self._leader.pid

    @property
    def has_exited(self) -> bool:
        return self._leader.returncode is not None

    def kill(self) -> None:
        if not self.has_exited:  # Afterwards the number may be another group's.
            with suppress(ProcessLookupError):
                os.killpg(self.group, signal.SIGKILL)
            self._leader.communicate()
