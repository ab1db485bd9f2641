"""What a run leaves behind, and picks up again: metrics, evaluations, checkpoints and the final model."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from torch import Tensor

from surefoot.errors import Diagnosis, InputError, RunError, first_line, log
from surefoot.groups import Group
from surefoot.models.save import save_model
from surefoot.reporting.folder import BATCH, Run, replace_folder
from surefoot.reporting.writer import RunWriter
from surefoot.rewards import reward_names
from surefoot.training.changes import (
    LENGTH,
    Change,
    changes_since,
    check_steps_remain,
    first_comparable_step,
    first_step_of_objective,
)
from surefoot.training.checkpoints import Checkpoints, Saved, check_same_run
from surefoot.training.definition import definition_of
from surefoot.training.inputs import describe_data
from surefoot.training.migration import accept_reencoded_data
from surefoot.training.preparation import Prepared
from surefoot.training.session import Session

if TYPE_CHECKING:
    from surefoot.training.loop import Trainer


class Record:
    def __init__(self, prepared: Prepared, writer: RunWriter) -> None:
        """Claims the folder, and refuses another run's, before any weight is loaded."""
        self.config, self.world, self.writer = prepared.config, prepared.world, writer
        self.world.on_leader(writer.claim)
        self._check_shared_storage()
        self.identity = identity_of(prepared)
        self.checkpoints = Checkpoints(writer.path / "checkpoints", self.world, self.config.checkpoint.keep)
        self.saved = self.checkpoints.newest()
        self.definition = self.world.on_leader(lambda: definition_of(prepared))
        self.changes: list[Change] = []
        if saved := self.saved:
            maps_input = "input" in self.config.columns
            check_same_run(accept_reencoded_data(saved, self.identity, prepared.inputs, maps_input), self.identity)
            self.changes = self.world.on_leader(lambda: changes_since(saved, self.definition, prepared, writer.path))
            self.world.on_leader(lambda: check_steps_remain(saved, self.changes, prepared, writer.path))
        elif (writer.path / "final").exists():
            raise InputError(f"output={writer.path} holds a finished run with no checkpoint. Choose another folder.")
        self.scores: dict[int, float] = {}

    def _check_shared_storage(self) -> None:
        def leave_mark() -> Path:
            mark = self.writer.path / f".shared-{uuid4().hex}"
            mark.touch()
            return mark

        mark = self.world.on_leader(leave_mark)
        blind = [str(rank) for rank, sees in enumerate(self.world.gather(mark.exists())) if not sees]
        self.world.on_leader(mark.unlink)
        if blind:
            raise InputError(
                f"output={self.writer.path} is not shared storage: workers {', '.join(blind)} do not see what worker 0 "
                "writes there. Choose a folder that every machine mounts at the same path."
            )

    def restore(self, trainer: "Trainer") -> int:
        """Returns the last step that is done."""
        step = self.saved.step if self.saved else 0
        if self.saved:
            self.checkpoints.load(self.saved, trainer.tensors())
            trainer.load_state(self.saved.state)
            log.info(f"Resuming after step {step}." if step < trainer.steps else f"The run has done its {step} steps.")
        # A finished run keeps the settings that it had.
        if step < trainer.steps or not self.world.on_leader(lambda: self._is_finished(step)):
            self._describe(step)
        self.world.on_leader(lambda: self.writer.begin(step))
        if self.world.leads:
            self.writer.loggers.start(self.config.loggers, self.writer.path, self.config.model_dump(mode="json"), step)
        self._recall(trainer)
        if not step:
            self._evaluate(trainer.session, 0)
        return step

    def _is_finished(self, step: int) -> bool:
        """Not so if a longer run was begun from it, and is now called off or cut short."""
        run = Run(self.writer.path)
        if any(change["step"] > step for change in run.changes):
            return False
        return run.final.is_dir() and not any(change.name in LENGTH for change in self.changes)

    def _describe(self, step: int) -> None:
        records = [change.as_record() for change in self.changes]
        self.world.on_leader(lambda: self.writer.describe(self.config, step, records))
        for change in self.changes:
            if change.name in LENGTH:
                log.info(change.message)
            else:
                log.warning(change.message)

    def _recall(self, trainer: "Trainer") -> None:
        """Takes up the earlier scores and metrics that later ones can be compared with."""
        run = Run(self.writer.path)
        changes, evaluations, metrics = self.world.on_leader(lambda: (run.changes, run.evaluations, run.metrics))
        self.checkpoints.comparable_from = first_comparable_step(changes)
        for step in {line["step"] for line in evaluations}:
            self._note_score(step, [line["score"] for line in evaluations if line["step"] == step])
        first = first_step_of_objective(changes)
        trainer.watch.recall([line for line in metrics if line["step"] >= first])

    def step(
        self, trainer: "Trainer", metrics: Mapping[str, Any], sampled: Sequence[Group], last: bool, stopping: bool
    ) -> None:
        step = metrics["step"]
        self.writer.samples(step, sampled)
        self.writer.append("metrics.jsonl", metrics)
        if last or _is_due(step, self.config.eval.every):
            trainer.source.settle()
            self._evaluate(trainer.session, step)
        if last or stopping or self._is_best(step) or _is_due(step, self.config.checkpoint.every):
            state = trainer.state() | {"definition": asdict(self.definition), "steps": trainer.steps}
            saved = Saved(self.checkpoints.path_of(step), step, self.scores.get(step), self.identity, state)
            self.checkpoints.save(saved, trainer.tensors())

    def _is_best(self, step: int) -> bool:
        if step not in self.scores:
            return False
        first = max(1, self.checkpoints.comparable_from)
        return all(self.scores[step] > old for at, old in self.scores.items() if first <= at < step)

    @contextmanager
    def keeping_evidence(self, trainer: "Trainer", step: int) -> Iterator[None]:
        """A step that ends in a diagnosis leaves it in the run folder, with its batch and where the data stood."""
        positions = {name: value for name, value in trainer.state().items() if name.endswith("position")}
        try:
            yield
        except Diagnosis as error:
            trainer.source.stream.position, taken = positions["position"], trainer.taken
            batch = (taken and (taken.sampled or taken.groups)) or list(trainer.source.stream.take().values())
            self.writer.diagnosis({"step": step, "message": str(error), **positions}, batch)
            run = self.writer.path
            raise RunError(f"{error}\nThe batch is in {run / BATCH}. To run it again: surefoot replay {run}") from None

    def finish(self, trainer: "Trainer", step: int) -> None:
        session = trainer.session
        if step not in self.scores:
            self._evaluate(session, step)
        session.rollouts.failures.summary()
        if trainer.learner.average:
            self._publish(session, trainer.learner.average, "final-ema")
        self._publish(session, trainer.learner.weights, "final")

    def _publish(self, session: Session, weights: Mapping[str, Tensor], name: str) -> None:
        draft = self.writer.path / f".{name}.partial"
        self.world.on_leader(lambda: shutil.rmtree(draft, ignore_errors=True))
        try:
            save_model(session.policy, weights, session.inputs.encoder.template, session.inputs.folder.base, draft)
            self.world.on_leader(lambda: replace_folder(draft, self.writer.path / name))
        except OSError as error:
            raise RunError(f"Could not write {name}/ ({first_line(error)}). The same command tries again.") from None

    def _evaluate(self, session: Session, step: int) -> None:
        scores = []
        for data in session.inputs.held_out:
            metrics, sampled = session.evaluate(data)
            self.writer.samples(step, sampled, data.name)
            self.writer.append("eval.jsonl", {"step": step, "data": data.name, **metrics})
            scores.append(metrics["score"])
            log.info(f"step {step}  {data.name} ({metrics['prompts']} held-out rows)  {_score_text(metrics)}")
        self._note_score(step, scores)

    def _note_score(self, step: int, scores: Sequence[float | None]) -> None:
        known = [score for score in scores if score is not None and score == score]
        if scores:
            self.scores[step] = fmean(known) if known else -1e30


def _score_text(metrics: Mapping[str, Any]) -> str:
    if metrics["score"] is not None:
        return f"score {metrics['score']:.3f}"
    if metrics.get("loss") is not None:
        return f"loss {metrics['loss']:.3f}, and no score, as the algorithm reports no accuracy"
    return "score none, as nothing was graded"


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def identity_of(prepared: Prepared) -> dict[str, Any]:
    config, inputs = prepared.config, prepared.inputs
    return {
        "algorithm": config.algorithm,
        "algorithm_class": (config.algorithm_class or "").rpartition(":")[2],
        "model": inputs.folder.fingerprint(),
        "data": describe_data(inputs.train),
        "pretrain.data": describe_data(inputs.pretrain),
        "rewards": ", ".join(reward_names(config.rewards)),
        "seed": config.seed,
        "rollout.lag": config.rollout.lag,
        "batch.shuffle": config.batch.shuffle,
        "advantage.baseline": config.advantage.baseline,
        "loss.preference": config.loss.preference,
        "images.train_tower": config.images.train_tower,
        "optim.name": config.optim.name,
        "optim.ema": "on" if config.optim.ema else "off",
        **{f"lora.{name}": value for name, value in config.lora.model_dump().items()},
    }
