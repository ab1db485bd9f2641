"""Ranks a run's evaluations by `eval.metric`: which step is the best, and how long ago the last gain was."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

Record = Mapping[str, Any]

LOWER_IS_BETTER = ("loss", "teacher_kl", "truncated")
ROUNDING = 1e-6
"""The smallest relative gain that counts. A smaller one may come from the number of workers alone."""


def figures_of(evaluation: Record) -> dict[str, float]:
    """Returns the quality metrics in a line of eval.jsonl, by the names that `eval.metric` uses."""
    figures = {name: evaluation.get(name) for name in ("score", "loss", "teacher_kl")}
    for name, mean in evaluation.get("rewards", {}).items():
        figures[f"reward/{name}"] = mean
    for name, value in evaluation.items():
        if name == "truncated" or (name.startswith("pass@") and not name.endswith("_stderr")):
            figures[name] = value
    return {name: value for name, value in figures.items() if value is not None}


def sign_of(figure: str) -> int:
    """Returns 1 if higher is better for an evaluation metric, and -1 if lower is. A data set may prefix its name."""
    *owner, name = figure.split("/")
    if name in LOWER_IS_BETTER and owner[-1:] != ["reward"]:
        return -1
    return 1


def first_comparable_step(changes: Sequence[Record]) -> int:
    """Returns the step of a run's last change on resume that makes earlier held-out scores incomparable, or 0."""
    return max((change["step"] for change in changes if change["affects_scores"]), default=0)


def mean_by_step(evaluations: Sequence[Record], metric: str) -> dict[int, float]:
    """Returns an evaluation metric by step, averaged over the data sets unless it names one, as `test/loss` does."""
    found: dict[int, list[float]] = {}
    for evaluation in evaluations:
        for name, value in figures_of(evaluation).items():
            if metric in (name, f"{evaluation['data']}/{name}"):
                found.setdefault(evaluation["step"], []).append(value)
    return {step: fmean(values) for step, values in found.items()}


def is_sound(evaluation: Record, others: Sequence[Record] = ()) -> bool:
    """Whether an evaluation can be ranked: no grader failed by its own fault, and failures count as in `others`."""
    if "failed" not in evaluation:  # Before version 0.2.0, failed attempts were left out of the score.
        return not (evaluation.get("ungraded") and any("failed" in other for other in others))
    return not evaluation["excused"]


def _has_only_failures(evaluation: Record) -> bool:
    return evaluation.get("failed") == evaluation.get("prompts", 0) * evaluation.get("samples", 0)


@dataclass(frozen=True)
class Ranking:
    signed_scores: dict[int, float]
    """The metric at each step, in order, signed so that more is better."""
    losses: dict[int, float]
    last_change: int
    """The first step that ran with the current settings."""
    start: float | None = None
    """The signed metric at step 0, which no checkpoint holds."""

    @classmethod
    def of(cls, evaluations: Sequence[Record], changes: Sequence[Record], metric: str) -> Self:
        first = first_comparable_step(changes)
        unsound = {each["step"] for each in evaluations if not is_sound(each, evaluations[-1:])}
        comparable = [each for each in evaluations if each["step"] >= first and each["step"] not in unsound]
        losses = mean_by_step(comparable, "loss")
        values = mean_by_step(comparable, metric)
        if metric == "score" and not values:  # A class of the user's may report only a loss.
            metric = "loss"
            values = losses
        signed_scores = {step: sign_of(metric) * value for step, value in values.items()}
        lowest = min(signed_scores.values(), default=0.0)
        for evaluation in comparable:
            if lowest < 0 and _has_only_failures(evaluation):  # Its score of 0 would beat the others.
                signed_scores[evaluation["step"]] = lowest - 1
        start = signed_scores.pop(0, None)
        return cls(signed_scores, losses, max((change["step"] for change in changes), default=0), start)

    @property
    def has_not_improved(self) -> bool:
        """Whether the evaluation at step 0 is as good as that of every later step."""
        return self.start is not None and bool(self.signed_scores) and max(self.signed_scores.values()) <= self.start

    def best(self, among: Collection[int] | None = None) -> int | None:
        """Returns the step with the best evaluation. A tie goes to the lower loss, and then to the later step."""
        steps = [step for step in self.signed_scores if among is None or step in among]
        return max(steps, key=lambda step: (self.signed_scores[step], -self.losses.get(step, 0.0), step), default=None)

    @property
    def evaluations_without_gain(self) -> int:
        """How many evaluations have passed since the last new best, or since the last change of settings."""
        count = 0
        record = None
        for step, score in self.signed_scores.items():
            if record is None or score > record + ROUNDING * max(1.0, abs(record)):
                record = score
                count = 0
            elif step >= self.last_change:
                count += 1
        return count
