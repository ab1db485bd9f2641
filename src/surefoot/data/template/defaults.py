"""Writes a run's system message and template variables into its chat template, as defaults for other programs.

They take one line before the template. `Template` drops that line, since surefoot's own jobs have settings for both.
"""

from collections.abc import Mapping
from typing import Any

from surefoot.data.template.render import Renderer

Source = str | dict[str, str]
"""A chat template, or several by their names."""
_MARK = "{# The defaults that this model was trained with, written by surefoot. #}"
# These are all that both Jinja and llama.cpp's reader of it need and understand.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})


def with_defaults(source: Source, renderer: Renderer, system: str | None) -> Source:
    """Returns a Jinja chat template with the run's template variables and `system` message written in as defaults."""
    if isinstance(source, dict):
        return {name: str(with_defaults(each, renderer, system)) for name, each in source.items()}
    statements = []
    for name, value in renderer.variables.items():
        if name.isidentifier() and name in source:
            statements += [f"if {name} is not defined", f"set {name} = {_literal(value)}", "endif"]
    if system:
        statements.append('if not messages or messages[0]["role"] not in ["system", "developer"]')
        statements += _statements_that_add(system, renderer)
        statements.append("endif")
    if not statements:
        return source
    line = "".join(f"{{% {statement} %}}" for statement in statements)
    return f"{_MARK}{line}\n{source}"


def without_defaults(source: Source) -> Source:
    if isinstance(source, dict):
        return {name: str(without_defaults(each)) for name, each in source.items()}
    if source.startswith(_MARK):
        return source.partition("\n")[2]
    return source


def _statements_that_add(system: str, renderer: Renderer) -> list[str]:
    if renderer.system.first:
        message = {"role": "system", "content": renderer.content(system)}
        return [f"set messages = {_literal([message])} + messages"]
    # The template has no place for it, so it opens the user's first turn.
    opening = _literal(renderer.content(f"{system}\n\n"))
    alone = _literal([{"role": "user", "content": renderer.content(system)}])
    return [
        'if messages and messages[0]["role"] == "user"',
        f'set messages = [{{"role": "user", "content": {opening} + messages[0]["content"]}}] + messages[1:]',
        "else",
        f"set messages = {alone} + messages",
        "endif",
    ]


def _literal(value: Any) -> str:
    """Returns the Jinja expression for plain data, on one line."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if value is None or isinstance(value, int | float):
        return str(value).lower()
    return '"' + str(value).translate(_ESCAPES) + '"'
