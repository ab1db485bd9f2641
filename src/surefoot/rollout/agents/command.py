"""Runs an agent's command to its exit, and keeps only the end of what it prints."""

import os
import selectors
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_KEPT_BYTES = 2**24
_PIPE_BYTES = 2**20
"""The most that a pipe holds."""
_POLL_SECONDS = 0.05


class Ending(NamedTuple):
    status: int
    last_output: str
    last_error: str


def run_command(words: Sequence[str], line: str, variables: Mapping[str, str]) -> Ending:
    """Runs a command with `line` as its input. A helper that it has started may hold its pipes long after."""
    with tempfile.TemporaryFile() as given, selectors.DefaultSelector() as pipes:
        given.write(line.encode())
        given.seek(0)
        with subprocess.Popen(words, stdin=given, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=variables) as run:
            tails = (bytearray(), bytearray())
            for pipe, tail in zip((run.stdout, run.stderr), tails, strict=True):
                assert pipe
                pipes.register(pipe, selectors.EVENT_READ, tail)
            while pipes.get_map() and run.poll() is None:
                _read(pipes, _POLL_SECONDS)
            _read(pipes, 0)
    return Ending(run.returncode, *(tail.decode(errors="replace").rstrip().rpartition("\n")[2] for tail in tails))


def _read(pipes: selectors.BaseSelector, seconds: float) -> None:
    for key, _ in pipes.select(seconds):
        read = os.read(key.fd, _PIPE_BYTES)
        if not read:
            pipes.unregister(key.fd)
        key.data.extend(read)
        del key.data[:-_KEPT_BYTES]
