"""Run each test in a new sandbox, and turn the outcomes into a score."""

import json
import math
import os
import time
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, ValidationError
from pydantic.dataclasses import dataclass

from surefoot.errors import InputError, first_line
from surefoot.groups import Score
from surefoot.rewards.code import harness
from surefoot.rewards.code.cases import OutputCase, ValueCase
from surefoot.rewards.code.gold import Suite, file_id, read_suite
from surefoot.rewards.code.names import divide_names, prelude, reconcile
from surefoot.rewards.code.operands import guarded_statements
from surefoot.rewards.code.sandbox import START_SECONDS, Limits, Result, SandboxError, run_python
from surefoot.rewards.code.solution import as_script, extract_code, prompt_as_code, solution_sources

_HARNESS = Path(harness.__file__).read_text(encoding="utf-8")
_READING_SECONDS = 10.0


@dataclass(frozen=True, config=ConfigDict(strict=True, extra="forbid"))
class Options(Limits):
    """The keyword options of `grade`. The sandbox's limits apply to each test."""

    seconds: float = Field(default=Limits.seconds, gt=0, lt=2**31)
    memory_mb: int = Field(default=Limits.memory_mb, ge=32, lt=2**31)
    output_mb: int = Field(default=Limits.output_mb, ge=1, lt=2**31)
    total_seconds: float = Field(default=120.0, gt=0, lt=2**31)
    partial: bool = False
    tolerance: float = Field(default=1e-6, ge=0, lt=2**31)
    tests_dir: str | Path | None = None


class _BrokenTests(Exception):
    """Raised when the tests' own imports or helpers fail."""


def grade(completion: str, gold: Any, **options: Any) -> Score:
    """Scores a completion's code: 1 if it passes every test and 0 if not, or with `partial` the fraction passed."""
    settings = _read_options(options)
    try:
        suite = read_suite(gold, settings.tests_dir)
    except Exception as error:
        return Score(None, "error", _describe_unreadable(error), excused=True)
    suite = _with_names(suite)
    wanted: set[str] = set()
    for case in suite.cases:
        if isinstance(case, ValueCase):
            wanted.update(case.names.subjects, case.names.shared)
    code = extract_code(completion, wanted, continues=bool(suite.prompt))
    if not code.strip():
        return Score(0.0, detail="no code")
    if isinstance(suite.cases[0], OutputCase):
        code = as_script(code)
    try:
        return _run_suite(solution_sources(code, suite.prompt), suite, settings)
    except _BrokenTests as error:
        return Score(None, "error", f"the tests fail before the solution runs: {error}", excused=True)
    except (SandboxError, OSError) as error:
        return Score(None, "error", f"the sandbox failed: {first_line(error)}", excused=True)


def check_gold(gold: Any, **options: Any) -> str | None:
    """Returns why a coding task's tests cannot be read, or None. A file of tests is opened only with `tests_dir`."""
    try:
        if file_id(gold) is None or "tests_dir" in options:
            read_suite(gold, options.get("tests_dir"))
    except Exception as error:
        return _describe_unreadable(error)
    return None


def check_options(**options: Any) -> None:
    """Raises InputError unless the code reward's sandbox can run on this machine with these options."""
    settings = _read_options(options)
    if settings.tests_dir is not None and not Path(settings.tests_dir).is_dir():
        raise InputError(f"code reward: tests_dir {settings.tests_dir} is not a folder")
    try:
        result = run_python("import json, typing", limits=replace(settings, seconds=START_SECONDS))
    except (SandboxError, OSError) as error:
        raise InputError(
            f"code reward: model-written code cannot be isolated here ({error}). It needs Linux 5.13 or later with "
            'Landlock and seccomp enabled. In a machine that you can afford to lose, set isolation="none".'
        ) from error
    if result.status != "ok":
        raise InputError(
            f"code reward: Python cannot run with memory_mb={settings.memory_mb}: {_describe_failure(result)}"
        )


def time_needed(gold: Any, **options: Any) -> float:
    """Returns an upper bound, in seconds, on running one completion's code tests. It does not open files of tests."""
    settings = _read_options(options)
    try:
        running = len(read_suite(gold).cases) * (settings.seconds + START_SECONDS)
    except Exception:
        running = math.inf
    return min(running, settings.total_seconds + START_SECONDS) + _READING_SECONDS


