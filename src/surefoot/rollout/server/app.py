"""The HTTP routes of the OpenAI-compatible server, which run on the engine's event loop between its steps."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from surefoot.errors import InputError
from surefoot.rollout.server.chat import Call, Chat, ProgressListener
from surefoot.rollout.server.completions import ChunkStream, completion, engine_failure
from surefoot.rollout.server.protocol import ApiError, ChatRequest, Json, parse_body
from surefoot.rollout.server.responses import ResponsesRequest, response, response_events

HOST = "127.0.0.1"
MAX_REQUEST_BYTES = 8 * 2**20
_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 24 * 3600
"""The keep-alive timeout. It outlasts any client's, so that no connection closes under a request."""


@dataclass
class ChatApi:
    model_name: str
    chat_for_key: Callable[[str], Chat | None]

    def app(self) -> Starlette:
        return Starlette(
            routes=[
                Route("/v1/chat/completions", self.chat_completions, methods=["POST"]),
                Route("/v1/responses", self.responses, methods=["POST"]),
                Route("/v1/models", self.models),
            ],
            exception_handlers=dict.fromkeys([ApiError, HTTPException, ClientDisconnect], _error_response),
        )

    async def models(self, http: Request) -> Response:
        self._chat(http)
        model = {"id": self.model_name, "object": "model", "created": 0, "owned_by": "surefoot"}
        return _json({"object": "list", "data": [model]})

    async def chat_completions(self, http: Request) -> Response:
        self._chat(http)
        request = parse_body(ChatRequest, await _body(http))
        if request.stream:
            stream = ChunkStream(request)
            answer = self._start(http, request, stream.on_progress)
            return StreamingResponse(stream.events(answer), media_type="text/event-stream")
        return _json(completion(request, await self._answer(http, request)))

    async def responses(self, http: Request) -> Response:
        self._chat(http)
        request = parse_body(ResponsesRequest, await _body(http)).as_chat()
        body = response(request, await self._answer(http, request))
        if request.stream:
            return Response(response_events(body), media_type="text/event-stream")
        return _json(body)

    def _start(self, http: Request, request: ChatRequest, listener: ProgressListener | None) -> asyncio.Future[Call]:
        """Starts sampling a chat request, after checking its API key again, as the key's episode may have ended."""
        is_retry = http.headers.get("x-stainless-retry-count", "0") != "0"
        return self._chat(http).start(request, is_retry, listener)

    async def _answer(self, http: Request, request: ChatRequest) -> Call:
        answer = self._start(http, request, None)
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
        except Exception as error:
            raise engine_failure(error) from None

    def _chat(self, http: Request) -> Chat:
        # With the check of the content type, this keeps the pages in a browser from calling it.
        if http.url.hostname not in (HOST, "localhost"):
            raise ApiError(400, f"The request's host must be {HOST} or localhost.")
        chat = self.chat_for_key(http.headers.get("authorization", "").removeprefix("Bearer ").strip())
        if chat is None:
            message = "Incorrect API key. Use the one that `serve` printed, or the api_key of an episode under way."
            raise ApiError(401, message, "invalid_api_key")
        return chat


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
            "POST /v1/responses and GET /v1/models."
        )
        error = ApiError(error.status_code, message, "unknown_url")
    elif not isinstance(error, ApiError):
        error = ApiError(400, "The client has gone.")
    return _json(error.body(), error.status)


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Stops uvicorn from installing signal handlers, since the run has its own."""
        return nullcontext()


def listen(port: int = 0) -> socket.socket:
    """Opens a listening socket on loopback. Port 0 takes any free port."""
    try:
        return socket.create_server((HOST, port), backlog=_BACKLOG)
    except OSError as error:
        raise InputError(f"Cannot listen on {HOST}:{port}: {error.strerror}. Give another --port.") from None


@asynccontextmanager
async def running(api: ChatApi, listener: socket.socket) -> AsyncIterator[str]:
    """Serves the OpenAI-compatible API on the socket `listener`, yields its base URL, and closes it at the end."""
    config = uvicorn.Config(
        api.app(),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = _Server(config)
    base_url = f"http://{HOST}:{listener.getsockname()[1]}/v1"
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield base_url
    finally:
        server.should_exit = True
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await serving
