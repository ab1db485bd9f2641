"""The shell's whole-number arithmetic, as far as it is written like Python's."""

import ast
import math
import operator
import re
from collections.abc import Callable
from typing import Any

_LARGEST = 2**63
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: int(left / right),
    ast.Mod: math.fmod,
    ast.Pow: math.pow,
    ast.LShift: math.ldexp,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.And: all,
    ast.Or: any,
}


def calculate(expression: str, value_of: Callable[[str], str]) -> int | None:
    """Evaluates shell arithmetic, or returns None if it cannot. `value_of` gives a variable's text."""
    expression = re.sub(r"^([^?:]+)\?([^?:]+):([^?:]+)$", r"(\2) if (\1) else (\3)", " ".join(expression.split()))
    expression = expression.replace("&&", " and ").replace("||", " or ")
    if "#" in expression:  # A base, which Python would take for a comment.
        return None
    try:
        return _evaluate(ast.parse(expression, mode="eval").body, value_of)
    except (SyntaxError, ValueError, KeyError, ArithmeticError, RecursionError, MemoryError):
        return None


def _evaluate(node: ast.expr, value_of: Callable[[str], str]) -> int:
    match node:
        case ast.Constant(value=int(number)):
            result = number
        case ast.Name(id=name):
            result = int(value_of(name))
        case ast.UnaryOp(op=sign, operand=operand):
            result = _OPERATORS[type(sign)](_evaluate(operand, value_of))
        case ast.BinOp(left=left, op=operation, right=right):
            result = _OPERATORS[type(operation)](_evaluate(left, value_of), _evaluate(right, value_of))
        case ast.Compare(left=left, ops=[comparison], comparators=[right]):
            result = _OPERATORS[type(comparison)](_evaluate(left, value_of), _evaluate(right, value_of))
        case ast.BoolOp(op=connective, values=operands):
            result = _OPERATORS[type(connective)](_evaluate(operand, value_of) for operand in operands)
        case ast.IfExp(test=condition, body=chosen, orelse=otherwise):
            if not _evaluate(condition, value_of):
                chosen = otherwise
            result = _evaluate(chosen, value_of)
        case _:
            raise ValueError(node)
    if abs(result) > _LARGEST:
        raise OverflowError
    return int(result)
