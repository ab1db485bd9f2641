"""The race's rewards and its tool. Reward processes import this, so it stays light."""

import random
import re
from collections import Counter


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def word_f1(completion: str, answer: str, finished: bool) -> float:
    """SQuAD's overlap of words, which a reply loses by saying more than the answer."""
    said, wanted = _words(completion), _words(answer)
    shared = sum((Counter(said) & Counter(wanted)).values())
    return finished * 2 * shared / (len(said) + len(wanted))


def last_word(completion: str, answer: str, finished: bool) -> float:
    return float(finished and _words(completion)[-1:] == [answer])


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def letters_right(completion: str, answer: str) -> float:
    return sum(said == wanted for said, wanted in zip(completion, answer, strict=False)) / len(answer)


def begins_right(completion: str, answer: str) -> float:
    return float(completion.startswith(answer))


class Quiz:
    """Asks six times for the letter after a random one, and pays a sixth for each that is right."""

    def reset(self, row: dict) -> str:
        self.questions = random.choices("abcd", k=6)
        return self.questions[0]

    def step(self, reply: str) -> tuple[str, float, bool]:
        is_right = reply == chr(ord(self.questions.pop(0)) + 1)
        return "".join(self.questions[:1]), is_right / 6, not self.questions
