"""The demo's task: one-step word problems, and their reward. Reward processes import this, so it stays light."""

import random
import re
from typing import Any, NamedTuple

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


class Problems(NamedTuple):
    train: list[dict[str, Any]]
    held_out: list[dict[str, Any]]


class _Equation(NamedTuple):
    a: int
    b: int
    answer: int


def make_problems(seed: int, train: int, held_out: int) -> Problems:
    """Generates the demo's problems. No held-out sum is trained on, in any wording or with its numbers swapped."""
    rng = random.Random(seed)
    train_equations = {}
    held_out_equations = {}
    for sign, equations in _equations_by_sign().items():
        rng.shuffle(equations)
        cut = len(equations) // 3
        held_out_equations[sign] = equations[:cut]
        train_equations[sign] = equations[cut:]
    train_rows = [_make_problem(rng, number, train_equations) for number in range(train)]
    held_out_rows = [_make_problem(rng, number, held_out_equations) for number in range(held_out)]
    return Problems(train_rows, held_out_rows)


def _equations_by_sign() -> dict[str, list[_Equation]]:
    equations: dict[str, list[_Equation]] = {"+": [], "-": [], "*": []}
    for a in range(2, 11):
        for b in range(2, a + 1):
            equations["+"].append(_Equation(a, b, a + b))
            if b < a:
                equations["-"].append(_Equation(a, b, a - b))
            if a < 10:
                equations["*"].append(_Equation(a, b, a * b))
    return equations


def _make_problem(rng: random.Random, number: int, equations: dict[str, list[_Equation]]) -> dict[str, Any]:
    sign = "+-*"[number % 3]
    equation = rng.choice(equations[sign])
    if sign != "-" and rng.random() < 0.5:
        equation = _Equation(equation.b, equation.a, equation.answer)
    wording = rng.choice(WORDINGS[sign])
    text = wording.format(name=rng.choice(NAMES), things=rng.choice(THINGS), a=equation.a, b=equation.b)
    prompt = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]
    return {"prompt": prompt, "answer": str(equation.answer), "sum": f"{equation.a} {sign} {equation.b}"}


def last_number(text: str) -> str | None:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text)
    return numbers[-1] if numbers else None


def right_and_finished(completion: str, answer: str, finished: bool) -> float:
    return float(finished and last_number(completion) == answer)
