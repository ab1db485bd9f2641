"""Settings as the user gave them: a file, and those beside it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from surefoot.config.parse import merge, read_settings, read_yaml, starts_with_file
from surefoot.runs.stored import is_in_its_run


@dataclass(frozen=True)
class Request:
    beside: dict[str, Any]
    """The overrides of the file, given as keywords or `key=value` words."""
    file: Path | None = None
    in_file: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, file: str | os.PathLike[str] | None, beside: Mapping[str, Any]) -> Self:
        if file is None:
            return cls(merge({}, beside))
        return cls(merge({}, beside), Path(file), in_its_own_folder(Path(file), read_yaml(Path(file))))

    @classmethod
    def of_words(cls, words: Sequence[str]) -> Self:
        if starts_with_file(words):
            return cls.of(words[0], read_settings(words[1:], takes_file=False))
        return cls(read_settings(words))

    @property
    def settings(self) -> dict[str, Any]:
        return merge(self.in_file, self.beside)


def in_its_own_folder(file: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Points the paths in a run's config.yaml to the folder that it lies in now, in case the run was moved."""
    folder = Path(os.path.abspath(file.parent))
    written_in = str(settings.get("output"))
    # A run writes an absolute path, so any other is the user's.
    if not is_in_its_run(file) or not os.path.isabs(written_in):
        return settings

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(moved, value))
        if isinstance(value, str) and value.startswith(f"{written_in}/rows/"):
            return str(folder / Path(value).relative_to(written_in))
        return value

    return moved(settings) | {"output": str(folder)}
