"""Runs a solution and one test inside the sandbox, and reports the values that the test saw as plain data.

The test has a namespace of its own, so that the solution cannot replace what it judges with. This file's text is sent
to the sandbox, so it imports nothing from surefoot. The grader imports it for `decode`.
"""

import builtins
import json
import operator
import os
import sys
from collections import deque
from types import FunctionType, ModuleType

_BUILTINS = dict(vars(builtins))
globals()["__builtins__"] = _BUILTINS  # The functions below keep these, whatever the solution does to the module.
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_OPERATORS = "eq ne lt le gt ge add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_HEAP_TYPE = 1 << 9
_named_classes: list[type] = []
"""The solution's classes that the test has asked for by name. Their operators are what is being tested."""


def encode(value: object) -> object:
    """Encodes a code test's result as JSON that keeps Python's types apart and drops any custom `__eq__`."""
    if value is None or isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):
        if value.bit_length() < 64:
            return value
        return ["int", hex(value)]  # Python refuses to read long decimals.
    if isinstance(value, dict):
        return ["dict", [[encode(key), encode(item)] for key, item in value.items()]]
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, [encode(item) for item in value]]
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers.
        return encode(value.tolist())
    if hasattr(value, "as_integer_ratio"):  # Fraction and Decimal.
        numerator, denominator = value.as_integer_ratio()
        if denominator == 1:
            return encode(numerator)
        return encode(numerator / denominator)
    raise TypeError(f"{type(value).__name__} is not plain data")


def decode(data: object) -> object:
    if not isinstance(data, list):
        return data
    name, body = data
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](map(decode, body))
    if name == "dict":
        return {decode(key): decode(item) for key, item in body}
    if name == "int":
        return int(body, 16)
    if name == "bytes":
        return bytes.fromhex(body)
    return complex(*body)


def _plain(value: object) -> object:
    return decode(json.loads(json.dumps(encode(value))))


def _equal(left: object, right: object) -> bool:
    """Compares two values in a test of model-written code, such that no custom object can equal plain data."""
    plain = []
    for value in (left, right):
        try:
            plain.append(_plain(value))
        except TypeError:
            continue
    if not plain:
        return bool(_deep_operand(left) == _deep_operand(right))
    return len(plain) == 2 and plain[0] == plain[1]


class _Opaque:
    """Holds an object of the solution's own making, whose operators work only with others of its kind."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(self.value)

    def __iter__(self) -> object:
        return map(_deep_operand, self.value)  # type: ignore[call-overload]


def _between_opaque(operation: FunctionType) -> object:
    def method(left: _Opaque, right: object) -> object:
        if type(right) is _Opaque:
            return operation(left.value, right.value)
        if type(right) is type(left.value):  # A member of a set, or a key.
            return operation(left.value, right)
        return NotImplemented

    return method


for _name in _OPERATORS.split():
    setattr(_Opaque, f"__{_name}__", _between_opaque(getattr(operator, f"__{_name}__")))


def _is_trusted(kind: type) -> bool:
    """Whether a class in a code test is Python's, a library's, or defined or named by the test, not the model's own."""
    if not kind.__flags__ & _HEAP_TYPE or kind.__module__ == "tests":
        return True
    if any(base is named for base in kind.__mro__ for named in _named_classes):
        return True
    if kind.__module__ in ("solution", "unittest.mock"):
        return False
    return getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind


def _operand(value: object) -> object:
    """Returns a stand-in for an operand in a code test, so that no class written by the model can decide the result."""
    kind = type(value)
    if not kind.__flags__ & _HEAP_TYPE:
        return value
    if _is_trusted(kind):
        if _equals_anything(value):
            raise AssertionError(f"a {kind.__name__} equals everything")
        return value
    if issubclass(kind, _SCALARS):
        return _plain(value)
    for base in (*_COLLECTIONS.values(), dict, deque):
        if issubclass(kind, base):
            return base(value)
    return _Opaque(value)


def _equals_anything(value: object) -> bool:
    try:
        return (value == object()) is True
    except Exception:  # Many an `__eq__` expects its own kind.
        return False


def _deep_operand(value: object) -> object:
    """Replaces a code test's operand, and any items in it, by stand-ins that the model's code cannot rig."""
    value = _operand(value)
    if type(value) in _SCALARS:
        return value
    if isinstance(value, dict):
        items = [*value, *value.values()]
    elif isinstance(value, list | tuple | set | frozenset | deque):
        items = list(value)
    elif type(value).__name__ == "ndarray" and value.dtype == object:  # type: ignore[attr-defined]
        items = list(value.flat)  # type: ignore[attr-defined]
    else:
        return value
    operands = list(map(_deep_operand, items))
    if all(map(operator.is_, items, operands)):
        return value
    if isinstance(value, dict):
        return dict(zip(operands[: len(value)], operands[len(value) :], strict=True))
    for base in (*_COLLECTIONS.values(), deque):
        if isinstance(value, base):
            return base(operands)
    return operands


def _container(value: object) -> object:
    """Returns a stand-in, which the model's code cannot rig, for the right side of `in` in a code test."""
    if type(value) in (set, frozenset, dict):
        return value
    if hasattr(value, "__next__"):
        return map(_deep_operand, value)  # type: ignore[call-overload]
    return _deep_operand(value)


