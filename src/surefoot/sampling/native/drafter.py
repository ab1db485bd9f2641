"""Guesses a sequence's next tokens from what followed the same tokens before, in itself or in a sibling.

A guess is kept only if the draw at its position gives it, so the samples are those of plain decoding.
"""

from collections import Counter
from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from surefoot.sampling.native.sequence import Sequence

LONGEST_MATCH = 8
MOST_SIBLINGS = 32
_SEPARATOR = np.array([-1])


class _Guess(NamedTuple):
    token: int
    matched: int
    """The length of the n-gram match that the guess came from."""


@dataclass
class _Siblings:
    sequences: list[Sequence] = field(default_factory=list)
    unfinished: int = 0


class Drafter:
    def __init__(self, most_tokens: int, tokens_per_weight_read: int) -> None:
        """Sets up n-gram speculation. A pass over n tokens is taken to cost n plus `tokens_per_weight_read`."""
        self.most_tokens = most_tokens
        self.tokens_per_weight_read = tokens_per_weight_read
        self.groups: dict[int, _Siblings] = {}
        self.guesses: dict[Sequence, list[_Guess]] = {}
        # Acceptance counts by match length. They start from a prior under which longer matches are right more often.
        self.tried = np.full(LONGEST_MATCH + 1, 4.0)
        self.right = np.linspace(0.5, 3.0, LONGEST_MATCH + 1)

    def add(self, sequence: Sequence) -> None:
        siblings = self.groups.setdefault(sequence.params.group, _Siblings())
        siblings.sequences = [*siblings.sequences[1 - MOST_SIBLINGS :], sequence]
        siblings.unfinished += 1

    def remove(self, sequence: Sequence) -> None:
        siblings = self.groups[sequence.params.group]
        siblings.unfinished -= 1
        if not siblings.unfinished:
            del self.groups[sequence.params.group]

    def pays_for(self, rows: int) -> bool:
        """Whether drafting pays at this batch size. In a large batch, a drafted token costs nearly as much as any."""
        return self.most_tokens > 0 and rows <= self.tokens_per_weight_read

    def propose(self, sequence: Sequence, rows: int) -> tuple[int, ...]:
        """Drafts as many tokens as are likely enough to be accepted to pay for their part of a pass over `rows`."""
        least_chance = rows / (rows + self.tokens_per_weight_read)
        text = self._text_for(sequence)
        places, matched = _longest_matches(text, sequence.keys[-LONGEST_MATCH:])
        guesses = self.guesses[sequence] = []
        chance = 1.0
        draft: list[int] = []
        while len(draft) < self.most_tokens:
            places = places[(text[places] >= 0) & (text[places] < 2**32)]  # Neither a separator nor an image.
            if not len(places):
                break
            token = Counter(text[places].tolist()).most_common(1)[0][0]
            guesses.append(_Guess(token, matched))  # Even one that is not drafted shows how good guesses are.
            chance *= self.right[matched] / self.tried[matched]
            if chance < least_chance:
                break
            draft.append(token)
            places = places[text[places] == token] + 1
            matched = min(matched + 1, LONGEST_MATCH)
        return tuple(draft)

    def observe(self, sequence: Sequence, tokens: SequenceOf[int]) -> None:
        for guess, token in zip(self.guesses.pop(sequence, ()), tokens, strict=False):
            self.tried[guess.matched] += 1
            self.right[guess.matched] += guess.token == token

    def _text_for(self, sequence: Sequence) -> np.ndarray:
        """Returns the tokens to search: the sequence's own, then each sibling's prompt ending and completion."""
        parts = [np.repeat(_SEPARATOR, LONGEST_MATCH), sequence.keys, _SEPARATOR]
        for sibling in self.groups[sequence.params.group].sequences:
            if sibling is not sequence:
                parts += [sibling.keys[-len(sibling.completion.tokens) - LONGEST_MATCH :], _SEPARATOR]
        return np.concatenate(parts)


def _longest_matches(text: np.ndarray, suffix: np.ndarray) -> tuple[np.ndarray, int]:
    """Finds the longest end of `suffix` that `text` continues. Returns the indices that follow it, and its length."""
    places = np.flatnonzero((text[:-1] == suffix[-1]) & (text[1:] >= 0)) + 1
    matched = 1
    while matched < len(suffix):
        longer = places[text[places - matched - 1] == suffix[-matched - 1]]
        if not len(longer):
            break
        places = longer
        matched += 1
    return places, matched
