"""Parses a script's text into tree-sitter's syntax tree."""

import re

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_ARITHMETIC_IN_DEFAULT = re.compile(r"""(\$\{\w+:?[-=][^"'{}$\n]*)(\$\(\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)\))""")
"""Matches `${A:-$((B * 2))}`, which the grammar reads as a command unless it is quoted."""
_LIST_AS_DEFAULT = re.compile(r"(\$\{\w+:?[-=])\[")
"""Matches `${A:-['x']}`, which the grammar reads only if the bracket is escaped."""
_COMMENT_IN_COMMAND = re.compile(r"`\s*#[^`\n]*`")


def parse(text: str) -> Node:
    text = re.sub(r"\\[ \t]+\n", "\\\\\n", text + "\n")  # Editors leave spaces after a continuation.
    # The grammar takes every continuation for a space, also one inside a word.
    text = re.sub(r"(?m)^([^#\n]*[^\s\\])\\\n(?=\S)", r"\1", text)
    text = _ARITHMETIC_IN_DEFAULT.sub(r'\1"\2"', text)
    text = _LIST_AS_DEFAULT.sub(r"\1\\[", text)
    text = _COMMENT_IN_COMMAND.sub("", text)
    return Parser(Language(tree_sitter_bash.language())).parse(text.encode()).root_node


def source_of(node: Node | None) -> str:
    if node is None or node.text is None:
        return ""
    return node.text.decode(errors="replace")


def line_of(node: Node) -> int:
    return node.start_point[0] + 1


def first_error(node: Node) -> Node | None:
    if not node.has_error:
        return None
    if not node.is_error:
        for child in node.children:
            if error := first_error(child):
                return error
    return node
