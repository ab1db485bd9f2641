"""The demo's task: one-step word problems, and their reward. Reward processes import this, so it stays light."""

import random
import re
from typing import Any

NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Femi", "Gita", "Hugo", "Ines", "Jon", "Kim", "Leo")
THINGS = ("apples", "books", "coins", "eggs", "keys", "pens", "shells", "stamps", "cards", "cups")
WORDINGS = {
    "+": (
        "{name} has {a} {things} and buys {b} more. How many {things} does {name} have in total?",
        "{name} has {a} {things} and finds {b} more. How many {things} in total?",
    ),
    "-": (
        "{name} has {a} {things} and gives away {b}. How many {things} are left?",
        "{name} has {a} {things} and loses {b}. How many {things} are left?",
    ),
    "*": (
        "{name} has {a} bags with {b} {things} each. How many {things} in total?",
        "{name} has {a} boxes with {b} {things} each. How many {things} in total?",
    ),
}
SYSTEM = "Solve the problem."


def make_problems(seed: int, train: int, held_out: int) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """No sum behind a held-out problem is trained on, in any wording or with its numbers swapped."""
    rng = random.Random(seed)
    facts = {
        "+": [(a, b, a + b) for a in range(2, 11) for b in range(2, a + 1)],
        "-": [(a, b, a - b) for a in range(3, 11) for b in range(2, a)],
        "*": [(a, b, a * b) for a in range(2, 10) for b in range(2, a + 1)],
    }
    for own in facts.values():
        rng.shuffle(own)

    def problem(number: int, held: bool) -> dict[str, Any]:
        sign = "+-*"[number % 3]
        cut = len(facts[sign]) // 3
        a, b, answer = rng.choice(facts[sign][:cut] if held else facts[sign][cut:])
        a, b = (b, a) if sign != "-" and rng.random() < 0.5 else (a, b)
        text = rng.choice(WORDINGS[sign]).format(name=rng.choice(NAMES), things=rng.choice(THINGS), a=a, b=b)
        prompt = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]
        return {"prompt": prompt, "answer": str(answer), "sum": f"{a} {sign} {b}"}

    return [problem(number, False) for number in range(train)], [problem(number, True) for number in range(held_out)]


def last_number(text: str) -> str | None:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text)
    return numbers[-1] if numbers else None


def right_and_finished(completion: str, answer: str, finished: bool) -> float:
    return float(finished and last_number(completion) == answer)
