"""Answers the calls of one episode. What is sampled depends on a call's content, never on when it arrives."""

import asyncio
import secrets
import time
from collections import Counter
from dataclasses import dataclass, replace

from surefoot.data.encode import Encoder
from surefoot.data.template import Template
from surefoot.ops.draw import derive_seed
from surefoot.rollout.server.chat import Call, Chat, Notices, ProgressListener, choice_seed
from surefoot.rollout.server.conversation import Conversation, meaning
from surefoot.rollout.server.history import History, Prompt
from surefoot.rollout.server.protocol import ApiError, ChatRequest
from surefoot.rollout.server.reply import ReplyReader
from surefoot.sampling.base import Engine, SamplingParams

MODEL_NAME = "policy"
"""How the name of an episode's model begins. Frameworks read meaning into real names."""


@dataclass
class _Asked:
    request: ChatRequest
    answer: asyncio.Future[Call]
    delivery: asyncio.Future[Call]
    """The answer as its latest client waits for it. It is cancelled if that client has left."""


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
        self.asked: list[_Asked] = []
        # A client's cache, such as DSPy's, may know a request by its model and messages alone.
        self.model_name = f"{MODEL_NAME}-{secrets.token_hex(8)}"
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
        """Starts sampling an agent's chat request, which finishes even if the client leaves. A retry gets that one."""
        alike = [asked for asked in self.asked if asked.request == request]
        again = [asked for asked in alike if asked.delivery.cancelled()]
        if is_retry:  # The client's own timeout has passed, perhaps just as its answer was sent.
            again += [asked for asked in reversed(alike) if asked.delivery.done()]
        if again:
            again[0].delivery = asyncio.shield(again[0].answer)
            return again[0].delivery
        if len(self.asked) >= self.max_calls:
            self.reached_limit = True
            raise ApiError(400, f"The episode has made its {self.max_calls} calls (turns.most).", "too_many_calls")
        try:
            answer = super().start(request, is_retry, None)
        except ApiError as error:
            self.reached_limit |= error.code == "context_length_exceeded"
            raise
        self.asked.append(_Asked(request, answer, asyncio.shield(answer)))
        self._unanswered += 1
        answer.add_done_callback(self._on_answer)
        return self.asked[-1].delivery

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

    def calls(self) -> list[Call]:
        """Returns the calls whose answers the agent has been given, in the order of making."""
        deliveries = [asked.delivery for asked in self.asked]
        return [delivery.result() for delivery in deliveries if delivery.done() and not delivery.cancelled()]

    def cancel(self) -> None:
        for asked in self.asked:
            asked.answer.cancel()
