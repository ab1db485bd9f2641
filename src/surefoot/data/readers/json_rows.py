"""Reads rows from JSON and JSON Lines, without holding the whole file in memory."""

import json
import re
import sys
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from surefoot.data.readers import text
from surefoot.data.readers.text import NumberedRows, too_large
from surefoot.errors import InputError, first_line

_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # Joined files have byte-order marks inside; DOS tools end with Ctrl-Z.
_WRAPPER_KEYS = {"data", "rows", "records", "examples", "items", "instances", "train"}
# Rows share one copy of each key, which is a third of the memory of short rows.
_JSON = json.JSONDecoder(object_pairs_hook=lambda pairs: {sys.intern(key): value for key, value in pairs})


class JsonReader:
    """Streams the items of a JSON array, or a series of JSON values, with their line numbers."""

    def __init__(self, pieces: Iterator[str], file: str) -> None:
        self.pieces = pieces
        self.file = file
        self.buffer = ""
        self.position = 0
        self.line = 1

    def values(self) -> NumberedRows:
        while first := self._peek():
            if first != "[":
                yield self.line, self._parse_value()
                continue
            self.position += 1
            while self._peek() != "]":
                yield self.line, self._parse_value()
                if self._peek() == ",":
                    self.position += 1
            self.position += 1

    def _peek(self) -> str:
        """Skips white space in the JSON text, and returns the next character without consuming it, or "" at the end."""
        while True:
            space = _SPACE.match(self.buffer, self.position)
            assert space
            self._advance(space.end())
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def _advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.position, to)
        self.position = to

    def _read_more(self) -> bool:
        """Doubles the JSON reader's buffer of unread text, so that reparsing a long row stays linear."""
        unread = len(self.buffer) - self.position
        if unread > text.ROW_LIMIT:
            raise too_large(self.file, self.line)
        piece_count = 1 + min(unread, text.ROW_LIMIT - unread) // text.PIECE_BYTES
        more = "".join(islice(self.pieces, piece_count))
        if not more:
            return False
        self.buffer = self.buffer[self.position :] + more
        self.position = 0
        return True

    def _parse_value(self) -> Any:
        while True:
            try:
                value, end = _JSON.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or len(self.buffer) - error.pos < 12
                if not (unfinished and self._read_more()):
                    raise self._syntax_error(error) from None
            except (RecursionError, ValueError) as error:
                raise InputError(f"{self.file}:{self.line}: {first_line(error)}. Simplify or remove the row.") from None
            else:
                if end - self.position > text.ROW_LIMIT:
                    raise too_large(self.file, self.line)
                self._advance(end)
                return value

    def _syntax_error(self, error: json.JSONDecodeError) -> InputError:
        where = f"{self.file}:{self.line}"
        rest = self.buffer[error.pos :].strip()
        in_open_string = error.msg.startswith(("Unterminated", "Invalid control"))
        if not rest or (in_open_string and "\n" not in rest):
            return InputError(f"{where}: the JSON is cut off or lacks a closing quote. Complete or remove this row.")
        line = self.line + self.buffer.count("\n", self.position, error.pos)
        return InputError(
            f"{where}: not valid JSON ({error.msg.removesuffix(' at')} on line {line}, at {rest[:30]!r}). "
            "Repair or remove the row. JSON has double quotes, no comments, and no comma before a closing brace."
        )


def unwrap_rows(values: NumberedRows) -> NumberedRows:
    """Returns the rows inside a JSON file that is one object, such as {"data": [...]}, or else the file's values."""
    head = list(islice(values, 2))
    if len(head) == 1:
        _, wrapper = head[0]
        if isinstance(wrapper, dict):
            list_keys = [key for key, value in wrapper.items() if isinstance(value, list)]
            if len(list_keys) == 1 and list_keys[0] in _WRAPPER_KEYS:
                rows = wrapper[list_keys[0]]
                if all(isinstance(row, dict) for row in rows):
                    return enumerate(rows, 1)
    return chain(head, values)
