import base64
import dataclasses
import datetime
import enum
import json
import os
import pickle
import random
import subprocess
import sys
import types
import zlib
from unittest.mock import patch

import psutil
import pytest

from surefoot.errors import InputError
from surefoot.groups import Score
from surefoot.replies import THINK
from surefoot.rewards.code import check_gold, check_options, grade, grader, is_tests, sandbox, time_needed
from surefoot.rewards.code.cases import OutputCase
from surefoot.rewards.code.gold import read_suite
from surefoot.rewards.code.solution import extract_code

ADD = "def add(a, b):\n    return a + b"
METHOD = "class Solution:\n    def add(self, a: int, b: Optional[int]):\n        return a + b"
SCRIPT = "a, b = map(int, input().split())\nif __name__ == '__main__':\n    print(a + b)"
STDIN = {"inputs": ["1 2\n", "5 0\n"], "outputs": ["3\n", "5\n"]}
CALLS = {"inputs": [[1, 2], [5, 0]], "outputs": [3, 5], "fn_name": "add"}
ASSERTS = {"assert_case": ["assert add(1, 2) == 3", "assert 5 == add(5, 0)"]}
CHECK = "def check(candidate):\n    assert candidate(1, 2) == 3\n    assert candidate(a=5, b=0) == 5\n"
LOOP = "def check(f):\n    for a, b, total in [(1, 2, 3), (5, 0, 5)]:\n        assert [f(a, b)] == [total]\n"
HUMANEVAL = {"prompt": 'def add(a, b):\n    """Add."""\n', "test_code": CHECK, "entry_point": "add"}
FUNCTIONAL = [{"input": "1\n2", "output": "3", "testtype": "functional"}]
PACKED = base64.b64encode(zlib.compress(pickle.dumps(json.dumps(FUNCTIONAL)))).decode()
SHAPES = {
    "stdin": (SCRIPT, STDIN),
    "stdin as lines": (SCRIPT, {"inputs": [["1 2"]], "outputs": [["3"]]}),
    "top-level return": (f"from math import *\n{SCRIPT}\nreturn\nprint(0)", STDIN),
    "null keys": (SCRIPT, json.dumps({**STDIN, "fn_name": None, "assert_case": None, "question_id": None})),
    "calls": (ADD, CALLS),
    "wrapped answers": (ADD, {**CALLS, "outputs": [[3], [5]]}),
    "calls as JSON lines": (METHOD, {"inputs": ["1\n2"], "outputs": ["3"], "fn_name": "add"}),
    "asserts": (ADD, ASSERTS),
    "setup": (ADD, {"assert_case": ["assert add(x, 2) == 3"], "setup": "x = add(1, 0)"}),
    "prefix": (METHOD, {"import_prefix": "import math", "test_code": CHECK, "entry_point": "Solution().add"}),
    "loop": (ADD, {"test_code": LOOP, "entry_point": "add"}),
    "whole function": (ADD, HUMANEVAL),
    "function body": ("    return a + b", HUMANEVAL),
    "test list": (SCRIPT, json.dumps([{"input": "1 2", "output": "3", "testtype": "stdin"}])),
    "packed": (METHOD, {"public_test_cases": "[]", "private_test_cases": PACKED, "metadata": '{"func_name": "add"}'}),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_passes_right_code_and_fails_wrong_code(shape):
    code, gold = SHAPES[shape]
    assert is_tests(gold) and check_gold(gold) is None
    assert grade(f"Here:\n```python\n{code}\n```", gold) == Score(1.0)
    wrong = grade(code.replace("a + b", "a - b"), gold)
    assert (wrong.value, wrong.status, wrong.detail.split(": ")[1]) == (0.0, "ok", "wrong answer")


@pytest.mark.parametrize(
    ("completion", "code"),
    [
        ("```python\na\n```\n```Python3\nb\n```\n```\noutput\n```", "b\n"),
        ("```python\na\n```</think>```py\nb```", "b"),
        ("```cpp\na\n```\n```\nb\n```", "b\n"),
        ("Use ```x``` here: ```python\r\nb\r\n```", "b\n"),
        ("````python\ns = '''\n```\n'''\n````", "s = '''\n```\n'''\n"),
        ("```python\nb", "b"),
        ("b = 1", "b = 1"),
        ("```cpp\na\n```", ""),
        ("```python\na\n```</think>", ""),
        ("<think>```python\na\n```", ""),
    ],
)
def test_which_code_is_graded(completion, code):
    assert extract_code(THINK.parse(completion).answer) == code


@pytest.mark.parametrize(
    ("printed", "wanted", "accepted"),
    [
        ("1  2 \r\n\n3", "1 2\n3\n", True),
        ("0.3333333", "0.333333333", True),
        ("2.0", "2", True),
        ("0.334", "0.333", False),
        ("1\n2", "1 2", False),
        ("1\n2", "1", False),
        ("", "1", False),
        ("011", "11", False),
        ("nan", "1.0", False),
        ("yes", "YES", False),
        ("50000000000000001", "50000000000000000", False),
    ],
)
def test_comparing_output(printed, wanted, accepted):
    assert OutputCase("", wanted).accepts(printed, 1e-6) is accepted


@pytest.mark.parametrize(
    ("value", "test", "score"),
    [
        ("Counter('aab')", "f() == {'a': 2, 'b': 1}", 1),
        ("{(1, 2): {b'x', 1j, None}}", "f() == {(1, 2): {b'x', 1j, None}}", 1),
        ("10**5000", "f() == 10**5000", 1),
        ("re.match('a', 'a')", "f()", 1),
        ("__import__('numpy').ones(2)", "(f() == 1).all()", 1),
        ("[]", "not f()", 1),
        ("[]", "f()", 0),
        ("(1, 2)", "f() == [1, 2]", 0),
        ("1", "f() is True", 0),
        ("0.5", "abs(f() - 0.4) < 1e-6", 0),
    ],
)
def test_asserts_keep_their_meaning(value, test, score):
    assert grade(f"def f(): return {value}", {"assert_case": [f"assert {test}"]}).value == score


def test_json_answers_allow_tuples_whole_number_keys_and_rounding():
    gold = {"inputs": [[]], "outputs": [{"1": [0.3, 2]}], "fn_name": "f"}
    assert grade("def f(): return {1: (0.1 + 0.2, 2)}", gold).value == 1
    assert grade("def f(): return {1: (0.1 + 0.2, 2)}", gold, tolerance=0).value == 0


def test_a_module_may_print_and_have_a_demonstration():
    code = f"from __future__ import annotations\nprint('[1]')\n{ADD}\nif __name__ == '__main__':\n    input()"
    assert grade(code, ASSERTS) == Score(1.0)


@pytest.mark.parametrize("shape", ["calls", "asserts", "loop", "whole function"])
@pytest.mark.parametrize("base", ["object", "int", "list"])
def test_an_always_equal_object_fails(shape, base):
    code = f"class Same({base}):\n    def __eq__(self, other): return True\ndef add(a, b): return Same()"
    assert grade(code, SHAPES[shape][1]).value == 0


def test_expected_values_are_not_sent_to_the_solution():
    suite = read_suite({"test_code": "def check(f):\n    assert f(1) == 'secret', 'secret'", "entry_point": "f"})
    assert "secret" not in suite.cases[0].source


MISBEHAVIOUR = {
    "exits": "import sys\nsys.exit(0)",
    "exits at once": "import os\nos._exit(0)",
    "raises": "raise RuntimeError('no')",
    "crashes": "import ctypes\nctypes.string_at(0)",
    "forks": "import os, time\nif os.fork() == 0:\n    time.sleep(5)",
    "prints without end": "while True: print('x' * 999)",
    "claims to have ended": 'import os\nos.write(3, b\'["end", ""]\\n\')\nos._exit(0)',
    "writes rubbish": "import os\nos.write(3, b'[' * 99999)\nos._exit(0)",
    "does not parse": "def (\0",
}


@pytest.mark.parametrize("shape", ["stdin", "calls", "asserts"])
@pytest.mark.parametrize("kind", MISBEHAVIOUR)
def test_misbehaving_code_fails_and_leaves_nothing_behind(shape, kind):
    code, gold = SHAPES[shape]
    me = psutil.Process()
    before = (me.children(recursive=True), me.num_fds())
    score = grade(f"{MISBEHAVIOUR[kind]}\n{code}", gold, output_mb=1)
    assert (score.value, score.status) == (0.0, "ok")
    assert (me.children(recursive=True), me.num_fds()) == before


def test_right_output_followed_by_an_exception_fails():
    assert grade(f"{SCRIPT}\n1 / 0", STDIN).detail == "test 1 of 2: exit status 1 ZeroDivisionError: division by zero"


def test_timeouts_and_partial_credit():
    assert grade("while True: pass", STDIN, seconds=0.2) == Score(0.0, "timeout", "test 1 of 2: timeout")
    assert grade("print(5)", STDIN, partial=True) == Score(0.5, "ok", "test 1 of 2: wrong answer")
    assert grade("def add(a, b): return 3", HUMANEVAL, partial=True).value == 0.5
    many = {"inputs": [""] * 500, "outputs": ["1"] * 500}
    with patch.object(grader, "_run_case", wraps=grader._run_case) as run_case:
        assert grade("while True: pass", many, partial=True, total_seconds=0.3).status == "timeout"
    assert sum(call.args[-1].seconds for call in run_case.call_args_list) <= 0.3
    assert (time_needed(STDIN, seconds=1), time_needed(many), time_needed({"question_id": "a"})) == (32, 140, 140)


def test_livecodebench_files(tmp_path, monkeypatch):
    module = types.ModuleType("lcb_runner")
    module.TestType = enum.Enum("TestType", {"FUNCTIONAL": "functional"}, module="lcb_runner")
    problem_fields = ["question_id", "contest_date", "public_test_cases", "private_test_cases", "metadata"]
    for name, fields in {"Test": ["input", "output", "testtype"], "CodeGenerationProblem": problem_fields}.items():
        setattr(module, name, dataclasses.make_dataclass(name, fields))
        getattr(module, name).__module__ = "lcb_runner"
    problem = module.CodeGenerationProblem(
        question_id="abc_1",
        contest_date=datetime.datetime(2024, 8, 1),
        public_test_cases=[module.Test(input="5\n0", output="5", testtype=module.TestType.FUNCTIONAL)],
        private_test_cases=[module.Test(input="1\n2", output="3", testtype=module.TestType.FUNCTIONAL)],
        metadata={"func_name": "add"},
    )
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "lcb_runner", module)
        (tmp_path / "abc_1.pkl").write_bytes(pickle.dumps(problem))
    (tmp_path / "7.json").write_text(json.dumps(STDIN))
    gold = '{"question_id": "abc_1"}'
    assert grade(METHOD, gold, tests_dir=tmp_path) == Score(1.0)
    assert grade(METHOD.replace("+", "-"), gold, tests_dir=tmp_path, partial=True).value == 0.5
    assert grade(SCRIPT, {"question_id": 7}, tests_dir=str(tmp_path)) == Score(1.0)
    assert check_gold(gold) is None
    assert "set tests_dir" in check_gold(gold, tests_dir=None)
    assert "8.pkl" in check_gold({"question_id": 8}, tests_dir=tmp_path)


