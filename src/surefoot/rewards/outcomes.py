"""What scores add up to: a sample's reward and status, and a run's record of failures."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from surefoot.errors import Diagnosis, log
from surefoot.groups import Score

AGENT = "agent"
"""The score that holds an agent's own reward, or why its episode was lost."""
ERRORS_FROM_THE_START = 4
"""A reward that has never worked is given up after this many errors; fewer may be one odd row."""
STEPS_IN_A_ROW = 3
SAMPLES_IN_A_ROW = 8
"""Any reward is given up once it has failed on everything for both this many steps and this many samples."""
LARGEST_REWARD = 1e15
"""Its square must still be finite in fp32, where gradients' norms are taken."""


def _failed(score: Score) -> bool:
    return score.value is None and score.status != "ok"


def has_failed(scores: Mapping[str, Score]) -> bool:
    return any(map(_failed, scores.values()))


def has_broken_reward(scores_per_sample: Iterable[Mapping[str, Score]]) -> bool:
    """Whether some reward has failed on every sample that it was given."""
    failed = set()
    worked = set()
    for scores in scores_per_sample:
        for name, score in scores.items():
            if _failed(score):
                failed.add(name)
            elif score.value is not None or name == AGENT:
                worked.add(name)
    return bool(failed - worked)


def within_range(score: Score) -> Score:
    if score.value is None or abs(score.value) <= LARGEST_REWARD:
        return score
    detail = f"Too large: a reward of {score.value:g} would overflow the gradient. Keep it within {LARGEST_REWARD:g}."
    return Score(None, "error", detail)


def total(scores: Mapping[str, Score], weights: Mapping[str, float]) -> float | None:
    """The weighted sum of the rewards that apply. None if one failed or none applies."""
    terms = []
    for name, score in scores.items():
        if score.value is not None:
            terms.append(weights[name] * score.value)
    if not terms or has_failed(scores):
        return None
    return sum(terms)


def status(scores: Mapping[str, Score]) -> Literal["ok", "timeout", "error"]:
    statuses = {score.status for score in scores.values()}
    if "error" in statuses:
        return "error"
    if "timeout" in statuses:
        return "timeout"
    return "ok"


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
        self.statuses.update(score.status for score in scores)
        if all(map(_failed, scores)):
            self.failed_steps += 1
            self.failed_samples += len(scores)
        else:
            self.has_worked = True
            self.failed_steps = 0
            self.failed_samples = 0

    @property
    def should_give_up(self) -> bool:
        if not self.has_worked and self.statuses["error"] >= ERRORS_FROM_THE_START:
            return True
        return self.failed_steps >= STEPS_IN_A_ROW and self.failed_samples >= SAMPLES_IN_A_ROW


class FailureLog:
    """Reports each kind of failure once, and stops a run whose reward does not work."""

    def __init__(self) -> None:
        self._histories: defaultdict[str, _History] = defaultdict(_History)

    def record(self, scores_per_sample: Iterable[Mapping[str, Score]]) -> None:
        """Takes one step's scores. Each round of `rollout.refill` counts as a step."""
        by_reward: defaultdict[str, list[Score]] = defaultdict(list)
        for scores in scores_per_sample:
            for name, score in scores.items():
                if score.value is not None or _failed(score) or name == AGENT:
                    by_reward[name].append(score)
        for name, reward_scores in by_reward.items():
            history = self._histories[name]
            history.add_step(reward_scores)
            failures = [score for score in reward_scores if _failed(score)]
            if history.should_give_up:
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
                    log.warning(
                        "%s failed: %s\nSuch samples are left out and counted; this is not shown again.",
                        _called(name),
                        score.detail or score.status,
                    )

    def summary(self) -> None:
        for name, history in self._histories.items():
            counts = history.statuses
            if counts["error"] or counts["timeout"]:
                message = "%s had %d errors and %d timeouts in %d samples."
                log.warning(message, _called(name), counts["error"], counts["timeout"], counts.total())
