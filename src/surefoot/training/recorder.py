"""What a run leaves in its folder, and picks up again: metrics, evaluations, checkpoints and the final model."""

import json
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from surefoot.config import Config
from surefoot.config.parse import shown_settings
from surefoot.errors import RunError, first_line, log
from surefoot.groups import Group
from surefoot.parallel.shard import local_tensor
from surefoot.parallel.world import World
from surefoot.redaction import hide_in_message
from surefoot.reporting.publishing import Publisher
from surefoot.reporting.rollouts import evidence
from surefoot.reporting.summary import closing_lines, evaluation_line, gains_in_score
from surefoot.runs.changes import LENGTH, Change, first_step_of_objective
from surefoot.runs.checkpoints import Checkpoint, CheckpointManager
from surefoot.runs.folder import (
    BATCH,
    FINAL_STEP,
    Run,
    as_line,
    copy_evaluated_rows,
    replace_folder,
    samples_file,
    scores_file,
    write_atomically,
)
from surefoot.runs.ranking import Ranking, mean_by_step
from surefoot.runs.row_scores import Difference, write_row_scores
from surefoot.runs.writer import RunWriter
from surefoot.training.evaluation import Evaluation


@dataclass
class RunRecorder:
    """Writes a run's metrics, evaluations and checkpoints. All workers call each method together."""

    config: Config
    world: World
    writer: RunWriter
    publisher: Publisher
    checkpoints: CheckpointManager
    identity: dict[str, Any]
    """What may never change within the run."""
    fixed_state: dict[str, Any]
    """What each checkpoint holds besides the loop's state."""
    saved: Checkpoint | None
    """The checkpoint to resume from."""
    changes: Sequence[Change]
    """The changes to the run since the checkpoint that it resumes from."""
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    recorded_changes: list[dict[str, Any]] = field(default_factory=list)
    saved_step: int = 0
    """The step of the newest checkpoint."""
    saved_at: float = field(default_factory=time.monotonic)

    def begin(self, step: int, steps: int) -> None:
        """Prepares the run's folder for training to start or resume after `step`."""
        run = Run(self.writer.path)
        if self.saved and step < steps:
            log.info(f"Resuming after step {step}.")
            self.world.on_main(self._note_final_step)
        elif self.saved:
            log.info(f"The run has done its {step} steps.")
        # A finished run keeps the settings that it had.
        if step < steps or not self.world.on_main(lambda: self._is_finished(step)):
            self._log_settings(step)
        self.world.on_main(lambda: self.writer.begin(step))
        if self.world.is_main:
            self.publisher.loggers.start(self.config.loggers, self.writer.path, shown_settings(self.config), step)
        self.publisher.keep_up()
        self.evaluations = self.world.on_main(lambda: run.evaluations)
        self.recorded_changes = self.world.on_main(lambda: run.changes)
        self.saved_step = step
        self.saved_at = time.monotonic()

    def _note_final_step(self) -> None:
        run = Run(self.writer.path)
        if run.final_step is not None:
            write_atomically(run.final / FINAL_STEP, [f"{run.final_step}\n"])
            log.info(f"final/ holds step {run.final_step} until the run has ended again.")

    def _is_finished(self, step: int) -> bool:
        """Returns whether the run's final model is up to date. It is not if an extension is called off or cut short."""
        run = Run(self.writer.path)
        if any(change["step"] > step for change in run.changes):
            return False
        return run.final.is_dir() and not any(change.name in LENGTH for change in self.changes)

    def _log_settings(self, step: int) -> None:
        records = [asdict(change) for change in self.changes]
        self.world.on_main(lambda: self.writer.describe(self.config, step, records))
        for change in self.changes:
            if change.name in LENGTH:
                log.info(change.message)
            else:
                log.warning(change.message)

    def comparable_metrics(self) -> list[dict[str, Any]]:
        """Returns the metrics since the objective last changed."""
        run = Run(self.writer.path)
        first_step = self.world.on_main(lambda: first_step_of_objective(run.changes))
        return [line for line in self.world.on_main(lambda: run.metrics) if line["step"] >= first_step]

    def log_step(self, metrics: Mapping[str, Any], sampled: Sequence[Group]) -> None:
        self.writer.samples(metrics["step"], sampled)
        self.writer.append("metrics.jsonl", metrics)
        self.publisher.step(metrics)

    def log_evaluations(self, step: int, evaluations: Mapping[str, Evaluation]) -> None:
        for name, (metrics, sampled, rows) in evaluations.items():
            record = {"step": step, "data": name, **metrics}
            self.writer.samples(step, sampled, name)
            self.world.on_main(partial(write_row_scores, scores_file(self.writer.path, step, name), rows))
            self._log_evaluation(record)
        self.publisher.keep_up()

    def quote_samples(self, step: int, shows_it: Callable[[dict[str, Any]], float]) -> list[str]:
        """Returns two of a step's samples as evidence, on the worker that reports."""
        file = samples_file(self.writer.path, step)
        return evidence(file, shows_it) if self.world.is_main and file.is_file() else []

    def held_out_gains(self) -> list[tuple[str, int, float, Difference]]:
        """Returns each data set's name, the step of its first comparable evaluation, its score and the gain since."""
        return self.world.on_main(lambda: list(gains_in_score(Run(self.writer.path))))

    def _log_evaluation(self, record: Mapping[str, Any]) -> None:
        self.writer.append("eval.jsonl", record)
        self.publisher.loggers.send(record, f"eval/{record['data']}/")
        self.evaluations.append(json.loads(as_line(record)))  # As a resumed run will read it.
        log.info(evaluation_line(record, self.config.eval.metric))

    def copy_first_evaluation(self, other: Path) -> None:
        """Takes over another run's evaluation before training, with its samples and the score of each row."""
        self.world.on_main(lambda: copy_evaluated_rows(other, self.writer.path, last_step=0))
        for record in self.world.on_main(lambda: Run(other).evaluations):
            if record["step"] == 0:
                self._log_evaluation(record)

    def log_summary(self, advice: Sequence[str]) -> None:
        if self.world.is_main:
            for line in closing_lines(Run(self.writer.path), advice):
                log.info(line)

    def log_diagnosis(self, step: int, message: str, positions: Mapping[str, int], batch: Sequence[Group]) -> RunError:
        """Writes why training failed, and the step's batch, to the run folder, and returns the error to end it with."""
        self.writer.diagnosis({"step": step, "message": hide_in_message(message), **positions}, batch)
        folder = self.writer.path
        return RunError(f"{message}\nThe batch is in {folder / BATCH}. To run it again: surefoot replay {folder}")

    def is_evaluation_due(self, step: int) -> bool:
        return _is_due(step, self.config.eval.every)

    def has_evaluated(self, step: int) -> bool:
        return any(evaluation["step"] == step for evaluation in self.evaluations)

    @property
    def ranking(self) -> Ranking:
        return Ranking.of(self.evaluations, self.recorded_changes, self.config.eval.metric)

    def is_out_of_patience(self) -> bool:
        patience = self.config.eval.patience
        return patience is not None and self.ranking.evaluations_without_gain >= patience

    def is_checkpoint_due(self, step: int, step_seconds: float) -> bool:
        """Returns whether to save: on schedule, at a new best, or if another step would pass `checkpoint.minutes`."""
        settings = self.config.checkpoint
        if _is_due(step, settings.every) or (self.has_evaluated(step) and self.ranking.best() == step):
            return True
        if not settings.minutes:
            return False
        return self.world.any(time.monotonic() - self.saved_at + step_seconds > 60 * settings.minutes)

    def save_checkpoint(
        self, step: int, state: dict[str, Any], tensors: Mapping[str, Tensor], spoiled_from: int | None = None
    ) -> None:
        """Saves a checkpoint, sparing the best one and the newest from before the weights may have been spoiled."""
        earlier = self.checkpoints.steps()
        if spoiled_from is None and self.world.any(not _are_finite(tensors)):
            spoiled_from = step
        spared = [self.ranking.best(among=[*earlier, step])]
        if spoiled_from is not None:
            spared.append(max((each for each in earlier if each < spoiled_from), default=min(earlier, default=None)))
        score = mean_by_step(self.evaluations, "score").get(step)
        checkpoint = Checkpoint(self.checkpoints.path_of(step), step, score, self.identity, state | self.fixed_state)
        self.checkpoints.save(checkpoint, tensors, spared)
        self.saved_step = step
        self.saved_at = time.monotonic()
        self.publisher.keep_up()

    def publish(self, name: str, write: Callable[[Path], None]) -> None:
        """Creates the folder `name` in the run atomically: it appears only once `write` has filled it."""
        staging = self.writer.path / f".{name}.partial"
        self.world.on_main(lambda: shutil.rmtree(staging, ignore_errors=True))
        try:
            write(staging)
            self.world.on_main(lambda: write_atomically(staging / FINAL_STEP, [f"{self.saved_step}\n"]))
            self.world.on_main(lambda: replace_folder(staging, self.writer.path / name))
        except OSError as error:
            self.world.on_main(lambda: shutil.rmtree(staging, ignore_errors=True))
            raise RunError(f"Could not write {name}/ ({first_line(error)}). The same command tries again.") from None


def _are_finite(tensors: Mapping[str, Tensor]) -> bool:
    return all(local_tensor(tensor).isfinite().all() for name, tensor in tensors.items() if "/weight/" in name)


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
