"""Tells from a run's metrics that its policy may be gaming the reward. docs/troubleshooting.md lists the signs."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from surefoot.config import Config
from surefoot.rewards.names import rewards_by_name
from surefoot.runs.row_scores import Difference

LEAST_WINDOW = 3
CLEAR = 4.0
"""The standard errors that put a change beyond noise. It is high, since the test is made again at every step."""
VERY_CLEAR = 7.0
"""The rise of the total, in standard errors, from which a reward that has not moved counts as left behind."""
CHECKS = 50
"""A run is checked at each step at first, and later whenever it has grown by one part in this many."""
ALIKE = 0.8
_CHECK_ANSWERS = ("math", "code", "exact", "reasoning_gym")

Sample = Mapping[str, Any]
"""A line of a file in samples/."""


class Trend(NamedTuple):
    """A metric's mean over an earlier window of steps and over the latest, and the standard error of the change."""

    before: float
    after: float
    stderr: float

    @property
    def change(self) -> float:
        return self.after - self.before

    def rose(self, errors: float = CLEAR) -> bool:
        return self.change > errors * self.stderr + 1e-9

    def __str__(self) -> str:
        return f"from {self.before:.3g} to {self.after:.3g}"


class Sign(NamedTuple):
    name: str
    cause: str
    advice: str
    shows_it: Callable[[Sample], float] = lambda sample: 0.0
    """How well a sample shows the sign, among those with a high reward."""


