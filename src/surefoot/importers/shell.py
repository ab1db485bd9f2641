"""Reads a shell script's commands and the variables that it sets. Nothing is run, and our environment is not read."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from surefoot.errors import InputError

MAX_BYTES = 2**20
UNKNOWN = "\ufdd1"
"""Marks a word whose value only a shell could tell."""

_EXPANSION = (
    r"\$\(\((?:[^()]|\([^()]*\))*\)\)|\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`|\$\{[^}]*\}|\$(?:[A-Za-z_]\w*|[\d@*])"
)
_TOKEN = re.compile(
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
    text = _read_script(path)
    variables = {"HOME": "~"}
    for name, items in _ARRAY.findall(text):
        items = " ".join(re.sub(r"(^|\s)#.*", "", line).rstrip("\\ ") for line in items.split("\n"))
        text = text.replace(f'"${{{name}[@]}}"', items).replace(f"${{{name}[@]}}", items)
    for words in _split_commands(_ARRAY.sub("", text), variables, path):
        if words[0] in ("export", "env", "then", "do"):
            words = words[1:]
        assigned = {}
        while words:
            assignment = _ASSIGNMENT.fullmatch(words[0])
            if not assignment:
                break
            assigned[assignment[1]] = assignment[2]
            words = words[1:]
        if words:
            yield Command(words, variables | assigned)
        else:
            variables |= assigned


def _read_script(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than 1 MB, so it is no launch script.")
    encoding = "utf-8-sig"
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    text = re.sub(r"\r\n?", "\n", content.decode(encoding, "replace"))
    return text.replace("\xa0", " ") + "\n"


def _split_commands(text: str, variables: dict[str, str], path: Path) -> Iterator[list[str]]:
    """Command by command, so that each sees the variables that those before it set."""
    words: list[str] = []
    word = None  # None between words, since a quoted word may be empty.
    position = 0
    while position < len(text):
        if word is None and text[position] == "#":
            position = text.index("\n", position)
        token = _TOKEN.match(text, position)
        if not token:
            line = text.count("\n", 0, position) + 1
            raise InputError(f"{path}:{line}: a quote is opened and never closed.")
        kind = token.lastgroup or ""
        position = token.end()
        if kind in ("space", "end", "redirect"):
            if word is not None:
                words.append(word)
                word = None
            if kind == "end" and words:
                yield words
                words = []
            continue

        word = word or ""
        if kind == "expansion" and not _ASSIGNMENT.match(word):
            value = _expand(token[0], variables)
            if " " in value and UNKNOWN not in value:  # Outside quotes, it splits into several words.
                *finished, last = value.split(" ")
                finished[0] = word + finished[0]
                words += filter(None, finished)
                word = last or None
                continue
        if kind in ("double", "expansion"):
            word += _expand(token[kind].replace("\\\n", "").replace('\\"', '"'), variables)
        else:
            word += token[kind]


def _expand(text: str, variables: dict[str, str]) -> str:
    def replacement(match: re.Match[str]) -> str:
        value = _evaluate(match[0], variables)
        if value is None:
            return UNKNOWN + match[0]
        return value

    return re.sub(_EXPANSION, replacement, text)[:MAX_BYTES]


def _evaluate(expansion: str, variables: dict[str, str]) -> str | None:
    """The value of one expansion, such as `${NAME:-default}`. None if only a shell could tell."""
    if expansion.startswith("$(("):
        return _arithmetic(expansion[3:-2], variables)
    reference = re.fullmatch(r"\$\{?(\w+|[@*])(?::?[-=](.*))?\}?", expansion.removesuffix("}"), re.DOTALL)
    if not reference:
        return None
    name, default = reference.groups()
    if default is not None:
        default = _expand(default.strip("\"'"), variables)
    if name in "@*":
        return ""
    return variables.get(name, default)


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
            if operation == "/":
                product //= int(number)
            else:
                product *= int(number)
        if sign == "-":
            total -= product
        else:
            total += product
    return str(total)