class _TestBuiltins(dict):
    """Holds the built-in names as they were before the solution ran, and looks any other name up in the solution."""

    def __init__(self, solution: dict, subjects: list[str]) -> None:
        super().__init__(vars(builtins))
        self.solution = solution
        self.subjects = subjects
        self.standard: dict = {}

    def __missing__(self, name: str) -> object:
        if name not in self.solution and name not in self.subjects:
            return self.standard[name]
        value = self.solution[name]
        if isinstance(value, type) and name[0].isupper() and name != "Solution" and value not in _named_classes:
            _named_classes.append(value)
        return value


class _Watch:
    """Remembers the functions, classes and constants that the test relies on, to tell if any is replaced."""

    def __init__(self, namespace: dict, test: str) -> None:
        self.test = test
        self.saved: list[tuple[object, str, object]] = []
        packages = {"builtins", "json", "operator", "tests"}
        for value in namespace.values():
            if isinstance(value, ModuleType):
                packages.add(value.__name__.partition(".")[0])
            elif callable(value):
                packages.add(str(getattr(value, "__module__", "")).partition(".")[0])
        self.packages = packages - {"sys"}
        self.modules = {name: module for name, module in sys.modules.items() if self._covers(name)}
        for name, module in self.modules.items():
            for value in self._save(module, keep=name != "tests"):
                if isinstance(value, type) and value.__flags__ & _HEAP_TYPE:
                    self._save(value, keep=True)
                elif isinstance(value, FunctionType):
                    self.saved.append((value, "__code__", value.__code__))

    def _covers(self, module_name: str) -> bool:
        return module_name.partition(".")[0] in self.packages

    def _save(self, owner: object, keep: bool) -> list:
        for key, value in vars(owner).items():
            if keep and (callable(value) or type(value) in (ModuleType, float)):
                self.saved.append((owner, key, value))
        return list(vars(owner).values())

    def restore(self) -> list[str]:
        """Restores what the model's code has monkey-patched, except the test's own mocks, and returns the names."""
        replaced = []
        for owner, key, value in self.saved:
            if key == "__code__":
                current = getattr(owner, key)
            else:
                current = vars(owner).get(key)
            if current is not value and f".{key} = " not in self.test and f".{key}'" not in self.test:
                setattr(owner, key, value)
                replaced.append(key)
        replaced += [name for name, module in self.modules.items() if sys.modules.get(name) is not module]
        sys.modules.update(self.modules)
        return replaced


def _share(tests: dict, solution: dict, subjects: list[str]) -> None:
    """Lets the model's solution use the names that a code test defines. A class that both define becomes the test's."""
    for name, value in tests.items():
        if name.startswith("__") or name in subjects:
            continue
        theirs = solution.get(name)
        if isinstance(value, type) and isinstance(theirs, type) and vars(theirs).keys() <= vars(value).keys():
            solution[name] = value
        if name not in _BUILTINS:
            setattr(builtins, name, value)


def run(
    prelude: str,
    given: list[str],
    sources: list[str],
    test: list[str],
    subjects: list[str],
    shared: list[str],
    end_token: str,
) -> None:
    """Runs a coding task's `given` code, the model's `sources` and then the `test`, inside the sandbox."""
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the solution prints is not part of the report.
    leave = os._exit
    for name in ("__main__", "solution", "tests"):  # The solution is not __main__: a demonstration must not run.
        sys.modules[name] = ModuleType(name)
    solution = vars(sys.modules["solution"])
    tests = vars(sys.modules["tests"])

    def report(key: object, value: object) -> None:
        print(json.dumps([key, encode(value)]), file=channel, flush=True)

    def entry(expression: str) -> object:
        return eval(expression, solution | {"__builtins__": {}})

    lookup = _TestBuiltins(solution, subjects)
    lookup.update(__report__=report, __equal__=_equal, __loads__=json.loads, __solution__=solution, __entry__=entry)
    lookup.update(__operand__=_operand, __deep_operand__=_deep_operand, __container__=_container)
    tests["__builtins__"] = lookup
    exec(prelude, {}, lookup.standard)
    for source in given:
        exec(compile(source, "tests.py", "exec"), tests)
    statements = [compile(statement, "tests.py", "exec") for statement in test]
    watch = _Watch(tests, "\n".join(test))
    for name in (*subjects, *shared):
        if name in tests:
            lookup.standard[name] = tests.pop(name)
    for name in shared:
        if name in lookup:
            lookup.standard[name] = lookup.pop(name)
    # As built-ins, the standard names are at hand without counting as the solution's definitions.
    vars(builtins).update(lookup.standard | vars(builtins))
    solution.update({name: value for name, value in tests.items() if not name.startswith("__")})
    report("ready", None)

    before = dict(tests)
    solution["__builtins__"] = vars(builtins)
    for source in sources:
        exec(compile(source, "solution.py", "exec"), solution)
    watch.restore()
    tests.clear()
    tests.update(before)
    for statement in statements:
        _share(tests, solution, subjects)
        exec(statement, tests)
        if replaced := watch.restore():
            raise AssertionError(f"the solution replaced {replaced[0]}, which the test relies on")
    report("end", end_token)
    leave(0)  # Threads that the solution left behind do not matter now.
