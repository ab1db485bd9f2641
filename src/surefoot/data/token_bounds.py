"""Finds an upper bound on a row's tokens without running the chat template on it.

Rows with the same roles, columns and switches have one shape. The template is run once for each shape, with a letter
for every text. If that works, a row needs at most those tokens and its texts' own.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any

from surefoot.data.encode import LONGEST_SWITCH, Encoder
from surefoot.data.rows.margins import has_usable_margin
from surefoot.data.rows.messages import Content, UnusableRow
from surefoot.groups import Example, Group

SEAM_TOKENS = 4
"""The most tokens that a text may gain at its two ends, where it meets the template's text."""
_TEXT_KEYS = ("content", "reasoning_content")
_PLAIN_KEYS = {"role", "train", *_TEXT_KEYS}


def tokens_in(group: Group) -> int:
    return len(group.prompt) + sum(trajectory.num_tokens for trajectory in group.trajectories)


class TokenBounds:
    """Computes upper bounds on rows' token counts. A bound is infinite for a row that must be tokenised."""

    def __init__(self, encoder: Encoder, kind: str) -> None:
        self.encoder = encoder
        self.kind = kind
        self.template = encoder.template
        self.frames: dict[Hashable, float | None] = {}
        """How many tokens the template itself adds, by row shape. None while only one row has had the shape."""
        self.switches: dict[tuple[Any, ...], list[Any]] = {}
        """For each tuple of column names, those that the template reads."""
        added = self.template.tokenizer.get_added_vocab()
        self.unembedded = [token for token, index in added.items() if index >= encoder.vocabulary]

    def by_bytes(self, example: Example) -> float:
        """Bounds a row's tokens by its length in bytes, since no token is shorter than a byte."""
        texts = _texts(example)
        if self._is_doubtful(example, texts):
            return math.inf
        return self._frame(example) + len("".join(texts).encode()) + SEAM_TOKENS * len(texts)

    def by_tokens(self, examples: Sequence[Example]) -> list[float]:
        """Returns upper bounds on rows' token counts, by tokenising their texts without the chat template."""
        by_row = [_texts(example) for example in examples]
        all_texts = [text for texts in by_row for text in texts]
        if not all_texts:
            return []
        encoded = self.template.tokenizer(
            all_texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        lengths = map(len, encoded["input_ids"])
        bounds = []
        for example, texts in zip(examples, by_row, strict=True):
            bound = self._frame(example) + sum(islice(lengths, len(texts))) + SEAM_TOKENS * len(texts)
            if any(map(self.template.control.in_tool_text.occur_in, texts)):  # Escaped, it takes more tokens.
                bound = math.inf
            bounds.append(bound)
        return bounds

    def _is_doubtful(self, example: Example, texts: Sequence[str]) -> bool:
        if example.images or example.prefilled or self.template.fields:
            return True
        if self.kind == "comparison" and not has_usable_margin(example):
            return True
        if self.unembedded and any(token in text for token in self.unembedded for text in texts):
            return True
        if len(example.replies) > 1:  # The template may trim two replies to the same text.
            return len({text.strip() for text in texts}) < len(texts)
        prompt = example.prompt
        if not isinstance(prompt, list) or not prompt or (len(prompt) == 1 and not example.tools):
            return False
        writer = self.template.writer
        return bool(writer.headers.match(prompt[-1]["content"], writer.bos))

    def _frame(self, example: Example) -> float:
        shape = self._shape(example)
        if shape not in self.frames:
            self.frames[shape] = None
            return math.inf
        frame = self.frames[shape]
        if frame is None:
            frame = self._measure_frame(example)
            self.frames[shape] = frame
        return frame

    def _shape(self, example: Example) -> Hashable:
        row = example.row
        columns = tuple(row)
        if columns not in self.switches:
            self.switches[columns] = [name for name in columns if self.template.reads(name)]
        switches = []
        for name in self.switches[columns]:
            if isinstance(row[name], int) or (isinstance(row[name], str) and len(row[name]) <= LONGEST_SWITCH):
                switches.append((name, row[name]))
        turns = [_turns_shape(example.prompt)]
        for reply in example.replies:
            turns.append(_turns_shape(reply.content))
        variables = example.template_variables and repr(example.template_variables)
        return columns, id(example.tools), example.train_history, variables, *switches, *turns

    def _measure_frame(self, example: Example) -> float:
        contents = [example.prompt, *(reply.content for reply in example.replies)]
        for content in contents:
            if isinstance(content, list) and any(message.keys() - _PLAIN_KEYS for message in content):
                return math.inf
        letters = (f"a{number}" for number in count())
        replies = tuple(replace(reply, content=_outline(reply.content, letters)) for reply in example.replies)
        outline = replace(example, prompt=example.prompt and _outline(example.prompt, letters), replies=replies)
        try:
            return tokens_in(self.encoder.encode(outline, self.kind))
        except UnusableRow:
            return math.inf


def _turns_shape(content: Content | None) -> Hashable:
    if isinstance(content, list):
        return tuple([(message["role"], *message) for message in content])
    return bool(content)


def _texts(example: Example) -> list[str]:
    texts = []
    for content in (example.prompt, *[reply.content for reply in example.replies]):
        if isinstance(content, str):
            texts.append(content)
        elif content:
            for message in content:
                texts.append(message["content"])
                if "reasoning_content" in message:
                    texts.append(message["reasoning_content"])
    return texts


def _outline(content: Content, letters: Iterator[str]) -> Content:
    if isinstance(content, str):
        return next(letters)
    return [message | {key: next(letters) for key in _TEXT_KEYS if key in message} for message in content]
