"""Writes a call as a chat completion, whole or as a stream of chunks."""

import asyncio
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator

from surefoot.errors import first_line
from surefoot.rollout.server.chat import Call
from surefoot.rollout.server.protocol import ApiError, ChatRequest, Json, server_sent_event
from surefoot.rollout.server.reply import Choice

_TEXT_FIELDS = ("reasoning_content", "content")


def completion(request: ChatRequest, call: Call) -> Json:
    choices = []
    for index, choice in enumerate(call.choices):
        choices.append({"index": index, "message": choice.message, **_ending(choice)})
    return envelope("chat.completion", request.model, choices) | {"usage": _usage(call)}


def _ending(choice: Choice) -> Json:
    return {"finish_reason": choice.finish_reason, "stop_reason": choice.stop_string, "logprobs": choice.logprobs}


async def chunk_events(chunks: AsyncIterator[Json]) -> AsyncIterator[str]:
    async for chunk in chunks:
        yield server_sent_event(chunk)
    yield "data: [DONE]\n\n"


def engine_failure(error: Exception) -> ApiError:
    return ApiError(500, f"Sampling failed: {first_line(error)}")


class ChunkStream:
    def __init__(self, request: ChatRequest) -> None:
        self.request = request
        self.envelope = envelope("chat.completion.chunk", request.model, [])
        self.settled: dict[int, Json] = {}
        self.sent: defaultdict[tuple[int, str], str] = defaultdict(str)
        """The text that has been streamed so far, by (choice, field)."""
        self.has_news = asyncio.Event()

    def on_progress(self, index: int, settled: Json) -> None:
        self.settled[index] = settled
        self.has_news.set()

    async def chunks(self, answer: asyncio.Future[Call]) -> AsyncIterator[Json]:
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
            yield engine_failure(error).body()
        finally:
            answer.cancel()

    def _ending(self, call: Call) -> Iterator[Json]:
        for index, choice in enumerate(call.choices):
            yield from self._new_text(index, choice.message)
            for number, tool_call in enumerate(choice.message.get("tool_calls", ())):
                yield self._chunk(index, {"tool_calls": [{"index": number, **tool_call}]})
            yield self._chunk(index, {}, **_ending(choice))
        options = self.request.stream_options
        if options and options.include_usage:
            yield self.envelope | {"usage": _usage(call)}

    def _new_text(self, index: int, message: Json) -> Iterator[Json]:
        for name in _TEXT_FIELDS:
            text = message.get(name) or ""
            sent = self.sent[index, name]
            if not sent.startswith(text):
                self.sent[index, name] = text
                yield self._chunk(index, {name: text.removeprefix(sent)})

    def _chunk(self, index: int, delta: Json, **ending: object) -> Json:
        choice = {"index": index, "delta": delta, "finish_reason": None, "logprobs": None, **ending}
        return self.envelope | {"choices": [choice]}


def envelope(kind: str, model: str, choices: list[Json]) -> Json:
    completion_id = f"chatcmpl-{uuid.uuid4().hex}"
    return {"id": completion_id, "object": kind, "created": int(time.time()), "model": model, "choices": choices}


def usage(read: int, written: int) -> Json:
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _usage(call: Call) -> Json:
    return usage(len(call.prompt.tokens), sum(len(choice.generation.tokens) for choice in call.choices))
