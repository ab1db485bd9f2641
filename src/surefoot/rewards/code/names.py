"""Decides which names in a test are the test's own, and which it takes from the solution."""

import ast
import builtins
import collections
import importlib
import math
import re
import symtable
import sys
import warnings
from collections.abc import Collection, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

# Where two modules have the same name in them, the later one wins.
_STAR_IMPORTED_MODULES = (
    "string re datetime copy random statistics operator typing collections heapq bisect math itertools functools"
)
_OTHER_MODULES = "sys io json"
_TASK_NAMES = {"sum", "max", "min", "pow", "divmod", "filter", "map", "zip"}
"""The built-ins that a task may well be named after, and that a test seldom judges an object with."""
_NUMPY = {"np": "numpy", "numpy": "numpy"}


class Scope(NamedTuple):
    """The global names of a piece of source."""

    bound: frozenset[str]
    free: frozenset[str]


class Names(NamedTuple):
    """The origins of a test's names. Those in neither `subjects` nor `shared` are the test's own."""

    subjects: list[str]
    """The names under test, which only the solution may define."""
    shared: list[str]
    """The names that are looked up in the solution first."""
    imports: list[str]
    """The statements that import what the test uses."""


@lru_cache(maxsize=256)
def scope_of(source: str) -> Scope:
    """Returns the names that the source binds at its top level, and the globals that it reads without binding."""
    with warnings.catch_warnings(action="ignore"):
        top = symtable.symtable(source, "solution.py", "exec")
    bound = {symbol.get_name() for symbol in top.get_symbols() if symbol.is_assigned() or symbol.is_imported()}
    read = set()
    tables = [top]
    for table in tables:
        tables += table.get_children()
        read |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_referenced() and symbol.is_global()}
    return Scope(frozenset(bound), frozenset(name for name in read - bound if not name.startswith("__")))


def divide_names(test: str, given: tuple[str, ...], entry: Collection[str]) -> Names:
    """Sorts a code test's names into its own and the solution's. `given` is starter code, `entry` the tested names."""
    tree = ast.parse(test)
    imports, from_solution = _imports(tree)
    free = (scope_of(test).free - _helpers(given)) | (scope_of(test).free & set(entry))
    for name in sorted(free - set(entry)):
        if statement := _module_import(name, tree):
            imports.append(statement)
            free -= {name}
    foreign = {name for name in free if not _is_standard(name)} | from_solution
    subjects = set(entry)
    if not entry and not foreign:
        subjects = _guess_subject(tree, free)
    own = {name for name in free if hasattr(builtins, name)}
    if entry or _judges_results(tree, foreign):
        own |= {name for name in free if hasattr(math, name) or name in collections.__all__}
    else:
        own -= _TASK_NAMES  # As in `sum(Node(1))`.
    imports += [_import_lines()[name] for name in sorted(own - subjects) if name in _import_lines()]
    shared = (free - own) | from_solution | (free & subjects)
    if "__candidate__" in scope_of(test).bound and _calls_candidate(tree):
        shared -= set(vars(builtins))  # In `candidate(x) == sum(x)`, `sum` is the built-in one.
    return Names(sorted(subjects), sorted(shared), imports)


def reconcile(tests: list[Names]) -> list[Names]:
    """Decides across a coding task's tests whether a built-in name such as `sum` means the solution's or Python's."""
    if all(names.subjects for names in tests):
        return tests
    doubtful = {name for names in tests for name in names.subjects if hasattr(builtins, name)}
    settled = []
    for names in tests:
        subjects = set(names.subjects) - doubtful
        shared = (set(names.shared) - doubtful) | (doubtful & _TASK_NAMES)
        settled.append(Names(sorted(subjects), sorted(shared), names.imports))
    return settled


def prelude(source: str) -> str:
    """Returns the imports that contest sites make in advance, limited for speed to the names that `source` mentions."""
    imports = _import_lines()
    mentioned = set(re.findall(r"(?<![\w.])\w+", source))
    lines = [imports[name] for name in sorted(imports.keys() & mentioned)]
    return "\n".join([*lines, "import sys", "sys.setrecursionlimit(50_000)", "sys.set_int_max_str_digits(0)", ""])


