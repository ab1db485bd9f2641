"""What an attempt's scores add up to. This is the one place that decides what a failed attempt is worth."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from surefoot.groups import Failure, Group, Score, Trajectory, map_trajectories, trajectories_of

AGENT = "agent"
"""The name of the score that holds an agent's own reward, or why its episode failed."""
LARGEST_REWARD = 1e15
"""The largest reward allowed. Its square must be finite in fp32, where gradient norms are taken."""


def within_range(score: Score) -> Score:
    if score.value is None or abs(score.value) <= LARGEST_REWARD:
        return score
    detail = f"Too large: a reward of {score.value:g} would overflow the gradient. Keep it within {LARGEST_REWARD:g}."
    return Score(None, "error", detail)


def status(scores: Mapping[str, Score]) -> Literal["ok", "timeout", "error"]:
    statuses = {score.status for score in scores.values()}
    if "error" in statuses:
        return "error"
    if "timeout" in statuses:
        return "timeout"
    return "ok"


def failure_of(scores: Mapping[str, Score], weights: Mapping[str, float]) -> Failure | None:
    """Returns "failed" or "excused" if a reward with a nonzero weight failed on a trajectory, or else None."""
    failed = [score for name, score in scores.items() if score.has_failed and weights[name]]
    if not failed:
        return None
    if all(score.excused for score in failed):
        return "excused"
    return "failed"


def total(scores: Mapping[str, Score], weights: Mapping[str, float]) -> float | None:
    """Returns the weighted sum of a trajectory's rewards, or None if grading it has failed or no reward applies."""
    terms = [weights[name] * score.value for name, score in scores.items() if score.value is not None]
    if not terms or failure_of(scores, weights):
        return None
    return sum(terms)


def with_rewards(groups: Sequence[Group], weights: Mapping[str, float], counts_all: bool = False) -> list[Group]:
    """Gives each trajectory its total reward. One whose grading failed gets 0, or the lowest of all if that is less.

    A failure that can teach nothing gets no reward, unless `counts_all` asks for one, as an evaluation does.
    """
    graded = map_trajectories(groups, lambda trajectory: _graded(trajectory, weights))
    trajectories = list(trajectories_of(graded))
    lowest = min([0.0, *(each.reward for each in trajectories if each.reward is not None)])
    worst = {name: _worst_value(trajectories, name, weight) for name, weight in weights.items()}
    names_by_source: defaultdict[str, set[str]] = defaultdict(set)
    for group in graded:
        for trajectory in group.trajectories:
            names_by_source[group.example.source] |= _applied(trajectory)

    def settled(trajectory: Trajectory, names: Collection[str]) -> Trajectory:
        if not trajectory.failure:
            failed_watchers = {name: worst[name] for name, score in trajectory.scores.items() if score.has_failed}
            return replace(trajectory, stand_ins=failed_watchers)
        if not weights or not (counts_all or _can_teach(trajectory)):
            return trajectory
        return replace(trajectory, reward=lowest, stand_ins={name: worst[name] for name in names})

    rewarded = []
    for group in graded:
        # A failed attempt may never have reached a reward, so its siblings or its source show which ones apply.
        names = set().union(*map(_applied, group.trajectories)) or names_by_source[group.example.source]
        rewarded.append(group.with_trajectories(settled(trajectory, names) for trajectory in group.trajectories))
    return rewarded


def _graded(trajectory: Trajectory, weights: Mapping[str, float]) -> Trajectory:
    if trajectory.stop == "nonfinite":
        return replace(trajectory, failure="failed", scores=dict.fromkeys(weights, Score(None)))
    scores = {name: within_range(trajectory.scores.get(name, Score(None))) for name in weights}
    return replace(trajectory, scores=scores, reward=total(scores, weights), failure=failure_of(scores, weights))


def _can_teach(trajectory: Trajectory) -> bool:
    return trajectory.failure == "failed" and trajectory.stop != "nonfinite" and trajectory.num_loss_tokens > 0


def _applied(trajectory: Trajectory) -> set[str]:
    """Returns the names of the rewards that scored a trajectory or failed on it. An agent's failure does not count."""
    scores = trajectory.scores.items()
    return {name for name, score in scores if score.value is not None or (score.has_failed and name != AGENT)}


def _worst_value(trajectories: Sequence[Trajectory], name: str, weight: float) -> float:
    values = [0.0, *(trajectory.scores[name].value or 0.0 for trajectory in trajectories)]
    if weight < 0:
        return max(values)
    return min(values)
