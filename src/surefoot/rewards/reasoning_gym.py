"""Scores an answer with the reasoning-gym task that its row came from."""

import builtins
import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from surefoot.config.specs import REASONING_GYM, Section
from surefoot.errors import InputError, import_extra
from surefoot.groups import Example, Score
from surefoot.rewards.base import Reward, Sample

_EVALUATES_ANSWERS = {
    "binary_matrix",
    "countdown",
    "intermediate_integration",
    "n_queens",
    "polynomial_multiplication",
    "puzzle24",
    "simple_integration",
    "spiral_matrix",
    "string_insertion",
}
"""Their scorers pass the answer to `eval`, directly or through SymPy."""
_BUILT_IN_FUNCTIONS = {*dir(builtins)} - {"abs", "max", "min", "pow", "round"}
_COMPARES_TUPLES = {"arc_agi", "rearc"}


class ReasoningGym(Section, Reward):
    def load(self) -> None:
        _library()

    def applies(self, example: Example) -> bool:
        return "source_dataset" in _metadata(example)

    def columns_read(self, columns: Collection[str]) -> set[str]:
        return {"metadata"} & set(columns)

    def check_columns(self, columns: Collection[str], has_gold: bool) -> None:
        if "metadata" not in columns:
            raise InputError(f"no row has the `metadata` that names its task. Use data={REASONING_GYM}TASK.")

    def grade(self, sample: Sample) -> Score:
        metadata = _metadata(sample.example)
        task = metadata["source_dataset"]
        score_answer = _scorer(task, json.dumps(metadata.get("task_options") or {}))
        if task in _COMPARES_TUPLES:  # A file holds them as lists.
            metadata["output"] = tuple(map(tuple, metadata["output"]))
        entry = {**sample.example.row, "metadata": metadata}
        answer = _final_answer(sample.reply.answer)
        if task in _EVALUATES_ANSWERS and _calls_python(answer):
            return Score(0.0)
        try:
            return Score(float(score_answer(answer, entry)))
        except Exception:
            # Some scorers raise on text that they cannot parse. If the row is to blame, its own answer raises too.
            score_answer(entry.get("answer"), entry)
            return Score(0.0)

    def when_killed(self, sample: Sample) -> float:
        return 0.0


def _library() -> Any:
    return import_extra("reasoning_gym", "reasoning-gym", "reasoning_gym")


@lru_cache(maxsize=256)
def _scorer(task: str, options: str) -> Callable[[str | None, Mapping[str, Any]], float]:
    return _library().create_dataset(task, **json.loads(options)).score_answer


def _metadata(example: Example) -> dict[str, Any]:
    metadata = example.row.get("metadata")
    if isinstance(metadata, str):  # As in a table's cell.
        with suppress(ValueError):
            metadata = json.loads(metadata)
    if isinstance(metadata, Mapping):
        return dict(metadata)
    return {}


def _final_answer(text: str) -> str:
    """The scorers want the answer alone: what is in the last <answer> tags, or else the last box, or else all."""
    tagged = _library().utils.extract_answer(text)
    if tagged is not None:
        return tagged
    _, box, rest = text.rpartition("\\boxed{")
    if box:
        depth = 1
        for index, character in enumerate(rest):
            depth += (character == "{") - (character == "}")
            if not depth:
                return rest[:index].strip()
    return text.strip()


def _calls_python(answer: str) -> bool:
    called = re.findall(r"\b(\w+)\s*\(", answer)
    return bool(re.search(r"__[a-z]", answer)) or not _BUILT_IN_FUNCTIONS.isdisjoint(called)
