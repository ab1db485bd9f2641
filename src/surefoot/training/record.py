"""What a run leaves behind, and picks up again: metrics, evaluations, checkpoints and the final model."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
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
from surefoot.training.checkpoints import Checkpoints, Saved, check_same_run
from surefoot.training.inputs import describe_data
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
        if self.saved:
            check_same_run(self.saved, self.identity)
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
        self.world.on_leader(lambda: self.writer.begin(self.config, step))
        if self.world.leads:
            self.writer.loggers.start(self.config.loggers, self.writer.path, self.config.model_dump(mode="json"), step)
        lines = self.world.on_leader(lambda: Run(self.writer.path).evaluations)
        for evaluated in {line["step"] for line in lines}:
            self._note_score(evaluated, [line["score"] for line in lines if line["step"] == evaluated])
        if not step:
            self._evaluate(trainer.session, 0)
        return step

    def step(
        self, trainer: "Trainer", metrics: Mapping[str, Any], sampled: Sequence[Group], last: bool, stopping: bool
    ) -> None:
        step = metrics["step"]
        self.writer.samples(step, sampled)
        self.writer.append("metrics.jsonl", metrics)
        if last or _is_due(step, self.config.eval.every):
            trainer.source.settle()
            self._evaluate(trainer.session, step)
        is_best = step in self.scores and all(
            self.scores[step] > old for at, old in self.scores.items() if 0 < at < step
        )
        if last or stopping or is_best or _is_due(step, self.config.checkpoint.every):
            saved = Saved(self.checkpoints.path_of(step), step, self.scores.get(step), self.identity, trainer.state())
            self.checkpoints.save(saved, trainer.tensors())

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
            shown = "none, as nothing was graded" if metrics["score"] is None else f"{metrics['score']:.3f}"
            log.info(f"step {step}  {data.name} ({metrics['prompts']} held-out rows)  score {shown}")
        self._note_score(step, scores)

    def _note_score(self, step: int, scores: Sequence[float | None]) -> None:
        known = [score for score in scores if score is not None and score == score]
        if scores:
            self.scores[step] = fmean(known) if known else -1e30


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
