"""Keeps a reply inside a grammar, through llguidance, and tells which tokens each draw may take."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

Mask = bytes
"""One bit for each token of the vocabulary, lowest first, which is set if the token is allowed."""


class Vocabulary:
    """A tokenizer as llguidance sees it."""

    def __init__(self, tokenizer: Any) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper, hf

        try:
            self.tokens = hf.from_tokenizer(tokenizer, eos_token=tokenizer.eos_token_id or 0)
        except ValueError:  # It knows only byte-level and SentencePiece tokenizers.
            self.tokens = LLTokenizer(TokenizerWrapper(_AsText(tokenizer)))
        added = tokenizer.get_added_vocab()
        self.specials = {text: index for text, index in added.items() if self.tokens.is_special_token(index)}
        """The tokens that a grammar must name by id, since no text matches them."""
        self.compiled: Callable[[str], Grammar] = lru_cache(256)(lambda lark: Grammar(self, lark))
        # Few masks are distinct, so all replies share one copy of each.
        self.shared: Callable[[Mask], Mask] = lru_cache(4096)(lambda mask: mask)


@cache
def vocabulary_of(tokenizer: Any) -> Vocabulary:
    return Vocabulary(tokenizer)


class _AsText:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.eos_token_id = tokenizer.eos_token_id or 0
        self.bos_token_id = None
        self.tokens = [tokenizer.decode([index]).encode() for index in range(len(tokenizer))]
        self.special_token_ids = list(tokenizer.get_added_vocab().values())

    def __call__(self, text: bytes) -> list[int]:
        return self.tokenizer.encode(text.decode(errors="ignore"), add_special_tokens=False)


class Grammar:
    def __init__(self, vocabulary: Vocabulary, lark: str) -> None:
        """Compiles a grammar in llguidance's Lark syntax. Raises ValueError if llguidance cannot enforce it."""
        from llguidance import LLMatcher, LLParserLimits

        self.vocabulary = vocabulary
        self.lark = lark
        self.start = LLMatcher(vocabulary.tokens, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self.start.deep_copy().compute_bitmask()
        if self.start.is_error():
            raise ValueError(self.start.get_error())


class Matcher:
    """One reply's place in its grammar."""

    def __init__(self, grammar: Grammar, earlier: Sequence[int]) -> None:
        self.shared = grammar.vocabulary.shared
        self.state = grammar.start.deep_copy()
        self.state.consume_tokens(list(earlier))
        self._mask: Mask | None = None

    def mask(self) -> Mask:
        if self._mask is None:
            self._mask = self.shared(self.state.compute_bitmask())
        return self._mask

    def advance(self, token: int) -> bool:
        """Takes a token, and returns whether it was allowed. None is, once the parser has met one of its limits."""
        self._mask = None
        return self.state.consume_token(token)

    def allowed_part(self, draft: Sequence[int]) -> tuple[int, ...]:
        return tuple(draft[: self.state.validate_tokens(list(draft))])

    def masks_along(self, draft: Sequence[int]) -> list[Mask]:
        """Returns the masks of the next token, and of the one after each of a draft's."""
        masks = [self.mask()]
        state = self.state.deep_copy() if draft else self.state
        for token in draft:
            state.consume_token(token)
            masks.append(self.shared(state.compute_bitmask()))
        return masks


def allowed_tokens(masks: Sequence[Mask | None], width: int, device: torch.device) -> Tensor | None:
    """Returns which tokens each row may draw, as [rows, width], or None if no row has a mask."""
    if not any(masks):
        return None
    bits = np.zeros((len(masks), -(-width // 8)), np.uint8)
    for row, mask in enumerate(masks):
        if mask is None:
            bits[row] = 255
        else:
            bits[row, : len(mask)] = np.frombuffer(mask, np.uint8)[: bits.shape[1]]
    return torch.as_tensor(np.unpackbits(bits, 1, width, "little").view(bool), device=device)
