"""Answers chat requests with the engine."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from surefoot.data.encode import Encoder
from surefoot.data.rows.messages import UnusableRow
from surefoot.data.template import Template
from surefoot.errors import InputError, log
from surefoot.groups import Message
from surefoot.ops.draw import derive_seed
from surefoot.rollout.server.constraints import grammar_for
from surefoot.rollout.server.conversation import Conversation, read_message
from surefoot.rollout.server.history import CachedCall, History, Prompt
from surefoot.rollout.server.protocol import ApiError, ChatRequest, Json
from surefoot.rollout.server.reply import Choice, ReplyReader
from surefoot.sampling.base import Engine, SamplingParams

_MOST_NOTICES = 64

ProgressListener = Callable[[int, Json], None]
"""A callback that gets a choice's index, and the part of its message that can no longer change."""


@dataclass(frozen=True)
class Call:
    """A chat request with its prompt tokens and its sampled choices."""

    conversation: Conversation
    prompt: Prompt
    choices: list[Choice]
    is_truncated: bool
    """Whether a reply was cut by a limit that the request did not set itself."""

    @property
    def replies(self) -> list[Message]:
        return [read_message(choice.message) for choice in self.choices]


def choice_seed(params: SamplingParams, index: int) -> int:
    """Returns the seed of one of a request's `n` choices."""
    return derive_seed(params.seed, index)


@dataclass
class Notices:
    """Warns once of each request parameter that the server ignores."""

    said: set[str] = field(default_factory=set)

    def ignored(self, name: str, reason: str) -> None:
        if name not in self.said and len(self.said) < _MOST_NOTICES:
            self.said.add(name)
            log.warning(f"A request's {name[:60]!r} is ignored: {reason}. This is not shown again.")


@dataclass(eq=False)
class Chat:
    """Answers the chat requests that are made with one API key. Subclasses choose the sampling parameters."""

    engine: Engine
    encoder: Encoder
    template: Template
    history: History
    notices: Notices
    model_name: str = field(default="", kw_only=True)

    def sampling_params(self, request: ChatRequest, prompt: Prompt) -> SamplingParams:
        """Returns the sampling parameters for a request, before its own length limit and stop strings are applied."""
        raise NotImplementedError

    def read(self, request: ChatRequest) -> tuple[Conversation, Template, Prompt]:
        conversation = Conversation.of(request, self.template)
        template = self.template.with_variables(conversation.variables)
        return conversation, template, self.history.prompt(conversation, template)

    def start(self, request: ChatRequest, is_retry: bool, listener: ProgressListener | None) -> asyncio.Future[Call]:
        """Validates a chat request, or raises ApiError, and starts sampling it as a task that can be cancelled."""
        request.refuse_unsupported()
        conversation, template, prompt = self.read(request)
        reader = self._reader(request, conversation, template, prompt)
        grammar = grammar_for(request, conversation.tools, template, reader.prompt_end)
        for name in request.template_variables.keys() - conversation.variables.keys():
            self.notices.ignored(name, "the chat template never reads it")
        params = replace(self.sampling_params(request, prompt), grammar=grammar)
        return asyncio.create_task(self._answer(request, conversation, prompt, params, reader, listener))

    def _reader(
        self, request: ChatRequest, conversation: Conversation, template: Template, prompt: Prompt
    ) -> ReplyReader:
        tools = conversation.tools
        if request.tool_choice == "none":
            tools = None
        try:
            self.encoder.checked(prompt.tokens.tolist())
            if tools:
                self.template.call_parser  # noqa: B018
        except (UnusableRow, InputError) as reason:
            raise ApiError(400, f"The request cannot be used: {reason}", "invalid_value") from None
        parallel_calls = template.writer.renderer.style.parallel_calls and request.parallel_tool_calls is not False
        prompt_end = template.prompt_end(prompt.tokens)
        return ReplyReader(self.template, prompt_end, tools, parallel_calls, bool(request.logprobs))

    async def _answer(
        self,
        request: ChatRequest,
        conversation: Conversation,
        prompt: Prompt,
        params: SamplingParams,
        reader: ReplyReader,
        listener: ProgressListener | None,
    ) -> Call:
        room = min(params.max_tokens, self.history.context - len(prompt.tokens))
        max_tokens = min(room, request.token_limit or room)
        params = replace(params, max_tokens=max_tokens, stop=(*params.stop, *request.stop_strings))

        def report(index: int, tokens: list[int]) -> None:
            assert listener
            listener(index, reader.settled(tokens, params))

        async def sample(index: int) -> Choice:
            own = replace(params, seed=choice_seed(params, index))
            if listener:
                own = replace(own, on_tokens=partial(report, index))
            return reader.choice(await self.engine.generate(prompt.tokens, own, prompt.images), own)

        choices = await asyncio.gather(*map(sample, range(request.n or 1)))
        was_cut = any(choice.generation.finish_reason == "length" for choice in choices)
        call = Call(conversation, prompt, choices, was_cut and max_tokens != request.token_limit)
        self._remember(call)
        return call

    def _remember(self, call: Call) -> None:
        for choice, reply in zip(call.choices, call.replies, strict=True):
            if choice.kept_tokens is None:
                continue
            reasoning = call.prompt.reasoning
            if "reasoning_content" in reply:
                reasoning += (reply["reasoning_content"],)
            tokens = np.concatenate([call.prompt.tokens, choice.kept_tokens])
            self.history.remember(call.conversation.followed_by(reply), CachedCall(tokens, choice.rest, reasoning))
