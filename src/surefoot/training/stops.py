"""Every stop that can be seen coming saves the last good state first."""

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
    """It can be saved for as long as no tensor has changed."""

    step: int
    state: dict[str, Any]
    spoiled_from: int | None
    version: object


@dataclass
class StopGuard:
    """All workers call each method together."""

    recorder: RunRecorder
    stop_requested: Callable[[], bool]
    tensors: Callable[[], Mapping[str, Tensor]]
    version: Callable[[], object]
    """Of the tensors."""
    good: GoodState | None = None
    is_reward_broken: bool = False
    """Then the steps since the last checkpoint are to be taken again after the repair, and none of them is saved."""
    was_requested: bool | None = None
    """When it was last asked. Until then a signal stops the run at once."""

    def mark(self, step: int, state: dict[str, Any], spoiled_from: int | None) -> None:
        self.good = GoodState(step, copy.deepcopy(state), spoiled_from, self.version())

    def defer_signals(self) -> None:
        """From here on there is a step to lose, so a signal waits until it is saved."""
        if self.was_requested is None:
            self.is_stop_requested()

    def is_stop_requested(self) -> bool:
        self.was_requested = self.recorder.world.any(self.stop_requested())
        return self.was_requested

    def check_undisturbed(self) -> None:
        """After sampling. A signal that came meanwhile may have hit graders and tools too, so nothing of it is kept."""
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
        """A run should not resume from weights on which its last step overflowed."""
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
