"""Decodes a text file in any common encoding, piece by piece, and holds what the row readers share."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from typing import Any

from surefoot.errors import InputError, log

ROW_LIMIT = 64 * 2**20
"""Most characters in one row. Files are read in pieces, so a longer row is refused before it fills the memory."""
NumberedRows = Iterator[tuple[int, Any]]
"""An iterator of rows, each with the number of the line that it starts on."""

PIECE_BYTES = 2**20


def too_large(file: str, line: int) -> InputError:
    return InputError(f"{file}:{line}: the row is over the limit of {ROW_LIMIT // 2**20} MB. Split or remove it.")


def column_key(name: object) -> str:
    """Normalises a column name, so that names match whatever their letter case and spacing."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def decode_pieces(read: Callable[[int], bytes], file: str, encoding: str | None) -> Iterator[str]:
    """Decodes a file in pieces, with every line ending as \\n. The first non-ASCII piece settles the encoding."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    decoder = None
    line = 1
    data = read(PIECE_BYTES)
    while data:
        following = read(PIECE_BYTES)
        if decoder is None and (encoding or not data.isascii() or b"\0" in data):
            decoder = codecs.getincrementaldecoder(encoding or _detected_encoding(data + following, file))()
        try:
            text = decoder.decode(data, final=not following) if decoder else data.decode("ascii")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            cause = f"not {error.encoding}"
            if "end of data" in error.reason:
                cause = "the file ends inside a character"
            raise InputError(f"{file}:{line}: {cause}. Repair the line, or {_name_it(file)}.") from None
        text = newlines.decode(text, final=not following)
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(f"{file}:{line}: this is not text. Save the rows as JSON Lines, CSV or parquet.")
        if line == 1:
            text = text.lstrip("\ufeff")
        yield text
        line += text.count("\n")
        data = following


def _detected_encoding(sample: bytes, file: str) -> str:
    # chardet takes UTF-8 with one stray byte for another encoding, which would garble every other line.
    text = sample.decode(errors="replace")
    if "\0" not in text and len(text) - len(text.encode("ascii", "ignore")) >= 2 * text.count("\ufffd"):
        return "utf-8"
    import chardet

    era = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO | chardet.EncodingEra.LEGACY_MAC
    encoding = (
        chardet.detect(sample, encoding_era=era, max_bytes=len(sample), prefer_superset=True)["encoding"] or "utf-8"
    )
    if not encoding.lower().startswith("utf"):
        log.warning(f"{file} is not UTF-8, and is read as {encoding}. If it is in another, {_name_it(file)}.")
    return encoding


def _name_it(file: str) -> str:
    return f"give the file's encoding, as in data='{{name: {file}, encoding: cp1251}}'"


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