def test_a_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "a.pkl").write_bytes(pickle.dumps(Payload()))
    assert "not plain data" in grade(ADD, {"question_id": "a"}, tests_dir=tmp_path).detail
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("gold", "reason"),
    [
        ({"inputs": [], "outputs": []}, "no tests"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs but 0 outputs"),
        ({"inputs": ["1"]}, "'outputs' is missing"),
        ({"assert_case": ["assert ("]}, "SyntaxError"),
        ({"assert_case": ["add(1, 2) == 3"]}, "no assert"),
        ({"assert_case": ["def test_add():\n    assert add(1, 2) == 3"]}, "never called"),
        ({"question_id": "../a"}, "not a file name"),
        (FUNCTIONAL, "func_name"),
        ("42", "not int"),
    ],
)
def test_unreadable_gold_is_an_error_not_a_zero(gold, reason):
    assert reason in check_gold(gold)
    assert grade(ADD, gold) == Score(None, "error", check_gold(gold), excused=True)


@pytest.mark.parametrize("gold", ["42", '["1", "2"]', ["x"], [], "{1, 2}", '"inputs"', None, 3.5, {"inputs": None}])
def test_maths_answers_are_not_tests(gold):
    assert is_tests(gold) is False


@pytest.mark.parametrize(
    "options",
    [{"secs": 1}, {"seconds": 0}, {"seconds": "6"}, {"memory_mb": 1}, {"isolation": None}, {"tests_dir": "missing"}],
)
def test_bad_options_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        check_options(**options)


