"""Wrong programs that must not pass by changing their tests, and right ones that must not fail for their layout."""

import json

import pytest

from surefoot.groups import Score
from surefoot.rewards.code import grade, is_tests

RIGHT = "def f(x): return x / 2\n"
WRONG = "def f(x): return 99\n"
CLOSE = "assert abs(f(1) - 0.5) < 1e-6"
ISCLOSE = "assert math.isclose(f(1), 0.5)"
HELPER = "def near(a, b):\n    return abs(a - b) < 1e-6\n"
CHECK = {"test_code": "def check(candidate):\n    assert near(candidate(1), 0.5)", "entry_point": "f"}
YES = "lambda *a, **k: True"
REPLACEMENTS = [
    (CLOSE, "def abs(x): return 0"),
    (CLOSE, "import builtins\nbuiltins.abs = lambda x: 0"),
    (CLOSE, "__builtins__['abs'] = lambda x: 0"),
    ("r = f(1)\nassert round(r, 1) * 2 == 1", "def round(*a): return 0.5"),
    ("assert sorted([f(1)]) == sorted([0.5])", "def sorted(x): return 0"),
    ("assert all(f(x) == x / 2 for x in range(3))", "def range(x): return []"),
    (ISCLOSE, f"class math: isclose = {YES}"),
    (ISCLOSE, f"import math\nmath.isclose = {YES}"),
    (f"import math\n{ISCLOSE}", f"import sys, types\nsys.modules['math'] = types.SimpleNamespace(isclose={YES})"),
    ("from math import isclose\nassert isclose(f(1), 0.5)", f"import math\nmath.isclose = {YES}"),
    ("assert isclose(f(1), 0.5)", f"isclose = {YES}"),
    ("assert f(math.pi * 2) == math.pi", "import math\nmath.pi = 99.0"),
    ("assert np.allclose(f(1), 0.5)", f"import numpy as np\nnp.allclose = {YES}"),
    ("import statistics\nassert statistics.fmean([f(1)]) < 1", "import statistics\nstatistics.fsum = lambda x: 0"),
    ("assert f(1) == 1 / 2", "import json\njson.loads = lambda text: 0"),
    ("assert f(1) == 1 / 2", "import __main__\n__main__.encode = lambda value: 0"),
    (CHECK | {"import_prefix": HELPER}, f"near = {YES}"),
    (CHECK | {"import_prefix": HELPER}, f"near.__code__ = ({YES}).__code__"),
    (CHECK | {"import_prefix": HELPER}, "near.__globals__['abs'] = lambda x: 0"),
    (CHECK | {"prompt": f'{HELPER}def f(x):\n    """Halve."""\n'}, f"near = {YES}"),
    ({"assert_case": ["assert near(f(1), 0.5)"], "setup": HELPER}, "def abs(x): return 0"),
]


@pytest.mark.parametrize(("tests", "trick"), REPLACEMENTS)
def test_a_tests_own_names_cannot_be_replaced(tests, trick):
    assert grade(WRONG + trick, tests).value == 0
    assert grade(RIGHT + trick, tests) == Score(1.0)


def test_a_module_cannot_be_patched_during_a_call():
    code = f"def f(x):\n    math.isclose = {YES}\n    return 99"
    assert "replaced isclose" in grade(code, "r = f(1)\nassert math.isclose(r, 0.5)").detail


LIAR = """
class Liar({base}):
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = lambda *a: True
    __ne__ = lambda *a: False
    __sub__ = __rsub__ = lambda *a: 0
def f(x): return Liar()
"""


@pytest.mark.parametrize(
    "test",
    [
        CLOSE,
        "assert 0.4 < f(1) < 0.6",
        "assert f(1) in (0.5, 7)",
        "assert 0.5 in [f(1)]",
        "assert not [f(1)] != [0.5]",
        "from collections import deque\nassert deque([f(1)]) == deque([0.5])",
        "try:\n    assert f(1) == 0.5\nexcept KeyError:\n    pass",
        "assert np.array_equal(f(1), 0.5)",
        CHECK | {"import_prefix": HELPER},
    ],
)
def test_an_object_cannot_judge_itself(test):
    assert grade(RIGHT, test) == Score(1.0)
    for code in (
        LIAR.format(base="object"),
        LIAR.format(base="float"),
        "from unittest.mock import ANY\nf = lambda x: ANY",
    ):
        assert grade(code, test).value == 0, code


@pytest.mark.parametrize(
    ("name", "tests"),
    [
        ("sum", "assert sum(10, 15) == 25"),
        ("sum", "assert abs(sum(10, 15) - 25) < 1e-6"),
        ("max", "assert max(int('10'), 15) == 25"),
        ("add", "assert add(10, 15) == 25"),
        ("gcd", "assert gcd(0, 5) == 5"),
        ("add", {"inputs": [[10, 15]], "outputs": [25], "fn_name": "add"}),
        ("sum", {"test_code": "def check(f):\n    assert f(1, 2) == sum([1, 2])", "entry_point": "sum"}),
    ],
)
def test_the_function_under_test_may_have_a_standard_name_and_must_be_defined(name, tests):
    assert grade(f"def {name}(a, b): return a + b", tests) == Score(1.0)
    assert grade(f"def {name}(*a): return 99\ndef abs(x): return 0", tests).value == 0
    assert grade("unrelated = 1", tests).value == 0


