"""Turns a conversation into tokens. Where it continues an earlier call, that call's own token ids are kept."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from surefoot.data.image_processor import locate
from surefoot.data.rows.messages import UnusableRow
from surefoot.data.template import Template
from surefoot.data.template.discover import VALUE
from surefoot.data.template.render import IMAGE
from surefoot.data.template.spelling import unmarked
from surefoot.errors import InputError
from surefoot.groups import ImageSpan
from surefoot.rollout.server.conversation import Conversation
from surefoot.rollout.server.protocol import ApiError, context_is_full

_MOST_CHARACTERS_PER_TOKEN = 32
"""A generous bound on the mean characters per token. Longer text is refused before it is tokenised."""


class Prompt(NamedTuple):
    tokens: np.ndarray
    reasoning: tuple[str, ...] = ()
    """The reasoning of the earlier replies whose token ids the prompt reuses."""
    continues: bool = False
    """Whether the prompt reuses the token ids of the conversation's last reply."""
    images: tuple[ImageSpan, ...] = ()


class CachedCall(NamedTuple):
    """A call's prompt and reply, up to where the template would close the turn."""

    tokens: np.ndarray
    rest: str
    """The reply's text after the kept tokens, if a stop string begins inside a token."""
    reasoning: tuple[str, ...]


class History:
    def __init__(self, context: int, most_tokens: float = float("inf")) -> None:
        """Caches chat calls' token ids to reuse in later prompts. Beyond `most_tokens`, the oldest are forgotten."""
        self.context = context
        self.most_tokens = most_tokens
        self.calls: OrderedDict[bytes, CachedCall] = OrderedDict()
        self.num_tokens = 0
        self.images: dict[str, ImageSpan] = {}

    def remember(self, with_reply: Conversation, call: CachedCall) -> None:
        if replaced := self.calls.pop(with_reply.digests[-1], None):
            self.num_tokens -= len(replaced.tokens)
        self.calls[with_reply.digests[-1]] = call
        self.num_tokens += len(call.tokens)
        while self.num_tokens > self.most_tokens:
            self.num_tokens -= len(self.calls.popitem(last=False)[1].tokens)

    def prompt(self, conversation: Conversation, template: Template) -> Prompt:
        try:
            text = template.writer.rendered_prompt(conversation.messages, conversation.tools)
        except UnusableRow as reason:
            raise ApiError(400, f"The messages cannot be used: {reason}.", "invalid_value", "messages") from None
        self.check_length(text)
        images = self._described(conversation.images, template)
        prompt = self._continued(conversation, template, unmarked(text), images)
        if prompt is None:
            prompt = Prompt(np.array(template.tokens(text, images), np.int32))
        prompt = prompt._replace(images=locate(prompt.tokens, images))
        if len(prompt.images) < len(images):
            raise ApiError(400, "The chat template leaves out an image where it stands.", "invalid_value", "messages")
        if not len(prompt.tokens):
            raise ApiError(400, "The messages are empty.", "invalid_value", "messages")
        if len(prompt.tokens) >= self.context:
            raise context_is_full(self.context, str(len(prompt.tokens)))
        return prompt

    def check_length(self, text: str) -> None:
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * self.context:
            raise context_is_full(self.context, f"more than {self.context}")

    def _described(self, urls: Sequence[str], template: Template) -> list[ImageSpan]:
        """Returns each image's span. An agent sends the same ones in every call, so the last call's are kept."""
        spans = {}
        for url in urls:
            assert template.image_processor
            try:
                spans[url] = self.images.get(url) or template.image_processor.describe(url)
            except UnusableRow as reason:
                raise ApiError(400, f"The request cannot be used: {reason}.", "invalid_value", "messages") from None
        self.images = spans
        return [spans[url] for url in urls]

    def _continued(
        self, conversation: Conversation, template: Template, text: str, images: Sequence[ImageSpan]
    ) -> Prompt | None:
        """Builds a chat prompt from the cached token ids of its latest unchanged reply, or returns None."""
        messages = conversation.messages
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for index in reversed(replies):
            call = self.calls.get(conversation.digests[index])
            # Many templates leave out earlier reasoning, and the model must be trained as it will be used.
            if call is None or not all(reasoning in text for reasoning in call.reasoning):
                continue
            try:
                following = template.after_turn(messages, index, conversation.tools)
            except (UnusableRow, InputError):
                continue
            if VALUE not in following:  # Otherwise a message has the marker, and the turn's end is unclear.
                seen = sum(message["content"].count(IMAGE) for message in messages[:index])
                new_tokens = np.array(template.tokens(call.rest + following, images[seen:]), np.int32)
                return Prompt(np.concatenate([call.tokens, new_tokens]), call.reasoning, index == replies[-1])
        return None
