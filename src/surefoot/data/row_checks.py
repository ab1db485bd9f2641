"""Refuses a row that would be trained as something other than it says."""

from contextlib import suppress
from typing import Any

from surefoot.data.rows.messages import UnusableRow, structure
from surefoot.data.template import Template
from surefoot.errors import InputError
from surefoot.groups import Example

TOKEN_COLUMNS = frozenset(
    [
        "input_ids",
        "labels",
        "completion_mask",
        "assistant_masks",
        "chosen_ids",
        "rejected_ids",
        "chosen_input_ids",
        "rejected_input_ids",
    ]
)
"""The pre-tokenised columns that TRL trains on in place of the text, or masks the text with."""


def check_keeps_meaning(example: Example, template: Template) -> None:
    processor = template.image_processor
    if example.images and processor and processor.flaw:
        raise InputError(f"{example.where} has an image, but {processor.flaw}")
    for name in example.template_variables or ():
        if template.is_reserved(name):
            raise InputError(
                f"{example.where}: chat_template_kwargs.{name} is filled in by surefoot or transformers. Remove it. "
                "Tools go in a `tools` column."
            )
    if example.replies and (column := _token_column(example)):
        raise InputError(
            f"{example.where}: the column {column} is pre-tokenised, and surefoot trains on a row's text. Remove the "
            "column. To leave out a turn, give it `weight: 0`."
        )


def _token_column(example: Example) -> str | None:
    """Returns the name of a column that holds a number for each token, if the row has one."""
    if TOKEN_COLUMNS.isdisjoint(example.row):
        return None
    for name in sorted(TOKEN_COLUMNS.intersection(example.row)):
        value: Any = None
        with suppress(UnusableRow):
            value = structure(example.row[name], name)
        is_numbers = isinstance(value, list) and len(value) > 1 and all(isinstance(item, int) for item in value)
        # A list of class labels is no mask.
        if is_numbers and (name != "labels" or -100 in value):
            return name
    return None
