"""The training methods: how each turns groups into advantages and loss terms."""

from surefoot.algorithms.base import Algorithm, Term
from surefoot.algorithms.distill import DistillReplies, DistillSamples
from surefoot.algorithms.kto import Kto
from surefoot.algorithms.policy_gradient import PolicyGradient
from surefoot.algorithms.preference import BradleyTerry, Dpo, Orpo
from surefoot.algorithms.sft import Sft
from surefoot.config import Config
from surefoot.errors import InputError
from surefoot.plugins import load_function

__all__ = ["Algorithm", "Sft", "Term", "choose_algorithm"]

_CLASSES: dict[str, type[Algorithm]] = {"sft": Sft, "reward": BradleyTerry, "dpo": Dpo, "kto": Kto}


def choose_algorithm(config: Config) -> Algorithm:
    if config.algorithm_class:
        own = load_function(config.algorithm_class, "algorithm_class")
        if not (isinstance(own, type) and issubclass(own, Algorithm)):
            raise InputError(f"algorithm_class={config.algorithm_class} is no subclass of Algorithm.")
        return own(config)
    if config.algorithm == "dpo" and config.loss.preference == "orpo":
        return Orpo(config)
    if config.algorithm in _CLASSES:
        return _CLASSES[config.algorithm](config)
    if not config.online:
        return DistillReplies(config)
    advantage = None
    if config.advantage.function:
        advantage = load_function(config.advantage.function, "advantage.function")
    loss = None
    if config.loss.function:
        loss = load_function(config.loss.function, "loss.function")
    if config.teacher:
        return DistillSamples(config, advantage, loss)
    return PolicyGradient(config, advantage, loss)
