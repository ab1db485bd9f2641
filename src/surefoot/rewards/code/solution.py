"""Find the code in a completion, and what it needs around it to run."""

import ast
import builtins
import importlib
import re
import textwrap
import warnings
from functools import cache
from typing import Any

_FENCE = re.compile(r"(?P<before>.*)(?<!`)(?P<ticks>`{3,})[ \t]*(?P<label>[\w+#-]*)[^`]*")
# Where two modules have the same name in them, the later one wins.
_OPEN_MODULES = (
    "string re datetime copy random statistics operator typing collections heapq bisect math itertools functools"
)
_OTHER_MODULES = "sys io json"


def extract_code(text: str) -> str:
    """The last Python block; else the last unlabelled block; else, with no fence, all the text."""
    blocks: list[tuple[re.Match[str], list[str]]] = []
    inside = False
    for line in text.replace("\r\n", "\n").split("\n"):
        if inside:
            opening, lines = blocks[-1]
            inside = not (line.strip().startswith(opening["ticks"]) or line.rstrip().endswith(opening["ticks"]))
            lines.append(line if inside else line.partition(opening["ticks"])[0])
        elif "```" in line and (fence := _FENCE.fullmatch(line[-200:])) and fence["before"].count("```") % 2 == 0:
            blocks.append((fence, []))
            inside = True
    for labels in (("python", "python3", "py", "py3"), ("",)):
        if found := [lines for opening, lines in blocks if opening["label"].lower() in labels]:
            return "\n".join(found[-1])
    return "" if blocks else text


def complete(code: str, prompt: str) -> list[str]:
    """The sources to run, in order. An indented solution continues the prompt; a whole one follows its helpers."""
    indented = not _parses(code)
    if prompt and indented and _parses(continued := f"{prompt.rstrip()}\n{code}"):
        return [continued]
    stubs = [stub for stub in (prompt, f"{prompt.rstrip()}\n    pass") if prompt and _parses(stub)]
    return [*stubs[:1], textwrap.dedent(code) if indented else code]


def as_script(code: str) -> str:
    """APPS and LiveCodeBench run a script as a function's body, so their solutions may `return` at the top level."""
    if _parses(code, flags=0) or not _parses(code):
        return code
    wrapper: Any = ast.parse("def __script__(): pass\n__script__()")
    statements = ast.parse(code).body
    imports = [node for node in statements if isinstance(node, ast.ImportFrom)]  # `import *` must stay outside.
    wrapper.body[0].body += [node for node in statements if not isinstance(node, ast.ImportFrom)]
    try:
        return ast.unparse(ast.Module(imports + wrapper.body, []))
    except (ValueError, RecursionError):
        return code


def prelude(source: str) -> str:
    """Contest sites import common names in advance. Importing only those that are mentioned keeps the start quick."""
    imports = _imports()
    lines = [imports[name] for name in sorted(imports.keys() & set(re.findall(r"(?<![\w.])\w+", source)))]
    return "\n".join([*lines, "import sys", "sys.setrecursionlimit(50_000)", "sys.set_int_max_str_digits(0)", ""])


@cache
def _imports() -> dict[str, str]:
    imports = {}
    for module_name in _OPEN_MODULES.split():
        module = importlib.import_module(module_name)
        for name in getattr(module, "__all__", dir(module)):
            if not name.startswith("_") and not hasattr(builtins, name):
                imports[name] = f"from {module_name} import {name}"
    return imports | {name: f"import {name}" for name in f"{_OPEN_MODULES} {_OTHER_MODULES}".split()}


def _parses(source: str, flags: int = ast.PyCF_ONLY_AST) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source, "solution.py", "exec", flags)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
