"""Reads the commands in a shell script, with the variables that it sets. Nothing is run, and our own are not read."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from surefoot.errors import InputError

MOST_BYTES = 2**20
UNKNOWN = "\ufdd1"
"""Marks a word whose value only a shell could tell."""

_EXPANSION = (
    r"\$\(\((?:[^()]|\([^()]*\))*\)\)|\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`|\$\{[^}]*\}|\$(?:[A-Za-z_]\w*|[\d@*])"
)
_PIECE = re.compile(
    rf"""(?P<space>[ \t]+|\\[ \t]*\n)|(?P<end>\n|;|&&|\|\|?|&(?!>))|(?P<redirect>[\d&]?[<>]+&?[ \t]*[^\s;|&]+)"""
    rf"""|'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)"|\\(?P<escaped>.)|(?P<expansion>{_EXPANSION})|(?P<plain>[^'"])""",
    re.DOTALL,
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_ARRAY = re.compile(r"^[ \t]*([A-Za-z_]\w*)=\(((?:[^()]|\([^()]*\))*)\)", re.MULTILINE)


@dataclass(frozen=True)
class Command:
    words: list[str]
    variables: dict[str, str]


def read_commands(path: Path) -> Iterator[Command]:
    text, variables = _text(path), {"HOME": "~"}
    for name, items in _ARRAY.findall(text):
        items = " ".join(re.sub(r"(^|\s)#.*", "", line).rstrip("\\ ") for line in items.split("\n"))
        text = text.replace(f'"${{{name}[@]}}"', items).replace(f"${{{name}[@]}}", items)
    for words in _split(_ARRAY.sub("", text), variables, path):
        own, words = {}, words[1:] if words[0] in ("export", "env", "then", "do") else words
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
            own[assignment[1]], words = assignment[2], words[1:]
        if words:
            yield Command(words, variables | own)
        else:
            variables |= own


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MOST_BYTES:
        raise InputError(f"{path} is larger than 1 MB, so it is no launch script.")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return (
        re.sub(r"\r\n?", "\n", content.decode("utf-16" if wide else "utf-8-sig", "replace")).replace("\xa0", " ") + "\n"
    )


def _split(text: str, variables: dict[str, str], path: Path) -> Iterator[list[str]]:
    """Command by command, so that each sees the variables that those before it set."""
    words: list[str] = []
    word, at = None, 0
    while at < len(text):
        if word is None and text[at] == "#":
            at = text.index("\n", at)
        if not (piece := _PIECE.match(text, at)):
            raise InputError(f"{path}:{text.count(chr(10), 0, at) + 1}: a quote is opened and never closed.")
        kind, at = piece.lastgroup or "", piece.end()
        if kind in ("space", "end", "redirect"):
            words, word = words if word is None else [*words, word], None
            if kind == "end" and words:
                yield words
                words = []
        elif (
            kind == "expansion"
            and not _ASSIGNMENT.match(word or "")
            and " " in (value := _expand(piece[0], variables))
            and UNKNOWN not in value
        ):
            first, *middle, last = value.split(" ")
            words, word = [*words, *filter(None, [(word or "") + first, *middle])], last or None
        elif kind in ("double", "expansion"):
            word = (word or "") + _expand(piece[kind].replace("\\\n", "").replace('\\"', '"'), variables)
        else:
            word = (word or "") + piece[kind]


def _expand(text: str, variables: dict[str, str]) -> str:
    def value(match: re.Match[str]) -> str:
        written = match[0]
        if written.startswith("$(("):
            return _arithmetic(written[3:-2], variables) or UNKNOWN + written
        if named := re.fullmatch(r"\$\{?(\w+|[@*])(?::?[-=](.*))?\}?", written.removesuffix("}"), re.DOTALL):
            default = None if named[2] is None else _expand(named[2].strip("\"'"), variables)
            known = "" if named[1] in "@*" else variables.get(named[1], default)
            return UNKNOWN + written if known is None else known
        return UNKNOWN + written

    return re.sub(_EXPANSION, value, text)[:MOST_BYTES]


def _arithmetic(text: str, variables: dict[str, str]) -> str | None:
    """Sums and products of whole numbers, which is what launch scripts work out."""
    text = re.sub(r"\$?\{?([A-Za-z_]\w*)\}?", lambda name: variables.get(name[1], "?"), text).replace(" ", "")
    while inner := re.search(r"\(([^()]*)\)", text):
        text = text.replace(inner[0], _arithmetic(inner[1], {}) or "?")
    if not re.fullmatch(r"\d{1,12}([-+*]\d{1,12}|/[1-9]\d{0,11}){0,20}", text):
        return None
    total = 0
    for sign, term in re.findall(r"([-+]?)([^-+]+)", text):
        product = 1
        for operation, number in re.findall(r"([*/]?)(\d+)", term):
            product = product // int(number) if operation == "/" else product * int(number)
        total += -product if sign == "-" else product
    return str(total)
