"""Whether the held-out rows can be scored at all, and how they are."""

from surefoot.config import Config
from surefoot.data.encoded import EncodedDataset
from surefoot.errors import InputError
from surefoot.jobs.checks.findings import Finding
from surefoot.jobs.setup import JobSetup
from surefoot.reporting.metrics import pass_sizes
from surefoot.rewards.names import rewards_by_name
from surefoot.training.evaluation import evaluation_temperature


def grading_gaps(setup: JobSetup) -> list[Finding]:
    """Finds the held-out data sets that the rewards cover only in part. One with no score at all has failed."""
    config = setup.config
    if not config.rewards or config.environment or config.agent:  # These may reward any row.
        return []
    return [gap for data in setup.inputs.held_out if (gap := _gap_in(data, setup))]


def _gap_in(data: EncodedDataset, setup: JobSetup) -> Finding | None:
    examples = [group.example for group in data.groups]
    specs = rewards_by_name(setup.config.rewards)
    applies = setup.graders.applicable(examples)
    for name in setup.reward_models:
        applies[name] = [not specs[name].sources or example.source in specs[name].sources for example in examples]
    ungraded = sum(not any(row) for row in zip(*applies.values(), strict=True))
    sources = sorted({example.source for example in examples})[:20]
    fix = f"Its sources are {sources}: check each reward's `sources`, and that the rows have the columns that it needs."
    if ungraded == len(examples):
        text = f"No reward applies to any held-out row of {data.name}, so it has no score."
        return Finding("evaluation", "failed", f"{text} {fix}")
    if ungraded:
        text = f"No reward applies to {ungraded} of the {len(examples)} held-out rows of {data.name}."
        return Finding("evaluation", "warning", f"{text} {fix}")
    # A recipe with one reward per source is fine, as long as one of those applies.
    restricted = [name for name, spec in specs.items() if spec.sources]
    if restricted and not any(any(applies[name]) for name in restricted):
        others = [name for name in specs if any(applies[name])]
        text = f"{data.name} is scored by {', '.join(others)} alone, without {', '.join(restricted)}."
        return Finding("evaluation", "warning", f"{text} {fix}")
    return None


def check_metric(setup: JobSetup) -> None:
    """Refuses an `eval.metric` that the run's evaluations will not report."""
    config = setup.config
    figures = ["score"]
    if config.online:
        figures += [f"reward/{name}" for name in rewards_by_name(config.rewards)]
        figures += [f"reward/{name}" for name in ("environment", "agent") if getattr(config, name)]
        figures += [f"pass@{k}" for k in pass_sizes(config.eval.samples)]
        figures.append("truncated")
    else:
        figures.append("loss")
    if config.teacher:
        figures.append("teacher_kl")
    names = [data.name for data in setup.inputs.held_out]
    of_one_set = [f"{name}/{figure}" for name in names for figure in figures]
    if names and config.eval.metric not in (*figures, *of_one_set):
        raise InputError(
            f"eval.metric={config.eval.metric} is no figure of this run's evaluations. Choose one of "
            f"{', '.join(figures)}, or that of one data set, as in {of_one_set[0]}."
        )


def describe_evaluation(setup: JobSetup) -> str:
    config = setup.config
    parts = []
    for index, data in enumerate(setup.inputs.held_out):
        if index < len(config.eval.data):
            parts.append(f"{len(data.groups)} rows of {config.eval.data[index].name}")
        else:
            parts.append(f"{len(data.groups)} held-out rows of {data.name} (eval.holdout={config.eval.holdout:g})")
    return f"Scoring {config.model} on {' and '.join(parts)}, {_method(config)}."


def _method(config: Config) -> str:
    if config.algorithm == "sft":
        return "by token accuracy"
    if config.algorithm == "dpo" and config.loss.preference in ("simpo", "orpo"):
        return "by the pairs that its mean log-probs rank right"
    if config.algorithm == "kto":
        return "by the replies whose probability has moved as their labels ask"
    if config.teacher and not config.online:
        return "by its divergence from the teacher"
    if not config.online:
        return "by the pairs that it ranks right"
    drawn = "greedy"
    if temperature := evaluation_temperature(config):
        drawn = f"sampled at temperature {temperature:g}"
    limit = config.eval.max_tokens or config.longest_completion
    return f"{drawn}, {config.eval.samples} per row, with up to {limit} tokens"
