"""Applies a run's reward functions to samples, without ever making the caller wait."""

import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from surefoot.config.sections import Grading
from surefoot.config.specs import RewardSpec
from surefoot.errors import InputError, log
from surefoot.groups import Example, Score
from surefoot.processes.calls import Failure
from surefoot.processes.pool import ProcessPool
from surefoot.rewards.base import Reward, Sample
from surefoot.rewards.judge import Judge
from surefoot.rewards.names import make_reward
from surefoot.rewards.service import RewardService

GOLDS_PER_REQUEST = 100


def _make_pools(rewards: Mapping[str, Reward], settings: Grading, processes: int) -> dict[str, ProcessPool]:
    """Returns a process pool for each reward function, by name. All but the LLM judges share one."""
    pools = {}
    others = {}
    for name, reward in rewards.items():
        if isinstance(reward, Judge):
            # A judge only waits on the network, so it gets processes of its own, however few cores there are.
            service = RewardService({name: reward})
            pools[name] = ProcessPool(service, reward.concurrency, settings.timeout, settings.memory_gb)
        else:
            others[name] = reward
    shared_pool = ProcessPool(RewardService(others), max(1, processes), settings.timeout, settings.memory_gb)
    for name in others:
        pools[name] = shared_pool
    return pools


def _light(sample: Sample) -> Sample:
    """Returns the sample without images and supplied replies, which no reward reads."""
    return replace(sample, example=replace(sample.example, images=(), replies=()))


