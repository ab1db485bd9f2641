"""What each item of `rewards` refers to, and what it is called in metrics."""

from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from surefoot.config.specs import RewardSpec
from surefoot.errors import InputError
from surefoot.plugins import FROM_PYTHON, split_reference
from surefoot.rewards.base import Reward
from surefoot.rewards.builtin import Code, Cosine, Exact, Format, Math, Repetition
from surefoot.rewards.functions import UserFunction
from surefoot.rewards.judge import Judge
from surefoot.rewards.loading import pickle_function
from surefoot.rewards.reasoning_gym import ReasoningGym

BUILT_IN: dict[str, Any] = {
    "math": Math,
    "code": Code,
    "exact": Exact,
    "format": Format,
    "cosine": Cosine,
    "repetition": Repetition,
    "judge": Judge,
    "reasoning_gym": ReasoningGym,
}
"""The class of each built-in reward. It is a `Reward`, and a `Section` whose fields are its options."""
OTHER_TOOLS_NAMES = {"accuracy": "math"}


def is_function(spec: RewardSpec) -> bool:
    """Returns whether a reward is a function, as opposed to a reward model. Refuses an unknown name."""
    is_own = spec.name not in BUILT_IN and (spec.function or split_reference(spec.name)[1])
    if spec.per_group and not is_own and spec.name != "judge":
        raise InputError(f"rewards: per_group is for a function of your own or for judge, and not for {spec.name}.")
    if spec.function is not None or spec.name in BUILT_IN:
        return True
    if spec.name.startswith(FROM_PYTHON):
        raise InputError(f"rewards: {spec.name} was passed from Python. Pass it again, or name it as file.py:name.")
    if Path(spec.name).expanduser().is_dir():
        return False
    location, name = split_reference(spec.name)
    if location.endswith(".py") or (name and all(part.isidentifier() for part in location.split("."))):
        return True
    if "/" in spec.name and not name:
        return False
    nearest = get_close_matches(spec.name.lower(), [*BUILT_IN, *OTHER_TOOLS_NAMES], n=1)
    hint = ""
    if nearest:
        hint = f" Did you mean {OTHER_TOOLS_NAMES.get(nearest[0], nearest[0])}?"
    raise InputError(
        f"rewards: there is no reward {spec.name!r}.{hint} "
        f"Give one of {', '.join(BUILT_IN)}; file.py:name; or a reward model's folder or Hub name."
    )


def rewards_by_name(specs: Sequence[RewardSpec]) -> dict[str, RewardSpec]:
    """Returns the rewards by the names that metrics use. A name that repeats gets a number."""
    named: dict[str, RewardSpec] = {}
    for spec in specs:
        location, function = split_reference(spec.name)
        stem = function or Path(location).name.removesuffix(".py") or "reward"
        name = stem
        occurrence = 1
        while name in named:
            occurrence += 1
            name = f"{stem}_{occurrence}"
        named[name] = spec
    return named


def make_reward(spec: RewardSpec) -> Reward:
    """Builds the reward for a spec. The user's code is imported only later, in a reward process."""
    if spec.function is not None:
        return UserFunction(pickle_function(spec.function, spec.name), spec.options, spec.per_group)
    if spec.name not in BUILT_IN:
        return UserFunction(spec.name, spec.options, spec.per_group)
    reward_class = BUILT_IN[spec.name]
    try:
        return reward_class(**spec.options)
    except ValidationError as error:
        # The value is not quoted: it may be a key that was put in the wrong place.
        problems = "; ".join(f"{problem['loc'][0]}: {problem['msg']}" for problem in error.errors())
        raise InputError(
            f"rewards: {spec.name} has a wrong option ({problems}). "
            f"Its options are: {', '.join(reward_class.model_fields) or 'none'}."
        ) from None
