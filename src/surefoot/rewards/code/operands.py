"""Rewrites a test's operators, so that an object which the solution made cannot decide a comparison for itself."""

import ast
import re
from functools import lru_cache

_COMPARING_CALL = re.compile(r"(np|numpy|operator)\.[\w.]+|(\w+\.)?(allclose|array_equal|assert_\w+|assert[A-Z]\w+)")
"""The library functions that apply operators to their arguments."""


@lru_cache(maxsize=16)
def guarded_statements(source: str) -> list[str]:
    """Returns a code test's statements with each operand wrapped, so that the model's objects cannot rig it."""
    tree = _Guard().visit(ast.parse(source))
    statements = [ast.unparse(statement) for statement in tree.body]
    future = "".join(f"{line}\n" for line in statements if line.startswith("from __future__ "))
    return [future + statement for statement in statements]


def _through(function: str, node: ast.expr) -> ast.expr:
    if isinstance(node, ast.Constant | ast.Starred):
        return node
    return ast.Call(ast.Name(function), [node], [])


class _Guard(ast.NodeTransformer):
    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if any(isinstance(sign, ast.Is | ast.IsNot) for sign in node.ops):
            return node
        node.left = _through("__deep_operand__", node.left)
        for index, sign in enumerate(node.ops):
            function = "__deep_operand__"
            if isinstance(sign, ast.In | ast.NotIn):
                function = "__container__"
            node.comparators[index] = _through(function, node.comparators[index])
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        formats_text = isinstance(node.left, ast.Constant) and isinstance(node.left.value, str)
        if not formats_text:
            node.left = _through("__operand__", node.left)
            node.right = _through("__operand__", node.right)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if _COMPARING_CALL.fullmatch(ast.unparse(node.func)):
            node.args = [_through("__deep_operand__", argument) for argument in node.args]
        return node
