"""Numbers that summarise graded groups."""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import fmean, stdev
from typing import Any

from surefoot.groups import SKETCHED, Group, Trajectory, TrajectorySummary, filter_trajectories, trajectories_of
from surefoot.reporting.sources import Labels, file_labels
from surefoot.rewards import AGENT, status


def rollout_metrics(groups: Sequence[Group], labels: Labels | None = None) -> dict[str, Any]:
    trajectories = list(trajectories_of(groups))
    if not trajectories:  # Under `rollout.carry`, no group has ended.
        return {"reward": None, "sampled": 0, "prompt_tokens": 0, "completion_tokens": 0, "failed": 0}
    summaries = [trajectory.summary for trajectory in trajectories]
    means = means_by_name(_reward_records(groups, labels or {}))
    if any(summary.num_turns for summary in summaries):
        means["turns"] = fmean(max(1, summary.num_turns) for summary in summaries)
    if forks := [summary.forked_calls for summary in summaries if summary.forked_calls is not None]:
        means["forks"] = fmean(forks)
    stops = Counter(trajectory.stop for trajectory in trajectories)
    statuses = Counter(status(trajectory.scores) for trajectory in trajectories)
    metrics = {
        "reward": None,
        **means,
        "sampled": len(trajectories),
        "prompt_tokens": sum(len(group.prompt) for group in groups),
        "completion_tokens": sum(trajectory.num_tokens for trajectory in trajectories),
        "length": fmean(trajectory.num_tokens for trajectory in trajectories),
        "tokens_prefilled": sum(trajectory.tokens_prefilled for trajectory in trajectories),
        "truncated": stops["length"] / len(trajectories),
        "empty": fmean(map(_is_empty, trajectories, summaries)),
        **failure_counts(trajectories),
        "nonfinite": stops["nonfinite"],
        "grader_timeouts": statuses["timeout"],
        "grader_errors": statuses["error"],
    }
    if agreements := list(_agreements(groups)):
        metrics["similarity"] = fmean(agreements)
    if any(group.example.tools for group in groups):
        metrics["tool_failures"] = sum(trajectory.tool_failures for trajectory in trajectories)
    if "turns" in metrics and "forks" not in metrics:
        metrics["observations_cut"] = sum(trajectory.observations_cut for trajectory in trajectories)
    return metrics


def _is_empty(trajectory: Trajectory, summary: TrajectorySummary) -> bool:
    """Returns whether the model wrote nothing. The missing result of an agent that has failed does not count."""
    is_lost = AGENT in trajectory.scores and trajectory.scores[AGENT].has_failed
    return summary.is_empty and not is_lost


def _agreements(groups: Sequence[Group]) -> Iterator[bool]:
    """Compares the sketches of a few replies with those of the next prompt, unless it asks for the same."""
    sketches = [[trajectory.sketch for trajectory in group.trajectories[:SKETCHED]] for group in groups]
    for (first, own), (second, others) in pairwise(zip(groups, sketches, strict=True)):
        has_same_answer = first.example.gold is not None and str(first.example.gold) == str(second.example.gold)
        if first.example.where != second.example.where and not has_same_answer:
            for one, other in zip(own, others, strict=False):
                yield from map(operator.eq, one, other)


def failure_counts(trajectories: Sequence[Trajectory]) -> dict[str, int]:
    """Counts trajectories whose grading failed or timed out, and those that failed through no fault of the model."""
    failed = 0
    for trajectory in trajectories:
        ran_too_long = any(each.status == "timeout" and not each.has_failed for each in trajectory.scores.values())
        failed += bool(trajectory.failure or ran_too_long)
    return {"failed": failed, "excused": sum(trajectory.failure == "excused" for trajectory in trajectories)}


def means_by_name(records: Iterable[Mapping[str, float | None]]) -> dict[str, float]:
    """Returns the mean of each name's values, over the records that have one."""
    series = defaultdict(list)
    for record in records:
        for name, value in record.items():
            if value is not None:
                series[name].append(value)
    return {name: fmean(values) for name, values in series.items()}


