"""What a run leaves in its folder, and picks up again: metrics, evaluations, checkpoints and the final model."""

import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from surefoot.config import Config
from surefoot.errors import RunError, first_line, log
from surefoot.groups import Group
from surefoot.parallel.world import World
from surefoot.reporting.folder import BATCH, Run, replace_folder
from surefoot.reporting.writer import RunWriter
from surefoot.training.changes import LENGTH, Change, first_comparable_step, first_step_of_objective
from surefoot.training.checkpoints import Checkpoint, CheckpointManager
from surefoot.training.evaluation import Evaluation


@dataclass
class RunRecorder:
    """All workers call each method together."""

    config: Config
    world: World
    writer: RunWriter
    checkpoints: CheckpointManager
    identity: dict[str, Any]
    """What may never change within the run."""
    fixed_state: dict[str, Any]
    """What each checkpoint holds besides the loop's state."""
    saved: Checkpoint | None
    """The checkpoint to resume from."""
    changes: Sequence[Change]
    """Since that checkpoint."""
    scores: dict[int, float] = field(default_factory=dict)
    """Of the evaluations, by step."""

    def begin(self, step: int, steps: int) -> None:
        """Gets the folder ready for the steps after `step`."""
        if self.saved and step < steps:
            log.info(f"Resuming after step {step}.")
        elif self.saved:
            log.info(f"The run has done its {step} steps.")
        # A finished run keeps the settings that it had.
        if step < steps or not self.world.on_main(lambda: self._is_finished(step)):
            self._log_settings(step)
        self.world.on_main(lambda: self.writer.begin(step))
        if self.world.is_main:
            self.writer.loggers.start(self.config.loggers, self.writer.path, self.config.model_dump(mode="json"), step)
        run = Run(self.writer.path)
        self.checkpoints.comparable_from = self.world.on_main(lambda: first_comparable_step(run.changes))
        scores_by_step: dict[int, list[float | None]] = {}
        for line in self.world.on_main(lambda: run.evaluations):
            scores_by_step.setdefault(line["step"], []).append(line["score"])
        self.scores = {evaluated: _mean_score(scores) for evaluated, scores in scores_by_step.items()}

    def _is_finished(self, step: int) -> bool:
        """Not so if a longer run was begun from it, and is now called off or cut short."""
        run = Run(self.writer.path)
        if any(change["step"] > step for change in run.changes):
            return False
        return run.final.is_dir() and not any(change.name in LENGTH for change in self.changes)

    def _log_settings(self, step: int) -> None:
        records = [change.as_record() for change in self.changes]
        self.world.on_main(lambda: self.writer.describe(self.config, step, records))
        for change in self.changes:
            if change.name in LENGTH:
                log.info(change.message)
            else:
                log.warning(change.message)

    def comparable_metrics(self) -> list[dict[str, Any]]:
        """Those of the earlier steps that had today's objective."""
        run = Run(self.writer.path)
        first_step = self.world.on_main(lambda: first_step_of_objective(run.changes))
        return [line for line in self.world.on_main(lambda: run.metrics) if line["step"] >= first_step]

    def log_step(self, metrics: Mapping[str, Any], sampled: Sequence[Group]) -> None:
        self.writer.samples(metrics["step"], sampled)
        self.writer.append("metrics.jsonl", metrics)

    def log_evaluations(self, step: int, evaluations: Mapping[str, Evaluation]) -> None:
        for name, (metrics, sampled) in evaluations.items():
            self.writer.samples(step, sampled, name)
            self.writer.append("eval.jsonl", {"step": step, "data": name, **metrics})
            log.info(f"step {step}  {name} ({metrics['prompts']} held-out rows)  {_score_text(metrics)}")
        if evaluations:
            self.scores[step] = _mean_score([evaluation.metrics["score"] for evaluation in evaluations.values()])

    def log_diagnosis(self, step: int, message: str, positions: Mapping[str, int], batch: Sequence[Group]) -> RunError:
        """Returns the error with which the run ends."""
        self.writer.diagnosis({"step": step, "message": message, **positions}, batch)
        folder = self.writer.path
        return RunError(f"{message}\nThe batch is in {folder / BATCH}. To run it again: surefoot replay {folder}")

    def is_evaluation_due(self, step: int) -> bool:
        return _is_due(step, self.config.eval.every)

    def is_checkpoint_due(self, step: int) -> bool:
        return self._is_best(step) or _is_due(step, self.config.checkpoint.every)

    def _is_best(self, step: int) -> bool:
        if step not in self.scores:
            return False
        first = max(1, self.checkpoints.comparable_from)
        return all(self.scores[step] > score for earlier, score in self.scores.items() if first <= earlier < step)

    def save_checkpoint(self, step: int, state: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
        path = self.checkpoints.path_of(step)
        checkpoint = Checkpoint(path, step, self.scores.get(step), self.identity, state | self.fixed_state)
        self.checkpoints.save(checkpoint, tensors)

    def publish(self, name: str, write: Callable[[Path], None]) -> None:
        """The folder `name` appears only once `write` has filled it."""
        staging = self.writer.path / f".{name}.partial"
        self.world.on_main(lambda: shutil.rmtree(staging, ignore_errors=True))
        try:
            write(staging)
            self.world.on_main(lambda: replace_folder(staging, self.writer.path / name))
        except OSError as error:
            raise RunError(f"Could not write {name}/ ({first_line(error)}). The same command tries again.") from None


def _mean_score(scores: Sequence[float | None]) -> float:
    """An evaluation with no score ranks below all others."""
    known = [score for score in scores if score is not None and not math.isnan(score)]
    return fmean(known or [-1e30])


def _score_text(metrics: Mapping[str, Any]) -> str:
    if metrics.get("teacher_kl") is not None:
        shown = [name for name in ("score", "pass@1", "teacher_kl") if metrics.get(name) is not None]
        return "  ".join(f"{name} {metrics[name]:.3f}" for name in shown)
    if metrics["score"] is not None:
        return f"score {metrics['score']:.3f}"
    if metrics.get("loss") is not None:
        return f"loss {metrics['loss']:.3f}, and no score, as the algorithm reports no accuracy"
    return "score none, as nothing was graded"


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
