"""The settings `prompt` and `system`, which shape each row's prompt and are saved with the model."""

import difflib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from surefoot.data.readers.text import column_key
from surefoot.data.rows import messages as chat
from surefoot.data.rows.columns import PROMPT_COLUMNS, Fields
from surefoot.data.rows.messages import Content, UnusableRow
from surefoot.errors import InputError, first_line

TASK_FILE = "surefoot.json"

_PIECE = re.compile(r"""\{\{|\}\}|\{([^\s{}"':][^{}"':\n]*)\}""")
"""A doubled brace, or a column's name in braces. Other braces, as in `\\boxed{}` and JSON, are text."""


@dataclass(frozen=True)
class Task:
    prompt: str | None = None
    system: str | None = None
    is_prompt_saved: bool = False
    """Whether `prompt` came with the model. Then a file that has none of its columns is read as it is."""

    @classmethod
    def saved_in(cls, folder: Path) -> Self:
        file = folder / TASK_FILE
        if not file.is_file():
            return cls()
        try:
            saved = json.loads(file.read_bytes())
            return cls(saved.get("prompt"), saved.get("system"), is_prompt_saved=True)
        except (ValueError, AttributeError) as error:
            raise InputError(f"{file} cannot be read ({first_line(error)}). Repair or remove it.") from None

    def save(self, folder: Path) -> None:
        if self.prompt or self.system:
            (folder / TASK_FILE).write_text(json.dumps({"prompt": self.prompt, "system": self.system}, indent=1) + "\n")

    @cached_property
    def columns(self) -> list[str]:
        """The data columns that the `prompt` format string names, in its order."""
        return list(dict.fromkeys(filter(None, _PIECE.findall(self.prompt or ""))))

    def fill(self, texts: Mapping[str, str]) -> str:
        """Fills the `prompt` format string with a text for each column. Braces in those texts stay as they are."""
        prompt = self.prompt or ""

        def filled(piece: re.Match[str]) -> str:
            if piece[1]:
                return texts[piece[1]]
            if "{{" in prompt:
                return piece[0][0]
            return piece[0]  # The end of a nested JSON object.

        return _PIECE.sub(filled, prompt)

    def with_prompt(self, fields: Fields, row: Mapping[str, Any]) -> Fields:
        """Returns the row's fields, with the filled `prompt` format in place of any prompt of its own."""
        cells = self._cells(row)
        if cells is None or _conversation_column(cells, fields):
            return fields
        texts = {name: chat.as_prompt_text(cell) for name, cell in cells.items()}
        if texts and not "".join(texts.values()).strip():
            raise UnusableRow("every column that `prompt` names is empty")
        kept = {role: value for role, value in fields.items() if role not in (*PROMPT_COLUMNS, "messages", "text")}
        return kept | {"prompt": self.fill(texts)}

    def finish(self, prompt: Content | None, fields: Fields, row: Mapping[str, Any]) -> Content | None:
        """Adds the system message to a row's prompt, and applies a chat's `prompt` format to its last user turn."""
        cells = self._cells(row)
        if cells and isinstance(prompt, list) and (column := _conversation_column(cells, fields)):
            texts = {name: chat.as_prompt_text(cell) for name, cell in cells.items() if name != column}
            for turn in reversed(prompt):
                if turn["role"] == "user":
                    turn["content"] = self.fill(texts | {column: turn["content"]})
                    break
        if not (self.system and prompt):
            return prompt
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if prompt[0]["role"] == "system":
            return prompt
        return [{"role": "system", "content": self.system}, *prompt]

    def _cells(self, row: Mapping[str, Any]) -> dict[str, Any] | None:
        """Returns a row's values for the columns that the `prompt` format names, or None if it does not apply."""
        if not self.prompt:
            return None
        by_key = {column_key(name): value for name, value in row.items()}
        if self.columns and not any(column_key(name) in by_key for name in self.columns):
            return None
        return {name: row.get(name, by_key.get(column_key(name))) for name in self.columns}

    def check_columns(self, file: str, present: Collection[Any]) -> None:
        keys = set(map(column_key, present))
        missing = [name for name in self.columns if column_key(name) not in keys]
        if not missing or (self.is_prompt_saved and missing == self.columns):
            return
        names = [str(name)[:40] for name in list(present)[:30]]
        fix = f"For braces as text, write {{{{{missing[0]}}}}}."
        if nearest := difflib.get_close_matches(missing[0], names, n=1):
            fix = f"Did you mean {{{nearest[0]}}}?"
        if self.is_prompt_saved:
            fix = "That format was saved with the model. Give another, or prompt='' for none."
        raise InputError(
            f"prompt={self.prompt!r} names {{{missing[0]}}}, but the columns of {file} are {', '.join(names)}. {fix}"
        )


NO_TASK = Task()


def _conversation_column(cells: Mapping[str, Any], fields: Fields) -> str | None:
    own = fields.get("messages", fields.get("prompt"))
    for name, cell in cells.items():
        if cell is not None and cell is own and chat.is_conversation(own):
            return name
    return None
