"""One vLLM server's routes, as of vLLM 0.32."""

import json
import math
import os
import socket
import time
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import HTTPHandler, ProxyHandler, Request, build_opener

from surefoot.errors import RunError

SERVED_NAME = "surefoot"
UNIX = "unix:"
"""Starts the URL of a server that listens on a socket file."""
HEAD_COLUMNS = 16
KEY_VARIABLE = "VLLM_API_KEY"
"""A server that we start reads the same one."""
RESET_WAITS = (0.1, 0.5, 2.0)
_HINTS = {
    401: f" Set {KEY_VARIABLE} to the server's key.",
    404: " Is it vLLM 0.32, and was it started as docs/engines.md says?",
}
_JSON_ROUTES = (
    "/inference/v1/generate",
    "/v1/completions",
    "/tokenize",
    "/detokenize",
    "/v1/models",
    "/weight_info",
    "/collective_rpc",
    "/reset_prefix_cache",
    "/reset_prefix_cache?reset_running_requests=true",
)
"""An answer to these that is not whole JSON was cut off by the server's death."""


class Unreachable(Exception):
    """The server is down or busy, so the same request may work later."""


@dataclass(frozen=True)
class WeightUpdate:
    """One version of the policy, as files that a server can read."""

    version: str
    parts: tuple[Path, ...] = ()
    head_sum: float = 0.0
    """The sum of the head's first columns, in the server's precision."""
    adapter: Path | None = None
    masked_ids: tuple[int, ...] = ()
    """Ids that the server must never draw, where they are too many for each request to name."""


class _UnixHandler(HTTPHandler):
    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path

    def http_open(self, request: Request) -> HTTPResponse:
        return self.do_open(self._connect, request)

    def _connect(self, host: str, *_: Any, **options: Any) -> HTTPConnection:
        connection = HTTPConnection(host, **options)
        connection.sock = socket.socket(socket.AF_UNIX)
        try:
            connection.sock.connect(self.path)  # With a timeout set, it would fail at once while the backlog is full.
        except OSError:
            connection.close()
            raise
        connection.sock.settimeout(options["timeout"])
        return connection


@dataclass(frozen=True)
class Client:
    url: str
    timeout: float

    def call(self, route: str, body: Any = None, timeout: float | None = None) -> Any:
        """A GET, or with a body a POST."""
        data = None
        if body is not None:
            data = json.dumps(body).encode()
        base_url = self.url.rstrip("/")
        handlers: list[Any] = [ProxyHandler({})]
        if base_url.startswith(UNIX):
            handlers.append(_UnixHandler(base_url.removeprefix(UNIX)))
            base_url = "http://localhost"
        request = Request(base_url + route, data, {"Content-Type": "application/json"})
        key = os.environ.get(KEY_VARIABLE)
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with build_opener(*handlers).open(request, timeout=timeout or self.timeout) as response:
                content = response.read()
                if route in _JSON_ROUTES:
                    return json.loads(content)
                return None
        except HTTPError as error:
            answer = f"{self.url} answered {route} with status {error.code}: {error.read(500).decode(errors='replace')}"
            if error.code >= 500 or error.code == 429:
                raise Unreachable(answer) from None
            raise RunError(f"The vLLM server at {answer}{_HINTS.get(error.code, '')}") from None
        except (OSError, HTTPException, ValueError) as error:
            raise Unreachable(f"{self.url} does not answer {route} ({error})") from None

    def is_healthy(self) -> bool:
        try:
            self.call("/health", timeout=10)
        except Unreachable:
            return False
        return True

    def adapters(self) -> list[str]:
        names = []
        for model in self.call("/v1/models")["data"]:
            if model["id"].startswith(f"{SERVED_NAME}-"):
                names.append(model["id"])
        return names

    def has_weights(self, update: WeightUpdate) -> bool:
        if update.adapter:
            return update.version in self.adapters()
        return self.call("/weight_info")["weight_version"] == update.version

    def load(self, update: WeightUpdate) -> None:
        """The version is set last, so that `has_weights` is true only of weights that were verified."""
        if update.masked_ids:
            self.call("/collective_rpc", {"method": "surefoot_mask", "args": [json.dumps(update.masked_ids)]})
        if update.adapter:
            # Under a name that it has seen, vLLM would keep the old adapter.
            for old in self.adapters():
                self.call("/v1/unload_lora_adapter", {"lora_name": old})
            self._reset_caches()
            self.call("/v1/load_lora_adapter", {"lora_name": update.version, "lora_path": str(update.adapter)})
        else:
            self.call("/start_weight_update", {})
            for part in update.parts:
                self.call("/update_weights", {"update_info": {"path": str(part)}})
            self.call("/finish_weight_update", {})
            self._verify_head(update)
            self._reset_caches()
            self.call("/update_weight_version", {"new_version": update.version})
        if not self.has_weights(update):
            raise RunError(f"The vLLM server at {self.url} accepted new weights, and does not hold them.")

    def _reset_caches(self) -> None:
        """vLLM keeps its prefix cache while any request holds a block, such as one that was given up."""
        self.call("/reset_encoder_cache", {})
        route = "/reset_prefix_cache"
        for wait in RESET_WAITS:
            if self.call(route, {}).get("success", True):
                return
            route = "/reset_prefix_cache?reset_running_requests=true"
            time.sleep(wait)
        raise RunError(
            f"The vLLM server at {self.url} cannot clear its prefix cache, and would sample from keys and values of "
            "the old weights. Let no other client use it, or start it with --no-enable-prefix-caching."
        )

    def _verify_head(self, update: WeightUpdate) -> None:
        sums = self.call("/collective_rpc", {"method": "surefoot_head_sum", "args": [str(HEAD_COLUMNS)]})["results"]
        if not math.isclose(sum(map(float, sums)), update.head_sum, rel_tol=1e-10, abs_tol=1e-9):
            raise RunError(
                f"After an update, the head in the vLLM server at {self.url} is not the trainer's, so nothing was "
                "sampled from it. Check that its --dtype is the run's precision, or use rollout.engine=native."
            )
