"""Settings as the user gave them: a file, and those beside it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from surefoot.config.parse import merge, read_settings, read_yaml, starts_with_file


@dataclass(frozen=True)
class Request:
    beside: dict[str, Any]
    """Keywords, or `key=value` words. They override the file."""
    file: Path | None = None
    in_file: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, file: str | os.PathLike[str] | None, beside: Mapping[str, Any]) -> Self:
        if file is None:
            return cls(merge({}, beside))
        return cls(merge({}, beside), Path(file), read_yaml(Path(file)))

    @classmethod
    def of_words(cls, words: Sequence[str]) -> Self:
        if starts_with_file(words):
            return cls.of(words[0], read_settings(words[1:], takes_file=False))
        return cls(read_settings(words))

    @property
    def settings(self) -> dict[str, Any]:
        return merge(self.in_file, self.beside)