class Graders(AbstractContextManager["Graders"]):
    def __init__(self, specs: Mapping[str, RewardSpec], settings: Grading, processes: int) -> None:
        self._sources = {name: spec.sources for name, spec in specs.items()}
        self._rewards = {name: make_reward(spec) for name, spec in specs.items()}
        self._timeout = settings.timeout
        self._needs_group = [name for name, spec in specs.items() if spec.per_group]
        self.per_group = list(self._needs_group)
        """The rewards that `submit` leaves to `grade_groups`."""
        self._pools = _make_pools(self._rewards, settings, processes)
        try:
            for pool in self._pools.values():
                failure = pool.start()
                if failure:
                    raise InputError(f"rewards: {failure.detail}")
            for name, pool in self._pools.items():
                # In its own tool such a function sees a prompt's completions together, and may compare them.
                if name not in self.per_group and pool.submit("takes_lists", name).result() is True:
                    self.per_group.append(name)
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends every reward process. Samples that are still waiting to be graded get an error."""
        for pool in set(self._pools.values()):
            pool.close()

    def submit(self, sample: Sample, only: str | None = None) -> Future[dict[str, Score]]:
        sample = _light(sample)
        futures = {}
        for name, pool in self._pools.items():
            if self._covers(name, sample.example) and only in (None, name) and name not in self.per_group:
                futures[name] = pool.submit("grade", name, sample)
        scores: Future[dict[str, Score]] = Future()
        scores.set_running_or_notify_cancel()
        once = threading.Lock()

        def finish(_: object = None) -> None:
            if all(future.done() for future in futures.values()) and once.acquire(blocking=False):
                scores.set_result({name: self._score(name, futures.get(name), sample) for name in self._rewards})

        for future in futures.values():
            future.add_done_callback(finish)
        finish()
        return scores

    def grade_groups(self, groups: Sequence[Sequence[Sample]]) -> list[list[dict[str, Score]]]:
        """Applies the reward functions that see all of a prompt's completions at once, and waits for their scores."""
        scores: list[list[dict[str, Score]]] = [[{} for _ in samples] for samples in groups]
        for name in self.per_group:
            covered = [index for index, own in enumerate(groups) if own and self._covers(name, own[0].example)]
            samples = [groups[index] for index in covered]
            found = self._grade_together(name, samples)
            if name not in self._needs_group:
                found = self._without_culprits(name, samples, found)
            for index, group_scores in zip(covered, found, strict=True):
                for own, score in zip(scores[index], group_scores, strict=True):
                    own[name] = score
        return scores

    def _grade_together(self, name: str, groups: Sequence[Sequence[Sample]]) -> list[list[Score]]:
        futures = []
        for samples in groups:
            seconds = self._timeout
            if name not in self._needs_group:
                seconds *= len(samples)
            futures.append(self._pools[name].submit("grade_group", name, list(map(_light, samples)), seconds))
        scores = []
        for samples, future in zip(groups, futures, strict=True):
            answer: Score | list[Score] = self._score(name, future, samples[0])
            scores.append(answer if isinstance(answer, list) else [answer] * len(samples))
        return scores

    def _without_culprits(
        self, name: str, groups: Sequence[Sequence[Sample]], scores: list[list[Score]]
    ) -> list[list[Score]]:
        """Regrades each group on which a per-group reward failed, without the samples that also fail on their own."""
        failed = [at for at, own in enumerate(scores) if len(own) > 1 and all(score.has_failed for score in own)]
        alone = iter(self._grade_together(name, [[sample] for at in failed for sample in groups[at]]))
        passed = {}
        for at in failed:
            scores[at] = [next(alone)[0] for _ in groups[at]]
            siblings = [sibling for sibling, score in enumerate(scores[at]) if not score.has_failed]
            if 1 < len(siblings) < len(groups[at]):
                passed[at] = siblings
        again = self._grade_together(name, [[groups[at][sibling] for sibling in own] for at, own in passed.items()])
        for (at, siblings), together in zip(passed.items(), again, strict=True):
            for sibling, score in zip(siblings, together, strict=True):
                if not score.has_failed:
                    scores[at][sibling] = score
        return scores

    def check(self, examples: Sequence[Example]) -> list[tuple[Example, str]]:
        """Raises InputError if a reward cannot work on these rows. Returns the rows whose gold cannot be read."""
        if not examples:
            return []
        unreadable: dict[int, str] = {}
        unused: list[str] = []
        for name, reward in self._rewards.items():
            self._check_sources(name, examples)
            rows = self._covered_rows(name, examples)
            self._check_columns(name, rows)
            if reward.reads_gold:
                reasons = self._check_golds(name, rows)
                for row, reason in zip(rows, reasons, strict=True):
                    if reason:
                        unreadable[id(row)] = f"{name}: {reason}"
                if all(reason is None for reason in reasons):
                    unused.append(name)
        if unused:
            message = f"rewards: {', '.join(unused)} applies to no row: code needs tests, the others an answer."
            # Evaluating a mixed recipe on maths alone is fine.
            if len(unused) == sum(reward.reads_gold for reward in self._rewards.values()):
                raise InputError(f"{message} Choose the reward that fits the data.")
            log.warning(message)
        return [(example, unreadable[id(example)]) for example in examples if id(example) in unreadable]

    def columns_read(self, columns: Collection[str]) -> set[str]:
        """Returns the data set's columns that some reward function asks for by name."""
        read: set[str] = set()
        for name, pool in self._pools.items():
            answer = pool.submit("columns_read", name, columns).result()
            if not isinstance(answer, Failure):
                read |= answer
        return read

    def applicable(self, examples: Sequence[Example]) -> dict[str, list[bool]]:
        """Returns for each reward whether it can grade each row, as far as that is known without a completion."""
        found = {}
        for name, reward in self._rewards.items():
            rows = self._covered_rows(name, examples)
            try:
                self._check_columns(name, rows)
            except InputError:
                rows = []
            if reward.reads_gold:
                reasons = self._check_golds(name, rows)
                rows = [row for row, reason in zip(rows, reasons, strict=True) if reason is not None]
            graded = set(map(id, rows))
            found[name] = [id(example) in graded for example in examples]
        return found

    def _covers(self, name: str, example: Example) -> bool:
        return not self._sources[name] or example.source in self._sources[name]

    def _covered_rows(self, name: str, examples: Sequence[Example]) -> list[Example]:
        return [example for example in examples if self._covers(name, example)]

    def _score(self, name: str, future: Future[Any] | None, sample: Sample) -> Score:
        if future is None:
            return Score(None)
        answer = future.result()
        if not isinstance(answer, Failure):
            return answer
        if not answer.began:
            return Score(None, "error", answer.detail, excused=True)
        if answer.timed_out:
            return Score(self._rewards[name].when_killed(sample), "timeout", answer.detail)
        return Score(None, "error", answer.detail)

    def _check_sources(self, name: str, examples: Sequence[Example]) -> None:
        wanted = set(self._sources[name])
        present = {example.source for example in examples}
        absent = sorted(wanted - present)
        if absent:
            message = f"rewards: {name} has sources {absent}, but the data's sources are {sorted(present)[:20]}."
            if not wanted & present:
                raise InputError(f"{message} Name one of those.")
            log.warning(message)

    def _check_columns(self, name: str, rows: Sequence[Example]) -> None:
        filled_columns = set()
        for example in rows:
            for key, value in example.row.items():
                if value is not None:
                    filled_columns.add(str(key))
        columns = sorted(filled_columns)
        has_gold = any(example.gold is not None for example in rows)
        if self._rewards[name].reads_gold and not has_gold:
            raise InputError(
                f"rewards: {name} needs a gold answer, and no row has one. The columns are: "
                f"{', '.join(columns) or 'none'}. Name the one that holds it: columns.answer=<column>."
            )
        failure = self._pools[name].submit("check_columns", name, columns, has_gold).result()
        if failure:
            raise InputError(f"rewards: {name}: {failure.detail}")

    def _check_golds(self, name: str, rows: Sequence[Example]) -> list[str | None]:
        """Checks each row's gold answer for a reward: None if it does not apply, "" if fine, or what is wrong."""
        keys = [(repr(row.gold), row.row.get("ability") == "code") for row in rows]
        distinct = dict(zip(keys, rows, strict=True))
        golds = [(row.gold, row.row.get("ability")) for row in distinct.values()]
        reasons = dict(zip(distinct, self._read_golds(name, golds, GOLDS_PER_REQUEST), strict=True))
        return [reasons[key] for key in keys]

    def _read_golds(self, name: str, golds: Sequence[tuple[Any, Any]], size: int) -> list[str | None]:
        submitted = []
        for start in range(0, len(golds), size):
            chunk = golds[start : start + size]
            submitted.append((chunk, self._pools[name].submit("check_golds", name, chunk)))
        reasons: list[str | None] = []
        for chunk, future in submitted:
            answer = future.result()
            if not isinstance(answer, Failure):
                reasons += answer
            elif len(chunk) > 1:  # Find the gold that is to blame.
                reasons += self._read_golds(name, chunk, 1)
            else:
                reasons.append(f"reading the gold answer failed: {answer.detail}")
        return reasons
