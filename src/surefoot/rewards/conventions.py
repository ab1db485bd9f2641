"""What a reward function is given, in our own convention and in those of TRL, verl, EasyR1, ms-swift and OpenRLHF."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from surefoot.rewards.base import Sample, prompt_text
from surefoot.rewards.loading import is_swift_reward

Arguments = dict[str, Any]
"""All that a convention offers for one sample. None stands for something that this row lacks."""


def native_arguments(sample: Sample) -> Arguments:
    example = sample.example
    return {
        **example.row,
        "reply": sample.reply,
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
        "solution_str": sample.whole_text or sample.completion,
        "ground_truth": ground_truth,
        "extra_info": row.get("extra_info") or {},
    }


def _verl_batch_arguments(sample: Sample) -> Arguments:
    return {f"{name}s": value for name, value in _verl_arguments(sample).items()}


def _easy_r1_arguments(sample: Sample) -> Arguments:
    """Returns a sample's arguments for an EasyR1 reward, under each name that its releases have used."""
    given = _verl_arguments(sample)
    response = given["solution_str"]
    ground_truth = given["ground_truth"]
    reward_input = {"response": response, "response_length": len(sample.tokens), "ground_truth": ground_truth}
    return {"predict": response, "predict_str": response, "ground_truth": ground_truth, "reward_input": reward_input}


def _easy_r1_batch_arguments(sample: Sample) -> Arguments:
    return {f"{name}s": value for name, value in _easy_r1_arguments(sample).items()}


def _trl_arguments(sample: Sample) -> Arguments:
    example = sample.example
    completion: Any = sample.completion
    if isinstance(example.prompt, list):
        completion = list(sample.messages) or [{"role": "assistant", "content": sample.completion}]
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
    replies = [{"role": "assistant", "content": sample.completion}]
    if sample.whole_text:
        replies = list(sample.turns)
    return _trl_arguments(sample) | {
        "completions": sample.completion,
        "messages": [*turns, *replies],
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
    return {"queries": prompt + (sample.whole_text or sample.completion), "prompts": prompt, "labels": label}


def convention_of(function: Any, parameters: Collection[str]) -> Callable[[Sample], Arguments]:
    if is_swift_reward(type(function)):
        return _swift_arguments
    if "completion" in parameters and "completions" not in parameters:
        return native_arguments
    if "solution_str" in parameters:
        return _verl_arguments
    if "solution_strs" in parameters:
        return _verl_batch_arguments
    if {"predict", "predict_str", "reward_input"} & set(parameters):
        return _easy_r1_arguments
    if {"predicts", "predict_strs", "reward_inputs"} & set(parameters):
        return _easy_r1_batch_arguments
    if "queries" in parameters:
        return _openrlhf_arguments
    if {"completions", "prompts", "completion_ids"} & set(parameters):
        return _trl_arguments
    return native_arguments


def takes_lists(convention: Callable[[Sample], Arguments]) -> bool:
    return convention not in (native_arguments, _verl_arguments, _easy_r1_arguments)
