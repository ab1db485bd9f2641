"""Reads a JSON schema as the plain alternatives that it allows."""

from collections.abc import Iterator, Mapping
from typing import Any

MOST_NESTING = 16
JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}


def alternatives(schema: Any, root: Any, depth: int = 0) -> Iterator[dict[str, Any]]:
    """Yields schemas of one type each, with no reference or combinator at their top. `root` holds the definitions."""
    if not isinstance(schema, Mapping) or depth > MOST_NESTING:
        yield {}
        return
    own = dict(schema)
    if "const" in own:
        own["enum"] = [own.pop("const")]
    options: list[Any]
    if "$ref" in own:
        options = [_referred_to(own.pop("$ref"), root)]
    elif own.get("allOf"):
        options = [own["allOf"][0]]
        own["allOf"] = own["allOf"][1:]
    elif name := next(filter(own.get, ("anyOf", "oneOf")), None):
        options = own.pop(name)
    else:
        yield from _by_type(own)
        return
    for option in options:
        for inner in alternatives(option, root, depth + 1):
            yield from alternatives(_both(own, inner), root, depth + 1)


def _by_type(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    schema.pop("allOf", None)
    if "enum" in schema:
        for kind in dict.fromkeys(map(type, schema["enum"])):
            yield schema | {"type": JSON_TYPES[kind], "enum": [each for each in schema["enum"] if type(each) is kind]}
    elif isinstance(schema.get("type"), list):
        yield from (schema | {"type": kind} for kind in schema["type"])
    else:
        yield schema


def _both(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    both = first | second
    if "properties" in first:
        both["properties"] = first["properties"] | second.get("properties", {})
    if "required" in first:
        both["required"] = list(dict.fromkeys([*first["required"], *second.get("required", ())]))
    return both


def _referred_to(reference: Any, root: Any) -> Any:
    for key in str(reference).split("/")[1:]:
        root = root.get(key) if isinstance(root, Mapping) else None
    return root
