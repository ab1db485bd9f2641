"""Saves the last good state before every stop that can be foreseen."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor

from surefoot.errors import CallbackError, Diagnosis, InputError, Overflow, RunError, Stopped, log
from surefoot.groups import Group, trajectories_of
from surefoot.rewards.failure_log import has_broken_reward
from surefoot.training.recorder import RunRecorder


@dataclass(frozen=True)
class GoodState:
    """The loop's state after a good step. It can be saved for as long as no tensor has changed."""

    step: int
    state: dict[str, Any]
    spoiled_from: int | None
    version: object


@dataclass
class StopGuard:
    """Saves the last good state before a run stops. All workers call each method together."""

    recorder: RunRecorder
    stop_requested: Callable[[], bool]
    tensors: Callable[[], Mapping[str, Tensor]]
    version: Callable[[], object]
    """Returns a value that changes whenever the tensors do."""
    good: GoodState | None = None
    is_reward_broken: bool = False
    """Whether a reward failed on every sample. Nothing is saved meanwhile, so those steps rerun after the repair."""
    was_requested: bool | None = None
    """Whether a stop was requested at the last check. Before the first check, a signal stops the run at once."""

    def mark(self, step: int, state: dict[str, Any], spoiled_from: int | None) -> None:
        self.good = GoodState(step, copy.deepcopy(state), spoiled_from, self.version())

    def defer_signals(self) -> None:
        """Makes stop signals wait for a checkpoint to be saved from now on, since there is a training step to lose."""
        if self.was_requested is None:
            self.is_stop_requested()

    def is_stop_requested(self) -> bool:
        self.was_requested = self.recorder.world.any(self.stop_requested())
        return self.was_requested

    def check_undisturbed(self) -> None:
        """Stops the run and drops the step's samples if a signal came during sampling, as it may have hit graders."""
        if self.was_requested is False and self.is_stop_requested():
            self.stop()

    def check_samples(self, sampled: Sequence[Group]) -> None:
        self.check_undisturbed()
        is_broken = has_broken_reward([trajectory.scores for trajectory in trajectories_of(sampled)])
        if is_broken:
            self.save()
        self.is_reward_broken = is_broken

    def save(self) -> None:
        good = self.good
        if good is None or good.version != self.version() or self.is_reward_broken:
            return
        if good.step > self.recorder.saved_step:
            self.recorder.save_checkpoint(good.step, good.state, self.tensors(), good.spoiled_from)

    def save_if_finite(self) -> None:
        """Checkpoints the last completed training step unless it had NaNs or infinities, which no run should resume."""
        if self.good and not self.good.state["watch"]["nonfinite"]:
            self.save()

    def stop(self) -> NoReturn:
        self.save()
        step = self.recorder.saved_step
        if not step:
            raise Stopped("Stopped on request, with no step to save. The same command starts again.")
        raise Stopped(f"Stopped on request after step {step}, which is saved. The same command resumes.")

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        try:
            yield
        except (Stopped, Overflow):
            raise
        except (InputError, RunError) as error:
            # Saving takes every worker, and only these errors are sure to have reached them all.
            if self.recorder.world.size == 1 or isinstance(error, Diagnosis | CallbackError):
                self._rescue()
            raise

    def _rescue(self) -> None:
        try:
            self.save_if_finite()
        except RunError as error:  # The first error is the one to end with.
            log.warning(str(error))
        if self.recorder.saved_step:
            log.info(f"Step {self.recorder.saved_step} is saved. The same command goes on from there.")
