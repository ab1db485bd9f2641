"""Opens the endpoint's socket, names its address, and runs the server on it."""

import asyncio
import errno
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from urllib.parse import urlsplit

import uvicorn

from surefoot.config.sections import Endpoint
from surefoot.errors import InputError
from surefoot.rollout.server.app import ChatApi

LOOPBACK = Endpoint()
_PORTS_TRIED = 64
_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 24 * 3600
"""The keep-alive timeout. It outlasts any client's, so that no connection closes under a request."""


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Stops uvicorn from installing signal handlers, since the run has its own."""
        return nullcontext()


def listen(endpoint: Endpoint = LOOPBACK, port: int | None = None) -> socket.socket:
    """Listens on `port`, or else on the first free one from that of `endpoint.url` on, or else on any."""
    first = urlsplit(endpoint.url or "").port or 0
    ports = [port] if port is not None else range(first, min(first + _PORTS_TRIED, 2**16))
    family = socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
    for each in ports:
        try:
            return socket.create_server((endpoint.host, each), family=family, backlog=_BACKLOG)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise InputError(
                    f"Cannot listen on endpoint.host={endpoint.host}: {error.strerror}. Give an address of this "
                    "machine, or 0.0.0.0 for all."
                ) from None
    advice = "Give endpoint.url another port." if port is None else "Give another --port."
    raise InputError(f"Cannot listen on {endpoint.host}:{ports[0]}: Address already in use. {advice}")


def base_url(endpoint: Endpoint, listener: socket.socket) -> str:
    """Returns the address that clients are told."""
    told = urlsplit(endpoint.url or "http://")
    host = told.hostname or endpoint.host
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    if ":" in host:
        host = f"[{host}]"
    return f"{told.scheme}://{host}:{listener.getsockname()[1]}/v1"


@asynccontextmanager
async def running(api: ChatApi, listener: socket.socket, endpoint: Endpoint = LOOPBACK) -> AsyncIterator[str]:
    """Serves the API on the socket `listener`, yields its base URL, and closes it at the end."""
    api.is_local = endpoint == LOOPBACK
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
    url = base_url(endpoint, listener)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield url
    finally:
        server.should_exit = True
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await serving
