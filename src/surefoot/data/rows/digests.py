"""Brings a row to the form in which it is compared with another."""

import base64
from collections.abc import Mapping
from typing import Any


def plain(value: Any) -> Any:
    """Converts a value to plain JSON types that are the same whether it came from Python or from any kind of file."""
    if isinstance(value, str | int | float):
        return value
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if value is None or " at 0x" in str(value) or isinstance(value, set | frozenset):
        return None
    return str(value)