class HackDetector:
    """Works from the metrics alone, so that a resumed run can rebuild it from metrics.jsonl."""

    def __init__(self, config: Config, has_answers: bool) -> None:
        self.specs = rewards_by_name(config.rewards)
        self.may_be_brief = has_answers or bool(config.environment or config.agent or config.tools)
        """Whether a right reply can be far shorter than the first ones."""
        self.steps: list[int] = []
        self.series: defaultdict[str, list[float]] = defaultdict(list)

    def observe(self, metrics: Mapping[str, Any]) -> list[Sign]:
        """Takes one step's metrics, and returns the signs that the run shows by then."""
        if metrics.get("reward") is None:
            return []
        self.steps.append(metrics["step"])
        for name in ("reward", "length", "similarity", *(f"reward/{name}" for name in self.specs)):
            self.series[name].append(math.nan if metrics.get(name) is None else metrics[name])
        count = len(self.steps)
        if count % max(1, count // CHECKS):
            return []
        # A hack may begin late, after honest gains.
        return [sign for start in sorted({0, count // 4, count // 2}) for sign in self._signs_since(start)]

    def _trend(self, name: str, start: int) -> Trend | None:
        values = np.array(self.series[name][start:])  # [steps]
        values = values[~np.isnan(values)]
        window = max(LEAST_WINDOW, len(values) // 6)
        if len(values) < 2 * window + 2:
            return None
        noise = _noise(values)
        noise *= 1 + 4 / len(values)  # From few steps, it may come out too low.
        return Trend(values[:window].mean(), values[-window:].mean(), noise * math.sqrt(2 / window))

    def _signs_since(self, start: int) -> Iterator[Sign]:
        total = self._trend("reward", start)
        if not (total and total.rose()):
            return
        rising = f"The reward has risen {total}"
        for name, spec in self.specs.items():
            if own := self._trend(f"reward/{name}", start):
                should_follow = not spec.weight and total.rose(VERY_CLEAR) and not self._is_at_its_top(name, own)
                yield from _left_behind(name, spec.weight, own, rising, should_follow)
        if self._is_vouched_for():
            return
        alike = self._trend("similarity", start)
        if alike and alike.rose(2) and alike.after > ALIKE and alike.change > 0.2:
            cause = f"{rising}, while replies to different prompts have become alike (`similarity` {alike})"
            yield Sign("alike", cause, "Make the reward depend on the prompt, or raise loss.kl.")
        if length := self._trend("length", start):
            yield from self._length_signs(length, rising)

    def _is_vouched_for(self) -> bool:
        """Whether a reward that cannot be gamed has risen: one that only watches, or a check of the right answer."""
        trusted = [name for name, spec in self.specs.items() if not spec.weight or spec.name in _CHECK_ANSWERS]
        trends = [self._trend(f"reward/{name}", 0) for name in trusted]
        return any(trend and trend.rose(2) for trend in trends)

    def _is_at_its_top(self, name: str, own: Trend) -> bool:
        """Whether a reward that looks like a share has no room to follow."""
        return own.after >= 0.9 and np.nanmax(self.series[f"reward/{name}"]) <= 1

    def _length_signs(self, length: Trend, rising: str) -> Iterator[Sign]:
        if abs(length.change) <= 2 * length.stderr:
            return
        if length.after > max(3 * length.before, length.before + 16):
            cause = f"{rising}, while the length has exploded {length} tokens"
            advice = "Check that padding or a list of guesses earns nothing, or set shaping.overlong."
            yield Sign("longer", cause, advice, lambda sample: sample["tokens"])
        if length.after < length.before / 4 and (length.after < 1.5 or not self.may_be_brief):
            cause = f"{rising}, while the length has collapsed {length} tokens"
            yield Sign("shorter", cause, "Check that saying little earns nothing.", lambda sample: -sample["tokens"])

    def held_out_signs(self, data: str, since: int, score: float, gain: Difference) -> Sequence[Sign]:
        """Returns the signs in a held-out score, which has changed by `gain` after step `since`."""
        total = self._trend("reward", int(np.searchsorted(self.steps, since, "right")))
        if not (total and total.rose()) or gain.stderr is None:
            return []
        # Samples that only catch up with the greedy reply raise the reward too, but not above the score.
        is_behind = total.after - score > 3 * math.hypot(total.stderr, gain.stderr)
        if not is_behind or gain.value > 2 * gain.stderr or gain.value + 2 * gain.stderr > total.change / 2:
            return []
        cause = f"The reward has risen {total}, and the held-out score on {data} has not ({gain})"
        return [Sign("held-out", cause, "The model may be learning its rows by heart. Give it more of them.")]


def _noise(values: np.ndarray) -> float:
    """Returns a metric's standard deviation from its differences between neighbours, in which a trend hardly counts.

    A hack may be learned in a step or two, so a jump that lasts and dwarfs the other differences is left out.
    """
    squares = np.diff(values) ** 2  # [steps - 1]
    lasts = _is_lasting_rise(values) | _is_lasting_rise(-values)  # [steps - 1]
    is_jump = lasts & (squares > CLEAR**2 * squares[~lasts].mean())  # [steps - 1]
    return math.sqrt(squares[~is_jump].mean() / 2)


def _is_lasting_rise(values: np.ndarray) -> np.ndarray:
    """Returns for each pair of neighbours whether all later values, which are several, lie above all earlier ones."""
    highest_before = np.maximum.accumulate(values)[:-1]  # [steps - 1]
    lowest_after = np.minimum.accumulate(values[::-1])[::-1][1:]  # [steps - 1]
    count_after = np.arange(len(values) - 1, 0, -1)  # [steps - 1]
    return (lowest_after > highest_before) & (count_after >= 2 * LEAST_WINDOW)


def _left_behind(name: str, weight: float, own: Trend, rising: str, should_follow: bool) -> Iterator[Sign]:
    """Yields the sign of one reward that gets worse, or that only watches and gets no better."""
    direction = -1 if weight < 0 else 1

    def badness(sample: Sample) -> float:
        value = sample["rewards"].get(name, {}).get("value")
        return -math.inf if value is None else -direction * value

    if -direction * own.change > max(CLEAR * own.stderr, 0.2 * abs(own.before), 1e-9):
        advice = f"Give {name} more weight, or mend the reward that is earned in its place."
        yield Sign(f"behind {name}", f"{rising}, while {name} has got worse, {own}", advice, badness)
    elif should_follow and not own.rose(1):
        advice = f"The model earns the reward without what {name} measures, so mend the reward."
        yield Sign(f"behind {name}", f"{rising}, and {name} does not follow ({own})", advice, badness)
