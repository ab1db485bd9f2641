"""The one training loop. Every worker runs it, for every algorithm."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from statistics import fmean
from typing import Any

from torch import Tensor

from surefoot.algorithms import Sft, Term
from surefoot.errors import Diagnosis, RunError
from surefoot.groups import Group
from surefoot.reporting.console import Progress
from surefoot.training.divergence import Divergence
from surefoot.training.inputs import stream_of
from surefoot.training.learner import Learner, Measured
from surefoot.training.optimizer import schedule
from surefoot.training.record import Record
from surefoot.training.session import Session
from surefoot.training.sources import Source, Taken, source_for
from surefoot.training.watch import Watch


class Trainer:
    def __init__(self, session: Session) -> None:
        self.session, self.algorithm = session, session.algorithm
        self.config = config = session.config
        stream = stream_of(session.inputs.train, config)
        self.steps = session.steps
        self.source = source_for(stream, session)
        self.pretrain = Source(stream_of(session.inputs.pretrain, config)) if session.inputs.pretrain else None
        self.learner = Learner(config, session.models, session.passes)
        self.watch = Watch(config, session.models, divergence=Divergence.of(config, session.inputs))
        self.taken: Taken | None = None
        """The batch of the step under way, as evidence if it fails."""

    def run(self, record: Record, stop_requested: Callable[[], bool]) -> None:
        step = record.restore(self)
        with Progress(step, self.steps, self.session.world.leads) as progress, closing(self.source):
            while step < self.steps:
                step += 1
                with record.keeping_evidence(self, step):
                    metrics, sampled = self.step(step)
                    progress.show(metrics)
                    diagnosis = self.watch.diagnosis(metrics, last=step == self.steps)
                    asked = self.session.world.any(stop_requested()) and step < self.steps
                    record.step(self, metrics, sampled, last=step == self.steps, stopping=bool(asked or diagnosis))
                    if diagnosis:
                        raise Diagnosis(diagnosis)
                if asked:
                    raise RunError(f"Stopped on request after step {step}, which is saved. The same command resumes.")
        self.watch.conclude()
        record.finish(self, step)

    def step(self, step: int) -> tuple[dict[str, Any], list[Group]]:
        started = time.perf_counter()
        self.taken = None
        self.taken = taken = self.source.take(step)
        groups = self.session.add_columns(taken.groups)
        groups, metrics = self.algorithm.advantages(groups, step)
        metrics = {"step": step, **taken.metrics, **metrics}
        metrics |= self.update(groups, step, taken.metrics.get("engine_gap"))
        metrics |= self.algorithm.state
        self.algorithm.observe(metrics)
        self.watch.observe(metrics)
        metrics["seconds"] = time.perf_counter() - started
        metrics["seconds_update"] = metrics["seconds"] - metrics.get("seconds_rollout", 0.0)
        return metrics, taken.sampled

    def update(self, groups: Sequence[Group], step: int, engine_gap: float | None = None) -> dict[str, Any]:
        share = schedule(self.config.optim, step, self.steps)
        finite: list[Measured] = []
        updates, skipped = 0, "no_signal"
        for terms in self._objectives(groups, step):
            measured = self.learner.accumulate(terms)
            if not self.watch.accepts(measured, step, engine_gap):
                skipped = "nonfinite"
                continue
            if self.algorithm.has_gone_far_enough(measured.metrics):
                break
            self.learner.apply(measured, share)
            finite.append(measured)
            updates += bool(measured.norms)
        self.learner.release()
        if updates:
            self.learner.move_average()
        metrics = {"loss": 0.0, "grad_norm": 0.0} | _means([measured.as_metrics() for measured in finite])
        return (
            metrics
            | {"lr": self.config.optim.lr * share, "updates": updates}
            | ({} if updates else {"skipped": skipped})
        )

    def _objectives(self, groups: Sequence[Group], step: int) -> Iterator[list[Term]]:
        """The terms of each update in the step. Mini-batches take every n-th group, whatever the workers."""
        count = min(self.config.batch.updates, len(groups))
        text = self.pretrain.take(step).groups if self.pretrain else []
        for _ in range(self.config.batch.epochs):
            for index in range(count):
                mixed = Sft(self.config).terms(text[index::count], step) if text[index::count] else []
                yield self.algorithm.terms(groups[index::count], step) + [
                    replace(term, name="pretrain_loss", role="untempered", weight=self.config.pretrain.weight)
                    for term in mixed
                    if step > self.config.critic.warmup
                ]

    def tensors(self) -> dict[str, Tensor]:
        return self.learner.tensors() | self.source.tensors()

    def state(self) -> dict[str, Any]:
        """With its tensors, all that a resumed run needs."""
        return {
            "position": self.source.stream.position,
            "pretrain_position": self.pretrain.stream.position if self.pretrain else 0,
            "updates": {role: optimizer.updates for role, optimizer in self.learner.optimizers.items()},
            "algorithm": self.algorithm.state,
            "watch": self.watch.state,
            "dialogue": self.session.inputs.dialogue,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.source.stream.position = state["position"]
        if self.pretrain:
            self.pretrain.stream.position = state["pretrain_position"]
        for role, optimizer in self.learner.optimizers.items():
            optimizer.updates = state["updates"][role]
        self.algorithm.state |= {key: value for key, value in state["algorithm"].items() if key in self.algorithm.state}
        self.watch.state = state["watch"]


def _means(records: Sequence[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for record in records for name in record)
    return {name: fmean(record[name] for record in records if name in record) for name in names}
