"""Find the code in a completion, and what it needs around it to run."""

import ast
import builtins
import re
import textwrap
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

from surefoot.rewards.code.names import scope_of

_FENCE = re.compile(r"(?P<before>.*)(?<!`)(?P<ticks>`{3,})[ \t]*(?P<label>[\w+#-]*)[^`]*")
_READS_INPUT = re.compile(r"\binput *\(|\bfileinput\b|\bstdin\b|\b(open|read)\(0")
_FAKES_INPUT = re.compile(r"stdin *= *(io\.)?StringIO|\bpatch\(")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)
_MAX_BLOCKS = 20


class _Block(NamedTuple):
    """A fenced block of Markdown."""

    label: str
    lines: list[str]


def extract_code(text: str, wanted: Collection[str] = (), continues: bool = False) -> str:
    """Returns a reply's last code block that defines a `wanted` name, or with none wanted, the last that reads input.

    It comes with the definitions that it needs from other blocks. With `continues`, a function's body also counts.
    """
    fenced = _fenced_blocks(text)
    if not fenced:
        return text
    # A block that is labelled as Python is preferred, so those come last.
    blocks = ["\n".join(block.lines) for block in fenced if not block.label]
    blocks += ["\n".join(block.lines) for block in fenced if block.label in ("python", "python3", "py", "py3")]
    blocks = blocks[-_MAX_BLOCKS:]
    if len(blocks) < 2:
        return "".join(blocks)
    programs = [_with_definitions(blocks, index, wanted) for index in range(len(blocks))]
    if wanted:
        ranks = [_rank_as_module(block, wanted, continues) for block in blocks]
    else:
        ranks = [_rank_as_script(program) for program in programs]
    return programs[max(range(len(blocks)), key=lambda index: (ranks[index], index))]


def _rank_as_module(block: str, wanted: Collection[str], continues: bool) -> int:
    names = "|".join(map(re.escape, wanted))
    is_body = continues and not _parses(block, flags=0) and re.search(r"^\s+return\b", block, re.M)
    if is_body or re.search(rf"^\s*(async +def|def|class) +({names})\b|^({names}) *= *lambda\b", block, re.M):
        return 2
    return int(bool(re.search(rf"^({names}) *=", block, re.M)))


def _rank_as_script(program: str) -> int:
    program = textwrap.dedent(program)
    if not _parses(program):
        return 0
    program = re.sub(r"(?m)(^|\s)# .*", "", program)
    if _READS_INPUT.search(program) and not _FAKES_INPUT.search(program):
        return 2
    return int("print" in program)


def _with_definitions(blocks: list[str], index: int, wanted: Collection[str]) -> str:
    """Returns one of a reply's code blocks, preceded by the definitions from its others that it or the tests need."""
    code = textwrap.dedent(blocks[index])
    if not _parses(code, flags=0) or "__future__" in code:
        return blocks[index]
    statements = []
    for position, block in enumerate(map(textwrap.dedent, blocks)):
        if position != index and _parses(block, flags=0):
            for node in ast.parse(block).body:
                is_constant = position < index and isinstance(node, ast.Assign | ast.AnnAssign)
                if is_constant or isinstance(node, _DEFINITIONS):
                    statements.append(ast.unparse(node))
    bound = set(scope_of(code).bound)
    missing = (set(wanted) | (scope_of(code).free - set(vars(builtins)))) - bound
    definers = {name: statement for statement in statements for name in scope_of(statement).bound}
    needed = set()
    while missing:
        name = missing.pop()
        bound.add(name)
        if name in definers:
            needed.add(definers[name])
            missing |= scope_of(definers[name]).free - bound - set(vars(builtins))
    if not needed:
        return blocks[index]
    return "\n".join([*(statement for statement in statements if statement in needed), code])


def _fenced_blocks(text: str) -> list[_Block]:
    blocks: list[_Block] = []
    open_ticks = ""  # The fence of the block that the line is in.
    for line in text.replace("\r\n", "\n").split("\n"):
        if open_ticks:
            if line.strip().startswith(open_ticks) or line.rstrip().endswith(open_ticks):
                line = line.partition(open_ticks)[0]
                open_ticks = ""
            blocks[-1].lines.append(line)
        elif "```" in line:
            fence = _FENCE.fullmatch(line[-200:])
            if fence and fence["before"].count("```") % 2 == 0:
                blocks.append(_Block(fence["label"].lower(), []))
                open_ticks = fence["ticks"]
    return blocks


def solution_sources(code: str, prompt: str) -> list[str]:
    """Returns a coding task's sources to run, in order. An indented solution continues the prompt; others follow it."""
    if _parses(code):
        return [prompt_as_code(prompt), code]
    continued = f"{prompt.rstrip()}\n{code}"
    if prompt and _parses(continued):
        return [continued]
    return [prompt_as_code(prompt), textwrap.dedent(code)]


def prompt_as_code(prompt: str) -> str:
    """Returns a coding prompt's imports, helpers and unfinished function as runnable Python, or "" if it is prose."""
    for stub in (prompt, f"{prompt.rstrip()}\n    pass", f"{prompt.rstrip()}\n        pass"):
        if _parses(stub, flags=0):
            return stub
    return ""


def as_script(code: str) -> str:
    """Wraps a script that has a top-level `return` in a function, as APPS and LiveCodeBench run it."""
    if _parses(code, flags=0) or not _parses(code):
        return code
    wrapper: Any = ast.parse("def __script__(): pass\n__script__()")
    statements = ast.parse(code).body
    imports: list[ast.stmt] = []
    for node in statements:
        if isinstance(node, ast.ImportFrom):  # `import *` must stay outside.
            imports.append(node)
        else:
            wrapper.body[0].body.append(node)
    try:
        return ast.unparse(ast.Module(imports + wrapper.body, []))
    except (ValueError, RecursionError):
        return code


def _parses(source: str, flags: int = ast.PyCF_ONLY_AST) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source, "solution.py", "exec", flags)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
