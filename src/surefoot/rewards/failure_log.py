"""A run's record of failed rewards, which reports each kind once and stops a run whose reward never works."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from surefoot.errors import Diagnosis, log
from surefoot.groups import Score
from surefoot.rewards.outcomes import AGENT

ERRORS_FROM_THE_START = 4
"""A reward that has never worked is given up after this many errors; fewer may be one odd row."""
STEPS_IN_A_ROW = 3
SAMPLES_IN_A_ROW = 8
"""Any reward is given up once it has failed on everything for both this many steps and this many samples."""


def has_broken_reward(scores_per_sample: Iterable[Mapping[str, Score]]) -> bool:
    """Returns whether some reward has failed on every sample that it was given."""
    failed = set()
    worked = set()
    for scores in scores_per_sample:
        for name, score in scores.items():
            if score.has_failed:
                failed.add(name)
            elif score.value is not None or name == AGENT:
                worked.add(name)
    return bool(failed - worked)


def _called(name: str) -> str:
    if name == AGENT:
        return "The agent"
    return f"The reward {name}"


@dataclass
class _History:
    statuses: Counter[str] = field(default_factory=Counter)
    warned: set[tuple[str, str]] = field(default_factory=set)
    has_worked: bool = False
    failed_steps: int = 0
    failed_samples: int = 0

    def add_step(self, scores: list[Score]) -> None:
        if all(score.has_failed for score in scores):
            self.failed_steps += 1
            self.failed_samples += len(scores)
        else:
            self.has_worked = True
            self.failed_steps = 0
            self.failed_samples = 0

    @property
    def should_give_up(self) -> bool:
        if not self.has_worked and min(self.statuses["error"], self.failed_samples) >= ERRORS_FROM_THE_START:
            return True
        return self.failed_steps >= STEPS_IN_A_ROW and self.failed_samples >= SAMPLES_IN_A_ROW


class FailureLog:
    """Reports each kind of failure once, and stops a run whose reward does not work."""

    def __init__(self) -> None:
        self._histories: defaultdict[str, _History] = defaultdict(_History)

    def record(self, scores_per_sample: Iterable[Mapping[str, Score]], may_give_up: bool = True) -> None:
        """Logs a step's reward failures, once per kind, and may stop a run whose reward never works."""
        by_reward: defaultdict[str, list[Score]] = defaultdict(list)
        for scores in scores_per_sample:
            for name, score in scores.items():
                if score.value is not None or score.has_failed or name == AGENT:
                    by_reward[name].append(score)
        for name, reward_scores in by_reward.items():
            history = self._histories[name]
            history.statuses.update(score.status for score in reward_scores)
            failures = [score for score in reward_scores if score.has_failed]
            if may_give_up or len(failures) < len(reward_scores):
                history.add_step(reward_scores)
            if may_give_up and history.should_give_up:
                example = next((score for score in failures if score.status == "error"), failures[0])
                which = "each of the last" if history.has_worked else "all"
                advice = "Try it on saved responses with `surefoot grade`."
                if name == AGENT:
                    advice = "Try it against `surefoot serve`, where it runs by itself."
                raise Diagnosis(
                    f"{_called(name)} failed on {which} "
                    f"{history.failed_samples} samples: {example.detail or example.status}\n{advice}"
                )
            for score in failures:
                # The type and place of an error make its kind; the message often quotes the sample.
                kind = (score.detail.partition(":")[0] or score.status, score.detail.partition(" [at ")[2])
                if kind not in history.warned:
                    history.warned.add(kind)
                    fate = "Such attempts rank last"
                    if score.excused:
                        fate = "That is no fault of the reply, so such attempts are not trained on"
                    log.warning(
                        f"{_called(name)} failed: {score.detail or score.status}\n"
                        f"{fate}, and `failed` counts them. This is not shown again."
                    )

    def summary(self) -> None:
        for name, history in self._histories.items():
            counts = history.statuses
            if counts["error"] or counts["timeout"]:
                message = "%s had %d errors and %d timeouts in %d samples."
                log.warning(message, _called(name), counts["error"], counts["timeout"], counts.total())
