"""The one training step, which every worker runs for every algorithm. docs/architecture.md numbers its parts."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from surefoot.algorithms import Algorithm, Sft, Term
from surefoot.config import Config
from surefoot.groups import Group
from surefoot.learner.learner import Learner, all_finite
from surefoot.models.lora.dropout import lora_dropout
from surefoot.ops.draw import derive_seed
from surefoot.parallel import exchange
from surefoot.reporting.metrics import means_by_name
from surefoot.rollout import carried_replies
from surefoot.runs.checkpoints import Checkpoint, CheckpointManager
from surefoot.training.evaluation import Evaluator
from surefoot.training.health import HealthMonitor
from surefoot.training.sources import DatasetSource, StepData, StepSource
from surefoot.training.step_kl import StepKl
from surefoot.training.step_size import StepSize
from surefoot.training.stops import StopGuard


@dataclass
class TrainingLoop:
    config: Config
    steps: int
    source: StepSource
    """Gives each step's groups. Under online algorithms it samples and grades the replies."""
    pretrain_source: DatasetSource | None
    algorithm: Algorithm
    learner: Learner
    step_size: StepSize
    evaluator: Evaluator
    health: HealthMonitor
    current_data: StepData | None = None
    """The current step's batch, which is kept as evidence if the step fails."""
    ended_at: int | None = None
    """The step after which a callback or `eval.patience` has ended the run."""
    owes_evaluation: bool = False
    """Whether the last step is still to be evaluated."""

    def step(self, step: int, guard: StopGuard | None = None) -> tuple[dict[str, Any], list[Group]]:
        """Runs one training step, from getting its data to the optimizer, and returns its metrics and samples."""
        started = time.perf_counter()
        flop_before = self.learner.flop
        data = self._next_data(step, guard)  # 1 to 3: take prompts, sample, score.
        metrics = {"step": step, **data.metrics}
        metrics |= self.train_on(data.groups, step)  # 4 to 7
        if metrics.get("sampled") == 0 and "skipped" in metrics:
            metrics["skipped"] = "unfinished"
        metrics |= self.algorithm.state
        self.algorithm.observe(metrics)
        self.health.observe(metrics)  # 8
        metrics["flop"] = metrics.get("flop", 0) + self.learner.flop - flop_before
        metrics["seconds"] = time.perf_counter() - started
        metrics["seconds_update"] = metrics["seconds"] - metrics.get("seconds_rollout", 0.0)
        self.source.end_step()
        return metrics, data.sampled

    def _next_data(self, step: int, guard: StopGuard | None) -> StepData:
        self.current_data = None
        data = self.source.next_step(step)
        self.current_data = data
        if guard and data.sampled:
            guard.check_samples(data.sampled)
        if self.config.rollout.lag:  # The policy has moved since it sampled, so the update cannot measure this.
            self.health.check_logprob_gap(step, data.metrics.get("engine_gap") or 0.0)
        self.source.look_ahead(step)
        return data

    def train_on(self, groups: list[Group], step: int) -> dict[str, Any]:
        world = self.learner.world
        if self.config.algorithm_class:  # It may read any token of the step.
            groups = exchange.replicate(world, groups)
        groups = self.algorithm.add_columns(groups, self.learner.forward)  # 4
        groups, metrics = self.algorithm.advantages(groups, step)  # 5
        groups, counts = self.algorithm.normalize(exchange.share_stubs(world, groups))
        self.step_size.begin(step, counts.get("signal", math.inf))
        return metrics | counts | self._update(groups, step)

    def _update(self, groups: Sequence[Group], step: int) -> dict[str, Any]:
        learner = self.learner
        meter = None
        step_kl = None
        records = []
        counts = {"updates": 0, "tokens_computed": 0, "tokens_flat": 0}
        reason_to_skip = "no_signal"
        for number, terms in enumerate(self._objectives(groups, step)):
            is_first = not counts["updates"]
            if is_first and (meter := self.step_size.meter(terms[0], groups, step)):
                terms = [meter.term, *terms[1:]]
            seed = derive_seed(self.config.seed, "dropout", step, number)
            with lora_dropout(self.config.lora.dropout, seed, learner.world.device):
                result = learner.forward_backward(terms)  # 6
            counts["tokens_computed"] += result.tokens_computed
            counts["tokens_flat"] += result.tokens_flat
            norms = {}
            if all_finite(result.metrics):
                if not self.config.rollout.lag:
                    self.health.check_logprob_gap(step, result.metrics.get("logprob_gap", 0.0))
                if self.algorithm.should_stop_updates(result.metrics):
                    break
                if is_first and meter:
                    self.step_size.prepare_search()
                norms = learner.optim_step(self.step_size.scale)  # 7
            if not all_finite(result.metrics | norms):
                self.health.report_nonfinite(step, learner.explain_nonfinite(result))
                reason_to_skip = "nonfinite"
                continue
            records.append(result.metrics | _norm_metrics(norms))
            counts["updates"] += bool(norms)
            if is_first and meter:
                step_kl = self._judge_rate(meter, step)
        if meter and counts["updates"] and (counts["updates"] > 1 or step_kl is None):
            step_kl = meter.measure()
        learner.free_gradients()
        metrics: dict[str, Any] = {"loss": 0.0, "grad_norm": 0.0} | means_by_name(records)
        metrics |= {"lr": self.step_size.rate} | counts
        if self.config.online:
            metrics["step_kl"] = step_kl
        if counts["updates"]:
            learner.update_ema()
        else:
            metrics["skipped"] = reason_to_skip
        return metrics

    def _judge_rate(self, meter: StepKl, step: int) -> float | None:
        """Steers the learning rate by a step's first update and returns its KL, or checks a fixed rate once."""
        if not (self.step_size.has_signal or self.step_size.unit_rate):
            return None
        if self.step_size.is_auto:
            return self.step_size.steer(meter)
        if self.health.is_rate_check_due():
            self.health.check_rate(step, self.step_size.too_small_kl(meter), self.config.optim.target_for(self.steps))
        return None

    def _objectives(self, groups: Sequence[Group], step: int) -> Iterator[list[Term]]:
        """Yields the loss terms of each optimizer update in a training step. Mini-batches take every n-th group."""
        count = min(self.config.batch.updates, len(groups))
        pretrain_groups = []
        if self.pretrain_source:
            pretrain_groups = self.pretrain_source.next_step(step).groups
        for _ in range(self.config.batch.epochs):
            for index in range(count):
                terms = self.algorithm.terms(groups[index::count], step)
                yield terms + self._pretrain_terms(pretrain_groups[index::count], step)

    def _pretrain_terms(self, groups: Sequence[Group], step: int) -> list[Term]:
        if not groups or step <= self.config.critic.warmup:
            return []
        (term,) = Sft(self.config).terms(groups, step)
        return [replace(term, name="pretrain_loss", role="untempered", weight=self.config.pretrain.weight)]

    @property
    def last_step(self) -> int:
        return self.ended_at or self.steps

    def positions(self) -> dict[str, int]:
        positions = {"position": self.source.stream.position, "pretrain_position": 0}
        if self.pretrain_source:
            positions["pretrain_position"] = self.pretrain_source.stream.position
        return positions

    def tensors_version(self) -> object:
        """Returns a value that changes whenever the tensors that a checkpoint holds do, such as the weights."""
        return self.learner.state_dict(), self.source.version

    def tensors(self) -> dict[str, Tensor]:
        return self.learner.tensors() | self.source.tensors()

    def state_dict(self) -> dict[str, Any]:
        """Returns all that a resumed run needs besides the tensors."""
        return {
            **self.positions(),
            "updates": self.learner.state_dict(),
            "algorithm": self.algorithm.state,
            "step_size": self.step_size.state_dict(),
            "watch": self.health.state,
            "ended_at": self.ended_at,
            "owes_evaluation": self.owes_evaluation,
        }

    def load(self, checkpoints: CheckpointManager, saved: Checkpoint) -> None:
        """Goes on from a checkpoint. All workers call this together."""
        checkpoints.load(saved, self.tensors())
        self._load_state_dict(saved.state)
        self.source.restore(checkpoints.read(saved, carried_replies.PREFIX))

    def _load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.source.stream.position = state["position"]
        if self.pretrain_source:
            self.pretrain_source.stream.position = state["pretrain_position"]
        self.learner.load_state_dict(state["updates"])
        for name in self.algorithm.state.keys() & state["algorithm"].keys():
            self.algorithm.state[name] = state["algorithm"][name]
        self.step_size.load_state_dict(state.get("step_size", {}))
        self.health.state |= state["watch"]
        self.ended_at = state.get("ended_at")
        self.owes_evaluation = state.get("owes_evaluation", False)


def _norm_metrics(norms: Mapping[str, float]) -> dict[str, float]:
    return {f"{role}_grad_norm".removeprefix("policy_"): norm for role, norm in norms.items()}
