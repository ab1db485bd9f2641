"""Follows a script's assignments, conditions, loops and functions, and notes each program that it would start."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from tree_sitter import Node

from surefoot.errors import InputError
from surefoot.importers.files import find_beside, read_text
from surefoot.importers.shell.arithmetic import calculate
from surefoot.importers.shell.conditions import decide, negate
from surefoot.importers.shell.parse import first_error, line_of, parse, source_of
from surefoot.importers.shell.unknown import as_written, computed, in_empty_environment, is_known
from surefoot.importers.shell.words import Budget, Expander, TooLarge, Variables

STATEMENT_COST = 500
_SETS_UP_A_SHELL = re.compile(r"(^|/)(activate|conda\.sh|\.?bashrc|\.\w*profile|\.zshrc)$")
"""Matches the shell start-up files of the user's own environment, which are not read."""
_ASSIGNED_IN_ARITHMETIC = re.compile(r"\b\w++(?=\s*(?:[-+*/%]?=(?!=)|\+\+|--))|(?<=\+\+|--)\w+")
Status = bool | None
"""Whether a command succeeds. None if only running it could tell."""


@dataclass(frozen=True)
class Command:
    words: list[str]
    variables: dict[str, str]


@dataclass
class Script:
    commands: list[Command] = field(default_factory=list)
    guesses: list[str] = field(default_factory=list)
    """The conditions that could not be decided, where the answer changes a variable."""
    unread: dict[str, list[str]] = field(default_factory=dict)
    """Each source of variables that could not be read, with the variables that were later used without a value."""


def read_script(text: str, path: Path, environment: Mapping[str, str], arguments: Sequence[str]) -> Script:
    tree = parse(text)
    variables = {"HOME": ["~"], "PWD": ["."], "0": [str(path)], "BASH_SOURCE": [str(path)], "@": list(arguments)}
    for name, value in environment.items():
        variables[name] = [value]
    interpreter = _Interpreter(variables, {}, Script(), Budget(), path)
    try:
        for statement in _readable_statements(tree, path, interpreter.script):
            interpreter.run(statement)
    except (TooLarge, RecursionError):
        raise InputError(f"{path} loops or grows too much to be followed. Put the command in a file alone.") from None
    for source, names in interpreter.script.unread.items():
        if names:
            interpreter.script.guesses.append(
                f"`{source}` was not read, and may set {', '.join(names)}. Give their values with --env, or import "
                "the script where that file is."
            )
        elif not _SETS_UP_A_SHELL.search(source):
            interpreter.script.guesses.append(f"`{source}` was not read, and may change any variable set before it.")
    return interpreter.script


def _readable_statements(tree: Node, path: Path, script: Script) -> list[Node]:
    """Returns a shell script's statements that parse. Short ones that do not are skipped, unless they have flags."""
    statements = tree.children
    if tree.is_error:
        statements = [tree]
    readable = []
    for statement in statements:
        error = first_error(statement)
        source = source_of(statement)
        is_never_closed = statement.is_error and statement.end_byte == tree.end_byte
        if error is None:
            readable.append(statement)
        elif is_never_closed or "\n" in source.strip() or re.search(r"--\w|\w\.\w+=|^[\"']", source):
            raise InputError(
                f"{path}:{line_of(error)}: this cannot be read as shell: {source_of(error)[:60]!r}. Look for a quote, "
                "bracket or block that is opened and never closed, or simplify the line."
            )
        else:
            script.guesses.append(f"Line {line_of(error)} cannot be read, and is passed over: {source[:80]}")
    return readable


class _Return(Exception):
    """Raised by the shell's `return`, to leave a function or a sourced file."""


