"""A data set whose rows have been tokenised into groups, or will be on demand."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from surefoot.groups import Example, Group


class Deferred(NamedTuple):
    """The facts known at the start about a data set whose rows are tokenised on demand."""

    examples: list[Example]
    groups: list[Group]
    """The rows that had to be tokenised at the start."""
    most_tokens: int
    """An upper bound on the tokens of every other row."""


@dataclass
class EncodedDataset:
    name: str
    weight: float
    groups: Sequence[Group]
    skipped: int = 0
    """How many rows could not be used."""
    deferred: Deferred | None = None

    @property
    def examples(self) -> list[Example]:
        if self.deferred:
            return self.deferred.examples
        return [group.example for group in self.groups]

    @property
    def known_groups(self) -> Sequence[Group]:
        """The data set's groups that were tokenised up front, not on demand. They include all long and image rows."""
        if self.deferred:
            return self.deferred.groups
        return self.groups

    @property
    def longest_prompt(self) -> int:
        """An upper bound on the tokens in any prompt."""
        longest = max(len(group.prompt) for group in self.known_groups)
        if self.deferred:
            return max(longest, self.deferred.most_tokens)
        return longest
