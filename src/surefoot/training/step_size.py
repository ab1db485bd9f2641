"""Steers `optim.lr=auto` by how far an update moves the policy, and tells when a fixed rate is too low.

A small update's KL grows with the square of its rate. docs/algorithms.md gives the rule and its reasons.
"""

import math
from collections.abc import Mapping, Sequence

from surefoot.algorithms import Term
from surefoot.config import Config
from surefoot.groups import Group
from surefoot.learner.flop import tokens_of
from surefoot.learner.learner import Learner
from surefoot.learner.optimizer import lr_scale_at
from surefoot.training.step_kl import TRUSTED_TOKENS, StepKl

FIRST_GUESS = 1e-5
"""The rate that `auto` tries first, and that a critic has until then."""
MEASURED_SHARE = 0.06
"""The share of a step's tokens on which its KL is measured."""
SEARCH_SHARE = 0.25
"""That share in the step that finds the first rate."""
MEASURABLE_KL = {"fp32": 0.0, "bf16": 0.005}
"""The least KL that rounding does not drown. A smaller update is stretched to it while it is measured."""
STRETCH_EVERY = 4
"""The steps between two measurements that need a long stretch, which costs two more passes over the weights."""
TOLERANCE = 2.0
"""The factor by which the first update's KL may miss its aim."""
HARMFUL_KL = 0.25
"""A later update is rescaled only above this KL, since measurements vary tenfold from step to step."""
LARGEST_RESCALE = 10.0
TRIES = 6
FIRST_WEIGHT = 3
"""The rate is a mean of all measurements on a log scale, in which the first counts this many times."""
LEAST_GAIN = 0.05
"""The least weight of the newest measurement."""
EARLY_UPDATES = 10
"""The most updates that may pass the default target, while Adam's momentum fills."""
USUAL_LENGTH = 16
"""Shorter replies may pass the default target in proportion, as each of their tokens decides more."""
MOST_FOR_LENGTH = 4
LARGEST_AIM = 0.2
CEILING_GROWTH = 1.02
"""The factor by which the ceiling on the rate rises in a step."""
LORA_SHARE = 0.1
"""The most that an update moves LoRA's first matrix, as a share of its initial size, under the default target."""
TOO_LOW = 8
"""A fixed rate is too low if `auto` would take this many times as much."""
_STATE = ("unit_rate", "measurements", "most_signal", "ceiling")


