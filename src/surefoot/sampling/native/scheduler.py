"""Decides what each pass computes: who joins, who is pre-empted, and which slots they write. It holds no tensor."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from surefoot.ops.recurrence import EMPTY_STATE
from surefoot.sampling.native.drafter import Drafter
from surefoot.sampling.native.prefix_cache import PrefixCache
from surefoot.sampling.native.sequence import Chunk, Draws, Pass, PassResult, Sequence
from surefoot.sampling.native.state_slots import StateSlots

SLOTS_AT_ONCE = 16
"""How many slots a sequence takes at a time, so that its keys lie together in memory."""
HEADROOM = 256
"""The tokens that every sequence must have room to grow by before one more joins. Short ones are never pre-empted."""
ADMISSION_SHARE = 1 / 8
"""The share of the running sequences that must have ended or arrived for a prefill to run at once."""


@dataclass(frozen=True)
class Limits:
    """The scheduler's size limits. They change speed and memory, never a sample."""

    cache_slots: int
    rows: int
    """The most sequences that run at once."""
    prefill_tokens: int
    """The most tokens that one pass prefills."""
    decode_steps: int = 1
    """How many tokens are decoded between two host syncs, at which finished sequences are found."""
    admission_steps: int = 0
    """How many decoding steps after a prefill a few waiting sequences may be held back, to join together."""
    state_slots: int = 0
    """The slots for recurrent states, if the model has such layers. There must be more than `rows`."""


