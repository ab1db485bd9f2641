"""Builds a grammar in llguidance's Lark syntax, rule by rule."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

ANY_TEXT = "(?s:.*)"
# With free white space, a small model may write it until its limit.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Lark:
    """Each method returns an expression, and adds any rules that it names."""

    def __init__(self, specials: Mapping[str, int]) -> None:
        self.specials = specials
        longest_first = sorted(specials, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._rules: list[str] = []

    def text(self, start: str) -> str:
        """Returns the whole grammar, which matches the expression `start`."""
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, body: str, attribute: str = "") -> str:
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {body}")
        return name

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def literal(self, text: str) -> str:
        """Matches this text, with each special token's spelling as that token."""
        return " ".join(map(self._piece, self._pieces(text))) or '""'

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': _COMPACT})}")

    def until(self, closing: str, *patterns: str) -> str:
        """Matches text that all of the regular expressions match, and then the first `closing`."""
        name = f"T{len(self._rules)}"
        self._rules.append(f"{name}: {' & '.join(f'/{pattern}/' for pattern in patterns or [ANY_TEXT])}")
        first, *others = self._pieces(closing)
        if first in self.specials:
            return f"{name} {self.literal(closing)}"
        return f"{self.rule(f'{name} {self._piece(first)}', '[lazy]')} {self.literal(''.join(others))}"

    def _pieces(self, text: str) -> list[str]:
        return list(filter(None, self._special.split(text)))

    def _piece(self, piece: str) -> str:
        if piece in self.specials:
            return f"<[{self.specials[piece]}]>"
        return json.dumps(piece, ensure_ascii=False)
