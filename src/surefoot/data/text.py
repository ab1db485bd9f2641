"""Decodes a text file in any common encoding, piece by piece, and holds what the row readers share."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from surefoot.errors import InputError, log

ROW_LIMIT = 64 * 2**20
"""Most characters in one row. Files are read in pieces, so a longer row is refused before it fills the memory."""
NumberedRows = Iterator[tuple[int, Any]]
"""Each row with the number of the line that it starts on."""

PIECE_BYTES = 2**20


def too_large(file: str, line: int) -> InputError:
    return InputError(f"{file}:{line}: the row is over the limit of {ROW_LIMIT // 2**20} MB. Split or remove it.")


def column_key(name: object) -> str:
    """Column names match whatever their letter case and spacing."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def decode_pieces(read: Callable[[int], bytes], file: str) -> Iterator[str]:
    """The text in pieces, with every line ending as \\n. The first piece that is not ASCII settles the encoding."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    decoder = None
    line = 1
    data = read(PIECE_BYTES)
    encoding: str = json.detect_encoding(data)  # It tells UTF-16 and UTF-32 in any text, with or without a mark.
    while data:
        following = read(PIECE_BYTES)
        if decoder is None and not (encoding == "utf-8" and data.isascii()):
            if encoding == "utf-8":
                encoding = _narrow_encoding(data + following, file)
            decoder = codecs.getincrementaldecoder(encoding)()
        try:
            text = decoder.decode(data, final=not following) if decoder else data.decode("ascii")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            cause = f"not {error.encoding}"
            if "end of data" in error.reason:
                cause = "the file ends inside a character"
            raise InputError(f"{file}:{line}: {cause}. Repair the line, or save the file again as UTF-8.") from None
        text = newlines.decode(text, final=not following)
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(f"{file}:{line}: this is not text. Save the rows as JSON Lines, CSV or parquet.")
        if line == 1:
            text = text.lstrip("\ufeff")
        yield text
        line += text.count("\n")
        data = following


def _narrow_encoding(sample: bytes, file: str) -> str:
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample)
    damaged = len(re.findall("[\udc80-\udcff]", text))
    non_ascii = len(text) - len(text.encode("ascii", "ignore"))
    if damaged <= non_ascii - damaged:
        return "utf-8"  # Mostly valid, so a stray byte is an error on its line, and no sign of another encoding.
    # Western text has single accented letters among ASCII ones; Chinese has runs of two-byte characters.
    runs = re.findall(rb"[\x80-\xff]+", sample)
    single_bytes = sum(len(run) == 1 for run in runs)
    encoding = "cp1252" if single_bytes > len(runs) / 2 else "gb18030"
    log.warning(f"{file} is not UTF-8 and is read as {encoding}. If its text looks wrong, save it as UTF-8.")
    return encoding


def split_lines(pieces: Iterator[str], file: str) -> Iterator[str]:
    unfinished: list[str] = []  # The parts of a line that spans several pieces.
    number = 1
    for piece in pieces:
        parts = piece.split("\n")
        if sum(map(len, unfinished)) + len(parts[0]) > ROW_LIMIT:
            raise too_large(file, number)
        remainder = parts.pop()
        for part in parts:
            yield "".join([*unfinished, part, "\n"])
            unfinished.clear()
        unfinished.append(remainder)
        number += len(parts)
    last_line = "".join(unfinished).rstrip("\x1a")
    if last_line:
        yield last_line
