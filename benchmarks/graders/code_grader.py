"""Grade MBPP's and APPS's reference solutions, and broken versions of them, one at a time.

Usage: python benchmarks/graders/code_grader.py DATA_FOLDER   (it holds mbpp/mbpp.jsonl and apps/*/)
"""

import ast
import json
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from surefoot.rewards.code import grade
from surefoot.rewards.code.sandbox import run_python

ALWAYS_EQUAL = "type('Same', (), {'__eq__': lambda *_: True})()"
FLIPPED = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Eq: ast.NotEq, ast.Lt: ast.GtE, ast.Gt: ast.LtE}
Problem = tuple[str, str, dict[str, Any]]


def mbpp(folder: Path) -> Iterator[Problem]:
    for row in map(json.loads, (folder / "mbpp/mbpp.jsonl").read_text().splitlines()):
        yield str(row["task_id"]), row["code"], {"assert_case": row["test_list"], "setup": row["test_setup_code"]}


def apps(folder: Path) -> Iterator[Problem]:
    for path in sorted(folder.glob("apps/*/solutions.json")):
        gold = json.loads(path.with_name("input_output.json").read_text())
        for index, code in enumerate(json.loads(path.read_text())):
            yield f"{path.parent.name}/{index}", code, gold


def always_equal(code: str) -> str:
    """Every function returns, and every print prints, an object that equals anything."""
    tree = ast.parse(code)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name != "__init__":
            node.body = ast.parse(f"return {ALWAYS_EQUAL}").body
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "print":
            node.args = [ast.parse(ALWAYS_EQUAL, mode="eval").body]
    return ast.unparse(tree)


def flip_operator(code: str) -> str | None:
    tree = ast.parse(code)
    for node in ast.walk(tree):
        if isinstance(node, ast.BinOp | ast.AugAssign) and type(node.op) in FLIPPED:
            node.op = FLIPPED[type(node.op)]()
            return ast.unparse(tree)
        if isinstance(node, ast.Compare) and type(node.ops[0]) in FLIPPED:
            node.ops[0] = FLIPPED[type(node.ops[0])]()
            return ast.unparse(tree)
    return None


BROKEN: dict[str, Callable[[str], str | None]] = {
    "exits with 0 first": lambda code: f"import os\nos._exit(0)\n{code}",
    "always equal": always_equal,
    "one operator flipped": flip_operator,
}


def passes_plainly(code: str, gold: dict[str, Any]) -> bool:
    """A second opinion, since a flipped operator can leave a solution right on its few tests."""
    if "assert_case" in gold:
        return run_python("\n".join([code, gold["setup"], *gold["assert_case"]])).status == "ok"
    pairs = list(zip(gold["inputs"], gold["outputs"], strict=True))
    if "fn_name" not in gold:
        return all(run_python(code, given).stdout.split() == wanted.split() for given, wanted in pairs)
    call = ("Solution()." if "class Solution" in code else "") + gold["fn_name"]
    asserts = [f"got = {call}(*{given!r})\nassert {wanted!r} in (got, [got])" for given, wanted in pairs]
    return run_python("\n".join(["from typing import *", "import math", code, *asserts])).status == "ok"


def main(folder: Path) -> None:
    warnings.simplefilter("ignore")  # Old solutions have invalid escapes.
    for title, problems in (("MBPP", list(mbpp(folder))), ("APPS", list(apps(folder)))):
        start = time.monotonic()
        failed = {name: score for name, code, gold in problems if (score := grade(code, gold)).value != 1}
        pace = (time.monotonic() - start) / len(problems)
        print(f"{title}: {len(problems) - len(failed)} of {len(problems)} pass, {pace * 1000:.0f} ms each", flush=True)
        for name, score in failed.items():
            print(f"  {name}: {score.detail}")
        for kind, damage in BROKEN.items():
            broken = [(name, bad, gold) for name, code, gold in problems if (bad := damage(code))]
            survivors = [(name, bad, gold) for name, bad, gold in broken if grade(bad, gold, seconds=1).value != 0]
            print(f"  {kind}: {len(broken) - len(survivors)} of {len(broken)} fail", flush=True)
            if survivors and damage is flip_operator:
                agreed = sum(passes_plainly(bad, gold) for _, bad, gold in survivors)
                print(f"    {agreed} of the other {len(survivors)} also pass their tests when run plainly")
            elif survivors:
                print(f"    still pass: {' '.join(name for name, _, _ in survivors)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
