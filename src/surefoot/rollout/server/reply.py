"""Reads what the model wrote as the API's assistant message."""

import json
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from surefoot.data.template import Template
from surefoot.data.template.render import Tools
from surefoot.ops.draw import derive_seed
from surefoot.replies import THINK, ParsedReply
from surefoot.rollout.server.protocol import FinishReason, Json
from surefoot.sampling.base import Generation, SamplingParams


class Choice(NamedTuple):
    generation: Generation
    message: Json
    """The assistant message as the client gets it."""
    finish_reason: FinishReason
    kept_tokens: np.ndarray | None
    """The ids that lie wholly within the reply's text. None if the client is not given all that they say."""
    rest: str = ""
    """The reply's text after the kept tokens."""
    stop_string: str | None = None
    logprobs: Json | None = None


@dataclass(frozen=True)
class ReplyReader:
    template: Template
    prompt_end: str
    tools: Tools
    """The tools whose calls are parsed, or None if no calls are looked for."""
    parallel_calls: bool
    gives_logprobs: bool = False

    def choice(self, generation: Generation, params: SamplingParams) -> Choice:
        tokens = generation.tokens
        if generation.finish_reason == "stop_token":
            tokens = tokens[:-1]
        text = self.template.decode(tokens.tolist())
        rest = ""
        stop_string = None
        if generation.finish_reason == "stop_string":
            stop_string = min((stop for stop in params.stop if stop in text), key=text.index, default=None)
            text = text.partition(stop_string)[0] if stop_string else text
            while not text.startswith(kept_text := self.template.decode(tokens.tolist())):
                tokens = tokens[:-1]
            rest = text[len(kept_text) :]

        reply = self._parsed(text, self.tools)
        if any(call.error for call in reply.calls):  # The API has no form for a call that cannot be read.
            reply = self._parsed(text, None)
        kept_tokens: np.ndarray | None = tokens
        if len(reply.calls) > 1 and not self.parallel_calls:
            reply = replace(reply, calls=reply.calls[:1])
            kept_tokens = None

        finish_reason: FinishReason = "stop"
        if generation.finish_reason in ("length", "nonfinite", "grammar"):
            finish_reason = "length"
        elif reply.calls:
            finish_reason = "tool_calls"
        message = _message(reply, params.seed)
        logprobs = self._logprobs(tokens, generation.logprobs) if self.gives_logprobs else None
        return Choice(generation, message, finish_reason, kept_tokens, rest, stop_string, logprobs)

    def _logprobs(self, tokens: np.ndarray, logprobs: np.ndarray) -> Json:
        content = []
        for token, logprob in zip(tokens.tolist(), logprobs.tolist(), strict=False):
            text = self.template.decode([token])
            content.append({"token": text, "logprob": logprob, "bytes": None, "top_logprobs": []})
        return {"content": content, "refusal": None}

    def settled(self, tokens: list[int], params: SamplingParams) -> Json:
        """Returns the text of an unfinished reply that is safe to stream: it cannot become a stop, tag or tool call."""
        reply = self._parsed(self.template.decode(tokens).rstrip("\ufffd"), None)
        markers = [*params.stop, *self.template.writer.answer_wrapping]
        if form := self.template.writer.reasoning:
            markers += [form.open, form.close + form.answer_open, THINK.close]
        held_back = max(map(len, markers))
        settled = {"reasoning_content": _without_last(reply.reasoning or "", held_back)}
        if not self.tools:
            settled["content"] = _without_last(reply.answer, held_back)
        return settled

    def _parsed(self, text: str, tools: Tools) -> ParsedReply:
        reply = self.template.parse(text, self.prompt_end, tools)
        if self.template.writer.reasoning or reply.reasoning is None:
            return reply
        # The template has no field for reasoning, so it could not be sent back except as text.
        if not reply.calls:
            return ParsedReply(text)
        thinking, closing, _ = text.rpartition(THINK.close)
        return ParsedReply(thinking + closing + reply.answer, calls=reply.calls)


def _message(reply: ParsedReply, seed: int) -> Json:
    message: Json = {"role": "assistant", "content": reply.answer}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if not reply.calls:
        return message
    calls = []
    for index, call in enumerate(reply.calls):
        # Ids come back in later prompts, so they must repeat. Some templates want nine letters or digits.
        call_id = call.id or f"{derive_seed(seed, index) % 16**9:09x}"
        function = {"name": call.name, "arguments": json.dumps(call.arguments)}
        calls.append({"id": call_id, "type": "function", "function": function})
    return message | {"content": reply.answer or None, "tool_calls": calls}


def _without_last(text: str, characters: int) -> str:
    return text[: max(0, len(text) - characters)]
