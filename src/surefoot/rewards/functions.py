"""Calls a user's function on one sample, in our own convention or that of TRL, verl, ms-swift or OpenRLHF."""

import asyncio
import inspect
import math
import pickle
import reprlib
from collections.abc import Callable, Collection, Mapping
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


def _plain(sample: Sample) -> Arguments:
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


def _verl(sample: Sample) -> Arguments:
    row = sample.example.row
    given = row.get("reward_model")
    truth = given.get("ground_truth") if isinstance(given, Mapping) else None
    return {
        "data_source": sample.example.source,
        "solution_str": sample.completion,
        "ground_truth": sample.example.gold if truth is None else truth,
        "extra_info": row.get("extra_info") or {},
    }


def _verl_batch(sample: Sample) -> Arguments:
    return {f"{name}s": value for name, value in _verl(sample).items()}


def _trl(sample: Sample) -> Arguments:
    example, reply = sample.example, {"role": "assistant", "content": sample.completion}
    # These files parse their own columns, so the gold answer only fills in for a column that is not there.
    golds = {name: example.gold for name in ("answer", "solution", "ground_truth") if name not in example.row}
    return {
        **example.row,
        **golds,
        "prompts": example.prompt,
        "completions": [reply] if isinstance(example.prompt, list) else sample.completion,
        "completion_ids": list(sample.tokens),
    }


def _swift(sample: Sample) -> Arguments:
    prompt = sample.example.prompt
    turns = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    return _trl(sample) | {
        "completions": sample.completion,
        "messages": [*turns, {"role": "assistant", "content": sample.completion}],
        "response_token_ids": list(sample.tokens),
        "is_truncated": not sample.finished,
        "finish_reason": "stop" if sample.finished else "length",
    }


def _openrlhf(sample: Sample) -> Arguments:
    example = sample.example
    prompt = sample.rendered_prompt or prompt_text(example)
    label = next(label for label in (example.row.get("label"), example.gold, "") if label is not None)
    return {"queries": prompt + sample.completion, "prompts": prompt, "labels": label}


def _convention(function: Any, parameters: Collection[str]) -> Callable[[Sample], Arguments]:
    if is_swift_reward(type(function)):
        return _swift
    if "completion" in parameters and "completions" not in parameters:
        return _plain
    if "solution_str" in parameters:
        return _verl
    if "solution_strs" in parameters:
        return _verl_batch
    if "queries" in parameters:
        return _openrlhf
    return _trl if {"completions", "prompts", "completion_ids"} & set(parameters) else _plain


class UserFunction(Reward):
    def __init__(self, source: str | bytes, options: Mapping[str, Any]) -> None:
        """`source` is a reference such as `file.py:name`, or a pickled function."""
        self.source, self.options = source, dict(options)

    def load(self) -> None:
        function = pickle.loads(self.source) if isinstance(self.source, bytes) else find_function(self.source)
        if isinstance(function, type):
            takes_args = is_swift_reward(function) and "args" in inspect.signature(function).parameters
            function = function(args=SimpleNamespace(**self.options)) if takes_args else function(**self.options)
            self.options = {}
        parameters = inspect.signature(function).parameters.values()
        self.function = function
        self.named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.convention = _convention(function, self.named)
        self.batched = self.convention not in (_plain, _verl)
        self.runner = asyncio.Runner()  # One loop for all samples, as async clients are bound to theirs.
        if not self.takes_any and (unknown := sorted(self.options.keys() - self.named.keys())):
            raise InputError(f"there is no option {unknown[0]!r}. Its parameters are: {', '.join(self.named)}.")

    def check_columns(self, columns: Collection[str], has_gold: bool) -> None:
        fullest = Example("?", gold="?" if has_gold else None, row=dict.fromkeys(columns, "?"))
        offered = self.convention(Sample(fullest, "", max_tokens=1))
        if missing := self._missing(offered):
            others = [name for name, value in offered.items() if value is not None and name not in columns]
            raise InputError(
                f"no row can fill its parameter {missing[0]!r}. The columns are: {', '.join(columns) or 'none'}. "
                f"It may also take: {', '.join(others)}. Rename the parameter, or give it a default or an option."
            )

    def columns_read(self, columns: Collection[str]) -> set[str]:
        """Its parameters, and the names that its code looks up among its other keywords."""
        code = getattr(self.function, "__code__", None) or getattr(type(self.function).__call__, "__code__", None)
        literals = [each for each in code.co_consts if isinstance(each, str)] if code and self.takes_any else []
        return set(columns) & {*self.named, *literals}

    def grade(self, sample: Sample) -> Score:
        offered = self.convention(sample)
        missing = self._missing(offered)
        if missing and self.convention is _plain:
            return Score(None)
        given = dict.fromkeys(missing)  # Other tools pass None for what a row lacks, and their functions expect it.
        for name, value in offered.items():
            if name in self.named:
                if value is not None:
                    given[name] = value
            elif self.takes_any and isinstance(name, str) and not isinstance(value, ParsedReply):
                given[name] = value
        arguments = {name: [value] if self.batched else value for name, value in given.items()} | self.options
        leading = [arguments.pop(p.name, p.default) for p in self.named.values() if p.kind is p.POSITIONAL_ONLY]
        result = self.function(*leading, **arguments)
        if inspect.iscoroutine(result):
            result = self.runner.run(result)
        return _to_score(result, self.batched)

    def _missing(self, offered: Arguments) -> list[str]:
        required = (name for name, p in self.named.items() if p.default is p.empty and name not in self.options)
        return [name for name in required if offered.get(name) is None]


def _to_score(result: Any, batched: bool) -> Score:
    given = _unwrap(result, batched)
    if isinstance(given, Mapping) and (key := next((key for key in ("score", "rewards") if key in given), None)):
        extras = {**given, **(given.get("extra_logs") or {})}
        given = Score(extras.pop(key), extras=extras)
    score = given if isinstance(given, Score) else Score(given)
    value = _unwrap(score.value, batched)
    if score.status not in ("ok", "timeout", "error") or not (value is None or _is_finite(value)):
        return Score(None, "error", f"The reward is not one finite number: it returned {reprlib.repr(result)}")
    numbers = {str(name): _unwrap(extra, batched) for name, extra in score.extras.items()}
    extras = {name: float(number) for name, number in numbers.items() if _is_finite(number)}
    failed = value is None or score.status == "error"
    return Score(None if failed else float(value), score.status, str(score.detail), extras)


def _unwrap(value: Any, batched: bool) -> Any:
    """Takes a number out of a tensor or array, and out of a batch of one."""
    if hasattr(value, "tolist"):
        value, batched = value.tolist(), True
    if batched and isinstance(value, list | tuple) and len(value) == 1:
        return _unwrap(value[0], batched)
    return value


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
