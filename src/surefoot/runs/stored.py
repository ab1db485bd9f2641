"""The settings that a run has left in its folder."""

import datetime
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.config import Config
from surefoot.config.parse import load_config, read_yaml

HEADER = "# Every setting of this surefoot run. `surefoot train config.yaml` repeats or resumes it.\n"
MANIFEST = "manifest.json"
FIRST_RELEASE = "# It began under surefoot 0.1.0.\n"
"""The line that follows the header once a run of release 0.1.0 has been resumed."""


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    settings: dict[str, Any]
    """The settings in the run's config.yaml."""
    date: datetime.date
    """The day on which the run began, as far as that is known."""
    is_from_first_release: bool


def is_run_config(file: Path) -> bool:
    """Returns whether a file is a config.yaml that a training run wrote, judging by its header."""
    return file.is_file() and file.read_bytes().startswith(HEADER[:36].encode())


def is_in_its_run(file: Path) -> bool:
    """Returns whether this is a run's config.yaml in that run's folder, and not a copy."""
    return file.name == "config.yaml" and is_run_config(file) and (file.parent / "metrics.jsonl").exists()


def read_run_config(file: Path) -> StoredRun:
    settings = read_yaml(file)
    is_from_first_release = "date" not in settings or FIRST_RELEASE.encode() in file.read_bytes()
    date = load_config({"date": settings.get("date")}).date or datetime.date.fromtimestamp(file.stat().st_mtime)
    return StoredRun(file.parent.resolve(), settings, date, is_from_first_release)


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """Returns the checkpoints in a folder by step, oldest first."""
    found = {int(path.name[5:]): path for path in folder.glob("step-*") if path.name[5:].isdigit()}
    return dict(sorted(found.items()))


def run_folder_of(name: str | Path) -> Path:
    """Returns the folder of the run that holds a checkpoint or a final model, or else the given folder itself."""
    path = Path(name).expanduser().resolve()
    if path.parent.name == "checkpoints" and path.name.startswith("step-"):
        return path.parent.parent
    if path.name in ("final", "final-ema"):
        return path.parent
    return path


def final_or_itself(folder: Path) -> Path:
    """Returns the final model of a run's folder, or else the given folder itself."""
    return folder / "final" if (folder / "final").is_dir() else folder


def stored_run(output: str | Path | None) -> StoredRun | None:
    """Returns the run in a folder, or None if it has saved nothing to resume from."""
    folder = Path(output or "").expanduser()
    try:
        has_begun = any(folder.glob("checkpoints/step-*")) or (folder / "final").is_dir()
        if has_begun and is_run_config(folder / "config.yaml"):
            return read_run_config(folder / "config.yaml")
    except OSError:
        pass  # Claiming the folder says what is wrong with it.
    return None


def continued_run(config: Config) -> StoredRun | None:
    """Returns the run that a job resumes, or else the one that it branches from."""
    if config.output and (resumed := stored_run(config.output)):
        return resumed
    if config.resume_from:
        return stored_run(run_folder_of(config.resume_from))
    return None
