"""Small repairs: a function of one line that does not do what its docstring says."""

import operator
import random

KINDS = {
    "a + b": (operator.add, ("the sum", "the total")),
    "a * b": (operator.mul, ("the product", "the multiplication")),
    "max(a, b)": (max, ("the larger", "the highest")),
    "min(a, b)": (min, ("the smaller", "the lowest")),
}
NAMES = ("price", "weight", "speed", "height", "score", "delay", "width", "load", "rate", "depth", "cost", "age")
HELD_OUT_NAMES = ("size", "length", "volume", "budget")


def repair(name: str, rng: random.Random) -> dict:
    right, wrong = rng.sample(sorted(KINDS), 2)
    function, words = KINDS[right]
    pairs = [rng.sample(range(3, 50), 2) for _ in range(5)]
    a, b = pairs.pop()
    return {
        "name": name,
        "source": f'def {name}(a, b):\n    """Returns {rng.choice(words)} of a and b."""\n    return {wrong}\n',
        "shown_test": f"from calc import {name}\n\n\ndef test_it():\n    assert {name}({a}, {b}) == {function(a, b)}\n",
        "hidden_tests": [[pair, function(*pair)] for pair in pairs],
        "solution": right,
    }


def repairs(names: tuple[str, ...], count: int, seed: int) -> list[dict]:
    rng = random.Random(seed)
    return [repair(rng.choice(names), rng) for _ in range(count)]
