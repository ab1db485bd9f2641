"""Finds text that a row has and the model never sees, by comparing the row with what was rendered from it."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from surefoot.data.dataset import DataSet
from surefoot.data.readers.text import column_key
from surefoot.data.rows.messages import REASONING_KEYS, UnusableRow, structure, without_nulls
from surefoot.data.rows.shapes import Purpose, roles_by_column
from surefoot.errors import log
from surefoot.groups import Example

PROSE_WORDS = 3
"""The fewest words that count as prose. In a column with no role, shorter text is taken for a label."""

_CONVERSATION = {"prompt", "question", "problem", "query", "instruction", "messages", "system", "history", "tools"}
_PROMPT_TEXT = _CONVERSATION | {"text", "input", "suffix", "context", "choices", "options", "passage", "hint"}
_REPLIES = {"completion", "response", "output", "answers", "chosen", "rejected"}
_SOLUTIONS = {"answer", "solution", "canonical_solution", "code"}
_NOT_FOR_THE_MODEL = {"images", "reward_model", "ground_truth", "gold", "desirable", "input_output", "entry_point"}
_METADATA = re.compile(
    r"(^|_)(u?u?id|idx|index|source|origin|url|link|path|file|filename|split|licen[cs]e|lang|language|category|topic"
    r"|level|difficulty|type|date|time|timestamp|author|model|meta|metadata|info|tag|keyword|domain|dataset|version"
    r"|hash|label|name|role|from|image|byte|test|kwarg|mask|masked|weight|loss|train|training|trainable)s?($|_)|(categorie|_at$)"
)
_MARKUP = re.compile(r"</?think>|<image>|(?:\A|\n)\s*(?:Human|Assistant):")
_WORD = re.compile(r"[\u2e80-\u9fff\uac00-\ud7af]|[^\W\u2e80-\u9fff\uac00-\ud7af]+")


@dataclass
class _DroppedText:
    where: str
    text: str
    rows: int = 0


class _Rendered:
    def __init__(self, texts: Sequence[str]) -> None:
        self.text = "\n".join(texts)

    @cached_property
    def words(self) -> list[str]:
        return _words(self.text)

    def has_words_of(self, text: str) -> bool:
        """Whether the chat template's output has the words of `text` in order, even if trimmed, escaped or split."""
        pieces = _MARKUP.split(text)
        if all(piece.strip() in self.text for piece in pieces):
            return True
        remaining = iter(self.words)
        return all(word in remaining for word in _words(" ".join(pieces)))


class UnseenText:
    """Counts the text that rendering drops, by data set and by place in the row, and warns once of each."""

    def __init__(self, columns: Mapping[str, str], read_by_rewards: Collection[str] = ()) -> None:
        self.columns = columns
        self.read_by_rewards = set(read_by_rewards)
        self.dropped: dict[tuple[str, str], _DroppedText] = {}
        self.named: set[tuple[str, str]] = set()
        self.is_partial = False
        """Whether some rows are checked only later, when they are first used."""

    def add(self, data_name: str, example: Example, texts: Sequence[str], purpose: Purpose | None) -> None:
        """Records the text in a data row that the model never sees, as it is missing from the rendered `texts`."""
        if purpose in ("prompts", None):
            texts = [*texts, *texts_in(example.gold)]
        rendered = _Rendered(texts)
        roles = roles_by_column(example.row, self.columns)
        found: dict[str, str] = {}
        for column, value in example.row.items():
            role = roles.get(column, "")
            is_content = role in _PROMPT_TEXT or role in _REPLIES
            if column in self.read_by_rewards or role in _NOT_FOR_THE_MODEL:
                continue
            if purpose in ("prompts", None) and role in _REPLIES | _SOLUTIONS:
                continue  # When the model writes its own replies, the row's are there for the rewards.
            if not is_content and _is_metadata(column):
                continue
            for place, text in _missing(value, str(column), rendered, is_content):
                found.setdefault(place, text)
        for place, text in found.items():
            self.dropped.setdefault((data_name, place), _DroppedText(example.where, text)).rows += 1

    def report(self) -> None:
        for (data_name, place), entry in self.dropped.items():
            if (data_name, place) in self.named:
                continue
            self.named.add((data_name, place))
            rows = "1 row" if entry.rows == 1 else f"{entry.rows} rows"
            if self.is_partial:
                rows = f"at least {rows}"
            log.warning(
                f"{data_name}: the model never sees the text of `{place}` in {rows}, such as "
                f"{entry.text.strip()[:60]!r} at {entry.where}. {_advice(place)}"
            )
        self.dropped = {}


def columns_beside_the_prompt(sets: Sequence[DataSet]) -> set[str]:
    """Returns the columns outside the conversation, whose text may be meant for a reward or an environment alone."""
    columns = {column for data in sets for example in data.examples for column in example.row}
    return {column for column in columns if isinstance(column, str) and column_key(column) not in _CONVERSATION}


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from texts_in(item)
    elif isinstance(value, str):
        yield value


def _missing(value: Any, place: str, rendered: _Rendered, is_content: bool) -> Iterator[tuple[str, str]]:
    """Yields (place, text) for each text in a data cell that the chat template left out. Labels need `is_content`."""
    if isinstance(value, str):
        yield from _missing_text(value, place, rendered, is_content)
    elif isinstance(value, Mapping):
        speaker = value.get("role", value.get("from"))
        place += f"[{speaker:.20}]" if isinstance(speaker, str) else ""
        for key, item in value.items():
            if not _is_metadata(key):
                yield from _missing(item, f"{place}.{key!s:.40}", rendered, is_content)
    elif isinstance(value, list | tuple):
        # Several short texts are the choices of a question.
        is_content = is_content or (len(value) > 1 and all(isinstance(item, str) for item in value))
        for item in value:
            yield from _missing(item, place, rendered, is_content)
    elif getattr(value, "ndim", 0) == 1:
        yield from _missing(without_nulls(value), place, rendered, is_content)


def _missing_text(text: str, place: str, rendered: _Rendered, is_content: bool) -> Iterator[tuple[str, str]]:
    if text.strip() in rendered.text:
        return
    if text.lstrip().startswith(("[", "{")):
        with suppress(UnusableRow, RecursionError):
            yield from _missing(structure(text, place), place, rendered, is_content)
            return
    if (is_content or _is_prose(text)) and not rendered.has_words_of(text):
        yield place, text


def _is_prose(text: str) -> bool:
    if text.isascii():
        return len(re.findall(r"\S*\w\S*", text[:200])) >= PROSE_WORDS
    return len(_WORD.findall(text[:200])) >= 2 * PROSE_WORDS or len(text.split()) >= PROSE_WORDS


def _words(text: str) -> list[str]:
    return _WORD.findall(re.sub(r"\\+[nrt]", " ", text))


@lru_cache(maxsize=4096)
def _is_metadata(name: Any) -> bool:
    return bool(_METADATA.search(column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)))))


def _advice(place: str) -> str:
    if place.rpartition(".")[2] in REASONING_KEYS and "." in place:
        return "The chat template has no place for it there, or has thinking switched off (chat_template_kwargs)."
    if "." in place or "[" in place or column_key(place) in _CONVERSATION:
        return "The chat template or the algorithm leaves it out; `surefoot inspect` with model= shows what is kept."
    if column_key(place) in _REPLIES | _SOLUTIONS:
        return "This algorithm takes another reply from the row."
    return f"If the prompt needs it, set columns.input={place}, or name it in `prompt`."
