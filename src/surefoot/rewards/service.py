"""The run's reward functions, as each grader process holds them."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from surefoot.errors import InputError
from surefoot.groups import Example, Score
from surefoot.processes.calls import describe_error
from surefoot.processes.seeding import seed_global_generators
from surefoot.processes.worker import extend_timeout
from surefoot.rewards.base import Reward, Sample


class RewardService:
    def __init__(self, rewards: Mapping[str, Reward]) -> None:
        self.rewards = dict(rewards)

    def load(self) -> None:
        for name, reward in self.rewards.items():
            try:
                reward.load()
            except (Exception, SystemExit) as error:
                raise InputError(f"{name}: {describe_error(error).removeprefix('rewards: ')}") from None

    def grade(self, name: str, sample: Sample) -> Score:
        reward = self.rewards[name]
        if not reward.applies(sample.example):
            return Score(None)
        if seconds := reward.time_needed(sample):
            extend_timeout(seconds)
        key = ascii((name, sample.example.prompt, sample.completion, sample.tokens))
        seed_global_generators(zlib.crc32(key.encode()))
        return reward.grade(sample)

    def grade_group(self, name: str, samples: Sequence[Sample], seconds: float) -> list[Score]:
        completions = [sample.completion for sample in samples]
        seed_global_generators(zlib.crc32(ascii((name, samples[0].example.prompt, completions)).encode()))
        extend_timeout(seconds)
        return self.rewards[name].grade_group(samples)

    def takes_lists(self, name: str) -> bool:
        return getattr(self.rewards[name], "batched", False)

    def columns_read(self, name: str, columns: Collection[str]) -> set[str]:
        return self.rewards[name].columns_read(columns)

    def check_columns(self, name: str, columns: Collection[str], has_gold: bool) -> None:
        self.rewards[name].check_columns(columns, has_gold)

    def check_golds(self, name: str, golds: Sequence[tuple[Any, Any]]) -> list[str | None]:
        """Checks each (gold answer, ability) for a reward: None if it does not apply, "" if fine, or what is wrong."""
        reward = self.rewards[name]
        verdicts: list[str | None] = []
        for gold, ability in golds:
            if reward.applies(Example(None, gold=gold, row={"ability": ability})):
                verdicts.append(reward.check_gold(gold) or "")
            else:
                verdicts.append(None)
        return verdicts
