"""Keeps text that spells a control token from becoming that token.

Before a message is rendered, such a spelling gets a mark inside it. The tokenizer then finds no special token there,
and drops the mark before it splits the text. So the model reads the very characters that the message had.
"""

import json
import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

MARK = "\ufdd1"
"""The character that breaks up a control token's spelling. Unicode keeps it for programs' own use."""


class Spellings:
    """Finds and marks the spellings of some tokens."""

    def __init__(self, tokens: Collection[str] = ()) -> None:
        self.tokens = frozenset(token for token in tokens if len(token) > 1)
        longest_first = sorted(self.tokens, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or r"\A(?!)")

    def occur_in(self, text: str) -> bool:
        return self.pattern.search(text) is not None

    def marked(self, value: Any) -> Any:
        """Escapes text that spells a control token, so that it is tokenised as text. Recurses into lists and dicts."""
        if isinstance(value, str):
            return self.pattern.sub(_with_mark, value)
        if isinstance(value, dict):
            return {self.marked(key): self.marked(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.marked(item) for item in value]
        return value


def _with_mark(found: re.Match[str]) -> str:
    return found[0][0] + MARK + found[0][1:]


def unmarked(text: str) -> str:
    return text.replace(MARK, "")


class MarkedTextTokenizer:
    """Tokenises text that has marks."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def tokens(self, text: str) -> list[int]:
        if not hasattr(self.tokenizer, "backend_tokenizer"):  # One that is written in Python has no normaliser.
            pieces = self.tokenizer(text.split(MARK), add_special_tokens=False, verbose=False)["input_ids"]
            return [token for piece in pieces for token in piece]
        encoding = self._backend.encode(text, add_special_tokens=False)
        tokens = []
        for token, name, (start, end) in zip(encoding.ids, encoding.tokens, encoding.offsets, strict=True):
            # A vocabulary may also hold a special token as an ordinary piece.
            if name in self._added and MARK in text[start:end] and name in unmarked(text[start:end]):
                tokens += [piece.id for character in name for piece in self._backend.model.tokenize(character)]
            else:
                tokens.append(token)
        return tokens

    @cached_property
    def _added(self) -> frozenset[str]:
        return frozenset(self.tokenizer.get_added_vocab())

    @cached_property
    def _backend(self) -> Any:
        """A copy of the tokenizer that matches added tokens first, and then drops the marks that escape spelt ones."""
        backend = self.tokenizer.backend_tokenizer
        settings = json.loads(backend.to_str())
        drop_marks = {"type": "Replace", "pattern": {"String": MARK}, "content": ""}
        normalizers = list(filter(None, [drop_marks, settings["normalizer"]]))
        settings["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        settings["truncation"] = None
        settings["padding"] = None
        for token in settings["added_tokens"]:
            token["normalized"] = False
        return type(backend).from_str(json.dumps(settings))
