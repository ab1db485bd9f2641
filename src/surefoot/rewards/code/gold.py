"""Read each data set's way of writing tests into one `Suite`."""

import ast
import base64
import copy
import io
import json
import pickle
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.rewards.code.cases import OutputCase, ValueCase, assert_case, call_case, is_check
from surefoot.rewards.code.names import scope_of

_KEYS = ("inputs", "assert_case", "test_code", "question_id", "public_test_cases", "private_test_cases", "input_output")


@dataclass(frozen=True)
class Suite:
    cases: list[OutputCase | ValueCase]
    prefix: str = ""
    """Code that runs before the solution."""
    prompt: str = ""
    """The start of a function, which the solution may continue or replace."""


def is_tests(gold: Any) -> bool:
    """Whether a row's gold value is meant as tests for code, valid or not, rather than as an answer."""
    if isinstance(gold, str) and "assert" not in gold and not any(f'"{key}"' in gold for key in (*_KEYS, "input")):
        return False
    try:
        return any(key in _fields(gold) for key in _KEYS)
    except (ValueError, RecursionError):
        return False


def file_id(gold: Any) -> str | None:
    """Returns the name of the file with a coding task's tests, or None if the gold value holds them itself."""
    fields = _fields(gold)
    if [key for key in _KEYS if key in fields] != ["question_id"]:
        return None
    name = str(fields["question_id"])
    if Path(name).name != name:
        raise ValueError(f"question_id {name!r} is not a file name")
    return name


def read_suite(gold: Any, tests_dir: str | Path | None = None) -> Suite:
    name = file_id(gold)
    if name is not None:
        gold = _read_file(name, tests_dir)
    fields = _fields(gold)
    if "input_output" in fields:
        fields = _fields(fields["input_output"])
    prefix = fields.get("import_prefix", "")
    compile(prefix, "tests.py", "exec")
    if "inputs" in fields:
        cases = _paired_cases(
            _parse_if_json(fields["inputs"]), _parse_if_json(fields["outputs"]), fields.get("fn_name")
        )
    elif "assert_case" in fields:
        cases = _assert_cases(fields["assert_case"], fields.get("setup", ""))
    elif "test_code" in fields:
        cases = [*_check_cases(fields["test_code"], fields["entry_point"])]
    elif "public_test_cases" in fields or "private_test_cases" in fields:
        cases = _livecodebench_cases(fields)
    else:
        raise ValueError(f"expected one of the keys {', '.join(_KEYS)}")
    if not cases:
        raise ValueError("there are no tests")
    prompt = fields.get("prompt")
    if not isinstance(prompt, str):
        prompt = ""
    return Suite(cases, prefix, prompt)


def _assert_cases(tests: str | list[str], setup: str) -> list[OutputCase | ValueCase]:
    if isinstance(tests, str):
        tests = [tests]
    cases: list[OutputCase | ValueCase] = []
    for test in tests:
        module = ast.parse(f"{setup}\n{test.strip()}")
        cases.append(assert_case(module.body))
    return cases


def _parse_if_json(value: Any) -> Any:
    if isinstance(value, str):
        return json.loads(value)
    return value


def _is_assert_code(value: Any) -> bool:
    """Whether this is Python that runs an assert, as opposed to JSON or to prose that has the word."""
    if not isinstance(value, str) or "assert" not in value:
        return False
    try:
        statements = ast.parse(value.strip()).body
    except (SyntaxError, ValueError):
        return bool(re.match(r"\s*assert \w*\(", value))  # A broken test, which is then reported.
    for statement in statements:
        is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef)
        if not is_definition and any(isinstance(node, ast.Assert) for node in ast.walk(statement)):
            return True
    return False


def _fields(gold: Any) -> dict[str, Any]:
    for _ in range(2):  # Some files encode it twice.
        if _is_assert_code(gold):
            return {"assert_case": gold}
        gold = _parse_if_json(gold)
    if hasattr(gold, "tolist"):  # A data frame holds a list as an array.
        gold = gold.tolist()
    if isinstance(gold, list) and any(map(_is_assert_code, gold)):
        return {"assert_case": gold}
    if isinstance(gold, list) and gold and isinstance(gold[0], Mapping) and "input" in gold[0]:
        return {"public_test_cases": gold, "metadata": gold[0].get("metadata") or {}}
    if not isinstance(gold, Mapping):
        raise ValueError(f"expected an object that holds tests, not {type(gold).__name__}")
    return {key: value for key, value in gold.items() if value is not None}


