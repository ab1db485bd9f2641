"""A completion while it grows, and the rules by which it ends. All engines share them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from surefoot.sampling.base import FinishReason, Generation, SamplingParams
from surefoot.sampling.grammar import Mask, Matcher


@dataclass(frozen=True)
class StopRules:
    """The stop token ids, and the decoder with which stop strings are found."""

    token_ids: frozenset[int]
    decode: Callable[[list[int]], str]


class Completion:
    def __init__(self, params: SamplingParams, rules: StopRules, counts_kept: bool = True) -> None:
        self.params = params
        self.rules = rules
        self.counts_kept = counts_kept
        """Whether the engine tells among how many tokens each one was drawn."""
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.num_kept: list[int] = []
        self.experts: list[np.ndarray] = []
        self.finish_reason: FinishReason | None = None
        self.matcher = Matcher(params.grammar, params.earlier) if params.grammar else None
        self.masks: list[Mask] = []

    def next_masks(self, draft: Sequence[int] = ()) -> Sequence[Mask | None]:
        """Returns what the next token may be, and the one after each of a draft's. None allows any."""
        if self.matcher is None:
            return [None] * (1 + len(draft))
        return self.matcher.masks_along(draft)

    def extend(
        self,
        tokens: Sequence[int],
        logprobs: Sequence[float],
        num_kept: Sequence[int] = (),
        experts: np.ndarray | None = None,
    ) -> None:
        """Appends sampled tokens, up to the one that ends the completion."""
        old_length = len(self.tokens)
        for token, logprob in zip(tokens, logprobs, strict=True):
            is_finite = logprob > -1e29
            if not is_finite:
                self.finish_reason = "nonfinite"
                break
            if self.matcher:
                self.masks.append(self.matcher.mask())
                if not self.matcher.advance(token):
                    self.finish_reason = "grammar"
                    break
            self.tokens.append(token)
            if token in self.rules.token_ids:
                self.finish_reason = "stop_token"
                break
            if len(self.tokens) >= self.params.max_tokens:
                self.finish_reason = "length"
                break
        if self.params.stop:
            self._cut_at_stop_string(old_length)
        taken = len(self.tokens) - old_length
        self.logprobs += logprobs[:taken]
        self.num_kept += num_kept[:taken]
        if experts is not None:
            self.experts.append(experts[:taken].copy())  # A view would keep the whole pass's.
        if self.params.on_tokens and not self.finish_reason:
            self.params.on_tokens(self.tokens)

    def _cut_at_stop_string(self, old_length: int) -> None:
        # A token has at least one byte, so a string that ends in a new token begins after this one.
        start = old_length - max(len(stop.encode()) for stop in self.params.stop)
        earlier = list(self.params.earlier[start:]) if start < 0 else []
        length = len(self.tokens)
        if self.finish_reason == "stop_token":
            length -= 1  # The stop token is not part of the text.

        def has_stop_string(end: int) -> bool:
            text = self.rules.decode(earlier + self.tokens[max(0, start) : end])
            return end_of_stop_string(text, self.params.stop) is not None

        if length > old_length and has_stop_string(length):
            end = next(filter(has_stop_string, range(old_length + 1, length + 1)))
            del self.tokens[end:]
            self.finish_reason = "stop_string"

    def generation(self, tokens_prefilled: int) -> Generation:
        assert self.finish_reason
        num_kept = None
        if self.params.truncates and self.counts_kept:
            num_kept = np.array(self.num_kept, np.int32)
        experts = None
        if self.experts:
            experts = np.concatenate(self.experts)
        tokens = np.array(self.tokens, np.int32)
        logprobs = np.array(self.logprobs, np.float32)
        allowed = np.array(self.masks[: len(tokens)], object) if self.matcher else None
        return Generation(tokens, logprobs, self.finish_reason, num_kept, tokens_prefilled, experts, allowed=allowed)


def end_of_stop_string(text: str, stops: Sequence[str]) -> int | None:
    """Returns the index in `text` at which a stop string is first complete, or None."""
    return min((text.index(stop) + len(stop) for stop in stops if stop in text), default=None)
