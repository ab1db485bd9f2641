"""Reads a pair's `margin` column: by how much a reward model should prefer the better reply."""

import math
from contextlib import suppress

from surefoot.data.rows.columns import row_fields
from surefoot.data.rows.messages import UnusableRow
from surefoot.groups import Example


def margin_of(example: Example) -> float:
    """Returns a preference row's `margin`, or 0 if it has none. Raises UnusableRow if it is not a finite number."""
    value = row_fields(example.row, {}).get("margin")
    if value is None:
        return 0.0
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(float(value)) and not isinstance(value, bool):
            return float(value)
    raise UnusableRow("its margin is not a finite number")


def has_usable_margin(example: Example) -> bool:
    try:
        margin_of(example)
    except UnusableRow:
        return False
    return True
