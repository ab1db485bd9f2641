"""The chat of `surefoot serve`, which samples as each request asks."""

import secrets
from dataclasses import replace

from surefoot.data.encode import Encoder
from surefoot.data.rows.task import NO_TASK, Task
from surefoot.data.template import Template
from surefoot.ops.draw import derive_seed
from surefoot.rollout.server.chat import Chat, Notices
from surefoot.rollout.server.conversation import Conversation
from surefoot.rollout.server.history import History, Prompt
from surefoot.rollout.server.protocol import ChatRequest, SamplingRequest
from surefoot.sampling.base import Engine, SamplingParams

_REMEMBERED_TOKENS = 2**24


class ServedChat(Chat):
    def __init__(self, engine: Engine, encoder: Encoder, defaults: SamplingParams, task: Task = NO_TASK) -> None:
        assert encoder.limit
        super().__init__(engine, encoder, encoder.template, History(encoder.limit, _REMEMBERED_TOKENS), Notices())
        self.defaults = defaults
        self.task = task

    def read(self, request: ChatRequest) -> tuple[Conversation, Template, Prompt]:
        """Reads a request, after adding the model's training system message if the request has none."""
        has_system = any(message.get("role") in ("system", "developer") for message in request.messages)
        if self.task.system and not has_system:
            messages = [{"role": "system", "content": self.task.system}, *request.messages]
            request = request.model_copy(update={"messages": messages})
        return super().read(request)

    def sampling_params(self, request: ChatRequest, prompt: Prompt) -> SamplingParams:
        return replace(self.as_asked(request), max_tokens=request.token_limit or self.defaults.max_tokens)

    def as_asked(self, request: SamplingRequest) -> SamplingParams:
        params = replace(self.defaults, seed=secrets.randbits(63))
        if request.seed is not None:
            params = replace(params, seed=derive_seed(request.seed))
        if request.temperature is not None:
            params = replace(params, temperature=request.temperature)
        if request.top_p is not None:
            params = replace(params, top_p=request.top_p)
        if request.top_k is not None:
            params = replace(params, top_k=max(0, request.top_k))
        if params.temperature < 1e-5 or not params.top_p:  # Dividing by it would overflow.
            params = replace(params, temperature=0.0, top_k=0, top_p=1.0)
        return params
