"""Answers the calls of one episode. What is sampled depends on a call's content, never on when it arrives."""

import asyncio
import time
from collections import Counter
from dataclasses import replace

from surefoot.data.encode import Encoder
from surefoot.data.template import Template
from surefoot.ops.draw import derive_seed
from surefoot.rollout.server.chat import Call, Chat, Notices, ProgressListener, choice_seed
from surefoot.rollout.server.conversation import Conversation, meaning
from surefoot.rollout.server.history import History, Prompt
from surefoot.rollout.server.protocol import ApiError, ChatRequest
from surefoot.rollout.server.reply import ReplyReader
from surefoot.sampling.base import Engine, SamplingParams


class EpisodeChat(Chat):
    def __init__(
        self,
        engine: Engine,
        encoder: Encoder,
        template: Template,
        notices: Notices,
        params: SamplingParams,
        max_calls: int,
    ) -> None:
        assert encoder.limit
        super().__init__(engine, encoder, template, History(encoder.limit), notices)
        self.params = params
        self.max_calls = max_calls
        self.asked: list[tuple[ChatRequest, asyncio.Future[Call]]] = []
        self.failure: BaseException | None = None
        """An error from the engine, which ends the run and not only the episode."""
        self.reached_limit = False
        self._times_asked: Counter[int] = Counter()
        self._seeds: dict[tuple[bytes, str], int] = {}
        """Each reply's seed, by the conversation that it answers and its text. Clients may drop its other parts."""
        self._unanswered = 0
        self._last_answer_at = 0.0

    def last_active(self) -> float:
        """Returns when an agent's episode last waited for the model, so that waiting does not count as a timeout."""
        if self._unanswered:
            return time.monotonic()
        return self._last_answer_at

    def start(self, request: ChatRequest, is_retry: bool, listener: ProgressListener | None) -> asyncio.Future[Call]:
        """Starts sampling an agent's chat request, which finishes even if the client leaves. A retry gets the same."""
        if is_retry:  # The client's own timeout has passed.
            for earlier, answer in reversed(self.asked):
                if earlier == request:
                    return asyncio.shield(answer)
        if len(self.asked) >= self.max_calls:
            self.reached_limit = True
            raise ApiError(400, f"The episode has made its {self.max_calls} calls (turns.most).", "too_many_calls")
        try:
            answer = super().start(request, is_retry, None)
        except ApiError as error:
            self.reached_limit |= error.code == "context_length_exceeded"
            raise
        self.asked.append((request, answer))
        self._unanswered += 1
        answer.add_done_callback(self._on_answer)
        return asyncio.shield(answer)

    def _on_answer(self, answer: asyncio.Future[Call]) -> None:
        self._last_answer_at = time.monotonic()
        self._unanswered -= 1
        if not answer.cancelled():
            self.failure = self.failure or answer.exception()

    def sampling_params(self, request: ChatRequest, prompt: Prompt) -> SamplingParams:
        for name in ("temperature", "top_p", "top_k"):
            asked = getattr(request, name)
            if asked is not None and max(0, asked) != getattr(self.params, name):
                self.notices.ignored(name, "the run's own settings decide how tokens are drawn")
        if request.seed is not None:
            self.notices.ignored("seed", "the episodes of a row must differ")
        prompt_key = derive_seed(prompt.tokens.tobytes())
        self._times_asked[prompt_key] += 1
        return replace(self.params, seed=derive_seed(self.params.seed, prompt_key, self._times_asked[prompt_key]))

    async def _answer(
        self,
        request: ChatRequest,
        conversation: Conversation,
        prompt: Prompt,
        params: SamplingParams,
        reader: ReplyReader,
        listener: ProgressListener | None,
    ) -> Call:
        for digest, message in zip(conversation.digests, conversation.messages[1:], strict=False):
            if message["role"] == "assistant":
                params = replace(params, follows=self._seeds.get((digest, meaning(message)["text"]), 0))
        call = await super()._answer(request, conversation, prompt, params, reader, listener)
        for index, reply in enumerate(call.replies):
            self._seeds[conversation.digests[-1], meaning(reply)["text"]] = choice_seed(params, index)
        return call

    async def calls(self) -> list[Call]:
        """Waits for all the model calls that an agent's episode has made, and returns them in the order of making."""
        return await asyncio.gather(*[answer for _, answer in self.asked])

    def cancel(self) -> None:
        for _, answer in self.asked:
            answer.cancel()