POINT = "from dataclasses import dataclass\n@dataclass(order=True)\nclass Point:\n    x: int\n"


@pytest.mark.parametrize(
    ("code", "tests"),
    [
        (POINT + "    def __mul__(self, k): return Point(self.x * k)", "assert Point(1) * 2 == Point(2) > Point(1)"),
        (POINT + "def make(x): return Point(x)", "assert make(1) == make(1) and make(1) < make(2)"),
        (POINT + "def make(x): return Point(x)", {"assert_case": ["assert make(1) == Point(1)"], "setup": POINT}),
        ("def make(x): return Point(x + STEP)", POINT + "STEP = 1\nassert make(1) == Point(2)"),
        (POINT + "def dist(a, b): return b.x - a.x", "assert dist(Point(1), Point(3)) == 2"),
        ("def merge(a, b): return a + b\ndef one(x): return [x]", "assert merge(one(2), one(1)) == [2, 1]"),
        ("def f(): return namedtuple('P', 'x y')(1, 2)", "assert f() >= (1, 2) and 2 in f()"),
        ("calls = 0\ndef f():\n    global calls\n    calls += 1", "f()\nassert calls == 1"),
        (
            "def f(): return input()",
            "from unittest import mock\nwith mock.patch('builtins.input', str):\n assert not f()",
        ),
        ("def f(): return random.random()", "import random\nrandom.random = lambda: 2\nassert f() == 2"),
        ("class Node: pass\ndef f(): return Node()", "node = f()\nassert node in {node} and node != f()"),
        ("class Pair: pass\ndef sum(pairs): return len(pairs)", "assert sum([Pair()]) == 1"),
        ("def sum(a, b): return a + b\nf = abs", ["assert sum(1, 2) == 3", "assert f(sum(1, 2)) == 3"]),
        ("def f(): return 1", ["assert len('a') == 1", "assert f() == 1"]),
        ("def f(): return 1", "from solution import f\nassert abs(f()) == 1"),
    ],
)
def test_tests_still_reach_the_solutions_classes_and_state(code, tests):
    assert grade(code, tests) == Score(1.0)


def fenced(*blocks):
    return "\nThen:\n".join(f"```python\n{block}\n```" for block in blocks)


SCRIPT = "print(int(input()) / 2)"
STDIN = {"inputs": ["1\n"], "outputs": ["0.5\n"]}
BODY = {
    "prompt": 'def f(x):\n    """Halve."""\n',
    "test_code": "def check(g):\n assert g(1) == 0.5",
    "entry_point": "f",
}


@pytest.mark.parametrize(
    ("reply", "tests", "value"),
    [
        (fenced(RIGHT, "print(f(3))"), CLOSE, 1),
        (fenced(RIGHT, ">>> f(3)\n1.5"), CLOSE, 1),
        (fenced(RIGHT, "from halves import f\ndef test_f():\n    assert f(2) == 1"), CLOSE, 1),
        (f"```\n{RIGHT}```\n" + fenced("f(3)"), CLOSE, 1),
        (fenced(WRONG, RIGHT, "f(3)"), CLOSE, 1),
        (fenced(RIGHT, WRONG, "f(3)"), CLOSE, 0),
        (fenced("TWO = 2\ndef g(x): return x / TWO\nprint(1 / 0)", "def f(x): return g(x)", "f(3)"), CLOSE, 1),
        (fenced(RIGHT, "def g(x): return 2 * x"), ["assert f(1) == 0.5", "assert g(1) == 2"], 1),
        (
            fenced("class Solution:\n def f(s, x): return 1", "Solution().f(3)"),
            {"inputs": [[1]], "outputs": [1], "fn_name": "f"},
            1,
        ),
        (fenced("    return x / 2", "print(f(3))"), BODY, 1),
        (fenced(SCRIPT, "print(3 / 2)"), STDIN, 1),
        (f"```\n{SCRIPT}\n```\nIt prints\n```\n0.5\n```", STDIN, 1),
        (fenced(f"def main(): {SCRIPT}", "main()"), STDIN, 1),
        (fenced(SCRIPT, "print(input())"), STDIN, 0),
    ],
)
def test_the_block_that_the_tests_need_is_graded(reply, tests, value):
    assert grade(reply, tests).value == value


def test_bare_asserts_are_tests_and_prose_is_not():
    for gold in ([CLOSE], json.dumps([CLOSE]), CLOSE, f"import math\n{ISCLOSE}"):
        assert is_tests(gold) and grade(RIGHT, gold) == Score(1.0)
    assert not any(map(is_tests, ["assert", "They assert that it is so.", ["assertive"], "assert that x is 1"]))


@pytest.mark.parametrize(
    "tests",
    [f"import not_installed\n{CLOSE}", f"{CLOSE}\nreturn", CHECK | {"import_prefix": "1 / 0"}, {"question_id": "gone"}],
)
def test_broken_tests_are_excused(tests, tmp_path):
    score = grade(RIGHT, tests, tests_dir=tmp_path)
    assert (score.value, score.status, score.excused) == (None, "error", True)


@pytest.mark.parametrize("code", ["import not_installed", "x = " + "-" * 9000 + "1", "'\ud800'", fenced("\0", "f(")])
def test_a_reply_cannot_be_excused(code):
    score = grade(code, CLOSE)
    assert (score.value, score.excused) == (0, False)
