"""The hint: a column that a teacher is shown, and its student is not."""

from dataclasses import replace

from surefoot.data.readers.text import column_key
from surefoot.data.rows.messages import UnusableRow, as_prompt_text
from surefoot.groups import Example


def with_hint(example: Example, column: str) -> Example:
    """Appends a row's hint column, which only the teacher sees, to its last user turn after a blank line."""
    cells = {column_key(name): value for name, value in example.row.items()}
    hint = as_prompt_text(cells.get(column_key(column)))
    if not hint.strip():
        raise UnusableRow(f"it has nothing in the column {column!r} (distill.hint)")
    if isinstance(example.prompt, str):
        return replace(example, prompt=f"{example.prompt}\n\n{hint}")
    messages = list(example.prompt or ())
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "user":
            messages[index] = messages[index] | {"content": f"{messages[index]['content']}\n\n{hint}"}
            return replace(example, prompt=messages)
    raise UnusableRow("it has no user turn to which the hint could be added (distill.hint)")