def _paired_cases(inputs: list[Any], outputs: list[Any], function: str | None) -> list[OutputCase | ValueCase]:
    if len(inputs) != len(outputs):
        raise ValueError(f"there are {len(inputs)} inputs but {len(outputs)} outputs")
    pairs = list(zip(inputs, outputs, strict=True))
    if not function:
        return [OutputCase(_stream_text(given), _stream_text(expected)) for given, expected in pairs]
    if not function.isidentifier():
        raise ValueError(f"fn_name {function!r} is not a name")
    if all(isinstance(given, str) for given in inputs):  # LiveCodeBench: one line of JSON per argument.
        argument_lists = [_json_lines(given) for given in inputs]
        calls = zip(argument_lists, outputs, strict=True)
        return [call_case(function, arguments, (_parse_if_json(expected),)) for arguments, expected in calls]
    # APPS wraps every answer of some problems in a list, and does not say which problems.
    may_be_wrapped = all(isinstance(expected, list) and len(expected) == 1 for expected in outputs)
    cases: list[OutputCase | ValueCase] = []
    for given, expected in pairs:
        answers = [expected]
        if may_be_wrapped:
            answers.append(expected[0])
        cases.append(call_case(function, list(given), tuple(answers)))
    return cases


def _json_lines(text: str) -> list[Any]:
    return [json.loads(line) for line in text.split("\n") if line.strip()]


def _stream_text(value: Any) -> str:
    if value is None:
        raise ValueError("an input or output is null")
    if isinstance(value, list):
        return "\n".join(map(str, value)) + "\n"
    return str(value)


def _check_cases(test_code: str, entry_point: str) -> list[ValueCase]:
    """Splits a HumanEval-style `check` function into one test per assert, or if it has other code, makes one test."""
    statements = ast.parse(test_code).body
    # The entry point is looked up first, because the tests may define the same name.
    start = ast.parse(f"__candidate__ = __entry__({entry_point!r})").body
    entry = tuple(scope_of(entry_point).free)
    check: Any = next(filter(is_check, statements), None)
    if check is None:
        return [assert_case(statements, entry=entry)]
    if all(isinstance(node, ast.Assert) for node in check.body):
        bodies = [[node] for node in check.body]
    else:
        bodies = [check.body]
    cases = []
    for body in bodies:
        check.body = body
        cases.append(assert_case(start + copy.deepcopy(statements), "check(__candidate__)", entry))
    return cases


def _livecodebench_cases(fields: dict[str, Any]) -> list[OutputCase | ValueCase]:
    tests = []
    for listed in (fields.get("public_test_cases") or [], fields.get("private_test_cases") or []):
        if isinstance(listed, str) and not listed.lstrip().startswith("["):
            listed = _PlainUnpickler(io.BytesIO(zlib.decompress(base64.b64decode(listed)))).load()
        tests += _parse_if_json(listed)
    function = fields.get("fn_name") or _parse_if_json(fields.get("metadata") or {}).get("func_name")
    if not function and any(test.get("testtype") == "functional" for test in tests):
        raise ValueError("functional tests need metadata.func_name")
    inputs = [test["input"] for test in tests]
    outputs = [test["output"] for test in tests]
    return _paired_cases(inputs, outputs, function)


def _read_file(name: str, tests_dir: str | Path | None) -> Any:
    if tests_dir is None:
        raise ValueError(f"question_id {name} points to a file of tests: set tests_dir to its folder")
    path = Path(tests_dir, f"{name}.json")
    if path.exists():
        return path.read_text(encoding="utf-8")
    with Path(tests_dir, f"{name}.pkl").open("rb") as file:
        return _PlainUnpickler(file).load()


class _Record(dict):
    """Stands in for a pickled LiveCodeBench object, and keeps only its fields."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state)


class _PlainUnpickler(pickle.Unpickler):
    """An unpickler that reads plain data, and never imports or calls what the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if name in ("CodeGenerationProblem", "Test"):
            return _Record
        if name in ("Platform", "Difficulty", "TestType", "datetime"):
            return lambda value, *_: value
        if (module, name) == ("builtins", "getattr"):  # How some Python versions pickle a member of an enum.
            return lambda _, member: member.lower()
        raise ValueError(f"the pickle holds {module}.{name}, which is not plain data")
