"""Numbers that summarise graded groups."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from surefoot.groups import Completion, Group, completions_of
from surefoot.rewards import status


def rollout_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    completions = list(completions_of(groups))
    series: defaultdict[str, list[float]] = defaultdict(list)
    for group in groups:
        for completion in group.completions:
            if completion.reward is not None:
                series["reward"].append(completion.reward)
                series[f"source/{group.example.source}"].append(completion.reward)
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


def is_solved(completion: Completion) -> bool:
    """The first reward that applies is taken to be the one for correctness."""
    return next((score.value >= 1 for score in completion.scores.values() if score.value is not None), False)


def pass_at(k: int, samples: int, solved: int) -> float:
    """The unbiased estimate of the chance that one of k samples is right."""
    return 1 - math.comb(samples - solved, k) / math.comb(samples, k)


def evaluation_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    """Means over prompts with their standard errors; per source too, if there are several."""
    by_source: defaultdict[str, list[Group]] = defaultdict(list)
    for group in groups:
        by_source[group.example.source].append(group)
    sources = {name: _summary(own) for name, own in by_source.items()}
    return _summary(groups) | ({"sources": sources} if len(sources) > 1 else {})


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
    return summary | {
        "prompts": len(groups),
        "samples": samples,
        "ungraded": len(groups) * samples - sum(map(len, graded)),
        "truncated": fmean(completion.stop == "length" for completion in completions_of(groups)),
    }
