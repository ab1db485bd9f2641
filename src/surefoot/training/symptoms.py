"""Signs that a run is going wrong, each in plain words. The watch gives each of them once."""

from collections.abc import Iterator, Mapping
from typing import Any

from surefoot.config import Config

IN_A_ROW = 3
GAP_FLOOR = {"fp32": 5e-4, "bf16": 0.05}


def symptoms(metrics: Mapping[str, Any], first: Mapping[str, float], config: Config) -> Iterator[tuple[str, int, str]]:
    """(name, the steps in a row that it must last, message). `first` has each metric's first value in the run."""
    gap_name = "logprob_gap"
    if config.rollout.lag:
        gap_name = "engine_gap"  # The other includes the updates in between.
    entropy, gap, kl = (metrics.get(name) or 0.0 for name in ("entropy", gap_name, "kl"))
    if metrics.get("signal") == 0:
        cause = "Each prompt's completions all get the same reward, so there is no reward signal and nothing is learned"
        yield "signal", IN_A_ROW, f"{cause}. Read samples/, and try the reward with `surefoot grade`."
    if metrics.get("entropy") is not None and entropy < min(0.1, 0.1 * first["entropy"]):
        cause = f"Entropy has collapsed from {first['entropy']:.2g} to {entropy:.2g}, so samples barely differ any more"
        yield "entropy", 1, f"{cause}. Unless the task is solved, set entropy.target or lower optim.lr."
    if kl > 1:
        cause = f"KL from the starting model has exploded to {kl:.2g} per token, so the reward may be being exploited"
        yield "kl", 1, f"{cause}. Read samples/, and raise loss.kl or lower optim.lr."
    if metrics.get("empty", 0) > 0.5:
        cause = f"{metrics['empty']:.0%} of the answers are empty"
        yield (
            "empty",
            1,
            f"{cause}. Check that the reward does not favour saying nothing, and that the template is right.",
        )
    if metrics.get("truncated", 0) > max(0.5, first.get("truncated", 0) - 0.05):
        cause = f"{metrics['truncated']:.0%} of the answers are truncated at {metrics['max_tokens']} tokens"
        yield (
            "truncated",
            min(5, config.steps or 5),
            f"{cause}, and that is not falling. Raise rollout.max_tokens, or set shaping.unfinished.",
        )
    if gap > max(GAP_FLOOR[config.precision], 3 * first.get(gap_name, 0)):
        cause = f"The log-prob gap between sampler and trainer has grown from {first[gap_name]:.2g} to {gap:.2g}"
        yield "gap", 1, f"{cause}. Try loss.importance=token, precision=fp32 or a lower optim.lr."
    if (failed := metrics.get("grader_errors", 0) + metrics.get("grader_timeouts", 0)) > 0.1 * metrics.get(
        "sampled", 0
    ):
        cause = f"Graders failed or timed out on {failed} of {metrics['sampled']} completions"
        yield "graders", 1, f"{cause}. Each sample's status is in samples/; see also grading.timeout."