def _reward_records(groups: Sequence[Group], labels: Labels) -> Iterator[dict[str, float | None]]:
    for group in groups:
        source = group.example.source
        label = labels.get((source, group.example.file), source)
        for trajectory in group.trajectories:
            yield dict.fromkeys(["reward", f"source/{source}", f"source/{label}"], trajectory.reward)
            for name in trajectory.scores:
                yield {f"reward/{name}": trajectory.reward_values.get(name)}
            yield {f"reward/{name}": value for name, value in _extras(trajectory).items()}


def _extras(trajectory: Trajectory) -> dict[str, float]:
    scores = trajectory.scores.items()
    return {f"{name}/{extra}": value for name, score in scores for extra, value in score.extras.items()}


def deciding_reward(completion: Trajectory) -> str | None:
    """Returns the name of the reward that decides correctness, which is the first that applies."""
    return next(iter(completion.reward_values), None)


def is_solved(completion: Trajectory) -> bool:
    name = deciding_reward(completion)
    return name is not None and not completion.failure and completion.reward_values[name] >= 1


def pass_at(k: int, samples: int, solved: int) -> float:
    """Returns the unbiased estimate of the chance that one of k samples is right."""
    return 1 - math.comb(samples - solved, k) / math.comb(samples, k)


def pass_sizes(samples: int) -> list[int]:
    """Returns the k of each reported pass@k: the powers of two, and `samples` itself."""
    return sorted({samples, *(2**power for power in range(samples.bit_length()))})


def evaluation_metrics(groups: Sequence[Group], reward_models: Collection[str] = ()) -> dict[str, Any]:
    """Returns an evaluation's metrics as means over prompts with standard errors, and per data source if several."""
    labels = file_labels(group.example for group in groups)
    by_source: defaultdict[str, list[Group]] = defaultdict(list)
    for group in groups:
        by_source[group.example.source].append(group)
        if label := labels.get((group.example.source, group.example.file)):
            by_source[label].append(group)
    sources = {}
    for name, own in by_source.items():
        if len(own) < len(groups):
            sources[name] = _summary(own, reward_models)
    if not sources:
        return _summary(groups, reward_models)
    return _summary(groups, reward_models) | {"sources": sources}


def _summary(groups: Sequence[Group], reward_models: Collection[str]) -> dict[str, Any]:
    samples = len(groups[0].trajectories)
    ks = pass_sizes(samples)
    series: dict[str, list[float]] = {"score": []} | {f"pass@{k}": [] for k in ks}
    graded = filter_trajectories(groups, lambda trajectory: trajectory.reward is not None)
    for group in graded:
        count = len(group.trajectories)
        solved = sum(map(is_solved, group.trajectories))
        series["score"].append(fmean(trajectory.reward or 0.0 for trajectory in group.trajectories))
        if deciding_reward(group.trajectories[0]) in reward_models:  # Its score has no level that means "right".
            continue
        for k in ks:
            series[f"pass@{k}"].append(pass_at(min(k, count), count, solved))
    summary: dict[str, Any] = {}
    for name, values in series.items():
        summary[name] = None
        summary[f"{name}_stderr"] = None
        if values:
            summary[name] = fmean(values)
        if len(values) > 1:
            summary[f"{name}_stderr"] = stdev(values) / math.sqrt(len(values))
    deciding = dict.fromkeys(filter(None, map(deciding_reward, trajectories_of(graded))))
    summary["pass_reward"] = ", ".join(name for name in deciding if name not in reward_models) or None
    summary["rewards"] = means_by_name(trajectory.reward_values for trajectory in trajectories_of(groups))
    if extras := means_by_name(map(_extras, trajectories_of(groups))):
        summary["extras"] = extras
    return summary | {
        "prompts": len(groups),
        "samples": samples,
        **failure_counts(list(trajectories_of(groups))),
        "ungraded": len(groups) * samples - sum(len(group.trajectories) for group in graded),
        "truncated": fmean(trajectory.stop == "length" for trajectory in trajectories_of(groups)),
    }
