"""Signs that a run is going wrong, each in plain words. The health monitor reports each of them once."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from surefoot.config import Config

IN_A_ROW = 3
GAP_FLOOR = {"fp32": 5e-4, "bf16": 0.05, "int8": 0.15, "fp8": 0.15}


class Symptom(NamedTuple):
    name: str
    steps: int
    """The number of steps in a row that the symptom must last before it is reported."""
    cause: str
    advice: str


def symptoms(metrics: Mapping[str, Any], first: Mapping[str, float], config: Config) -> Iterator[Symptom]:
    """Yields signs in a step's `metrics` that training is going wrong. `first` has each metric's first value."""
    lower_rate = "lower optim.target_kl" if config.optim.lr == "auto" else "lower optim.lr"
    if metrics.get("signal") == 0:
        cause = "Each prompt's completions all get the same reward, so there is no reward signal and nothing is learned"
        yield Symptom("signal", IN_A_ROW, cause, "Read samples/, and try the reward with `surefoot grade`.")

    entropy = metrics.get("entropy") or 0.0
    if metrics.get("entropy") is not None and entropy < min(0.1, 0.1 * first["entropy"]):
        cause = f"Entropy has collapsed from {first['entropy']:.2g} to {entropy:.2g}, so samples barely differ any more"
        yield Symptom("entropy", 1, cause, f"Unless the task is solved, set entropy.target or {lower_rate}.")

    kl = metrics.get("kl") or 0.0
    if kl > 1:
        cause = f"KL from the starting model has exploded to {kl:.2g} per token, so the reward may be being exploited"
        yield Symptom("kl", 1, cause, f"Read samples/, and raise loss.kl or {lower_rate}.")

    if metrics.get("empty", 0) > 0.5:
        cause = f"{metrics['empty']:.0%} of the answers are empty"
        advice = "Check that the reward does not favour saying nothing, and that the template is right."
        yield Symptom("empty", 1, cause, advice)

    if metrics.get("truncated", 0) > max(0.5, first.get("truncated", 0) - 0.05):
        cause = f"{metrics['truncated']:.0%} of the answers are truncated at {metrics['max_tokens']} tokens"
        advice = "Raise rollout.max_tokens, or set shaping.unfinished."
        if metrics.get("length", math.inf) < 0.99 * metrics["truncated"] * metrics["max_tokens"]:
            cause = f"{metrics['truncated']:.0%} of the answers are truncated before they reach rollout.max_tokens"
            advice = "The model's context, limits.tokens or a limit in `turns` ends them. Raise it, or shorten prompts."
        yield Symptom("truncated", min(5, config.steps or 5), f"{cause}, and that is not falling", advice)

    gap_name = "logprob_gap"
    if config.rollout.lag:
        gap_name = "engine_gap"  # logprob_gap includes the updates in between.
    gap = metrics.get(gap_name) or 0.0
    if gap > max(GAP_FLOOR[config.rollout.precision or config.precision], 3 * first.get(gap_name, 0)):
        cause = f"The log-prob gap between sampler and trainer has grown from {first[gap_name]:.2g} to {gap:.2g}"
        advice = f"Try loss.importance=token, precision=fp32 or a {lower_rate}."
        if config.rollout.precision:
            advice = f"Remove rollout.precision, or {lower_rate}."
        yield Symptom("gap", 1, cause, advice)

    for name, share in metrics.items():
        if name.startswith("reward/") and name.endswith("/cut") and share > 0.1:
            cause = f"{share:.0%} of the texts are too long for {name.split('/')[1]}, which reads only their two ends"
            yield Symptom("cut", 1, cause, "Take a reward model with a longer context.")

    failed = metrics.get("grader_errors", 0) + metrics.get("grader_timeouts", 0)
    if failed > 0.1 * metrics.get("sampled", 0):
        cause = f"Graders failed or timed out on {failed} of {metrics['sampled']} completions"
        advice = "Read their errors in samples/. If the replies are not to blame, mend the code or raise its timeout."
        yield Symptom("graders", 1, cause, advice)