@dataclass
class _Interpreter:
    variables: Variables
    functions: dict[str, Node]
    script: Script
    budget: Budget
    path: Path

    def __post_init__(self) -> None:
        self.expander = Expander(self.variables, self.budget, self._note_default, self._output_of)
        self.printed: list[str] | None = []
        """The lines that the script has printed, or None once an external program has added to them."""
        self.call_depth = 0

    def run(self, node: Node) -> Status:
        self.budget.spend(STATEMENT_COST + len(self.variables))
        match node.type:
            case "command":
                return self._command(node)
            case "variable_assignment":
                self._assign(node, self.variables)
            case "unset_command":
                for name in self.expander.words(node.named_children):
                    self.variables.pop(name, None)
            case "function_definition":
                self.functions[source_of(node.child_by_field_name("name"))] = node.named_children[-1]
            case "test_command" | "compound_statement" if node.children[0].type == "((":
                self._forget(_ASSIGNED_IN_ARITHMETIC.findall(source_of(node)), node)
                number = self.expander.number(node)
                if number is None:
                    return None
                return number != 0
            case "test_command":
                return decide(self._test_words(node)[1:-1], self._find)
            case "negated_command":
                return negate(self._run_all(node.named_children))
            case "list":
                return self._list(node)
            case "if_statement":
                return self._if(node.children)
            case "case_statement":
                self._case(node)
            case "for_statement":
                self._for(node)
            case "while_statement" | "c_style_for_statement":
                # Such a loop retries a command, or reads options that were not given.
                self._look_into(node.children_by_field_name("body"))
            case "subshell":
                return self._copy()._run_all(node.named_children)
            case "redirected_statement":
                return self._redirected(node)
            case "program" | "compound_statement" | "do_group" | "pipeline" | "else_clause":
                return self._run_all(node.named_children)
            case "declaration_command" | "variable_assignments":
                if any(child.type == "command_substitution" for child in node.named_children):
                    self.script.unread.setdefault(source_of(node)[:80], [])  # As in `export $(cat .env)`.
                self._run_all([child for child in node.named_children if child.type == "variable_assignment"])
        return True

    def _run_all(self, nodes: Sequence[Node]) -> Status:
        status: Status = True
        for node in nodes:
            if node.is_named and node.type != "comment":
                status = self.run(node)
        return status

    def _copy(self) -> "_Interpreter":
        return _Interpreter(dict(self.variables), dict(self.functions), self.script, self.budget, self.path)

    def _look_into(self, nodes: Sequence[Node]) -> bool:
        """Notes the commands in a shell script's branch that is not taken. Returns whether it sets a variable."""
        branch = self._copy()
        branch._run_all(nodes)
        return branch.variables != self.variables

    def _guess(self, condition: Node, outcome: str) -> None:
        self.script.guesses.append(f"Line {line_of(condition)}: {source_of(condition)[:80]} is taken {outcome}.")

    def _forget(self, names: Sequence[str], statement: Node) -> None:
        """Marks as unknown the shell variables that a statement sets in a way that cannot be simulated."""
        for name in filter(str.isidentifier, names):
            self.variables[name] = [computed(source_of(statement))]

    def _assign(self, node: Node, variables: Variables) -> None:
        name, is_item, _ = source_of(node.child_by_field_name("name")).partition("[")
        if is_item:
            self._forget([name], node)
            return
        value = node.child_by_field_name("value")
        appends = any(child.type == "+=" for child in node.children)
        before = []
        if appends:
            before = self.variables.get(name, [])
        if value and value.type == "array":
            items = [child for child in value.named_children if child.type != "comment"]
            variables[name] = before + self.expander.words(items)
        else:
            variables[name] = ["".join(before[:1]) + self.expander.text(value), *before[1:]]
        self.budget.spend(sum(len(item) + 1 for item in variables[name]))

    def _redirected(self, node: Node) -> Status:
        """Simulates a shell command with a redirection, including later arguments that the parser took for targets."""
        body = node.child_by_field_name("body")
        if body is None:
            return True
        if body.type != "command":
            return self.run(body)
        later_arguments = []
        for redirect in node.children_by_field_name("redirect"):
            later_arguments += redirect.children_by_field_name("destination")[1:]
        return self._command(body, later_arguments)

    def _command(self, node: Node, later_arguments: Sequence[Node] = ()) -> Status:
        exported = dict(self.variables)
        for child in node.named_children:
            if child.type == "variable_assignment":
                self._assign(child, exported)
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument"), *later_arguments]
        words = self.expander.words(parts)
        if words[:1] == ["cd"]:
            words = [word for word in words if word not in ("--", "-P")]
        match words:
            case ["set", *rest] if "--" in rest:
                self.variables["@"] = rest[rest.index("--") + 1 :]
            case [] | [":" | "true" | "set" | "exit", *_]:
                return True
            case ["false"]:
                return False
            case ["test", *condition]:
                return decide(condition, self._find)
            case ["return", *_] if self.call_depth:
                raise _Return
            case ["shift", *steps]:
                self.variables["@"] = self.variables["@"][_as_count(steps) :]
            case ["let", *expressions]:
                self._forget(_ASSIGNED_IN_ARITHMETIC.findall(" ".join(expressions)), node)
            case ["read" | "mapfile" | "readarray", *names]:
                self._forget(names, node)
            case ["printf", "-v", name, *_]:
                self._forget([name], node)
            case ["expr", *terms] if (number := calculate(" ".join(terms), str)) is not None:
                self._print(str(number))
            case ["cd", folder]:
                self.variables["PWD"] = [posixpath.normpath(posixpath.join(*self.variables.get("PWD", []), folder))]
            case ["pwd"]:
                self._print(*self.variables.get("PWD", []))
            case ["echo", *text]:
                self._print(*text)
            case ["realpath", path] | ["readlink", "-f", path]:
                self._print(path)
            case ["dirname", path] | ["dirname", "--", path]:
                self._print(posixpath.dirname(path) or ".")
            case ["basename", path]:
                self._print(posixpath.basename(path.rstrip("/")))
            case ["source" | ".", name, *arguments]:
                self._source(name, arguments)
            case ["eval", text] if text and not is_known(text[0]) and " " not in text:
                self.script.unread.setdefault(f"eval {as_written(text)[:80]}", [])
            case ["eval", *text]:
                return self.run(parse(" ".join(text)))
            case [*_, "bash" | "sh", "-c" | "-lc", text]:
                return self._copy().run(parse(text))
            case [name, *arguments] if name in self.functions:
                return self._call(name, arguments)
            case _:
                values = {name: items[0] for name, items in exported.items() if items}
                self.script.commands.append(Command(words, values))
                self.printed = None
                return None
        return True

    def _find(self, name: str) -> Path | None:
        if not is_known(name):
            return None
        return find_beside(posixpath.join(*self.variables.get("PWD", []), name), self.path)

    def _source(self, name: str, arguments: list[str]) -> None:
        file = self._find(name)
        if file is None or _SETS_UP_A_SHELL.search(name):
            self.script.unread.setdefault(f"source {as_written(name)}", [])
            return
        text = read_text(file)
        self.budget.spend(4 * len(text))
        outer = {"BASH_SOURCE": self.variables.get("BASH_SOURCE", [])}
        self.variables["BASH_SOURCE"] = [str(file)]
        if arguments:
            outer["@"] = self.variables["@"]
            self.variables["@"] = arguments
        self.call_depth += 1
        with suppress(_Return):
            self._run_all(_readable_statements(parse(text), file, self.script))
        self.call_depth -= 1
        self.variables.update(outer)

    def _note_default(self, name: str) -> None:
        for names in self.script.unread.values():
            if name not in names:
                names.append(name)

    def _print(self, *words: str) -> None:
        if self.printed is not None:
            self.printed.append(" ".join(words))

    def _call(self, name: str, arguments: list[str]) -> Status:
        outer_arguments = self.variables["@"]
        self.variables["@"] = arguments
        self.call_depth += 1
        status = None
        with suppress(_Return):
            status = self.run(self.functions[name])
        self.call_depth -= 1
        self.variables["@"] = outer_arguments
        return status

    def _output_of(self, substitution: Node) -> str:
        inner = self._copy()
        inner._run_all(substitution.named_children)
        if not inner.printed:
            return computed(source_of(substitution).strip())
        return "\n".join(inner.printed)

    def _test_words(self, node: Node) -> list[str]:
        if node.type != "test_command" and not node.type.endswith("_expression"):
            return [self.expander.text(node)]
        words = []
        for child in node.children:
            words += self._test_words(child)
        return words

    def _condition(self, nodes: Sequence[Node]) -> Status:
        """Simulates the commands of a shell condition, discards what they print, and returns their status."""
        printed = self.printed
        status = self._run_all(nodes)
        self.printed = printed
        return status

    def _list(self, node: Node) -> Status:
        """Simulates a shell `&&` or `||` list. An undecidable left side is taken to fail, and gives None."""
        left, connective, right = (child for child in node.children if child.type != "comment")
        status = self._condition([left])
        if connective.type == "||":
            if status:
                return True
            before = dict(self.variables)
            right_status = self.run(right)
            if status is None and self.variables != before:
                self._guess(left, "to fail")
            if status is None and not right_status:
                return None
            return right_status
        if status:
            return self.run(right)
        if status is None and (self._look_into([right]) or source_of(right).startswith("echo")):
            self._guess(left, "to fail")
        return status

    def _if(self, children: Sequence[Node]) -> Status:
        """Simulates a shell `if` statement, given its syntax nodes, or those of an `elif` and the clauses after it."""
        then = [child.type for child in children].index("then")
        condition = [child for child in children[:then] if child.is_named]
        clauses = [child for child in children[then:] if child.type in ("elif_clause", "else_clause")]
        body = [child for child in children[then:] if child not in clauses]
        status = self._condition(condition)
        if status:
            return self._run_all(body)
        body_matters = status is None and self._look_into(body)
        before = dict(self.variables)
        if clauses and clauses[0].type == "elif_clause":
            self._if([*clauses[0].children, *clauses[1:]])
        else:
            self._run_all(clauses)
        if status is None and (body_matters or self.variables != before):
            self._guess(condition[0], "to fail")
        return True

    def _case(self, node: Node) -> None:
        subject = node.children_by_field_name("value")[0]
        value = in_empty_environment(self.expander.text(subject))
        for item in node.named_children:
            if item.type != "case_item":
                continue
            patterns = item.children_by_field_name("value")
            if not is_known(value):
                self._guess(subject, f"to be {source_of(patterns[0])}")
            elif not any(fnmatchcase(value, self.expander.text(pattern)) for pattern in patterns):
                continue
            self._run_all([child for child in item.named_children if child not in patterns])
            return

    def _for(self, node: Node) -> None:
        name = source_of(node.child_by_field_name("variable"))
        for item in self.expander.words(node.children_by_field_name("value")):
            self.variables[name] = [item]
            self._run_all(node.children_by_field_name("body"))


def _as_count(words: Sequence[str]) -> int:
    if words and words[0].isdecimal():
        return int(words[0])
    return 1
