"""Calls a user's function on one sample, in our own convention or that of TRL, verl, ms-swift or OpenRLHF."""

import asyncio
import inspect
import math
import pickle
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from types import SimpleNamespace
from typing import Any

from surefoot.errors import InputError
from surefoot.groups import Example, Score
from surefoot.replies import ParsedReply
from surefoot.rewards.base import Reward, Sample, prompt_text
from surefoot.rewards.loading import find_function, is_swift_reward

Arguments = dict[str, Any]
"""All that a convention offers for one sample. None stands for something that this row lacks."""


def _native_arguments(sample: Sample) -> Arguments:
    example = sample.example
    return {
        "reply": sample.reply,  # A column of this name wins.
        **example.row,
        "completion": sample.completion,
        "prompt": example.prompt,
        "answer": example.gold,
        "tokens": sample.tokens,
        "finished": sample.finished,
        "turns": list(sample.turns) or [{"role": "assistant", "content": sample.completion}],
        "max_tokens": sample.max_tokens,
    }


def _verl_arguments(sample: Sample) -> Arguments:
    row = sample.example.row
    reward_model = row.get("reward_model")
    ground_truth = None
    if isinstance(reward_model, Mapping):
        ground_truth = reward_model.get("ground_truth")
    if ground_truth is None:
        ground_truth = sample.example.gold
    return {
        "data_source": sample.example.source,
        "solution_str": sample.completion,
        "ground_truth": ground_truth,
        "extra_info": row.get("extra_info") or {},
    }


def _verl_batch_arguments(sample: Sample) -> Arguments:
    return {f"{name}s": value for name, value in _verl_arguments(sample).items()}


def _trl_arguments(sample: Sample) -> Arguments:
    example = sample.example
    completion: Any = sample.completion
    if isinstance(example.prompt, list):
        completion = [{"role": "assistant", "content": sample.completion}]
    columns = dict(example.row)
    # These files parse their own columns, so the gold answer only fills in for a column that is not there.
    for name in ("answer", "solution", "ground_truth"):
        columns.setdefault(name, example.gold)
    return {
        **columns,
        "prompts": example.prompt,
        "completions": completion,
        "completion_ids": list(sample.tokens),
    }


def _swift_arguments(sample: Sample) -> Arguments:
    prompt = sample.example.prompt
    turns = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    return _trl_arguments(sample) | {
        "completions": sample.completion,
        "messages": [*turns, {"role": "assistant", "content": sample.completion}],
        "response_token_ids": list(sample.tokens),
        "is_truncated": not sample.finished,
        "finish_reason": "stop" if sample.finished else "length",
    }


def _openrlhf_arguments(sample: Sample) -> Arguments:
    example = sample.example
    prompt = sample.rendered_prompt or prompt_text(example)
    label = example.row.get("label")
    if label is None:
        label = example.gold
    if label is None:
        label = ""
    return {"queries": prompt + sample.completion, "prompts": prompt, "labels": label}


def _convention(function: Any, parameters: Collection[str]) -> Callable[[Sample], Arguments]:
    if is_swift_reward(type(function)):
        return _swift_arguments
    if "completion" in parameters and "completions" not in parameters:
        return _native_arguments
    if "solution_str" in parameters:
        return _verl_arguments
    if "solution_strs" in parameters:
        return _verl_batch_arguments
    if "queries" in parameters:
        return _openrlhf_arguments
    if {"completions", "prompts", "completion_ids"} & set(parameters):
        return _trl_arguments
    return _native_arguments


def _load_function(source: str | bytes) -> Any:
    if isinstance(source, bytes):
        return pickle.loads(source)
    return find_function(source)


class UserFunction(Reward):
    def __init__(self, source: str | bytes, options: Mapping[str, Any], per_group: bool = False) -> None:
        """`source` is a reference such as `file.py:name`, or a pickled function."""
        self.source = source
        self.options = dict(options)
        self.per_group = per_group

    def load(self) -> None:
        function = _load_function(self.source)
        if isinstance(function, type):
            if is_swift_reward(function) and "args" in inspect.signature(function).parameters:
                function = function(args=SimpleNamespace(**self.options))
            else:
                function = function(**self.options)
            self.options = {}
        self.function = function
        self.parameters: dict[str, inspect.Parameter] = {}
        self.takes_kwargs = False
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                self.takes_kwargs = True
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                self.parameters[parameter.name] = parameter
        self.convention = _convention(function, self.parameters)
        self.batched = self.convention not in (_native_arguments, _verl_arguments)
        if self.per_group and not self.batched:
            raise InputError("with per_group it must take the list `completions`, and return a number for each.")
        self.runner = asyncio.Runner()  # One loop for all samples, as async clients are bound to theirs.
        unknown = sorted(self.options.keys() - self.parameters.keys())
        if unknown and not self.takes_kwargs:
            raise InputError(f"there is no option {unknown[0]!r}. Its parameters are: {', '.join(self.parameters)}.")

    def check_columns(self, columns: Collection[str], has_gold: bool) -> None:
        placeholder_gold = "?" if has_gold else None
        example_with_all_columns = Example("?", gold=placeholder_gold, row=dict.fromkeys(columns, "?"))
        offered = self.convention(Sample(example_with_all_columns, "", max_tokens=1))
        missing = self._missing(offered)
        if missing:
            others = [name for name, value in offered.items() if value is not None and name not in columns]
            raise InputError(
                f"no row can fill its parameter {missing[0]!r}. The columns are: {', '.join(columns) or 'none'}. "
                f"It may also take: {', '.join(others)}. Rename the parameter, or give it a default or an option."
            )

    def columns_read(self, columns: Collection[str]) -> set[str]:
        """Its parameters, and the names that its code looks up among its other keywords."""
        code = getattr(self.function, "__code__", None) or getattr(type(self.function).__call__, "__code__", None)
        literals = []
        if code and self.takes_kwargs:
            literals = [constant for constant in code.co_consts if isinstance(constant, str)]
        return set(columns) & {*self.parameters, *literals}

    def grade(self, sample: Sample) -> Score:
        if self.convention is _native_arguments and self._missing(self.convention(sample)):
            return Score(None)
        given = self._arguments(sample)
        if self.batched:
            given = {name: [value] for name, value in given.items()}
        return _to_score(self._call(given), self.batched)

    def grade_group(self, samples: Sequence[Sample]) -> list[Score]:
        each = [self._arguments(sample) for sample in samples]
        result = self._call({name: [given.get(name) for given in each] for name in each[0]})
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
            if name in self.parameters:
                if value is not None:
                    given[name] = value
            elif self.takes_kwargs and isinstance(name, str) and not isinstance(value, ParsedReply):
                given[name] = value
        return given

    def _call(self, given: Arguments) -> Any:
        keywords = given | self.options
        positional = []
        for name, parameter in self.parameters.items():
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(keywords.pop(name, parameter.default))
        result = self.function(*positional, **keywords)
        if inspect.iscoroutine(result):
            result = self.runner.run(result)
        return result

    def _missing(self, offered: Arguments) -> list[str]:
        """The required parameters that neither the sample nor an option fills."""
        missing = []
        for name, parameter in self.parameters.items():
            is_required = parameter.default is parameter.empty and name not in self.options
            if is_required and offered.get(name) is None:
                missing.append(name)
        return missing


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
    """A number, a dict or a `Score` as a `Score` whose fields are not yet checked."""
    if isinstance(result, Mapping):
        for key in ("score", "rewards"):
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
