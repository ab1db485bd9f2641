"""Scores an answer with the reasoning-gym task that its row came from.

Some of the library's scorers pass the answer to `eval`, directly or through SymPy. So all of them run in the sandbox.
"""

import json
import os
import pickle
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

from surefoot.config.specs import REASONING_GYM, Section
from surefoot.errors import InputError, first_line, import_extra
from surefoot.groups import Example, Score
from surefoot.processes.seeding import seed_global_generators
from surefoot.rewards.base import Reward, Sample
from surefoot.rewards.code.forks import ForkServer, Outcome
from surefoot.rewards.code.sandbox import Isolation, Limits, SandboxError

SECONDS = 20.0
_COMPARES_TUPLES = {"arc_agi", "rearc"}


class ReasoningGym(Section, Reward):
    isolation: Isolation = "landlock"

    def load(self) -> None:
        try:
            _server(self.isolation).call(_scorer, ("chain_sum", "{}"), "", {"answer": "1"})
        except (SandboxError, OSError) as error:
            raise InputError(
                f"its scorers can run a reply as Python, and cannot be isolated here ({error}). That needs Linux 5.13 "
                'or later with Landlock and seccomp enabled. To do without, set the option isolation="none".'
            ) from error

    def applies(self, example: Example) -> bool:
        return "source_dataset" in _metadata(example)

    def columns_read(self, columns: Collection[str]) -> set[str]:
        return {"metadata"} & set(columns)

    def check_columns(self, columns: Collection[str], has_gold: bool) -> None:
        if "metadata" not in columns:
            raise InputError(f"no row has the `metadata` that names its task. Use data={REASONING_GYM}TASK.")

    def grade(self, sample: Sample) -> Score:
        metadata = _metadata(sample.example)
        row = sample.example.row
        entry = pickle.dumps({"question": row.get("question"), "answer": row.get("answer"), "metadata": metadata})
        try:
            # The row is tried first and alone, so that no reply decides whether it is excused.
            if problem := _problem_of_row(entry, self.isolation):
                return Score(None, "error", f"the scorer fails on the row's own answer: {problem}", excused=True)
            outcome = _score(_final_answer(sample.reply.answer), entry, self.isolation)
        except (SandboxError, OSError) as error:
            return Score(None, "error", f"the scorer cannot start: {first_line(error)}", excused=True)
        if outcome.status == "timeout":
            return Score(0.0, "timeout", "scoring the answer took too long")
        if outcome.status == "ok" and isinstance(outcome.value, float) and 0 <= outcome.value <= 1:
            return Score(outcome.value)
        return Score(0.0)  # Some scorers raise on text that they cannot parse.

    def when_killed(self, sample: Sample) -> float:
        return 0.0


def _library() -> Any:
    return import_extra("reasoning_gym", "reasoning-gym", "reasoning_gym")


@cache
def _server(isolation: Isolation) -> ForkServer:
    return ForkServer(Limits(seconds=SECONDS, isolation=isolation), [os.path.dirname(_library().__file__)])


def _score(answer: str | None, pickled_entry: bytes, isolation: Isolation) -> Outcome:
    entry = pickle.loads(pickled_entry)
    task = entry["metadata"]["source_dataset"]
    options = json.dumps(entry["metadata"].get("task_options") or {})
    return _server(isolation).call(_scorer, (task, options), answer, entry)


@lru_cache(maxsize=256)
def _problem_of_row(pickled_entry: bytes, isolation: Isolation) -> str | None:
    outcome = _score(pickle.loads(pickled_entry)["answer"], pickled_entry, isolation)
    if outcome.status == "raised":
        return outcome.value
    return None


@lru_cache(maxsize=256)
def _scorer(task: str, options: str) -> Callable[[str | None, dict[str, Any]], float]:
    """Builds the function that scores answers to a reasoning-gym task. It runs in the sandbox's fork server."""
    import sympy

    dataset = _library().create_dataset(task, **json.loads(options))
    sympy.simplify(sympy.parse_expr("sin(x) + 1 / x"))  # SymPy loads much on first use, which no fork should repeat.

    def score(answer: str | None, entry: dict[str, Any]) -> float:
        seed_global_generators(0)
        if task in _COMPARES_TUPLES:  # A file holds them as lists.
            entry["metadata"]["output"] = tuple(map(tuple, entry["metadata"]["output"]))
        return float(dataset.score_answer(answer, entry))

    return score


def _metadata(example: Example) -> dict[str, Any]:
    metadata = example.row.get("metadata")
    if isinstance(metadata, str):  # As in a table's cell.
        with suppress(ValueError):
            metadata = json.loads(metadata)
    if isinstance(metadata, Mapping):
        return dict(metadata)
    return {}


def _final_answer(text: str) -> str:
    """Extracts a reply's reasoning-gym answer: the last <answer> tags, or else the last box, or else all the text."""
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
