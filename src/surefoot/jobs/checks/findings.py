"""One line of what `surefoot check` has found."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from surefoot.redaction import hide_in_message
from surefoot.reporting.console import printable


class Finding(NamedTuple):
    name: str
    verdict: Literal["ok", "warning", "failed"]
    text: str
    wrong_input: bool = True

    @property
    def line(self) -> str:
        return printable(f"{self.verdict:8}{self.name}: {hide_in_message(self.text)}")


def describe_memory(bytes_by_use: Mapping[str, float]) -> str:
    items = ", ".join(f"{name} {count / 1e9:.1f}" for name, count in bytes_by_use.items() if count >= 5e7)
    return f"{sum(bytes_by_use.values()) / 1e9:.2f} GB ({items})"
