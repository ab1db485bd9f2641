"""The built-in rewards, except the judge. A class's fields are its `options`."""

import math
import re
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar

from pydantic import ConfigDict, NonPositiveFloat, PositiveInt

from surefoot.config.specs import Section
from surefoot.groups import Example, Score
from surefoot.replies import THINK
from surefoot.rewards import code, golds
from surefoot.rewards.base import Reward, Sample


def _maths() -> ModuleType:
    return import_module("surefoot.rewards.maths")


def _is_code(example: Example) -> bool:
    return example.row.get("ability") == "code" or code.is_tests(example.gold)


class AnswerReward(Section, Reward):
    """Compares with a gold answer, and leaves coding problems to `code`."""

    reads_gold: ClassVar[bool] = True

    def applies(self, example: Example) -> bool:
        return not _is_code(example)


class Exact(AnswerReward):
    ignore_case: bool = False

    def grade(self, sample: Sample) -> Score:
        reason = self.check_gold(sample.example.gold)
        if reason:
            return Score(None, "error", reason, excused=True)
        reply = sample.reply
        if reply.calls:  # A gold answer may be a tool call, written out.
            reply = THINK.parse(reply.text)
        answer = reply.answer.strip()
        if answer.startswith("<answer>") and answer.endswith("</answer>"):
            answer = answer.removeprefix("<answer>").removesuffix("</answer>")
        return Score(float(self._normalize(answer) in self._accepted_answers(sample.example.gold)))

    def check_gold(self, gold: Any) -> str | None:
        if self._accepted_answers(gold):
            return None
        if gold and isinstance(gold, Mapping):
            return golds.UNREADABLE
        return "the gold answer is empty"

    def _accepted_answers(self, gold: Any) -> set[str]:
        answers = golds.unwrap(gold) + golds.in_json(gold)
        return {self._normalize(str(answer)) for answer in answers} - {""}

    def _normalize(self, text: str) -> str:
        if self.ignore_case:
            text = text.casefold()
        return " ".join(text.split())


class MathsReward(AnswerReward):
    def load(self) -> None:
        _maths().grade(r"\boxed{\sqrt{4} x}", "x + x")  # The parser and sympy finish loading on first use.

    def check_gold(self, gold: Any) -> str | None:
        return _maths().check_gold(gold)


class Math(MathsReward):
    def grade(self, sample: Sample) -> Score:
        return _maths().grade(sample.reply.answer, sample.example.gold)

    def when_killed(self, sample: Sample) -> float:
        return 0.0


class Cosine(MathsReward):
    """Prefers short right answers and long wrong ones, along half a cosine wave (arXiv:2502.03373)."""

    correct_short: float = 1.0
    correct_long: float = 0.5
    wrong_short: float = -0.5
    wrong_long: float = 0.0
    max_tokens: PositiveInt | None = None

    def grade(self, sample: Sample) -> Score:
        if not (self.max_tokens or sample.max_tokens) or (sample.completion and not sample.tokens):
            return Score(None, "error", "cosine needs the completion's tokens and a length limit", excused=True)
        verdict = _maths().grade(sample.reply.answer, sample.example.gold)
        if verdict.value is None:
            return verdict
        return Score(self._value(sample, correct=verdict.value >= 1), verdict.status, verdict.detail)

    def when_killed(self, sample: Sample) -> float:
        return self._value(sample, correct=False)

    def _value(self, sample: Sample, correct: bool) -> float:
        if correct:
            short = self.correct_short
            long = self.correct_long
        else:
            short = self.wrong_short
            long = self.wrong_long
        progress = min(1.0, len(sample.tokens) / (self.max_tokens or sample.max_tokens or 1))
        return short + (long - short) * (1 - math.cos(math.pi * progress)) / 2


class Code(Section, Reward):
    model_config = ConfigDict(extra="allow")  # The code grader checks its own options.
    reads_gold: ClassVar[bool] = True

    def load(self) -> None:
        code.check_options(**self.model_dump())

    def applies(self, example: Example) -> bool:
        return _is_code(example)

    def grade(self, sample: Sample) -> Score:
        if not code.is_tests(sample.example.gold):
            return Score(None)
        return code.grade(sample.reply.answer, sample.example.gold, **self.model_dump())

    def time_needed(self, sample: Sample) -> float:
        gold = sample.example.gold
        if not code.is_tests(gold):
            return 0.0
        return code.time_needed(gold, **self.model_dump())

    def check_gold(self, gold: Any) -> str | None:
        return code.check_gold(gold, **({"tests_dir": None} | self.model_dump()))


class Format(Section, Reward):
    # Atomic groups keep the match linear on a reply that repeats the tags without end.
    pattern: re.Pattern[str] = re.compile(r"(?><think>.*?</think>)\s*(?><answer>.*?</answer>)")

    def grade(self, sample: Sample) -> Score:
        texts = [sample.reply.text]
        if "pattern" in self.model_fields_set:
            texts.append(sample.completion)  # A user's pattern may be written for the model's own markers.
        for text in texts:
            if re.fullmatch(self.pattern.pattern, text.strip(), re.DOTALL):
                return Score(1.0)
        return Score(0.0)


class Repetition(Section, Reward):
    ngram: PositiveInt = 3
    max_penalty: NonPositiveFloat = -1.0

    def grade(self, sample: Sample) -> Score:
        words = sample.completion.lower().split()
        ngrams = [tuple(words[start : start + self.ngram]) for start in range(len(words) - self.ngram + 1)]
        repeated = len(ngrams) - len(set(ngrams))
        if not repeated:
            return Score(0.0)
        return Score(self.max_penalty * repeated / len(ngrams))
