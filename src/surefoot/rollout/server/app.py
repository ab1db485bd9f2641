"""The HTTP routes of OpenAI's and Anthropic's APIs, which run on the engine's event loop between its steps."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from surefoot.rollout.server.chat import Call, Chat, ProgressListener
from surefoot.rollout.server.completions import ChunkStream, chunk_events, completion, engine_failure
from surefoot.rollout.server.messages import MessagesRequest, error_body, message_events, message_of
from surefoot.rollout.server.protocol import ApiError, ChatRequest, Json, parse_body, server_sent_event
from surefoot.rollout.server.responses import ResponsesRequest, response, response_events
from surefoot.rollout.server.text_completions import CompletionRequest, TextCompleter

T = TypeVar("T")

MAX_REQUEST_BYTES = 32 * 2**20
_LOCAL_HOSTS = ("127.0.0.1", "localhost")
_EVENTS = "text/event-stream"


@dataclass
class ChatApi:
    chat_for_key: Callable[[str], Chat | None]
    completer: TextCompleter | None = None
    is_local: bool = True
    """Whether only this machine is meant to reach the server."""

    def app(self) -> Starlette:
        posts = {"/v1/chat/completions": self.chat_completions, "/v1/responses": self.responses}
        for base in ("/v1", "/v1/v1"):  # Anthropic's client adds /v1 to the URL that OpenAI's takes as it is.
            posts |= {f"{base}/messages": self.messages, f"{base}/messages/count_tokens": self.count_tokens}
        if self.completer:
            posts["/v1/completions"] = self.text_completions
        routes = [Route(path, answer, methods=["POST"]) for path, answer in posts.items()]
        return Starlette(
            routes=[*routes, Route("/v1/models", self.models)],
            exception_handlers=dict.fromkeys([ApiError, HTTPException, ClientDisconnect], _error_response),
        )

    async def models(self, http: Request) -> Response:
        model = {"id": self._chat(http).model_name, "object": "model", "created": 0, "owned_by": "surefoot"}
        return _json({"object": "list", "data": [model]})

    async def chat_completions(self, http: Request) -> Response:
        self._chat(http)
        request = parse_body(ChatRequest, await _body(http))
        if request.stream:
            return StreamingResponse(chunk_events(self._chunks(http, request)), media_type=_EVENTS)
        return _json(completion(request, await self._answer(http, request)))

    async def messages(self, http: Request) -> Response:
        self._chat(http)
        request = parse_body(MessagesRequest, await _body(http)).as_chat()
        if request.stream:
            return StreamingResponse(message_events(request.model, self._chunks(http, request)), media_type=_EVENTS)
        return _json(message_of(completion(request, await self._answer(http, request))))

    async def count_tokens(self, http: Request) -> Response:
        chat = self._chat(http)
        _, _, prompt = chat.read(parse_body(MessagesRequest, await _body(http)).as_chat())
        return _json({"input_tokens": len(prompt.tokens)})

    async def text_completions(self, http: Request) -> Response:
        self._chat(http)
        assert self.completer
        request = parse_body(CompletionRequest, await _body(http))
        body = await _unless_left(http, asyncio.ensure_future(self.completer.complete(request)))
        if request.stream:
            return Response(f"{server_sent_event(body)}data: [DONE]\n\n", media_type=_EVENTS)
        return _json(body)

    async def responses(self, http: Request) -> Response:
        self._chat(http)
        request = parse_body(ResponsesRequest, await _body(http)).as_chat()
        body = response(request, await self._answer(http, request))
        if request.stream:
            return Response(response_events(body), media_type=_EVENTS)
        return _json(body)

    def _chunks(self, http: Request, request: ChatRequest) -> AsyncIterator[Json]:
        stream = ChunkStream(request)
        return stream.chunks(self._start(http, request, stream.on_progress))

    def _start(self, http: Request, request: ChatRequest, listener: ProgressListener | None) -> asyncio.Future[Call]:
        """Starts sampling a chat request, after checking its API key again, as the key's episode may have ended."""
        is_retry = http.headers.get("x-stainless-retry-count", "0") != "0"
        return self._chat(http).start(request, is_retry, listener)

    async def _answer(self, http: Request, request: ChatRequest) -> Call:
        return await _unless_left(http, self._start(http, request, None))

    def _chat(self, http: Request) -> Chat:
        # With the check of the content type, this keeps the pages in a browser from calling it.
        if self.is_local and http.url.hostname not in _LOCAL_HOSTS:
            raise ApiError(400, f"The request's host must be {' or '.join(_LOCAL_HOSTS)}. See endpoint.url.")
        bearer = http.headers.get("authorization", "").removeprefix("Bearer ").strip()
        chat = self.chat_for_key(bearer) or self.chat_for_key(http.headers.get("x-api-key", ""))
        if chat is None:
            message = "Incorrect API key. Use the one that `serve` printed, or the api_key of an episode under way."
            raise ApiError(401, message, "invalid_api_key")
        return chat


async def _unless_left(http: Request, answer: asyncio.Future[T]) -> T:
    """Waits for an answer, and cancels it if the client leaves first."""
    disconnect = asyncio.ensure_future(http.receive())
    disconnect.add_done_callback(lambda _: answer.cancel())
    try:
        await asyncio.wait([answer])
    finally:
        disconnect.cancel()
    if answer.cancelled():
        raise ClientDisconnect
    try:
        return answer.result()
    except ApiError:
        raise
    except Exception as error:
        raise engine_failure(error) from None


def _json(body: Json, status: int = 200) -> Response:
    """Returns a JSON HTTP response that tells OpenAI clients not to retry. It is ASCII, in case of a lone surrogate."""
    return Response(json.dumps(body), status, {"x-should-retry": "false"}, "application/json")


async def _body(http: Request) -> bytes:
    if not http.headers.get("content-type", "").lower().startswith("application/json"):
        raise ApiError(415, "The request's Content-Type must be application/json.")
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            raise ApiError(413, f"The request is larger than {MAX_REQUEST_BYTES} bytes.", "request_too_large")
    return bytes(body)


async def _error_response(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = (
            f"There is no {http.method} {http.url.path[:100]}. This server has POST /v1/chat/completions, "
            "/v1/responses and /v1/messages, GET /v1/models, and under `serve` POST /v1/completions."
        )
        error = ApiError(error.status_code, message, "unknown_url")
    elif not isinstance(error, ApiError):
        error = ApiError(400, "The client has gone.")
    return _json(error_body(error) if "/messages" in http.url.path else error.body(), error.status)
