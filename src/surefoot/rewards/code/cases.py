"""The kinds of test. Each says what to run and judges what came back; expected values stay on this side."""

import ast
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from surefoot.rewards.code.names import Names

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class OutputCase:
    """A test that runs the solution as a script, and judges what it prints."""

    stdin: str
    stdout: str

    def accepts(self, printed: str, tolerance: float) -> bool:
        line_pairs = zip_longest(_words_by_line(printed), _words_by_line(self.stdout), fillvalue=[""])
        return all(_same_words(got, wanted, tolerance) for got, wanted in line_pairs)


@dataclass(frozen=True)
class Expected:
    values: tuple[Any, ...]
    """The accepted values, of which any one passes."""
    compare: str = "=="
    """How values are compared: `==`, `is`, or `json` for one that lost its tuples and key types in a JSON file."""
    required: bool = True
    """Whether the value must be reported. It need not be inside a loop or a branch, which may never run."""

    def accepts(self, got: Any, tolerance: float) -> bool:
        if self.compare == "json":
            return any(_same_json(json.loads(json.dumps(got)), value, tolerance) for value in self.values)
        if self.compare == "is":
            return any(got is value for value in self.values)
        return any(got == value for value in self.values)


@dataclass(frozen=True)
class ValueCase:
    """A test whose `source` runs after the solution's module, and hands values to `__report__(key, value)`."""

    source: str
    expected: Mapping[int, Expected] = field(default_factory=dict)
    entry: tuple[str, ...] = ()
    """The names that the data says are under test."""
    names: Names = field(default_factory=lambda: Names([], [], []))
    """Where the test's names come from. The grader fills it in."""

    def accepts(self, reports: list[tuple[Any, Any]], tolerance: float) -> bool:
        required = {key for key, expected in self.expected.items() if expected.required}
        reported = {key for key, _ in reports}
        if not required <= reported or (self.expected and not reports):
            return False
        return all(self.expected[key].accepts(value, tolerance) for key, value in reports)


def call_case(name: str, arguments: list[Any], answers: tuple[Any, ...]) -> ValueCase:
    has_method = f"hasattr(__solution__.get('Solution'), {name!r})"
    function = f"(Solution().{name} if {has_method} else __solution__[{name!r}])"
    source = f"__report__(0, {function}(*__loads__({json.dumps(arguments)!r})))"
    return ValueCase(source, {0: Expected(answers, "json")}, (name,))


def assert_case(statements: list[ast.stmt], ending: str = "", entry: tuple[str, ...] = ()) -> ValueCase:
    """Rewrites a coding task's test in place, so that each `assert` reports its value instead of judging it."""
    always_run: list[ast.stmt] = []
    for node in statements:
        if is_check(node):
            always_run += node.body  # type: ignore[attr-defined]
        else:
            always_run.append(node)
    rewriter = _AssertRewriter(always_run)
    module = ast.Module(statements, [])
    if not any(isinstance(node, ast.Assert) for node in ast.walk(module)):
        raise ValueError("a test has no assert statement")
    if not ending and all(isinstance(node, ast.FunctionDef | ast.Import | ast.ImportFrom) for node in statements):
        raise ValueError("a test's asserts are in functions that are never called")
    source = f"{ast.unparse(rewriter.visit(module))}\n{ending}"
    compile(source, "tests.py", "exec")  # The parser lets some errors pass, such as a `return` outside a function.
    return ValueCase(source, rewriter.expected, entry)


def is_check(node: ast.stmt) -> bool:
    return isinstance(node, ast.FunctionDef) and node.name == "check"


class _AssertRewriter(ast.NodeTransformer):
    def __init__(self, always_run: list[ast.stmt]) -> None:
        self.always_run = set(always_run)
        self.expected: dict[int, Expected] = {}

    def visit_Try(self, node: ast.Try) -> ast.AST:
        return node  # It may count on an assert raising.

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return node  # NumPy's `(a == b).all()` needs the real operator.

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.Eq):
            return ast.Call(ast.Name("__equal__"), [node.left, *node.comparators], [])
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        observed, value, compare = _split_assertion(node.test)
        key = len(self.expected)
        self.expected[key] = Expected((value,), compare, node in self.always_run)
        return ast.Expr(ast.Call(ast.Name("__report__"), [ast.Constant(key), self.visit(observed)], []))


def _split_assertion(test: ast.expr) -> tuple[ast.expr, Any, str]:
    """Splits an assertion into the expression to run in the sandbox, the expected value, and the comparison."""
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and isinstance(test.ops[0], ast.Eq | ast.Is):
        compare = "is" if isinstance(test.ops[0], ast.Is) else "=="
        for observed, literal in ((test.left, test.comparators[0]), (test.comparators[0], test.left)):
            with suppress(ValueError, TypeError):
                return observed, ast.literal_eval(literal), compare
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return test, True, "is"
    return ast.UnaryOp(ast.Not(), test), False, "is"  # `assert x` and `assert not x` look alike from inside.


def _words_by_line(text: str) -> Iterator[list[str]]:
    return (line.split() for line in text.split("\n") if line.strip())


def _same_words(got: list[str], wanted: list[str], tolerance: float) -> bool:
    if got == wanted:
        return True
    if len(got) != len(wanted):
        return False
    return all(_same_word(word, wanted_word, tolerance) for word, wanted_word in zip(got, wanted, strict=True))


def _same_word(got: str, wanted: str, tolerance: float) -> bool:
    if got == wanted:
        return True
    if "." not in wanted:  # Whole numbers are exact: they may be strings of digits, or too long for a float.
        return bool(re.fullmatch(r"-?\d+\.0+", got)) and got.partition(".")[0] == wanted
    numbers = _NUMBER.fullmatch(got) and _NUMBER.fullmatch(wanted)
    return bool(numbers) and math.isclose(float(got), float(wanted), rel_tol=tolerance, abs_tol=tolerance)


def _same_json(got: Any, wanted: Any, tolerance: float) -> bool:
    if got == wanted:
        return True
    if isinstance(wanted, float) and isinstance(got, int | float):
        return math.isclose(got, wanted, rel_tol=tolerance, abs_tol=tolerance)
    if isinstance(wanted, list) and isinstance(got, list) and len(got) == len(wanted):
        return all(_same_json(a, b, tolerance) for a, b in zip(got, wanted, strict=True))
    if isinstance(wanted, dict) and isinstance(got, dict) and got.keys() == wanted.keys():
        return all(_same_json(got[key], wanted[key], tolerance) for key in wanted)
    return False