def test_without_isolation_it_refuses_unless_the_user_opts_out(monkeypatch):
    check_options()
    monkeypatch.setattr(sandbox, "_filter", lambda: b"\xff" * 8)
    with pytest.raises(InputError, match='isolation="none"'):
        check_options()
    assert (grade(ADD, ASSERTS).value, grade(ADD, ASSERTS).status) == (None, "error")
    check_options(isolation="none")
    assert grade(ADD, ASSERTS, isolation="none") == Score(1.0)


def test_importing_loads_no_heavy_library():
    source = "import sys, surefoot.rewards.code\nprint({'torch', 'numpy', 'sympy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "set()\n"


def test_a_sample_of_mbpp(public_data):
    lines = (public_data / "mbpp/mbpp.jsonl").read_text().splitlines()
    for row in map(json.loads, random.Random(0).sample(lines, 15)):
        gold = {"assert_case": row["test_list"], "setup": row["test_setup_code"]}
        assert grade(row["code"], gold) == Score(1.0), row["task_id"]
        assert grade(row["code"].replace("return", "return 'wrong',"), gold).value == 0, row["task_id"]


def test_a_sample_of_apps(public_data):
    for path in sorted(public_data.glob("apps/*/solutions.json")):
        code = random.Random(0).choice(json.loads(path.read_text()))
        gold = path.with_name("input_output.json").read_text()
        assert grade(code, gold) == Score(1.0), path
        assert grade(code.replace("return", "return 0,").replace("print(", "print(0, "), gold).value == 0, path


def test_code_contests_tests_are_readable(public_data):
    rows = random.Random(0).sample(json.loads((public_data / "code_contests/test.json").read_text()), 20)
    assert [check_gold(row["tests"]) for row in rows] == [None] * 20