def _read_options(options: dict[str, Any]) -> Options:
    try:
        return Options(**options)
    except ValidationError as error:
        problem = error.errors()[0]
        given = f"{problem['loc'][0]}={problem['input']!r}"
        names = ", ".join(field.name for field in fields(Options))
        raise InputError(f"code reward: {given}: {problem['msg']}. The options are {names}") from None


def _describe_unreadable(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"the tests cannot be read: {error} is missing"
    return f"the tests cannot be read: {first_line(error).removeprefix('ValueError: ')}"


def _run_suite(sources: list[str], suite: Suite, settings: Options) -> Score:
    deadline = time.monotonic() + settings.total_seconds
    passed = 0
    timed_out = False
    detail = ""
    for number, case in enumerate(suite.cases, 1):
        seconds_left = deadline - time.monotonic()
        if seconds_left > 0:
            failure = _run_case(sources, case, suite, replace(settings, seconds=min(settings.seconds, seconds_left)))
        else:
            failure = "timeout"
        if failure is None:
            passed += 1
            continue
        if failure == "timeout":
            timed_out = True
        if not detail:
            detail = f"test {number} of {len(suite.cases)}: {failure}"
        if not settings.partial:
            break
    value = passed / len(suite.cases)
    if not settings.partial and passed < len(suite.cases):
        value = 0.0
    if timed_out:
        return Score(value, "timeout", detail)
    return Score(value, "ok", detail)


def _run_case(sources: list[str], case: OutputCase | ValueCase, suite: Suite, settings: Options) -> str | None:
    """Runs one test of a model's code in a sandbox, and returns why it failed, or None if it passed."""
    if isinstance(case, ValueCase):
        return _run_value_case(sources, case, suite, settings)
    sources = [suite.prefix, *sources]
    script = "".join(f"exec(compile({source!r}, 'solution.py', 'exec'))\n" for source in sources)
    result = run_python(prelude(" ".join(sources)) + script, case.stdin, settings)
    if result.status != "ok":
        return _describe_failure(result)
    if not case.accepts(result.stdout, settings.tolerance):
        return "wrong answer"
    return None


def _with_names(suite: Suite) -> Suite:
    cases = [case for case in suite.cases if isinstance(case, ValueCase)]
    if not cases:
        return suite
    given = (suite.prefix, prompt_as_code(suite.prompt))
    divided = reconcile([divide_names(case.source, given, case.entry) for case in cases])
    return replace(suite, cases=[replace(case, names=names) for case, names in zip(cases, divided, strict=True)])


def _run_harness(sources: list[str], case: ValueCase, suite: Suite, settings: Options, end_token: str) -> Result:
    names = case.names
    given = [*names.imports, *guarded_statements(suite.prefix), *guarded_statements(prompt_as_code(suite.prompt))]
    standard = prelude(" ".join([*given, *sources, case.source]))
    arguments = (standard, given, sources, guarded_statements(case.source), names.subjects, names.shared, end_token)
    return run_python(f"{_HARNESS}\nrun(*{arguments!r})", "", settings)


def _run_value_case(sources: list[str], case: ValueCase, suite: Suite, settings: Options) -> str | None:
    end_token = os.urandom(16).hex()  # The harness reports it last, which shows that the test ran to its end.
    result = _run_harness(sources, case, suite, settings, end_token)
    if result.status == "failed" and not result.stdout:
        # Only a run without the solution shows that the tests are to blame.
        alone = _run_harness([], case, suite, settings, end_token)
        if alone.status == "failed" and not alone.stdout:
            raise _BrokenTests(_describe_failure(alone))
    if result.status != "ok":
        return _describe_failure(result)
    try:
        reports = []
        for line in result.stdout.splitlines():
            key, data = json.loads(line)
            reports.append((key, harness.decode(data)))
        if reports[-1:] != [("end", end_token)]:
            return "exited before the test ended"
        if not case.accepts(reports[1:-1], settings.tolerance):
            return "wrong answer"
        return None
    except Exception:  # The solution can write anything here, and must not earn a grader error by it.
        return "wrong answer"


def _describe_failure(result: Result) -> str:
    if result.status != "failed":
        return result.status.replace("_", " ")
    last_line = result.stderr.strip().rpartition("\n")[2]
    return f"exit status {result.exit_code} {last_line[:200]}".strip()
