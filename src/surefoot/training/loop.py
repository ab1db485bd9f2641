"""The one training loop. Every worker runs it, for every algorithm."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from surefoot.algorithms import Algorithm, Sft, Term
from surefoot.config import Config
from surefoot.errors import CallbackError, Diagnosis, RunError, log
from surefoot.groups import Group
from surefoot.learner.learner import Learner, all_finite
from surefoot.learner.optimizer import lr_scale_at
from surefoot.models.dropout import lora_dropout
from surefoot.ops.draw import derive_seed
from surefoot.parallel import exchange
from surefoot.processes.worker import describe_error
from surefoot.reporting.console import Progress
from surefoot.training.evaluation import Evaluator
from surefoot.training.health import HealthMonitor
from surefoot.training.recorder import RunRecorder
from surefoot.training.sources import DatasetSource, StepData, StepSource
from surefoot.training.stops import StopGuard

Callback = Callable[[dict[str, Any]], Any]


@dataclass
class TrainingLoop:
    config: Config
    steps: int
    source: StepSource
    """Under online algorithms it samples and grades the replies."""
    pretrain_source: DatasetSource | None
    algorithm: Algorithm
    learner: Learner
    evaluator: Evaluator
    health: HealthMonitor
    current_data: StepData | None = None
    """That of the step under way, as evidence if it fails."""
    ended_at: int | None = None
    """The step after which a callback or `eval.patience` has ended the run."""
    owes_evaluation: bool = False
    """Whether the last step is still to be evaluated."""

    def run(
        self, recorder: RunRecorder, stop_requested: Callable[[], bool], callbacks: Sequence[Callback] = ()
    ) -> None:
        guard = StopGuard(recorder, stop_requested, self.tensors, self._version)
        step = self._resume(recorder, guard)
        with Progress(step, self.steps, self.learner.world.is_main) as progress, closing(self.source):
            while step < (self.ended_at or self.steps):
                step += 1
                positions = self._positions()
                try:
                    with guard.saving_on_error():
                        metrics, sampled = self.step(step, guard)
                except Diagnosis as error:
                    raise self._keep_evidence(recorder, step, positions, str(error)) from None
                guard.defer_signals()
                progress.show(metrics)
                recorder.log_step(metrics, sampled)
                with guard.saving_on_error():
                    must_stop = self._after_step(metrics, recorder, guard, callbacks)
                is_last = step in (self.steps, self.ended_at)
                diagnosis = self.health.diagnosis(metrics, is_last)
                if is_last and not diagnosis:
                    guard.is_reward_broken = False  # No later step will give it up.
                    guard.save()
                elif diagnosis or recorder.is_checkpoint_due(step, metrics["seconds"]):
                    guard.save_if_finite()
                if diagnosis:
                    raise self._keep_evidence(recorder, step, positions, diagnosis)
                if must_stop:
                    guard.stop()
        self.health.conclude()
        if not recorder.has_evaluated(step):
            recorder.log_evaluations(step, self.evaluator.run())

    def _after_step(
        self, metrics: Mapping[str, Any], recorder: RunRecorder, guard: StopGuard, callbacks: Sequence[Callback]
    ) -> bool:
        """The callbacks, and any evaluation. Returns whether the run is to stop before its end."""
        step = metrics["step"]
        self.owes_evaluation = step == self.steps or recorder.is_evaluation_due(step)
        self._mark(guard, step)
        if callbacks and not self.learner.world.on_main(partial(_goes_on, callbacks, metrics)):
            self.ended_at = step
            self.owes_evaluation = True
            self._mark(guard, step)
        must_stop = guard.is_stop_requested() and step not in (self.steps, self.ended_at)
        if self.owes_evaluation and not must_stop:
            self._evaluate(step, recorder, guard)
        return must_stop

    def _evaluate(self, step: int, recorder: RunRecorder, guard: StopGuard) -> None:
        if not recorder.has_evaluated(step):
            self.source.wait_until_idle()
            evaluations = self.evaluator.run()
            if self.config.online and evaluations:
                guard.check_undisturbed()
            recorder.log_evaluations(step, evaluations)
        self.owes_evaluation = False
        if step < self.steps and recorder.is_out_of_patience():
            settings = self.config.eval
            log.info(f"The run ends here: {settings.patience} evaluations have brought no better {settings.metric}.")
            self.ended_at = step
        self._mark(guard, step)

    def _mark(self, guard: StopGuard, step: int) -> None:
        guard.mark(step, self.state_dict(), self.health.spoiled_from(step))

    def step(self, step: int, guard: StopGuard | None = None) -> tuple[dict[str, Any], list[Group]]:
        """Returns its metrics, and all that it sampled."""
        started = time.perf_counter()
        self.current_data = None
        data = self.source.next_step(step)
        self.current_data = data
        if guard and data.sampled:
            guard.check_samples(data.sampled)
        if self.config.rollout.lag:  # The policy has moved since it sampled, so the update cannot measure this.
            self.health.check_logprob_gap(step, data.metrics.get("engine_gap") or 0.0)
        self.source.look_ahead(step)
        metrics = {"step": step, **data.metrics}
        metrics |= self.train_on(data.groups, step)
        metrics |= self.algorithm.state
        self.algorithm.observe(metrics)
        self.health.observe(metrics)
        metrics["seconds"] = time.perf_counter() - started
        metrics["seconds_update"] = metrics["seconds"] - metrics.get("seconds_rollout", 0.0)
        return metrics, data.sampled

    def train_on(self, groups: list[Group], step: int) -> dict[str, Any]:
        world = self.learner.world
        if self.config.algorithm_class:  # It may look at any token of the step.
            groups = exchange.replicate(world, groups)
        groups = self.algorithm.add_columns(groups, self.learner.forward)
        groups, metrics = self.algorithm.advantages(groups, step)
        groups, counts = self.algorithm.normalize(exchange.share_stubs(world, groups))
        return metrics | counts | self._update(groups, step)

    def _update(self, groups: Sequence[Group], step: int) -> dict[str, Any]:
        learner = self.learner
        lr_scale = lr_scale_at(self.config.optim, step, self.steps)
        records = []
        counts = {"updates": 0, "tokens_computed": 0, "tokens_flat": 0}
        reason_to_skip = "no_signal"
        for number, terms in enumerate(self._objectives(groups, step)):
            seed = derive_seed(self.config.seed, "dropout", step, number)
            with lora_dropout(self.config.lora.dropout, seed, learner.world.device):
                result = learner.forward_backward(terms)
            counts["tokens_computed"] += result.tokens_computed
            counts["tokens_flat"] += result.tokens_flat
            norms = {}
            if all_finite(result.metrics):
                if not self.config.rollout.lag:
                    self.health.check_logprob_gap(step, result.metrics.get("logprob_gap", 0.0))
                if self.algorithm.should_stop_updates(result.metrics):
                    break
                norms = learner.optim_step(lr_scale)
            if not all_finite(result.metrics | norms):
                self.health.report_nonfinite(step, learner.explain_nonfinite(result))
                reason_to_skip = "nonfinite"
                continue
            records.append(result.metrics | _norm_metrics(norms))
            counts["updates"] += bool(norms)
        learner.free_gradients()
        metrics: dict[str, Any] = {"loss": 0.0, "grad_norm": 0.0} | _means(records)
        metrics |= {"lr": self.config.optim.lr * lr_scale} | counts
        if counts["updates"]:
            learner.update_ema()
        else:
            metrics["skipped"] = reason_to_skip
        return metrics

    def _objectives(self, groups: Sequence[Group], step: int) -> Iterator[list[Term]]:
        """The terms of each update in the step. Mini-batches take every n-th group, whatever the workers."""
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

    def _resume(self, recorder: RunRecorder, guard: StopGuard) -> int:
        """Returns the last step that is done."""
        step = 0
        if recorder.saved:
            step = recorder.saved.step
            recorder.checkpoints.load(recorder.saved, self.tensors())
            self.load_state_dict(recorder.saved.state)
        recorder.begin(step, self.ended_at or self.steps)
        self.health.recall(recorder.comparable_metrics())
        if step == 0 or self.owes_evaluation:
            self._evaluate(step, recorder, guard)
        return step

    def _keep_evidence(self, recorder: RunRecorder, step: int, positions: dict[str, int], diagnosis: str) -> RunError:
        """Leaves the diagnosis in the run folder, with the step's batch and where the data stood before it."""
        batch = []
        if self.current_data:
            batch = self.current_data.sampled or self.current_data.groups
        if not batch:
            self.source.stream.position = positions["position"]
            batch = list(self.source.stream.next_batch().values())
        return recorder.log_diagnosis(step, diagnosis, positions, batch)

    def _positions(self) -> dict[str, int]:
        positions = {"position": self.source.stream.position, "pretrain_position": 0}
        if self.pretrain_source:
            positions["pretrain_position"] = self.pretrain_source.stream.position
        return positions

    def _version(self) -> object:
        """Changes whenever the tensors do."""
        return self.learner.state_dict(), self.source.version

    def tensors(self) -> dict[str, Tensor]:
        return self.learner.tensors() | self.source.tensors()

    def state_dict(self) -> dict[str, Any]:
        """With its tensors, all that a resumed run needs."""
        return {
            **self._positions(),
            "updates": self.learner.state_dict(),
            "algorithm": self.algorithm.state,
            "watch": self.health.state,
            "ended_at": self.ended_at,
            "owes_evaluation": self.owes_evaluation,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.source.stream.position = state["position"]
        if self.pretrain_source:
            self.pretrain_source.stream.position = state["pretrain_position"]
        self.learner.load_state_dict(state["updates"])
        for name in self.algorithm.state.keys() & state["algorithm"].keys():
            self.algorithm.state[name] = state["algorithm"][name]
        self.health.state |= state["watch"]
        self.ended_at = state.get("ended_at")
        self.owes_evaluation = state.get("owes_evaluation", False)


def _goes_on(callbacks: Sequence[Callback], metrics: Mapping[str, Any]) -> bool:
    goes_on = True
    for callback in callbacks:
        try:
            answer = callback(dict(metrics))
        except Exception as error:
            message = f"A callback failed after step {metrics['step']} with {describe_error(error)}"
            raise CallbackError(message) from error
        if isinstance(answer, bool | np.bool_) and not answer:
            goes_on = False
    return goes_on


def _norm_metrics(norms: Mapping[str, float]) -> dict[str, float]:
    return {f"{role}_grad_norm".removeprefix("policy_"): norm for role, norm in norms.items()}


def _means(records: Sequence[Mapping[str, float]]) -> dict[str, float]:
    series: dict[str, list[float]] = {}
    for record in records:
        for name, value in record.items():
            series.setdefault(name, []).append(value)
    return {name: fmean(values) for name, values in series.items()}
