"""Reads the code behind `file.py:name` or `module:name` without running it: what the name is, and all that it uses."""

import ast
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from surefoot.plugins import split_reference

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
NameInFile = tuple[Path, str]

EVERYTHING = "*"


def source_digest(reference: str) -> str | None:
    """Hashes the source behind a `file.py:name` reference, without comments or unrelated code. None if unreadable."""
    statements = _statements_behind(reference)
    if not statements:
        return None
    return hashlib.blake2b("\n".join(map(ast.unparse, statements)).encode(), digest_size=6).hexdigest()


def mentioned_settings(reference: str, settings: Iterable[str]) -> set[str]:
    """Returns those `settings` that the code behind `file.py:name` may read, or all if the code cannot be found."""
    statements = _statements_behind(reference)
    if not statements:
        return set(settings)
    words = set()
    for statement in statements:
        for node in ast.walk(statement):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                words.add(node.value)
            elif isinstance(node, ast.Attribute):
                owner = getattr(node.value, "attr", None)
                if owner in ("loss", "advantage"):  # Both have a `function`.
                    words.add(f"{owner}.{node.attr}")
                else:
                    words.add(node.attr)
    return {name for name in settings if name in words or name.rpartition(".")[2] in words}


def is_installed(file: str | Path) -> bool:
    """Returns whether the file belongs to Python, to a package that was installed, or to surefoot."""
    path = Path(file).resolve()
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return True
    ours = Path(__file__).resolve().parents[1]
    return path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve()) or path.is_relative_to(ours)


def _statements_behind(reference: str) -> list[ast.stmt]:
    place, name = split_reference(reference)
    file: Path | None = Path(place).expanduser()
    if not place.endswith(".py"):
        file = _find_module(place, [])
    if file is None:
        return []
    reader = _Reader(file.resolve())
    reader.follow(file.resolve(), name or EVERYTHING)
    if not reader.used:
        reader.follow(file.resolve(), EVERYTHING)  # The name is a key in a registry, as in ms-swift's plugins.
    return reader.statements()


def _find_module(name: str, folders: list[Path]) -> Path | None:
    top, *inner = name.split(".")
    for folder in [*folders, *map(Path, sys.path)]:
        if file := _module_file(folder.joinpath(top, *inner)):
            return file
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(top)  # An editable install need not be on sys.path.
        if spec and spec.origin and spec.origin.endswith(".py"):
            return _module_file(Path(spec.origin.removesuffix("/__init__.py").removesuffix(".py"), *inner))
    return None


def _module_file(stem: Path) -> Path | None:
    for file in (stem / "__init__.py", Path(f"{stem}.py")):
        if file.is_file():
            return file.resolve()
    return None


class _Reader:
    """Follows names through top-level statements, and through imports of the user's other files."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.bodies: dict[Path, list[ast.stmt]] = {}
        self.followed: set[tuple[Path, str]] = set()
        self.used: set[ast.stmt] = set()

    def statements(self) -> list[ast.stmt]:
        """Returns the Python statements that the traced name depends on, with definitions sorted by name."""
        found: list[ast.stmt] = []
        for body in self.bodies.values():
            found += [statement for statement in body if statement in self.used]
        return sorted(found, key=lambda statement: getattr(statement, "name", ""))

    def follow(self, file: Path, name: str) -> None:
        """Collects the Python statements that a name in `file` depends on. The name may be dotted: `helpers.clean`."""
        # A stack, since chains can be longer than Python's. Stored digests depend on the order being depth first.
        stack = [self._visit(file, name)]
        while stack:
            if needed := next(stack[-1], None):
                stack.append(self._visit(*needed))
            else:
                stack.pop()

    def _visit(self, file: Path, name: str) -> Iterator[NameInFile]:
        """Collects the statements that define a name in `file`, and yields the names that they use."""
        if (file, name) in self.followed:
            return
        self.followed.add((file, name))
        if file not in self.bodies:
            self.bodies[file] = _parse(file)
        first = name.partition(".")[0]
        for statement in self.bodies[file]:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                yield from self._imported(file, statement, name)
            elif first == EVERYTHING or first in _affected_by(statement):
                yield from self._use(file, statement, name)

    def _use(self, file: Path, statement: ast.stmt, wanted: str) -> Iterator[NameInFile]:
        self.used.add(statement)
        names = list(_names_in(statement))
        for node in ast.walk(statement):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in [wanted, *names]:
                    yield from self._imported(file, node, name)
        for name in names:
            yield file, name

    def _imported(self, file: Path, statement: ast.Import | ast.ImportFrom, name: str) -> Iterator[NameInFile]:
        for alias in statement.names:
            bound = alias.asname or alias.name
            if bound == EVERYTHING:
                target = name
            elif name == EVERYTHING:
                target = alias.name
            elif name == bound or name.startswith(f"{bound}."):
                target = alias.name + name.removeprefix(bound)
            else:
                continue
            level = getattr(statement, "level", 0)
            module = getattr(statement, "module", None)
            yield from self._resolved(file, module.split(".") if module else [], target, level)

    def _resolved(self, file: Path, module: list[str], target: str, level: int) -> Iterator[NameInFile]:
        """Traces an imported, dotted Python name into its source file, which is its longest prefix that is a module."""
        parts = [*module, *target.split(".")]
        # A compiled module has no source. Going on to its package could lead back to this import without end.
        for length in range(len(parts), len(module) - 1, -1):
            found = None
            if level:
                found = _module_file(file.parents[level - 1].joinpath(*parts[:length]))
            elif length:
                found = _find_module(".".join(parts[:length]), [self.root.parent])
            if found:
                if level or not is_installed(found):
                    yield found, ".".join(parts[length:]) or EVERYTHING
                return


def _parse(file: Path) -> list[ast.stmt]:
    """Returns a file's top-level statements, without docstrings and the block that only runs in a script."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return []  # Importing the file reports this.
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | Definition) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    body = []
    for statement in tree.body:
        if not (isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"):
            body.append(statement)
    return body


def _names_in(node: ast.AST, local_names: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yields the dotted names that a Python syntax tree uses, except the local variables of its functions."""
    dotted = _dotted(node)
    if dotted:
        if dotted.partition(".")[0] not in local_names:
            yield dotted
        return
    body: list[ast.stmt] = []
    locals_in_body = local_names
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        body = node.body
        locals_in_body = local_names | _variables_of(node)
    for child in ast.iter_child_nodes(node):
        if child in body:
            yield from _names_in(child, locals_in_body)
        else:
            yield from _names_in(child, local_names)


def _variables_of(function: ast.FunctionDef | ast.AsyncFunctionDef) -> set[str]:
    names = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    for statement in function.body:
        if isinstance(statement, ast.Assign):
            names.update(target.id for target in statement.targets if isinstance(target, ast.Name))
    return names - _declared_global(function)


def _declared_global(statement: ast.stmt) -> set[str]:
    names: set[str] = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Global):
            names.update(node.names)
    return names


def _dotted(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value)):
        return f"{owner}.{node.attr}"
    return None


def _affected_by(statement: ast.stmt) -> set[str]:
    """Returns the names that a top-level statement binds, or whose objects it may change."""
    if isinstance(statement, Definition):
        names = {statement.name} | _declared_global(statement)
        for decorator in statement.decorator_list:
            if isinstance(decorator, ast.Call) and "register" in ast.unparse(decorator.func):
                names.add(ast.unparse(decorator.func).partition(".")[0])
        return names
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, Definition):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            names.add(next(_names_in(node), "").partition(".")[0])
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            names.add(next(_names_in(node.value.func), "").partition(".")[0])
    return names - {"print"}
