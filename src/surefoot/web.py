"""Makes the HTTP client that asks judges, vLLM servers and the hosts of images."""

from functools import cache
from ssl import SSLContext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from httpx2 import Client

UNIX = "unix:"
"""The prefix in the URL of a server that listens on a Unix socket."""


def http_client(timeout: float, base_url: str = "", uses_proxies: bool = True) -> "Client":
    """Returns a client that follows no redirect, so that a key goes only to the host that it was given for."""
    import httpx2

    if not base_url.startswith(UNIX):
        return httpx2.Client(base_url=base_url, timeout=timeout, verify=_certificates(), trust_env=uses_proxies)
    transport = httpx2.HTTPTransport(uds=base_url.removeprefix(UNIX), verify=_certificates())
    # With a timeout, connecting to a socket file fails at once while its backlog is full.
    return httpx2.Client(
        base_url="http://localhost", timeout=httpx2.Timeout(timeout, connect=None), transport=transport
    )


@cache
def _certificates() -> SSLContext:
    """Loads the trusted certificates once, as that takes longer than a local request."""
    import httpx2

    return httpx2.create_ssl_context()
