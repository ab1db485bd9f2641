"""Numbers that summarise graded groups."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from surefoot.groups import Completion, Group, completions_of
from surefoot.reporting.sources import Labels, file_labels
from surefoot.rewards import status


def rollout_metrics(groups: Sequence[Group], labels: Labels | None = None) -> dict[str, Any]:
    completions = list(completions_of(groups))
    series: defaultdict[str, list[float]] = defaultdict(list)
    for group in groups:
        label = (labels or {}).get((group.example.source, group.example.file))
        for completion in group.completions:
            if completion.reward is not None:
                series["reward"].append(completion.reward)
                series[f"source/{group.example.source}"].append(completion.reward)
                if label:
                    series[f"source/{label}"].append(completion.reward)
            for name, score in completion.scores.items():
                for key, value in [
                    (name, score.value),
                    *((f"{name}/{key}", value) for key, value in score.extras.items()),
                ]:
                    if value is not None:
                        series[f"reward/{key}"].append(value)
    if any(completion.turns for completion in completions):
        series["turns"] = [max(1, sum(turn["role"] == "assistant" for turn in each.turns)) for each in completions]
    statuses = [status(completion.scores) for completion in completions]
    return {
        "reward": None,
        **{name: fmean(values) for name, values in series.items()},
        "sampled": len(completions),
        "prompt_tokens": sum(len(group.prompt) for group in groups),
        "completion_tokens": sum(len(completion.tokens) for completion in completions),
        "truncated": fmean(completion.stop == "length" for completion in completions),
        "empty": fmean(not completion.text.strip() for completion in completions),
        "nonfinite": sum(completion.stop == "nonfinite" for completion in completions),
        "grader_timeouts": statuses.count("timeout"),
        "grader_errors": statuses.count("error"),
    }


def deciding_reward(completion: Completion) -> str | None:
    """The first reward that applies is taken to be the one for correctness."""
    return next((name for name, score in completion.scores.items() if score.value is not None), None)


def is_solved(completion: Completion) -> bool:
    name = deciding_reward(completion)
    return name is not None and (completion.scores[name].value or 0.0) >= 1


def pass_at(k: int, samples: int, solved: int) -> float:
    """The unbiased estimate of the chance that one of k samples is right."""
    return 1 - math.comb(samples - solved, k) / math.comb(samples, k)


def evaluation_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    """Means over prompts with their standard errors; per source too, if there are several."""
    labels = file_labels(group.example for group in groups)
    by_source: defaultdict[str, list[Group]] = defaultdict(list)
    for group in groups:
        by_source[group.example.source].append(group)
        if label := labels.get((group.example.source, group.example.file)):
            by_source[label].append(group)
    sources = {}
    for name, own in by_source.items():
        if len(own) < len(groups):
            sources[name] = _summary(own)
    if not sources:
        return _summary(groups)
    return _summary(groups) | {"sources": sources}


def _reward_means(groups: Sequence[Group]) -> dict[str, float]:
    values: defaultdict[str, list[float]] = defaultdict(list)
    for completion in completions_of(groups):
        for name, score in completion.scores.items():
            if score.value is not None:
                values[name].append(score.value)
    return {name: fmean(own) for name, own in values.items()}


def _summary(groups: Sequence[Group]) -> dict[str, Any]:
    samples = len(groups[0].completions)
    graded = [[each for each in group.completions if each.reward is not None] for group in groups]
    series = {"score": [fmean(each.reward or 0.0 for each in own) for own in graded if own]}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        series[f"pass@{k}"] = [pass_at(min(k, len(own)), len(own), sum(map(is_solved, own))) for own in graded if own]
    summary: dict[str, Any] = {}
    for name, values in series.items():
        summary[name] = fmean(values) if values else None
        summary[f"{name}_stderr"] = stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    deciding = dict.fromkeys(deciding_reward(each) or "" for own in graded for each in own)
    summary["pass_reward"] = ", ".join(deciding) or None
    if len(means := _reward_means(groups)) > 1:
        summary["rewards"] = means
    return summary | {
        "prompts": len(groups),
        "samples": samples,
        "ungraded": len(groups) * samples - sum(map(len, graded)),
        "truncated": fmean(completion.stop == "length" for completion in completions_of(groups)),
    }
