"""Expands a word of the syntax tree: its quotes, variables, arithmetic and substitutions."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tree_sitter import Node

from surefoot.importers.shell.arithmetic import calculate
from surefoot.importers.shell.parse import parse, source_of
from surefoot.importers.shell.unknown import computed, in_empty_environment, is_known, unset

MAX_WORD_LENGTH = 2**20
MAX_WORK = 2**24
_BREAK = "\ufdd2"
"""The marker at which one word splits into several."""
_CHANGES_OF_CASE = {",,": str.lower, "^^": str.upper}
_LONGEST_TRIMMED = 4096

Variables = dict[str, list[str]]
"""Shell variables by name, each as an array, with one item if it is plain. The arguments are under `@`."""


class TooLarge(Exception):
    """Raised when a script's loops, calls or values grow beyond those of any launch script."""


@dataclass
class Budget:
    """Bounds all the work on one script, counted in characters, however it is spread over values and statements."""

    left: int = MAX_WORK

    def spend(self, amount: int) -> None:
        self.left -= amount
        if self.left < 0:
            raise TooLarge


@dataclass
class Expander:
    variables: Variables
    budget: Budget
    on_default: Callable[[str], None]
    """A callback that gets the name of each variable that is read while it is not set."""
    output_of: Callable[[Node], str]
    """A function that returns what the commands in a substitution print."""

    def words(self, nodes: Sequence[Node]) -> list[str]:
        """Expands shell syntax nodes with word splitting, as for a command's arguments or an array's items."""
        words = []
        for node in nodes:
            text = self._expand(node, splits=True)
            if not text and node.type in ("string", "raw_string") and "@" not in source_of(node):
                words.append("")
            words += filter(None, text.split(_BREAK))
        if sum(map(len, words)) > MAX_WORD_LENGTH:
            raise TooLarge
        return words

    def text(self, node: Node | None) -> str:
        """Expands a shell syntax node without word splitting, as for the value in an assignment."""
        if node is None:
            return ""
        return self._expand(node, splits=False).replace(_BREAK, " ")

    def number(self, node: Node) -> int | None:
        """Evaluates the shell arithmetic in `$(( ))` or `(( ))`, or returns None if its value is unknown."""
        expression = re.sub(r"^\$?\(\(|\)\)$|^\$\[|\]$", "", self._with_values(node).strip())
        return calculate(expression, self._value_of)

    def _with_values(self, node: Node) -> str:
        def expand(child: Node) -> str:
            if child.type.endswith("_expression"):
                return self._with_values(child)
            return self.text(child)

        return _join(node, node.start_byte, node.end_byte, expand)

    def _expand(self, node: Node, splits: bool) -> str:
        source = source_of(node)
        self.budget.spend(len(source))
        match node.type:
            case "raw_string" if _is_in_double_quotes(node):  # There, single quotes are plain text.
                return self.text(parse(f'name="{source}"').children[0].child_by_field_name("value"))
            case "raw_string":
                return source[1:-1]
            case "ansi_c_string":
                return source[2:-1].replace("\\n", "\n").replace("\\t", "\t")
            case "string":
                return self._between(node, node.start_byte + 1, node.end_byte - 1, splits=False)
            case "string_content":
                return re.sub(r'\\([$`"\\])', r"\1", source.replace("\\\n", ""))
            case "concatenation" | "command_name":
                return self._between(node, node.start_byte, node.end_byte, splits)
            case "simple_expansion" | "expansion":
                value = self._parameter(node)
            case "arithmetic_expansion":
                number = self.number(node)
                value = computed(source)
                if number is not None:
                    value = str(number)
            case "command_substitution":
                value = self.output_of(node)
            case "brace_expression" | "process_substitution":
                value = computed(source)
            case _:
                return re.sub(r"\\(.)", r"\1", source)
        self.budget.spend(len(value))
        if splits:
            return re.sub(r"[ \t\n]+", _BREAK, value)
        return value

    def _between(self, node: Node, start: int, end: int, splits: bool) -> str:
        return _join(node, start, end, lambda child: self._expand(child, splits))

    def _parameter(self, node: Node) -> str:
        """Expands a shell variable: `$NAME`, or `${NAME}` with any operator."""
        if not node.named_children:
            return computed(source_of(node))
        reference = node.named_children[0]
        name = source_of(reference)
        prefix = source_of(reference.prev_sibling).strip()
        items = self._items(reference)
        self.budget.spend(sum(len(item) + 1 for item in items or ()))
        if items is None and name.isidentifier():
            self.on_default(name)
        if prefix == "#" and name.endswith(("@]", "*]", "@", "*")):
            if not is_known("".join(items or ())):
                return computed(source_of(node))
            return str(len(items or ()))
        if prefix not in ("$", "${"):
            return computed(source_of(node))
        value = None
        if items is not None:
            value = _BREAK.join(items)
        if name.endswith(("*", "*]")) and value:
            value = value.replace(_BREAK, " ")

        operator = reference.next_sibling
        if operator is None or operator.type == "}":
            return _or_unset(value, name)

        def operand() -> str:
            return self._between(node, operator.end_byte, node.end_byte - 1, splits=False)

        if operator.type.lstrip(":") in ("-", "=", "+", "?"):
            return self._with_default(name, value, operator.type, operand)
        if operator.type == ":" and name == "@" and operand().isdecimal():
            return _BREAK.join([self._value_of("0"), *self.variables["@"]][int(operand()) :])
        if value is None or not is_known(value):
            return computed(source_of(node))
        self.budget.spend(min(len(value), _LONGEST_TRIMMED) ** 2 // 8)
        edited = _edit(value, operator.type, operand())
        if edited is None:
            return computed(source_of(node))
        return edited

    def _with_default(self, name: str, value: str | None, operator: str, operand: Callable[[], str]) -> str:
        is_set = value is not None
        if operator.startswith(":"):
            is_set = bool(in_empty_environment(value or ""))
        if operator.endswith("+"):
            if is_set:
                return operand()
            return ""
        if is_set:
            return value or ""
        if operator.endswith("?"):
            return unset(name)
        default = operand()
        if operator.endswith("="):
            self.variables[name] = [default]
        return default

    def _items(self, reference: Node) -> list[str] | None:
        """Returns the items that a reference to a shell variable or array selects, or None if it is not set."""
        name = source_of(reference)
        index = "0"
        if reference.type == "subscript":
            name = source_of(reference.child_by_field_name("name"))
            index = self.text(reference.child_by_field_name("index"))
        elif name == "#":
            return [str(len(self.variables["@"]))]
        elif name in ("@", "*"):
            return self.variables["@"] or None
        elif name.isdecimal() and name != "0":
            index = str(int(name) - 1)
            name = "@"
        items = self.variables.get(name, [])
        if index in ("@", "*"):
            return items or None
        position = calculate(index, self._value_of)
        if position is None:
            return [computed(source_of(reference))]
        if -len(items) <= position < len(items):
            return [items[position]]
        return None

    def _value_of(self, name: str) -> str:
        return "".join(self.variables.get(name, [])[:1])


def _join(node: Node, start: int, end: int, expand: Callable[[Node], str]) -> str:
    """Returns a shell syntax node's text from byte `start` to `end`, with the expansions inside it applied."""
    source = node.text or b""
    text = ""
    position = start
    for child in node.named_children:
        if child.start_byte < start:
            continue
        text += source[position - node.start_byte : child.start_byte - node.start_byte].decode()
        # Inside quotes, the grammar counts the spaces before a `$` as a part of the expansion.
        if child.type.endswith(("expansion", "substitution")):
            text += source_of(child).removesuffix(source_of(child).lstrip())
        text += expand(child)
        position = child.end_byte
        if len(text) > MAX_WORD_LENGTH:
            raise TooLarge
    return text + source[position - node.start_byte : end - node.start_byte].decode()


def _is_in_double_quotes(node: Node) -> bool:
    outer = node.parent
    while outer and outer.type in ("expansion", "concatenation"):
        outer = outer.parent
    return outer is not None and outer.type == "string"


def _or_unset(value: str | None, name: str) -> str:
    if value is not None:
        return value
    if re.fullmatch(r"\w+", name):
        return unset(name)
    if name.endswith(("@", "*", "@]", "*]")):
        return ""
    return computed(f"${{{name}}}")


def _edit(value: str, operator: str, operand: str) -> str | None:
    """Applies a shell `${NAME...}` operator that changes case, trims or replaces. Returns None for any other."""
    if len(value) + len(operand) > _LONGEST_TRIMMED:
        return None
    if operator in _CHANGES_OF_CASE:
        return _CHANGES_OF_CASE[operator](value)
    if operator in ("#", "##", "%", "%%"):
        return _trim(value, operator, operand)
    if operator in ("/", "//") and not re.search(r"[*?[]|^/|/.*/", operand):
        old, _, new = operand.partition("/")
        if operator == "/":
            return value.replace(old, new, 1)
        return value.replace(old, new)
    return None


def _trim(value: str, operator: str, pattern: str) -> str:
    lengths = list(range(len(value) + 1))
    if len(operator) == 2:  # The longest match.
        lengths.reverse()
    for length in lengths:
        cut = len(value) - length
        if operator.startswith("#") and fnmatchcase(value[:length], pattern):
            return value[length:]
        if operator.startswith("%") and fnmatchcase(value[cut:], pattern):
            return value[:cut]
    return value
