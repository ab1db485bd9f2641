"""Writes easy maths and coding problems in verl's parquet shape, for small.yaml.

python examples/reasoning/make_data.py [FOLDER]
"""

import json
import operator
import random
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
FUNCTIONS = {"+": "x plus {}", "-": "x minus {}", "*": "x times {}"}


def row(ability: str, question: str, truth: object) -> dict:
    return {
        "data_source": ability,
        "prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}],
        "ability": ability,
        "reward_model": {"style": "rule", "ground_truth": json.dumps(truth)},
        "extra_info": {"question": question},
    }


def maths_rows() -> list[dict]:
    wordings = {
        "+": "Sam has {} pens and buys {} more. How many pens in total?",
        "-": "Sam has {} pens and gives away {}. How many pens are left?",
        "*": "Sam has {} bags with {} pens each. How many pens in total?",
    }
    sums = [(sign, a, b) for sign in OPERATIONS for a in range(3, 11) for b in range(2, a)]
    return [row("math", wordings[sign].format(a, b), [str(OPERATIONS[sign](a, b))]) for sign, a, b in sums]


def code_rows() -> list[dict]:
    rows = []
    for sign, operation in OPERATIONS.items():
        for number in range(2, 38):
            tests = {
                "fn_name": "f",
                "inputs": [[x] for x in (0, 3, 50)],
                "outputs": [operation(x, number) for x in (0, 3, 50)],
            }
            rows.append(
                row("code", f"Write a Python function f(x) that returns {FUNCTIONS[sign].format(number)}.", tests)
            )
    return rows


def main(folder: str = "runs/reasoning-data") -> None:
    parts: dict[str, list[dict]] = {"train": [], "test": []}
    for rows in (maths_rows(), code_rows()):
        random.Random(0).shuffle(rows)
        parts["test"] += rows[:30]
        parts["train"] += rows[30:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, rows in parts.items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), Path(folder, f"{name}.parquet"))


if __name__ == "__main__":
    main(*sys.argv[1:])
