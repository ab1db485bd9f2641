"""Tokenises a large data set's rows when they are first used, with the result of tokenising them all at once.

Any row that might be skipped or cut is still tokenised before step 1. So those are counted and named at the start, and
the order of the others is the same.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from surefoot.data.dataset import DataSet
from surefoot.data.encode import Encoder
from surefoot.data.encoded import Deferred, EncodedDataset
from surefoot.data.progress import with_progress
from surefoot.data.rows.messages import UnusableRow
from surefoot.data.token_bounds import TokenBounds, tokens_in
from surefoot.data.unseen import UnseenText
from surefoot.errors import InputError
from surefoot.groups import Group

LARGE = 5000
"""The number of rows above which a data set is tokenised on demand."""
FIRST_ROWS = 1000
"""How many leading rows are always tokenised at the start, for the run's estimates."""
SHORT = 1024
"""A sequence length, in tokens, that costs nothing to plan for, even if no row is that long."""
ROWS_PER_BATCH = 2000


@dataclass(eq=False)
class GroupsOnDemand(Sequence[Group]):
    encoder: Encoder
    data: DataSet
    kind: str
    skipped_limit: float
    unseen: UnseenText | None
    known: dict[int, Group] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.data.examples)

    def __getitem__(self, index: Any) -> Any:
        places = range(len(self))[index]
        if isinstance(places, range):
            return [self[place] for place in places]
        if places not in self.known:
            self.known[places] = self._encode(places)
        return self.known[places]

    def _encode(self, index: int) -> Group:
        """Encodes the row at `index`. If the chat template refuses its content, the next row takes its place."""
        for place in range(index, index + len(self)):
            example = self.data.examples[place % len(self)]
            try:
                group = self.encoder.encode(example, self.kind, self.data.name, self.unseen)
            except UnusableRow as reason:
                if place == index:
                    self.data.skip(example, f"{reason}; the next row is trained in its place")
                    self.data.report(self.skipped_limit)
                continue
            if self.unseen:
                self.unseen.report()
            return group
        raise InputError(f"{self.data.name}: no row is left to use. Repair the rows.")


def encode_on_demand(
    encoder: Encoder, data: DataSet, kind: str, skipped_limit: float, unseen: UnseenText | None, room: int | None
) -> EncodedDataset:
    """Tokenises now the rows that may be skipped, cut or longest, and others on first use. A pass has `room` tokens."""
    examples = data.examples
    encoder.find_filled_fields(data)
    bounds = TokenBounds(encoder, kind)
    most = [bounds.by_bytes(example) for example in with_progress(examples, data.name, "checked", len(examples))]
    most[:FIRST_ROWS] = [math.inf] * len(most[:FIRST_ROWS])
    limits = [encoder.limit and encoder.limit - 1, encoder.prompt_limit, room]
    ceiling = min((limit for limit in limits if limit is not None), default=math.inf)

    encoder.cut = 0
    groups: dict[int, Group] = {}
    reasons: dict[int, str] = {}
    longest = SHORT
    longest_first = sorted(range(len(examples)), key=most.__getitem__, reverse=True)
    for rank, index in enumerate(with_progress(longest_first, data.name, "tokenised")):
        harmless = min(longest, ceiling)
        if rank % ROWS_PER_BATCH == 0:
            batch = [each for each in longest_first[rank : rank + ROWS_PER_BATCH] if harmless < most[each] < math.inf]
            for each, count in zip(batch, bounds.by_tokens([examples[each] for each in batch]), strict=True):
                most[each] = count
            if not batch and most[index] <= harmless:
                break
        if most[index] <= harmless:
            continue
        try:
            groups[index] = encoder.encode(examples[index], kind, data.name, unseen)
            longest = max(longest, tokens_in(groups[index]))
        except UnusableRow as reason:
            reasons[index] = str(reason)

    for index in sorted(reasons):
        data.skip(examples[index], reasons[index])
    usable = [index for index in range(len(examples)) if index not in reasons]
    data.examples = [examples[index] for index in usable]
    encoder.report(data, skipped_limit)
    if unseen:
        unseen.is_partial = True
    known = {place: groups[index] for place, index in enumerate(usable) if index in groups}
    others = int(max((most[index] for index in usable if index not in groups), default=0))
    on_demand = GroupsOnDemand(encoder, data, kind, skipped_limit, unseen, known)
    deferred = Deferred(data.examples, list(known.values()), others)
    return EncodedDataset(data.name, data.weight, on_demand, data.skipped.total(), deferred)
