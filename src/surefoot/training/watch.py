"""Looks at each update and step, and stops a run that cannot succeed, with the reason."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from surefoot.config import Config
from surefoot.errors import Diagnosis, RunError, log
from surefoot.models.model import Model
from surefoot.training.divergence import Divergence, divergence_warning
from surefoot.training.learner import Measured
from surefoot.training.symptoms import symptoms

NONFINITE_PATIENCE = 3
LARGEST_GAP = {"fp32": 0.005, "bf16": 0.3}
"""Mean log-prob gaps per token that rounding does not explain."""


@dataclass
class Watch:
    config: Config
    models: Mapping[str, Model]
    state: dict[str, Any] = field(
        default_factory=lambda: {
            "idle": 0,
            "nonfinite": 0,
            "updated": 0,
            "skipped": 0,
            "first": {},
            "lasting": {},
            "warned": [],
        }
    )
    overflow: str = ""
    divergence: Divergence | None = None

    def accepts(self, measured: Measured, step: int, engine_gap: float | None = None) -> bool:
        """Whether these gradients may reach the optimizer. With a lag, `engine_gap` stands in for `logprob_gap`."""
        if not measured.finite:
            self.overflow = self._explain(measured)
            log.warning(f"Step {step}: an update was skipped, and the weights are untouched. {self.overflow}")
            return False
        gap = measured.metrics.get("logprob_gap", 0.0)
        if self.config.rollout.lag:
            gap = engine_gap or 0.0
        if gap > LARGEST_GAP[self.config.precision]:
            raise Diagnosis(
                f"Step {step}: the sampler's log-probs differ from the trainer's by {gap:.3g} per token, more than "
                f"{self.config.precision} rounding explains, so they are not running the same model. Nothing was "
                "trained on these samples. Try rollout.engine=transformers, or precision=fp32."
            )
        return True

    def _explain(self, measured: Measured) -> str:
        if measured.culprit is None:
            names = [name for name, value in measured.metrics.items() if not math.isfinite(value)] or ["gradient"]
            return f"The model's outputs are finite, but the {names[0]} is not. Lower optim.lr, or check the loss."
        role, group = measured.culprit
        with self.models[role].unsharded() as model:
            layer = model.explain_overflow(group, group.completions[0].tokens[:-1], group.completions[0].pictures)
        return f"The {role}'s output on {group.example.where} is not finite. {layer}"

    def observe(self, metrics: Mapping[str, Any]) -> None:
        skipped, state = metrics.get("skipped"), self.state
        state["skipped" if skipped else "updated"] += 1
        state["nonfinite"] = state["nonfinite"] + 1 if skipped == "nonfinite" else 0
        state["idle"] = state["idle"] + 1 if skipped or metrics.get("signal") == 0 else 0
        names = ("entropy", "logprob_gap", "engine_gap", "truncated")
        known = {name: metrics[name] for name in names if metrics.get(name) is not None}
        state["first"], before, state["lasting"] = known | state["first"], state["lasting"], {}
        for name, steps, message in symptoms(metrics, state["first"], self.config):
            state["lasting"][name] = before.get(name, 0) + 1
            if state["lasting"][name] >= steps and name not in state["warned"]:
                state["warned"].append(name)
                log.warning(f"Step {metrics['step']}: {message}")
        evidence = self.divergence and self.divergence.observe(metrics)
        if evidence and "divergence" not in state["warned"]:
            state["warned"].append("divergence")
            log.warning(f"Step {metrics['step']}: {divergence_warning(evidence, self.config)}")

    def recall(self, earlier: Sequence[Mapping[str, Any]]) -> None:
        """Takes the metrics of the steps before a resume, which later ones are compared with."""
        if self.divergence:
            for metrics in earlier:
                self.divergence.observe(metrics)

    def diagnosis(self, metrics: Mapping[str, Any], last: bool = False) -> str | None:
        """Why the run should stop now, if it should."""
        if last and self.state["nonfinite"] and not self.state["updated"]:
            return f"The run made no update, because its steps were not finite. {self.overflow}"
        if self.state["nonfinite"] >= NONFINITE_PATIENCE:
            return f"{self.state['nonfinite']} steps in a row were not finite. {self.overflow}"
        if self.state["idle"] < self.config.patience:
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
        updated, skipped = self.state["updated"], self.state["skipped"]
        if not updated and self.state["nonfinite"]:
            raise RunError("The run made no update, because its steps were not finite. See `surefoot replay`.")
        if not updated:
            log.warning("The run made no update, for lack of a reward signal: final/ is the model that it began with.")
        elif skipped:
            log.warning(f"{skipped} of {updated + skipped} steps made no update; see `skipped` in metrics.jsonl.")
