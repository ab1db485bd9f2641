"""Copies a file without taking space, where the file system allows it."""

import os
import shutil
from pathlib import Path


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # It is on another file system, or on one that has no links.
        shutil.copy2(source, target)