class Scheduler:
    """Schedules first come, first served. If the cache is full, the newest sequence is pre-empted and recomputed."""

    def __init__(self, limits: Limits, drafter: Drafter) -> None:
        self.limits = limits
        self.drafter = drafter
        self.cache = PrefixCache(limits.cache_slots)
        self.states = StateSlots(limits.state_slots)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        """The running sequences, oldest first."""
        self.preemptions = 0
        self.steps_since_prefill = 0
        self.turnover = 0
        """How many sequences have ended or arrived since the last prefill."""
        self.steps_since_draft = 0
        """The decoding steps since the last draft, counting only those in which drafting was tried."""

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self.turnover += 1
        self.drafter.add(sequence)

    def drop_cancelled(self) -> None:
        for sequence in [sequence for sequence in self.running if sequence.request.future.done()]:
            self._stop_running(sequence)
            self.drafter.remove(sequence)
        while self.waiting and self.waiting[0].request.future.done():
            self.drafter.remove(self.waiting.popleft())

    def schedule(self) -> Pass:
        """Returns the next pass, which is empty only if no sequence is left or the next is too long for the cache."""
        while not self._reserve_for_decoding():
            self.preemptions += 1
            newest = self.running[-1]
            self._stop_running(newest)
            self.waiting.appendleft(newest)
        decoding = [sequence for sequence in self.running if sequence.is_decoding]
        scheduled = Pass()
        self._schedule_prefills(scheduled)
        may_draft = not scheduled.has_prefill and self.drafter.pays_for(len(decoding))
        for sequence in decoding:
            draft: tuple[int, ...] = ()
            if may_draft:
                draft = self.drafter.propose(sequence, len(decoding))[: len(sequence.slots) - len(sequence)]
            if draft and sequence.completion.matcher:
                draft = sequence.completion.matcher.allowed_part(draft)
            rows = scheduled.add(Chunk(sequence, len(sequence) - 1, 1 + len(draft), draft))
            scheduled.draws.append(Draws(sequence, rows, draft))
            if sequence.state_slot is not None:
                scheduled.state_origins.append(~sequence.state_slot)
                scheduled.state_saves[sequence.state_slot] = rows[0]
                sequence.state_length = len(sequence)
        if scheduled.has_prefill:
            self.steps_since_prefill = 0
            self.turnover = 0
        elif decoding:
            scheduled.steps = self._steps_until_host_sync(scheduled, may_draft)
            self.steps_since_prefill += scheduled.steps
        return scheduled

    def _steps_until_host_sync(self, scheduled: Pass, may_draft: bool) -> int:
        if any(draws.draft for draws in scheduled.draws):
            self.steps_since_draft = 0
            return 1
        if any(draws.sequence.completion.matcher for draws in scheduled.draws):  # The host makes each mask.
            return 1
        steps = min(self.limits.decode_steps, max(draws.sequence.tokens_left for draws in scheduled.draws))
        if may_draft:  # Drafting needs a host sync, so syncs grow rare only as drafts keep failing to turn up.
            steps = min(steps, 1 + self.steps_since_draft // 2)
            self.steps_since_draft += steps
        return steps

    def _reserve_for_decoding(self) -> bool:
        """Gives each decoding sequence the slots that the next pass may write. Returns whether there were enough."""
        ahead = max(self.limits.decode_steps - 1, self.drafter.most_tokens)
        for sequence in self.running:
            missing = min(len(sequence) + ahead, sequence.max_slots) - len(sequence.slots)
            if not sequence.is_decoding or missing <= 0:
                continue
            count = min(max(missing, SLOTS_AT_ONCE), sequence.max_slots - len(sequence.slots))
            if count > self.cache.available:
                return False
            sequence.slots = np.concatenate([sequence.slots, self._allocate(count)])
        return True

    def _allocate(self, count: int) -> np.ndarray:
        slots = self.cache.allocate(count)
        if self.limits.state_slots:
            self.states.forget(slots)
        return slots

    def _schedule_prefills(self, scheduled: Pass) -> None:
        rows_by_slot: dict[int, int] = {}  # The row of each slot that this pass writes.
        if self.running and not self.running[-1].is_decoding:  # Only the newest can be part way through its prompt.
            sequence = self.running[-1]
            self._acquire_prefix(sequence)
            if not self._prefill(sequence, scheduled, rows_by_slot):
                return
        if not scheduled.has_prefill and not self._is_time_to_admit():
            return
        headroom = sum(min(HEADROOM, sequence.max_slots - len(sequence.slots)) for sequence in self.running)
        while self.waiting and len(self.running) < self.limits.rows:
            sequence = self.waiting[0]
            if sequence.max_slots > self.cache.capacity:
                return
            self._acquire_prefix(sequence)
            headroom += min(HEADROOM, sequence.max_slots - len(sequence))
            if len(sequence) - sequence.num_cached + headroom > self.cache.available:
                self._release_slots(sequence)
                return
            self.running.append(self.waiting.popleft())
            if not self._prefill(sequence, scheduled, rows_by_slot):
                return

    def _is_time_to_admit(self) -> bool:
        has_batch = self.turnover >= ADMISSION_SHARE * len(self.running)
        return has_batch or self.steps_since_prefill >= self.limits.admission_steps

    def _acquire_prefix(self, sequence: Sequence) -> None:
        """Pins the longest cached prefix for a sequence that has no slots of its own."""
        node = self.cache.acquire(sequence.keys)
        if sequence.node:
            self.cache.release(sequence.node)
        sequence.node = node
        sequence.slots = node.prefix_slots()
        sequence.num_cached = sequence.num_computed = len(sequence.slots)

    def _prefill(self, sequence: Sequence, scheduled: Pass, rows_by_slot: dict[int, int]) -> bool:
        """Schedules as many of the sequence's uncached tokens as fit. Returns whether that was all."""
        is_cached = sequence.num_cached == len(sequence)
        if not (is_cached and int(sequence.slots[-1]) in rows_by_slot):
            fed = self._tokens_to_feed(sequence, self.limits.prefill_tokens - scheduled.num_tokens, rows_by_slot)
            if not fed:
                return False
            self._feed(sequence, fed, scheduled, rows_by_slot)
            if fed.stop < len(sequence):
                return False
        row = rows_by_slot[int(sequence.slots[-1])]
        scheduled.draws.append(Draws(sequence, range(row, row + 1)))
        if self.limits.state_slots:
            sequence.state_slot = self.states.allocate()
            sequence.state_length = len(sequence)
            scheduled.state_saves[sequence.state_slot] = row
        return True

    def _tokens_to_feed(self, sequence: Sequence, budget: int, rows_by_slot: dict[int, int]) -> range:
        start = sequence.num_cached
        if start == len(sequence):  # The last token's output is not cached, so that token is fed again.
            start -= 1
            budget = max(1, budget)
        if self.limits.state_slots:
            start = self.states.known_length(sequence.slots[:start], rows_by_slot)
        return range(start, min(len(sequence), start + budget, sequence.num_cached + self.cache.available))

    def _feed(self, sequence: Sequence, fed: range, scheduled: Pass, rows_by_slot: dict[int, int]) -> None:
        assert sequence.node
        cached = sequence.num_cached
        if fed.stop > cached:
            # The tokens enter the prefix cache at once, so that later sequences in this pass share them.
            slots = self._allocate(fed.stop - cached)
            sequence.node = self.cache.extend(sequence.node, sequence.keys[cached : fed.stop], slots)
            sequence.slots = np.concatenate([sequence.slots, slots])
            sequence.num_cached = sequence.num_computed = fed.stop
        rows = scheduled.add(Chunk(sequence, fed.start, len(fed)))
        rows_by_slot.update(zip(sequence.slots[fed.start : fed.stop].tolist(), rows, strict=True))
        sequence.tokens_prefilled += len(fed)
        scheduled.has_prefill = True
        if not self.limits.state_slots:
            return
        scheduled.state_origins.append(self._state_origin(sequence, fed.start, rows_by_slot))
        # Snapshot the state where the prompt leaves the cached prefix, and where siblings or the next chunk start.
        for length in (cached, min(fed.stop, len(sequence) - 1)):
            if fed.start <= length <= fed.stop and length and int(sequence.slots[length - 1]) in rows_by_slot:
                token_slot = int(sequence.slots[length - 1])
                slot = self.states.allocate()
                self.states.remember(token_slot, slot)
                scheduled.state_saves[slot] = rows_by_slot[token_slot]

    def _state_origin(self, sequence: Sequence, start: int, rows_by_slot: dict[int, int]) -> int:
        if start == 0:
            return ~EMPTY_STATE
        token_slot = int(sequence.slots[start - 1])
        if token_slot in rows_by_slot:
            return rows_by_slot[token_slot]
        return ~self.states.after(token_slot)

    def advance(self, draws: Draws, drawn: PassResult) -> None:
        """Appends a pass's sampled tokens to a sequence, up to the first that differs from the draft."""
        sequence = draws.sequence
        tokens = drawn.tokens
        count = len(tokens)
        for index, drafted in enumerate(draws.draft):
            if tokens[index] != drafted:
                count = index + 1
                break
        self.drafter.observe(sequence, tokens[:count])
        sequence.extend(drawn.part(slice(count)))
        if sequence.completion.finish_reason:
            self._stop_running(sequence)
            self.drafter.remove(sequence)
            if not sequence.request.future.done():
                sequence.request.finish(sequence.tokens_prefilled)

    def _stop_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.turnover += 1
        self._release_slots(sequence)

    def _release_slots(self, sequence: Sequence) -> None:
        """Releases a sequence's slots. Its computed tokens stay in the prefix cache, for its next turn or a retry."""
        assert sequence.node
        computed = max(sequence.num_computed, sequence.num_cached)
        node = self.cache.acquire(sequence.keys[:computed])
        known = len(node.prefix_slots())  # Another sequence may have cached the same tokens meanwhile.
        node = self.cache.extend(node, sequence.keys[known:computed], sequence.slots[known:computed])
        self.cache.free(sequence.slots[sequence.num_cached : known])
        self.cache.free(sequence.slots[computed:])
        if sequence.state_slot is not None:
            if sequence.state_length == computed:
                self.states.remember(int(node.slots[-1]), sequence.state_slot)
            else:
                self.states.free(sequence.state_slot)
        self.cache.release(sequence.node)
        self.cache.release(node)
        sequence.node = None
        sequence.state_slot = None
        sequence.is_decoding = False

    def restart(self, limits: Limits) -> None:
        """Forgets the cache, which may be half written. All sequences wait, and keep what they have drawn."""
        for sequence in reversed(self.running):
            sequence.node = None
            sequence.state_slot = None
            sequence.is_decoding = False
            self.waiting.appendleft(sequence)
        self.running = []
        self.limits = limits
        self.cache = PrefixCache(limits.cache_slots)
        self.states = StateSlots(limits.state_slots)
