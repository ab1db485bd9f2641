"""The completions API of `serve`: text with no chat template, and its log-probs, as evaluation harnesses ask for."""

import asyncio
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, NonNegativeInt

from surefoot.data.rows.messages import UnusableRow
from surefoot.groups import Example, Group, Trajectory
from surefoot.models.model import Model
from surefoot.packing.pack import pack
from surefoot.packing.planner import WorkItem
from surefoot.rollout.server.chat import choice_seed
from surefoot.rollout.server.completions import envelope, usage
from surefoot.rollout.server.protocol import MAX_CHOICES, ApiError, Json, SamplingRequest, context_is_full
from surefoot.rollout.server.served import ServedChat
from surefoot.sampling.base import Generation

MAX_TOP_LOGPROBS = 20
DEFAULT_TOKENS = 16
MAX_PROMPTS = 8 * MAX_CHOICES


class CompletionRequest(SamplingRequest):
    prompt: str | list[str] | list[NonNegativeInt] | list[list[NonNegativeInt]]
    max_tokens: NonNegativeInt | None = None
    echo: bool | None = None
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None


@dataclass(frozen=True)
class TextCompleter:
    chat: ServedChat
    model: Model

    async def complete(self, request: CompletionRequest) -> Json:
        request.refuse_unsupported()
        prompts = self._prompts(request)
        copies = request.n or 1
        asked = [(prompt, copy) for prompt in prompts for copy in range(copies)]
        generations = await asyncio.gather(*[self._generate(request, *each) for each in asked])
        choices = []
        for index, ((prompt, _), generation) in enumerate(zip(asked, generations, strict=True)):
            choices.append({"index": index} | self._choice(request, prompt, generation))
            await asyncio.sleep(0)  # Scoring must not hold up other clients for a whole batch.
        counts = usage(sum(map(len, prompts)), sum(len(generation.tokens) for generation in generations))
        return envelope("text_completion", request.model, choices) | {"usage": counts}

    def _prompts(self, request: CompletionRequest) -> list[np.ndarray]:
        given = request.prompt
        prompts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        if len(prompts) * (request.n or 1) > MAX_PROMPTS:
            raise ApiError(400, f"A request may ask for {MAX_PROMPTS} completions.", "invalid_value", "prompt")
        return list(map(self._tokens, prompts))

    def _tokens(self, prompt: object) -> np.ndarray:
        template = self.chat.template
        context = self.chat.history.context
        if isinstance(prompt, str):
            self.chat.history.check_length(prompt)
            prompt = template.tokenizer(template.sanitized(prompt), verbose=False)["input_ids"]
        assert isinstance(prompt, list)
        if len(prompt) >= context:
            raise context_is_full(context, str(len(prompt)))
        if not prompt or max(prompt) >= len(template.tokenizer):
            raise ApiError(400, "A prompt is empty, or has an id that the tokenizer lacks.", "invalid_value", "prompt")
        try:
            return self.chat.encoder.checked(prompt)
        except UnusableRow as reason:
            raise ApiError(400, f"A prompt cannot be used: {reason}.", "invalid_value", "prompt") from None

    async def _generate(self, request: CompletionRequest, prompt: np.ndarray, copy: int) -> Generation:
        wanted = DEFAULT_TOKENS if request.max_tokens is None else request.max_tokens
        if not wanted:
            return Generation(prompt[:0], np.zeros(0, np.float32), "length")
        params = self.chat.as_asked(request)
        max_tokens = min(wanted, self.chat.history.context - len(prompt))
        stop = (*params.stop, *request.stop_strings)
        params = replace(params, seed=choice_seed(params, copy), max_tokens=max_tokens, stop=stop)
        return await self.chat.engine.generate(prompt, params)

    def _choice(self, request: CompletionRequest, prompt: np.ndarray, generation: Generation) -> Json:
        decode = self.chat.template.decode
        tokens = np.concatenate([prompt, generation.tokens])
        # Decoded with its prompt, a reply keeps the space before its first word.
        before = decode(prompt.tolist())
        text = decode(tokens[: len(tokens) - (generation.finish_reason == "stop_token")].tolist())[len(before) :]
        stops = (*self.chat.defaults.stop, *request.stop_strings)
        text = text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
        logprobs = None
        if request.logprobs is not None:
            logprobs = self._logprobs(tokens, 0 if request.echo else len(prompt), request.logprobs)
        finish_reason = "stop" if generation.finish_reason.startswith("stop") else "length"
        return {"text": before + text if request.echo else text, "logprobs": logprobs, "finish_reason": finish_reason}

    @torch.no_grad()
    def _logprobs(self, tokens: np.ndarray, first: int, count: int) -> Json:
        """Returns the model's own log-probs of the tokens from `first` on, and its `count` likeliest at each place."""
        decode = self.chat.template.decode
        start = max(1, first)  # Nothing predicts a prompt's first token.
        own: list[float | None] = [None] * (start - first)
        likeliest: list[dict[str, float] | None] = [None] * (start - first)
        if start < len(tokens):
            trajectory = Trajectory(tokens[start:], np.ones(len(tokens) - start, bool))
            group = Group(Example(None), tokens[:start], (trajectory,))
            (model_input,) = pack([group], [WorkItem(0, (0,), len(tokens))], self.model.backbone.device).inputs
            values, top_values, top_ids = (each.tolist() for each in self.model.likeliest(model_input, count))
            own += values
            for ids, logprobs in zip(top_ids, top_values, strict=True):
                # Two ids may have one text, and the likelier must stay.
                likeliest.append({decode([ids[at]]): logprobs[at] for at in reversed(range(count))})
        texts = [decode([token]) for token in tokens[first:].tolist()]
        offsets = list(accumulate(map(len, texts), initial=len(decode(tokens[:first].tolist()))))[:-1]
        return {"tokens": texts, "token_logprobs": own, "top_logprobs": likeliest, "text_offset": offsets}