@cache
def _import_lines() -> dict[str, str]:
    imports = {}
    for module_name in _STAR_IMPORTED_MODULES.split():
        module = importlib.import_module(module_name)
        for name in getattr(module, "__all__", dir(module)):
            if not name.startswith("_") and not hasattr(builtins, name):
                imports[name] = f"from {module_name} import {name}"
    for module_name in _STAR_IMPORTED_MODULES.split() + _OTHER_MODULES.split():
        imports[module_name] = f"import {module_name}"
    return imports


def _is_standard(name: str) -> bool:
    return hasattr(builtins, name) or name in _import_lines()


def _imports(tree: ast.Module) -> tuple[list[str], set[str]]:
    """Returns a code test's import statements, and the names that it imports from the model's solution."""
    statements = []
    from_solution = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module == "solution":
            from_solution |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Import) and node.names[0].name == "solution":
            from_solution.add("solution")
        elif isinstance(node, ast.Import | ast.ImportFrom):
            statement = ast.unparse(node)
            if node not in tree.body:  # It may be guarded, or never reached.
                statement = f"try: {statement}\nexcept ImportError: pass"
            statements.append(statement)
    return statements, from_solution


@lru_cache(maxsize=16)
def _helpers(given: tuple[str, ...]) -> frozenset[str]:
    """Returns the names that a coding task's starter code defines, except the stubs that the model is to fill in."""
    helpers: set[str] = set()
    for source in given:
        helpers |= scope_of(source).bound
        for statement in ast.parse(source).body:
            if isinstance(statement, ast.FunctionDef | ast.ClassDef) and any(map(_is_stub, ast.walk(statement))):
                helpers.discard(statement.name)
    return frozenset(helpers)


def _is_stub(node: ast.AST) -> bool:
    if not isinstance(node, ast.FunctionDef):
        return False
    for statement in node.body:
        is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        if not is_docstring and not isinstance(statement, ast.Pass | ast.Raise):
            return False
    return True


def _module_import(name: str, tree: ast.Module) -> str | None:
    """Returns the import statement for a module that a code test uses without importing it, as in `math.isclose`."""
    if name not in sys.stdlib_module_names and name not in _NUMPY:
        return None
    attributes = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == name:
            attributes.add(node.attr)
    if not attributes:
        return None
    if name == "datetime" and not attributes <= set(dir(importlib.import_module(name))):
        return "from datetime import datetime"
    return f"import {_NUMPY.get(name, name)} as {name}"


def _judges_results(tree: ast.Module, foreign: Collection[str]) -> bool:
    """Whether a code test calls a function or method of the model's solution, and does not just build its objects."""
    if any(not name[0].isupper() for name in foreign):
        return True
    last_statement = tree.body[-1]
    return not foreign or any(isinstance(node, ast.Attribute) for node in ast.walk(last_statement))


def _calls_candidate(tree: ast.Module) -> bool:
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name == "check" and node.args.args:
            parameter = node.args.args[0].arg
            return any(isinstance(inner, ast.Name) and inner.id == parameter for inner in ast.walk(node))
    return False


def _guess_subject(tree: ast.Module, free: Collection[str]) -> set[str]:
    """Guesses which built-in name a code test expects the solution to redefine, as `sum` in `assert sum(1, 2) == 3`."""
    statements = sorted(tree.body, key=lambda node: isinstance(node, ast.FunctionDef | ast.ClassDef))
    called = []
    for statement in statements:
        called += [name for name in _calls_in_order(statement) if name in free]
    functions = [name for name in called if not _builds_data(name)]
    unusual = [name for name in functions if not hasattr(builtins, name) and not hasattr(math, name)]
    return set((unusual or functions or called)[:1])


def _calls_in_order(node: ast.AST) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        yield from _calls_in_order(child)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        yield node.func.id


def _builds_data(name: str) -> bool:
    kind = getattr(builtins, name, None) or getattr(collections, name, None)
    return isinstance(kind, type) and not hasattr(kind, "__next__")
