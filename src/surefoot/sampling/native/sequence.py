"""A request inside the native engine, and what one pass is to do for it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from surefoot.sampling.in_process import Request
from surefoot.sampling.native.prefix_cache import Node


class PassResult(NamedTuple):
    """What a pass sampled. Each list is ordered by draw, and within a draw by step."""

    tokens: list[int]
    logprobs: list[float]
    num_kept: list[int]
    experts: np.ndarray | None = None  # [draws, routers, k]

    def part(self, draws: slice) -> "PassResult":
        experts = self.experts
        if experts is not None:
            experts = experts[draws]
        return PassResult(self.tokens[draws], self.logprobs[draws], self.num_kept[draws], experts)


class Sequence:
    def __init__(self, request: Request, prompt_keys: np.ndarray) -> None:
        self.request = request
        self.completion = request.completion
        self.params = request.params
        self.reply_start = len(request.prompt) - len(request.params.earlier)
        self.keys = prompt_keys
        """The tokens so far as prefix cache keys, in which the placeholders of different images differ."""
        self.node: Node | None = None
        """The last node of the running sequence's cached prefix. Later slots are the sequence's own."""
        self.num_cached = 0
        self.slots = np.empty(0, np.int64)
        """The cache slot of each position, with some reserved for tokens to come."""
        self.num_computed = 0
        """How many tokens have their keys and values in the cache."""
        self.state_slot: int | None = None
        """The slot of the sequence's recurrent state, while it decodes."""
        self.state_length = 0
        """How many tokens have gone into the recurrent state."""
        self.is_decoding = False
        self.position_offset = 0
        """The rotary position minus the token index. It is negative if an image takes fewer positions than tokens."""
        self.tokens_prefilled = 0

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def tokens(self) -> np.ndarray:
        return np.concatenate([self.request.prompt, self.keys[len(self.request.prompt) :]], dtype=np.int64)

    @property
    def tokens_left(self) -> int:
        return self.params.max_tokens - len(self.completion.tokens)

    @property
    def max_slots(self) -> int:
        """The most cache slots that the sequence can need. Its last token is sampled and never fed."""
        return len(self.request.prompt) + self.params.max_tokens - 1

    def extend(self, drawn: PassResult) -> None:
        old_length = len(self.completion.tokens)
        self.completion.extend(*drawn)
        self.keys = np.concatenate([self.keys, np.array(self.completion.tokens[old_length:], np.int64)])
        self.num_computed = len(self) - 1
        self.is_decoding = True


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence that a pass is fed."""

    sequence: Sequence
    start: int
    length: int
    draft: tuple[int, ...] = ()
    """The chunk's last tokens, if they are speculative."""


class Draws(NamedTuple):
    """The rows of a pass whose outputs give a sequence's next token, and the token after each drafted one."""

    sequence: Sequence
    rows: range
    draft: tuple[int, ...] = ()


@dataclass
class Pass:
    chunks: list[Chunk] = field(default_factory=list)
    draws: list[Draws] = field(default_factory=list)
    num_tokens: int = 0
    has_prefill: bool = False
    steps: int = 1
    """The decoding steps in the pass. If over 1, each chunk is one token, and samples are fed back on the device."""
    state_origins: list[int] = field(default_factory=list)
    """The recurrent state that each chunk starts from: a row of this pass, or ~slot of a stored state."""
    state_saves: dict[int, int] = field(default_factory=dict)
    """Maps each state slot to the row of this pass whose state is to be stored there."""

    def add(self, chunk: Chunk) -> range:
        """Appends a chunk, and returns its rows in the pass."""
        self.chunks.append(chunk)
        self.num_tokens += chunk.length
        return range(self.num_tokens - chunk.length, self.num_tokens)