class StepSize:
    """Sets the optimizers' rates for each step. All workers call each method together."""

    def __init__(self, config: Config, steps: int, learner: Learner) -> None:
        self.config = config
        self.steps = steps
        self.learner = learner
        self.policy = learner.optimizers["policy"]
        self.is_auto = config.optim.lr == "auto"
        self.updates = min(config.batch.updates, config.batch.prompts) * config.batch.epochs
        # Momentum makes a step's updates point the same way, so their distances add up.
        self.target = config.optim.target_for(steps) / self.updates**2
        self.unit_rate = 0.0
        """The rate at which an update after the early ones would have a KL of 1, or 0 until that is measured."""
        self.measurements = 0.0
        """The measurements that have steered the rate, each counted by how far it was trusted."""
        self.most_signal = 0.0
        """The largest share of a full step's completions that have had an advantage."""
        self.ceiling = 0.0
        """The highest rate since an update has broken the policy's habits, or 0 if none has."""
        self.highest = math.inf
        """The highest rate for LoRA. Its first update moves one matrix alone, so its KL understates the next ones'."""
        if config.lora.rank and not config.optim.target_kl:
            width = learner.models["policy"].backbone.text_config.hidden_size
            self.highest = LORA_SHARE / math.sqrt(3 * width)  # That matrix begins uniform within 1 / sqrt(width).
        self.scale = 1.0
        """The factor on the rate in the current step."""
        self.has_signal = True
        """Whether the current step has an advantage. If not, its update is too small to tell anything of the rate."""

    @property
    def rate(self) -> float:
        return self.policy.lr * self.scale

    def begin(self, step: int, with_signal: float) -> None:
        """Sets the learning rates of a step in which this many completions have an advantage."""
        self.scale = lr_scale_at(self.config.optim, step, self.steps)
        self.has_signal = with_signal > 0
        if not self.is_auto:
            return
        signal = min(1.0, with_signal / (self.config.batch.prompts * self.config.rollout.samples))
        self.most_signal = max(self.most_signal, signal)
        # Clipping and Adam would make a few groups' gradient a full step, which can harm all the other prompts.
        calm = signal / self.most_signal if signal else 1.0
        self.scale *= calm
        if not self.unit_rate:
            return
        self.ceiling = min(self.ceiling * CEILING_GROWTH, 1.0)
        self.policy.lr = min(self.unit_rate * math.sqrt(self.target), self.ceiling or math.inf, self.highest / calm)
        if "critic" in self.learner.optimizers and not self.config.critic.lr:
            self.learner.optimizers["critic"].lr = self.policy.lr

    def state_dict(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in _STATE}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        for name in _STATE:
            setattr(self, name, state.get(name, 0.0))

    def meter(self, term: Term, groups: Sequence[Group], step: int) -> StepKl | None:
        """Returns the meter for a step whose first update trains `term`, or None if the step is not measured."""
        if not (self.config.online and term.weight and term.groups and term.role != "critic" and self.rate):
            return None
        share = MEASURED_SHARE
        if self.is_auto and not self.unit_rate:
            share = SEARCH_SHARE
        elif self.is_auto and self._stretch() > 2 and step % STRETCH_EVERY:
            return None
        return StepKl(self.learner, term, step, share * tokens_of(groups))

    def prepare_search(self) -> None:
        """Makes the next update show in full in bf16, if the first rate is to be found from it."""
        if self.is_auto and self.has_signal and not self.unit_rate and self.config.precision == "bf16":
            self.policy.dither()

    def _stretch(self) -> float:
        """Returns the factor on this step's rate that brings an update which meets its target to a measurable KL."""
        return max(1.0, math.sqrt(MEASURABLE_KL[self.config.precision] / self.target) / self.scale)

    def _excess(self, meter: StepKl) -> float:
        """Returns how many times the target the last update may move the policy.

        At one rate, the KL of Adam's t-th update falls as 1 / t while its momentum fills. To hold the KL level instead
        would start a run at a third of its rate.
        """
        optim = self.config.optim
        if optim.target_kl:
            return 1.0
        momentum_span = 1.0
        if optim.name == "adamw":
            momentum_span = min(EARLY_UPDATES, 1 / (1 - optim.betas[0]))
        for_length = min(max(USUAL_LENGTH / meter.mean_length, 1.0), MOST_FOR_LENGTH)
        return min(for_length * max(1.0, momentum_span / self.policy.updates), LARGEST_AIM / self.target)

    def steer(self, meter: StepKl) -> float:
        """Measures the update that has just been made, rescales it if it is far off, and returns its KL."""
        stretch = self._stretch()
        aim = self.target * (self.scale * stretch) ** 2
        excess = self._excess(meter)
        rate = self.rate * stretch
        if not self.unit_rate:
            # The search aims at the target itself, since a larger KL no longer grows with the square of the rate.
            rate, kl = self._rescale_within(meter, rate, aim, aim / TOLERANCE, aim * TOLERANCE)
            self.unit_rate = rate / math.sqrt(_coarse(kl, aim))
            if excess > 1:
                rate = self.unit_rate * math.sqrt(aim * excess)
                rate, kl = self._rescale_within(meter, rate, aim * excess, 0.0, _harmful_kl(aim * excess))
                self.unit_rate = rate / math.sqrt(aim)
            if rate > self.highest * self.scale * stretch:
                rate = self.highest * self.scale * stretch
                self.policy.rescale(rate)
                kl = meter.measure()
        else:
            aim *= excess
            trust = min(1.0, meter.tokens / TRUSTED_TOKENS) ** 2
            rate, kl = self._rescale_within(meter, rate, aim, 0.0, _harmful_kl(aim) if trust == 1 else math.inf)
            self._move_towards(rate / math.sqrt(_coarse(kl, aim) / excess), trust)
        if meter.has_broken_habits:
            rate, kl = self._back_off(meter, rate)
            self.ceiling = rate / stretch / self.scale
        self.policy.rescale(rate / stretch)
        self.policy.lr = rate / stretch / self.scale
        return kl / stretch**2

    def _rescale_within(self, meter: StepKl, rate: float, aim: float, low: float, high: float) -> tuple[float, float]:
        """Rescales the last update from this rate towards `aim` until its KL is in bounds. Returns its rate and KL."""
        for tries_left in reversed(range(TRIES)):
            self.policy.rescale(rate)
            kl = meter.measure()
            coarse_kl = _coarse(kl, aim)
            if low <= coarse_kl <= high or not tries_left:
                break
            rate *= math.sqrt(aim / coarse_kl)
        return rate, kl

    def _back_off(self, meter: StepKl, rate: float) -> tuple[float, float]:
        """Halves the last update until it breaks no habit, and then once more. Returns its rate and KL."""
        for _ in range(TRIES):
            was_harmless = not meter.has_broken_habits
            rate /= 2
            self.policy.rescale(rate)
            kl = meter.measure()
            if was_harmless:
                break
        return rate, kl

    def _move_towards(self, unit_rate: float, trust: float) -> None:
        self.measurements += trust
        gain = trust * max(LEAST_GAIN, 1 / (FIRST_WEIGHT + self.measurements))
        if self.config.optim.target_kl and self.policy.updates <= EARLY_UPDATES:
            gain = trust / 2  # To hold a given KL level, the rate must rise as momentum fills.
        self.unit_rate *= min(max(unit_rate / self.unit_rate, 1 / 2), 2) ** gain

    def too_small_kl(self, meter: StepKl) -> float | None:
        """Returns the KL of a step at the full fixed rate if that is far below the target, just after an update."""
        stretch = 1.0
        kl = meter.measure()
        if kl < MEASURABLE_KL[self.config.precision]:
            stretch = TOO_LOW * self._stretch()
            self.policy.rescale(self.rate * stretch)
            kl = meter.measure()
            self.policy.rescale(self.rate)
        kl /= (stretch * self.scale) ** 2
        if kl * TOO_LOW**2 < self.target:
            return kl * self.updates**2
        return None


def _harmful_kl(aim: float) -> float:
    return max(aim * TOLERANCE, HARMFUL_KL)


def _coarse(kl: float, aim: float) -> float:
    """Returns a measured KL within bounds and on a coarse scale, so that rounding errors do not reach the rate."""
    if not kl < aim * LARGEST_RESCALE**2:
        return aim * LARGEST_RESCALE**2
    return aim * 2 ** (round(2 * math.log2(max(kl / aim, LARGEST_RESCALE**-2))) / 2)
