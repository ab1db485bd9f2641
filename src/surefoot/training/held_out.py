"""Whether the held-out rows can be scored at all, and how they are."""

from dataclasses import dataclass

from surefoot.config import Config
from surefoot.rewards import reward_names
from surefoot.training.inputs import Encoded
from surefoot.training.preparation import Prepared


@dataclass(frozen=True)
class Gap:
    text: str
    scores_nothing: bool


def grading_gaps(prepared: Prepared) -> list[Gap]:
    config = prepared.config
    gaps = []
    if config.online and not config.environment:  # An environment rewards every row.
        for data in prepared.inputs.held_out:
            if gap := _gap_in(data, prepared):
                gaps.append(gap)
    return gaps


def _gap_in(data: Encoded, prepared: Prepared) -> Gap | None:
    examples = [group.example for group in data.groups]
    specs = dict(zip(reward_names(prepared.config.rewards), prepared.config.rewards, strict=True))
    applies = prepared.graders.applicable(examples)
    for name in prepared.reward_folders:
        applies[name] = [not specs[name].sources or example.source in specs[name].sources for example in examples]
    ungraded = sum(not any(row) for row in zip(*applies.values(), strict=True))
    sources = sorted({example.source for example in examples})[:20]
    fix = f"Its sources are {sources}: check each reward's `sources`, and that the rows have the columns that it needs."
    if ungraded == len(examples):
        return Gap(f"No reward applies to any held-out row of {data.name}, so it has no score. {fix}", True)
    if ungraded:
        text = f"No reward applies to {ungraded} of the {len(examples)} held-out rows of {data.name}."
        return Gap(f"{text} {fix}", False)
    # A recipe with one reward per source is fine, as long as one of those applies.
    restricted = [name for name, spec in specs.items() if spec.sources]
    if restricted and not any(any(applies[name]) for name in restricted):
        others = [name for name in specs if any(applies[name])]
        return Gap(f"{data.name} is scored by {', '.join(others)} alone, without {', '.join(restricted)}. {fix}", False)
    return None


def evaluation_temperature(config: Config) -> float:
    """0 is greedy."""
    if config.eval.temperature is not None:
        return config.eval.temperature
    if config.eval.samples > 1:
        return config.rollout.temperature
    return 0.0


def describe_evaluation(prepared: Prepared) -> str:
    config = prepared.config
    parts = []
    for index, data in enumerate(prepared.inputs.held_out):
        if index < len(config.eval.data):
            parts.append(f"{len(data.groups)} rows of {config.eval.data[index].name}")
        else:
            holdout = f"eval.holdout={config.eval.holdout:g}, seed={config.seed}"
            parts.append(f"{len(data.groups)} held-out rows of {data.name} ({holdout})")
    return f"Scoring {config.model} on {' and '.join(parts)}, {_method(config)}."


def _method(config: Config) -> str:
    if config.algorithm == "sft":
        return "by token accuracy"
    if config.algorithm == "dpo" and config.loss.preference == "simpo":
        return "by the pairs that its mean log-probs rank right"
    if not config.online:
        return "by the pairs that it ranks right"
    drawn = "greedy"
    if temperature := evaluation_temperature(config):
        drawn = f"sampled at temperature {temperature:g}"
    limit = config.eval.max_tokens or config.longest_completion
    return f"{drawn}, {config.eval.samples} per row, with up to {limit} tokens"
