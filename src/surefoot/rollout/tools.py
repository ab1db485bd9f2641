"""The tools that the model is offered: the user's functions, the built-in `python`, and those of MCP servers."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from surefoot.data.template.schemas import alternatives
from surefoot.errors import InputError, first_line
from surefoot.plugins import is_mcp_server, load_function, name_of
from surefoot.rollout import mcp_tools


@dataclass(frozen=True)
class Toolset:
    schemas: list[dict[str, Any]]
    """The tools' JSON schemas, as chat templates take them."""
    servers: dict[str, str]
    """The `mcp:` setting behind each tool that has one, by the tool's name."""


def python(code: str) -> str:
    """Runs a Python script, and returns what it printed."""
    from surefoot.rewards.code.sandbox import run_python

    result = run_python(code)
    if result.status == "ok":
        return result.stdout
    reason: str = result.status
    if result.status == "failed":
        reason = result.stderr.strip().rpartition("\n")[2]  # The traceback's last line.
    return f"{result.stdout}Error: {reason}"


def _load_tool(tool: Any) -> Callable[..., Any]:
    if tool == "python":
        return python
    if callable(tool):
        return tool
    return load_function(tool, "tools")


def find_functions(given: Sequence[Any]) -> dict[str, Callable[..., Any]]:
    tools = [_load_tool(tool) for tool in given if not is_mcp_server(tool)]
    return {name_of(tool): tool for tool in tools}


def describe_tools(given: Sequence[Any], variables: Sequence[str] = ()) -> Toolset:
    """Collects the tools' schemas, asking each MCP server. `variables` names the env vars that its command gets."""
    functions = []
    servers: dict[str, str] = {}
    for tool in given:
        if is_mcp_server(tool):
            listed = mcp_tools.list_tools(tool, variables)
            functions += listed
            servers |= {function["name"]: tool for function in listed}
        else:
            functions.append(_describe_function(_load_tool(tool)))
    names = [function["name"] for function in functions]
    if len(set(names)) < len(names) or "<lambda>" in names:
        raise InputError(
            f"tools: the model calls each by its name, so each needs its own. They are {', '.join(names)}."
        )
    for function in functions:
        function["parameters"] = _trimmed(function["parameters"])
    return Toolset([{"type": "function", "function": function} for function in functions], servers)


def _describe_function(tool: Callable[..., Any]) -> dict[str, Any]:
    name = name_of(tool)
    try:
        schema = TypeAdapter(tool).json_schema()  # type: ignore[arg-type]
    except Exception as error:
        raise InputError(f"tools: the parameters of {name} cannot be put as JSON. {first_line(error)}") from None
    return {"name": name, "description": inspect.getdoc(tool) or "", "parameters": schema}


def _trimmed(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool's JSON schema of parameters without titles and other keys that would only cost tokens."""
    if "$ref" in schema:  # Many templates show only what stands under `properties`.
        first, *others = alternatives(schema, schema)
        schema = schema if others else first
    for parameter in schema.setdefault("properties", {}).values():
        if isinstance(parameter, dict):
            parameter.pop("title", None)
    kept = ("type", "properties", "required", "$defs", "definitions", "$ref", "oneOf", "anyOf", "allOf")
    return {key: schema[key] for key in kept if key in schema}
