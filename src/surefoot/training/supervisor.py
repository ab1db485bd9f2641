"""Takes a run's steps in turn, and does what lies between them: resuming, recording, evaluating, saving, stopping."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from surefoot.errors import CallbackError, Diagnosis, RunError, log
from surefoot.processes.calls import describe_error
from surefoot.reporting.console import Progress
from surefoot.training.hacking import Sign
from surefoot.training.loop import TrainingLoop
from surefoot.training.recorder import RunRecorder
from surefoot.training.stops import StopGuard

Callback = Callable[[dict[str, Any]], Any]


@dataclass
class Supervisor:
    loop: TrainingLoop
    recorder: RunRecorder
    guard: StopGuard
    callbacks: Sequence[Callback]
    pause_at: int
    """The step after which to evaluate, save and return, although the run may not be finished."""
    evaluated_like: Path | None = None
    """Another run whose evaluation before training is also this run's."""

    def run(self) -> bool:
        """Trains up to the pause or the run's end, and returns whether it has ended."""
        loop = self.loop
        step = self._resume()
        with Progress(step, loop.steps, self.recorder.world.is_main) as progress, closing(loop.source):
            while step < min(loop.last_step, self.pause_at):
                step += 1
                self._take_step(step, progress)
        if step < loop.last_step:
            return False
        loop.health.conclude()
        if not self.recorder.has_evaluated(step):
            self.recorder.log_evaluations(step, loop.evaluator.run())
        return True

    def _resume(self) -> int:
        """Loads the run's checkpoint if it has one, and returns the last step that is done."""
        loop = self.loop
        saved = self.recorder.saved
        step = 0
        if saved:
            step = saved.step
            loop.load(self.recorder.checkpoints, saved)
        self.recorder.begin(step, loop.last_step)
        loop.health.recall(self.recorder.comparable_metrics())
        if step == 0 and self.evaluated_like:
            self.recorder.copy_first_evaluation(self.evaluated_like)
        if step == 0 or loop.owes_evaluation:
            self._evaluate(step)
        return step

    def _take_step(self, step: int, progress: Progress) -> None:
        guard = self.guard
        positions = self.loop.positions()
        try:
            with guard.saving_on_error():
                metrics, sampled = self.loop.step(step, guard)
        except Diagnosis as error:
            raise self._keep_evidence(step, positions, str(error)) from None
        guard.defer_signals()
        progress.show(metrics)
        self.recorder.log_step(metrics, sampled)
        self._warn_of(self.loop.health.hacking.observe(metrics), step)
        with guard.saving_on_error():
            must_stop = self._call_back_and_evaluate(metrics)
        is_last = step == self.loop.last_step
        diagnosis = self.loop.health.diagnosis(metrics, is_last)
        if is_last and not diagnosis:
            guard.is_reward_broken = False  # No later step will give it up.
            guard.save()
        elif diagnosis or step == self.pause_at or self.recorder.is_checkpoint_due(step, metrics["seconds"]):
            guard.save_if_finite()
        if diagnosis:
            raise self._keep_evidence(step, positions, diagnosis)
        if must_stop:
            guard.stop()

    def _call_back_and_evaluate(self, metrics: Mapping[str, Any]) -> bool:
        """Runs the callbacks and any evaluation that is due. Returns whether the run is to stop before its end."""
        loop = self.loop
        step = metrics["step"]
        loop.owes_evaluation = step in (loop.steps, self.pause_at) or self.recorder.is_evaluation_due(step)
        self._mark_as_good(step)
        if self.callbacks and not self.recorder.world.on_main(partial(_goes_on, self.callbacks, metrics)):
            loop.ended_at = step
            loop.owes_evaluation = True
            self._mark_as_good(step)
        must_stop = self.guard.is_stop_requested() and step != loop.last_step
        if loop.owes_evaluation and not must_stop:
            self._evaluate(step)
        return must_stop

    def _evaluate(self, step: int) -> None:
        loop = self.loop
        if not self.recorder.has_evaluated(step):
            loop.source.wait_until_idle()
            evaluations = loop.evaluator.run()
            if loop.config.online and evaluations:
                self.guard.check_undisturbed()
            self.recorder.log_evaluations(step, evaluations)
            if loop.config.online and evaluations:
                for gain in self.recorder.held_out_gains():
                    self._warn_of(loop.health.hacking.held_out_signs(*gain), step)
        loop.owes_evaluation = False
        if step < loop.steps and self.recorder.is_out_of_patience():
            settings = loop.config.eval
            log.info(f"The run ends here: {settings.patience} evaluations have brought no better {settings.metric}.")
            loop.ended_at = step
        self._mark_as_good(step)

    def _warn_of(self, signs: Sequence[Sign], step: int) -> None:
        for sign in signs:
            if sign.name not in self.loop.health.state["warned"]:
                samples = self.recorder.quote_samples(step, sign.shows_it)
                cause = f"The model may be gaming its reward. {sign.cause}"
                self.loop.health.warn_once(sign.name, step, cause, sign.advice, samples)

    def _mark_as_good(self, step: int) -> None:
        self.guard.mark(step, self.loop.state_dict(), self.loop.health.spoiled_from(step))

    def _keep_evidence(self, step: int, positions: dict[str, int], diagnosis: str) -> RunError:
        """Writes why training failed to the run folder, with the step's batch and the data position before it."""
        loop = self.loop
        batch = []
        if loop.current_data:
            batch = loop.current_data.sampled or loop.current_data.groups
        if not batch:
            loop.source.stream.position = positions["position"]
            batch = list(loop.source.stream.next_batch().values())
        return self.recorder.log_diagnosis(step, diagnosis, positions, batch)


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
