"""Calls a user's function on one sample or on a group of them, and reads what it returns."""

import inspect
import math
import pickle
import reprlib
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from types import SimpleNamespace
from typing import Any

from surefoot.binding import ByName
from surefoot.errors import InputError
from surefoot.groups import Example, Score
from surefoot.processes.worker import resolved
from surefoot.replies import ParsedReply
from surefoot.rewards.base import Reward, Sample
from surefoot.rewards.conventions import Arguments, convention_of, native_arguments, takes_lists
from surefoot.rewards.loading import find_function, is_swift_reward


class UserFunction(Reward):
    def __init__(self, source: str | bytes, options: Mapping[str, Any], per_group: bool = False) -> None:
        """Wraps a user's reward, given as a reference such as `file.py:name` or as a pickled function."""
        self.source = source
        self.options = dict(options)
        self.per_group = per_group

    def load(self) -> None:
        if isinstance(self.source, bytes):
            function = pickle.loads(self.source)
        else:
            function = find_function(self.source)
        if isinstance(function, type):
            if is_swift_reward(function) and "args" in inspect.signature(function).parameters:
                function = function(args=SimpleNamespace(**self.options))
            else:
                function = function(**self.options)
            self.options = {}
        self.bound = ByName(function)
        self.convention = convention_of(function, self.bound.parameters)
        self.batched = takes_lists(self.convention)
        if self.per_group and not self.batched:
            raise InputError("with per_group it must take the list `completions`, and return a number for each.")
        if unknown := sorted(name for name in self.options if not self.bound.takes(name)):
            names = ", ".join(self.bound.parameters)
            raise InputError(f"there is no option {unknown[0]!r}. Its parameters are: {names}.")

    def check_columns(self, columns: Collection[str], has_gold: bool) -> None:
        placeholder_gold = "?" if has_gold else None
        example_with_all_columns = Example("?", gold=placeholder_gold, row=dict.fromkeys(columns, "?"))
        offered = self.convention(Sample(example_with_all_columns, "", max_tokens=1))
        if self.batched and self.columns_read(["trainer_state"]):
            raise InputError("it reads TRL's trainer_state, which does not exist here. Rewrite it without that.")
        missing = self._missing(offered)
        if missing:
            others = [name for name, value in offered.items() if value is not None and name not in columns]
            raise InputError(
                f"no row can fill its parameter {missing[0]!r}. The columns are: {', '.join(columns) or 'none'}. "
                f"It may also take: {', '.join(others)}. Rename the parameter, or give it a default or an option."
            )

    def columns_read(self, columns: Collection[str]) -> set[str]:
        """Returns the data columns that a user's reward function names as parameters, or looks up in `**kwargs`."""
        function = self.bound.function
        code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
        literals = []
        if code and self.bound.takes_kwargs:
            literals = [constant for constant in code.co_consts if isinstance(constant, str)]
        return set(columns) & {*self.bound.parameters, *literals}

    def grade(self, sample: Sample) -> Score:
        if self.convention is native_arguments and self._missing(self.convention(sample)):
            return Score(None)
        given = self._arguments(sample)
        if self.batched:
            given = {name: [value] for name, value in given.items()}
        return _to_score(self._call(given), self.batched)

    def grade_group(self, samples: Sequence[Sample]) -> list[Score]:
        each = [self._arguments(sample) for sample in samples]
        result = self._call({name: [given.get(name) for given in each] for name in each[0]})
        if len(samples) == 1:  # Then a bare number will do.
            return [_to_score(result, batched=True)]
        if isinstance(result, Mapping):  # OpenRLHF's form.
            result = [_item_of(result, index, len(samples)) for index in range(len(samples))]
        if hasattr(result, "tolist"):
            result = result.tolist()
        if not isinstance(result, list | tuple) or len(result) != len(samples):
            detail = f"The reward is not one number for each of {len(samples)}: it returned {reprlib.repr(result)}"
            return [Score(None, "error", detail)] * len(samples)
        return [_to_score(value, batched=False) for value in result]

    def _arguments(self, sample: Sample) -> Arguments:
        offered = self.convention(sample)
        # Other tools pass None for what a row lacks, and their functions expect it.
        given = dict.fromkeys(self._missing(offered))
        for name, value in offered.items():
            if name in self.bound.parameters:
                if value is not None:
                    given[name] = value
            elif self.bound.takes_kwargs and isinstance(name, str) and not isinstance(value, ParsedReply):
                given[name] = value
        return given

    def _call(self, given: Arguments) -> Any:
        return resolved(self.bound(given | self.options))

    def _missing(self, offered: Arguments) -> list[str]:
        """Returns a reward function's required parameters that neither the sample nor an option fills."""
        return [name for name in self.bound.required if name not in self.options and offered.get(name) is None]


def _item_of(value: Any, index: int, count: int) -> Any:
    """Takes one sample's part of a batched reward function's result: a dict whose lists have an item per sample."""
    if isinstance(value, Mapping):
        return {name: _item_of(item, index, count) for name, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple) and len(value) == count:
        return value[index]
    return value


def _to_score(result: Any, batched: bool) -> Score:
    score = _as_score(_unwrap(result, batched))
    value = _unwrap(score.value, batched)
    if score.status not in ("ok", "timeout", "error") or not (value is None or _is_finite(value)):
        return Score(None, "error", f"The reward is not one finite number: it returned {reprlib.repr(result)}")
    unwrapped = {str(name): _unwrap(extra, batched) for name, extra in score.extras.items()}
    extras = {name: float(extra) for name, extra in unwrapped.items() if _is_finite(extra)}
    if value is None or score.status == "error":
        return Score(None, score.status, str(score.detail), extras)
    return Score(float(value), score.status, str(score.detail), extras)


def _as_score(result: Any) -> Score:
    """Converts what a reward function returned, a number, a dict or a `Score`, to a `Score` that is not yet checked."""
    if isinstance(result, Mapping):
        for key in ("score", "rewards", "overall"):
            if key in result:
                extras = {**result, **(result.get("extra_logs") or {})}
                value = extras.pop(key)
                return Score(value, extras=extras)
    if isinstance(result, Score):
        return result
    return Score(result)


def _unwrap(value: Any, batched: bool) -> Any:
    """Takes a number out of a tensor or array, and out of a batch of one."""
    if hasattr(value, "tolist"):
        value = value.tolist()
        batched = True
    if batched and isinstance(value, list | tuple) and len(value) == 1:
        return _unwrap(value[0], batched)
    return value


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
