"""Checks each update and step, and stops a run that cannot succeed, with the reason."""

from collections.abc import Mapping, Sequence
from typing import Any

from surefoot.config import Config
from surefoot.errors import Diagnosis, RunError, log
from surefoot.training.divergence import RECENT, DivergenceDetector, divergence_advice
from surefoot.training.hacking import HackDetector
from surefoot.training.symptoms import symptoms

NONFINITE_PATIENCE = 3
LARGEST_GAP = {"fp32": 0.005, "bf16": 0.3, "int8": 0.5, "fp8": 0.5}
"""The largest mean log-prob gap per token that rounding explains, by precision."""


class HealthMonitor:
    def __init__(self, config: Config, divergence: DivergenceDetector | None = None, has_answers: bool = False) -> None:
        self.config = config
        self.hacking = HackDetector(config, has_answers)
        self.divergence = divergence
        self.state: dict[str, Any] = {
            "idle": 0,
            "nonfinite": 0,
            "updated": 0,
            "skipped": 0,
            "first": {},
            "lasting": {},
            "warned": [],
            "advice": [],
            "diverged_at": None,
            "has_checked_rate": False,
        }
        """The monitor's state, which checkpoints hold. `idle` and `nonfinite` count steps in a row."""
        self.overflow = ""
        """The explanation of the last update that was not finite."""

    def report_nonfinite(self, step: int, explanation: str) -> None:
        self.overflow = explanation
        log.warning(f"Step {step}: an update was skipped, and the weights are untouched. {explanation}")

    def check_logprob_gap(self, step: int, gap: float) -> None:
        precision = self.config.rollout.precision or self.config.precision
        if gap > LARGEST_GAP[precision]:
            advice = "Try rollout.engine=transformers, or precision=fp32."
            if self.config.rollout.precision:
                advice = "Remove rollout.precision."
            raise Diagnosis(
                f"Step {step}: the sampler's log-probs differ from the trainer's by {gap:.3g} per token, more than "
                f"{precision} rounding explains, so they are not running the same model. Nothing was "
                f"trained on these samples. {advice}"
            )

    def is_rate_check_due(self) -> bool:
        """Whether to check a fixed learning rate. Adam's first two updates are larger than those that follow."""
        return self.state["updated"] >= 2 and not self.state["has_checked_rate"]

    def check_rate(self, step: int, too_small_kl: float | None, target: float) -> None:
        self.state["has_checked_rate"] = True
        if too_small_kl is not None:
            cause = (
                f"optim.lr={self.config.optim.lr:g} is too low to move the policy: a step changes it by a KL of "
                f"{too_small_kl:.0e} per token, and a run of this length needs about {target:.0e}"
            )
            self.warn_once("rate", step, cause, "Set optim.lr=auto.")

    def observe(self, metrics: Mapping[str, Any]) -> None:
        state = self.state
        skipped = metrics.get("skipped")
        if skipped == "unfinished":  # The step has nothing to judge.
            return
        state["skipped" if skipped else "updated"] += 1
        self._count_streak("nonfinite", skipped == "nonfinite")
        self._count_streak("idle", bool(skipped) or metrics.get("signal") == 0)
        for name in ("entropy", "logprob_gap", "engine_gap", "truncated"):
            if metrics.get(name) is not None:
                state["first"].setdefault(name, metrics[name])
        lasting = {}
        for name, steps, cause, advice in symptoms(metrics, state["first"], self.config):
            lasting[name] = state["lasting"].get(name, 0) + 1
            if lasting[name] >= steps:
                self.warn_once(name, metrics["step"], cause, advice)
        state["lasting"] = lasting
        evidence = self.divergence and self.divergence.observe(metrics)
        if evidence:
            state["diverged_at"] = state["diverged_at"] or metrics["step"]
            advice = divergence_advice(evidence, self.config)
            self.warn_once("divergence", metrics["step"], f"Training has diverged: {evidence}", advice)

    def spoiled_from(self, step: int) -> int | None:
        """Returns the first step up to `step` whose weights may be spoiled by NaNs or divergence, or None."""
        suspects = []
        if self.state["nonfinite"]:
            suspects.append(step - self.state["nonfinite"])
        if self.state["diverged_at"]:
            suspects.append(self.state["diverged_at"] - RECENT)
        return min(suspects, default=None)

    def _count_streak(self, name: str, continues: bool) -> None:
        if continues:
            self.state[name] += 1
        else:
            self.state[name] = 0

    def warn_once(self, name: str, step: int, cause: str, advice: str, samples: Sequence[str] = ()) -> None:
        if name not in self.state["warned"]:
            self.state["warned"].append(name)
            self.state["advice"].append(f"{advice} (See the warning at step {step}.)")
            log.warning("\n  ".join([f"Step {step}: {cause}. {advice}", *samples]))

    def recall(self, earlier: Sequence[Mapping[str, Any]]) -> None:
        """Replays the metrics of the steps before a resume to the detectors, as their baseline."""
        for metrics in earlier:
            self.hacking.observe(metrics)
            if self.divergence:
                self.divergence.observe(metrics)

    def diagnosis(self, metrics: Mapping[str, Any], last: bool = False) -> str | None:
        """Returns why training should stop now, such as repeated non-finite steps or divergence, or None."""
        if last and self.state["nonfinite"] and not self.state["updated"]:
            return f"The run made no update, because its steps were not finite. {self.overflow}"
        if self.state["nonfinite"] >= NONFINITE_PATIENCE:
            return f"{self.state['nonfinite']} steps in a row were not finite. {self.overflow}"
        if self.state["idle"] < self.config.patience or metrics.get("skipped") == "unfinished":
            return None
        if metrics.get("reward") is None:
            cause = "no reward applied to the samples, or the graders failed"
        elif self.config.rollout.mask_truncated and metrics["truncated"] == 1:
            cause = "every completion hit rollout.max_tokens and was masked. Raise the limit"
        else:
            cause = (
                f"each prompt's completions all got the same reward (mean {metrics['reward']:.3g}, "
                f"{metrics['truncated']:.0%} truncated). The task may be too hard, solved, or misread by the reward"
            )
        return f"There was no reward signal for {self.state['idle']} steps: {cause}. See samples/, or raise `patience`."

    def conclude(self) -> None:
        updated = self.state["updated"]
        skipped = self.state["skipped"]
        if not updated and self.state["nonfinite"]:
            raise RunError("The run made no update, because its steps were not finite. See `surefoot replay`.")
        if not updated and not skipped:
            log.warning("The run made no update, as no group has ended. Give it more steps, or raise rollout.carry.")
        elif not updated:
            log.warning("The run made no update, for lack of a reward signal: final/ is the model that it began with.")
        elif skipped:
            log.warning(f"{skipped} of {updated + skipped} steps made no update; see `skipped` in metrics.jsonl.")
