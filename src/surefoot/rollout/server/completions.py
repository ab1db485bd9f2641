"""Writes a call as a chat completion, whole or as a stream of chunks."""

import asyncio
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator

from surefoot.errors import first_line
from surefoot.rollout.server.chat import Call
from surefoot.rollout.server.protocol import ApiError, ChatRequest, Json, server_sent_event

_TEXT_FIELDS = ("reasoning_content", "content")


def completion(request: ChatRequest, call: Call) -> Json:
    choices = []
    for index, choice in enumerate(call.choices):
        choices.append(
            {"index": index, "message": choice.message, "finish_reason": choice.finish_reason, "logprobs": None}
        )
    return _envelope("chat.completion", _new_id(), request.model, choices) | {"usage": _usage(call)}


def engine_failure(error: Exception) -> ApiError:
    return ApiError(500, f"Sampling failed: {first_line(error)}")


class ChunkStream:
    def __init__(self, request: ChatRequest) -> None:
        self.request = request
        self.id = _new_id()
        self.settled: dict[int, Json] = {}
        self.sent: defaultdict[tuple[int, str], str] = defaultdict(str)
        """The text that has been streamed so far, by (choice, field)."""
        self.has_news = asyncio.Event()

    def on_progress(self, index: int, settled: Json) -> None:
        self.settled[index] = settled
        self.has_news.set()

    async def events(self, answer: asyncio.Future[Call]) -> AsyncIterator[str]:
        answer.add_done_callback(lambda _: self.has_news.set())
        try:
            for index in range(self.request.n or 1):
                yield self._chunk(index, {"role": "assistant", "content": ""})
            while not answer.done():
                await self.has_news.wait()
                self.has_news.clear()
                for index, message in list(self.settled.items()):
                    for chunk in self._new_text(index, message):
                        yield chunk
            for chunk in self._ending(answer.result()):
                yield chunk
        except Exception as error:
            yield server_sent_event(engine_failure(error).body())
        finally:
            answer.cancel()
        yield "data: [DONE]\n\n"

    def _ending(self, call: Call) -> Iterator[str]:
        for index, choice in enumerate(call.choices):
            yield from self._new_text(index, choice.message)
            for number, tool_call in enumerate(choice.message.get("tool_calls", ())):
                yield self._chunk(index, {"tool_calls": [{"index": number, **tool_call}]})
            yield self._chunk(index, {}, choice.finish_reason)
        options = self.request.stream_options
        if options and options.include_usage:
            yield server_sent_event(self._envelope([]) | {"usage": _usage(call)})

    def _new_text(self, index: int, message: Json) -> Iterator[str]:
        for name in _TEXT_FIELDS:
            text = message.get(name) or ""
            sent = self.sent[index, name]
            if not sent.startswith(text):
                self.sent[index, name] = text
                yield self._chunk(index, {name: text.removeprefix(sent)})

    def _chunk(self, index: int, delta: Json, finish_reason: str | None = None) -> str:
        choice = {"index": index, "delta": delta, "finish_reason": finish_reason, "logprobs": None}
        return server_sent_event(self._envelope([choice]))

    def _envelope(self, choices: list[Json]) -> Json:
        return _envelope("chat.completion.chunk", self.id, self.request.model, choices)


def _new_id() -> str:
    return f"chatcmpl-{uuid.uuid4().hex}"


def _envelope(kind: str, completion_id: str, model: str, choices: list[Json]) -> Json:
    return {"id": completion_id, "object": kind, "created": int(time.time()), "model": model, "choices": choices}


def _usage(call: Call) -> Json:
    read = len(call.prompt.tokens)
    written = sum(len(choice.generation.tokens) for choice in call.choices)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
