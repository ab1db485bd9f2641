"""Find the code in a completion, and what it needs around it to run."""

import ast
import builtins
import importlib
import re
import textwrap
import warnings
from functools import cache
from typing import Any, NamedTuple

_FENCE = re.compile(r"(?P<before>.*)(?<!`)(?P<ticks>`{3,})[ \t]*(?P<label>[\w+#-]*)[^`]*")
# Where two modules have the same name in them, the later one wins.
_STAR_IMPORTED_MODULES = (
    "string re datetime copy random statistics operator typing collections heapq bisect math itertools functools"
)
_OTHER_MODULES = "sys io json"


class _Block(NamedTuple):
    """A fenced block of Markdown."""

    label: str
    lines: list[str]


def extract_code(text: str) -> str:
    """The last Python block; else the last unlabelled block; else, with no fence, all the text."""
    blocks = _fenced_blocks(text)
    if not blocks:
        return text
    for labels in (("python", "python3", "py", "py3"), ("",)):
        for block in reversed(blocks):
            if block.label in labels:
                return "\n".join(block.lines)
    return ""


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
    """The sources to run, in order. An indented solution continues the prompt; a whole one follows its helpers."""
    indented = not _parses(code)
    sources = []
    if prompt:
        continued = f"{prompt.rstrip()}\n{code}"
        if indented and _parses(continued):
            return [continued]
        for stub in (prompt, f"{prompt.rstrip()}\n    pass"):
            if _parses(stub):
                sources.append(stub)
                break
    if indented:
        code = textwrap.dedent(code)
    sources.append(code)
    return sources


def as_script(code: str) -> str:
    """APPS and LiveCodeBench run a script as a function's body, so their solutions may `return` at the top level."""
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


def prelude(source: str) -> str:
    """Contest sites import common names in advance. Importing only those that are mentioned keeps the start quick."""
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


def _parses(source: str, flags: int = ast.PyCF_ONLY_AST) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source, "solution.py", "exec", flags)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
