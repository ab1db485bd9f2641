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
from surefoot.errors import Diagnosis, InputError, RunError, Stopped
from surefoot.groups import Group
from surefoot.learner.learner import Learner, all_finite
from surefoot.learner.optimizer import lr_scale_at
from surefoot.parallel import exchange
from surefoot.processes.worker import describe_error
from surefoot.reporting.console import Progress
from surefoot.training.evaluation import Evaluator
from surefoot.training.health import HealthMonitor
from surefoot.training.recorder import RunRecorder
from surefoot.training.sources import DatasetSource, StepData, StepSource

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
    """The step after which a callback has ended the run."""

    def run(
        self, recorder: RunRecorder, stop_requested: Callable[[], bool], callbacks: Sequence[Callback] = ()
    ) -> None:
        world = self.learner.world
        step = self._resume(recorder)
        with Progress(step, self.steps, world.is_main) as progress, closing(self.source):
            while step < (self.ended_at or self.steps):
                step += 1
                positions = self._positions()
                try:
                    metrics, sampled = self.step(step)
                except Diagnosis as error:
                    raise self._keep_evidence(recorder, step, positions, str(error)) from None
                progress.show(metrics)
                if callbacks and not world.on_main(partial(_goes_on, callbacks, metrics)):
                    self.ended_at = step
                is_last = step in (self.steps, self.ended_at)
                diagnosis = self.health.diagnosis(metrics, is_last)
                must_stop = world.any(stop_requested()) and not is_last
                recorder.log_step(metrics, sampled)
                if is_last or recorder.is_evaluation_due(step):
                    self.source.wait_until_idle()
                    recorder.log_evaluations(step, self.evaluator.run())
                if is_last or must_stop or diagnosis or recorder.is_checkpoint_due(step):
                    recorder.save_checkpoint(step, self.state_dict(), self.tensors())
                if diagnosis:
                    raise self._keep_evidence(recorder, step, positions, diagnosis)
                if must_stop:
                    raise Stopped(f"Stopped on request after step {step}, which is saved. The same command resumes.")
        self.health.conclude()
        if step not in recorder.scores:
            recorder.log_evaluations(step, self.evaluator.run())

    def step(self, step: int) -> tuple[dict[str, Any], list[Group]]:
        """Returns its metrics, and all that it sampled."""
        started = time.perf_counter()
        self.current_data = None
        data = self.source.next_step(step)
        self.current_data = data
        metrics = {"step": step, **data.metrics}
        metrics |= self.train_on(data.groups, step, data.metrics.get("engine_gap"))
        metrics |= self.algorithm.state
        self.algorithm.observe(metrics)
        self.health.observe(metrics)
        metrics["seconds"] = time.perf_counter() - started
        metrics["seconds_update"] = metrics["seconds"] - metrics.get("seconds_rollout", 0.0)
        return metrics, data.sampled

    def train_on(self, groups: list[Group], step: int, engine_gap: float | None = None) -> dict[str, Any]:
        world = self.learner.world
        if self.config.algorithm_class:  # It may look at any token of the step.
            groups = exchange.replicate(world, groups)
        groups = self.algorithm.add_columns(groups, self.learner.forward)
        groups, metrics = self.algorithm.advantages(groups, step)
        groups, counts = self.algorithm.normalize(exchange.share_stubs(world, groups))
        return metrics | counts | self._update(groups, step, engine_gap)

    def _update(self, groups: Sequence[Group], step: int, engine_gap: float | None) -> dict[str, Any]:
        learner = self.learner
        lr_scale = lr_scale_at(self.config.optim, step, self.steps)
        records = []
        counts = {"updates": 0, "tokens_computed": 0, "tokens_flat": 0}
        reason_to_skip = "no_signal"
        for terms in self._objectives(groups, step):
            result = learner.forward_backward(terms)
            counts["tokens_computed"] += result.tokens_computed
            counts["tokens_flat"] += result.tokens_flat
            norms = {}
            if all_finite(result.metrics):
                gap = result.metrics.get("logprob_gap")
                if self.config.rollout.lag:  # Then the policy has moved since it sampled.
                    gap = engine_gap
                self.health.check_logprob_gap(step, gap or 0.0)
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

    def _resume(self, recorder: RunRecorder) -> int:
        """Returns the last step that is done."""
        step = 0
        if recorder.saved:
            step = recorder.saved.step
            recorder.checkpoints.load(recorder.saved, self.tensors())
            self.load_state_dict(recorder.saved.state)
        recorder.begin(step, self.ended_at or self.steps)
        self.health.recall(recorder.comparable_metrics())
        if step == 0:
            recorder.log_evaluations(0, self.evaluator.run())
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
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.source.stream.position = state["position"]
        if self.pretrain_source:
            self.pretrain_source.stream.position = state["pretrain_position"]
        self.learner.load_state_dict(state["updates"])
        for name in self.algorithm.state.keys() & state["algorithm"].keys():
            self.algorithm.state[name] = state["algorithm"][name]
        self.health.state = state["watch"]
        if state.get("steps") == self.steps:  # With another length it goes on.
            self.ended_at = state.get("ended_at")


def _goes_on(callbacks: Sequence[Callback], metrics: Mapping[str, Any]) -> bool:
    goes_on = True
    for callback in callbacks:
        try:
            answer = callback(dict(metrics))
        except Exception as error:
            raise InputError(f"A callback failed after step {metrics['step']} with {describe_error(error)}") from error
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
