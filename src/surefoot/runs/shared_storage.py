"""Checks that every machine of a job sees the same run folder."""

from collections.abc import Sequence
from pathlib import Path
from uuid import uuid4

from surefoot.errors import InputError


def leave_marker(folder: Path) -> Path:
    """Creates a uniquely named file, by which other machines test that `folder` is shared. The caller removes it."""
    folder.mkdir(parents=True, exist_ok=True)
    marker = folder / f".shared-{uuid4().hex}"
    marker.touch()
    return marker


def refuse_unshared(folder: Path, blind: Sequence[str]) -> None:
    """Refuses a run folder that some workers or machines cannot see. `blind` names those."""
    if blind:
        raise InputError(
            f"output={folder} is not shared storage: {', '.join(blind)} cannot see what is written there. Choose a "
            "folder that every machine mounts at the same path."
        )
