"""One vLLM server's routes, as of vLLM 0.32."""

import json
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.errors import RunError
from surefoot.web import http_client

SERVED_NAME = "surefoot"
HEAD_COLUMNS = 16
KEY_VARIABLE = "VLLM_API_KEY"
"""The environment variable with the server's API key. A server that we start reads the same one."""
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
"""The routes that answer in JSON. An answer that is not whole JSON was cut off by the server's death."""


class Unreachable(Exception):
    """The server is down or busy, so the same request may work later."""


@dataclass(frozen=True)
class WeightUpdate:
    """One version of the policy. Its files, if it has any, can be loaded again after a restart."""

    version: str
    parts: tuple[Path, ...] = ()
    head_sum: float = 0.0
    """The sum of the head's first columns, in the server's precision."""
    adapter: Path | None = None
    is_fused: bool = False
    """Whether the adapter has one pair of matrices for all of a layer's experts."""
    masked_ids: tuple[int, ...] = ()
    """Ids that the server must never draw, where they are too many for each request to name."""


@dataclass(frozen=True)
class Client:
    url: str
    timeout: float

    def call(self, route: str, body: Any = None, timeout: float | None = None) -> Any:
        """Sends the vLLM server a GET, or with a body a POST, and returns its JSON answer."""
        from httpx2 import HTTPError

        method = "GET" if body is None else "POST"
        content = None if body is None else json.dumps(body)
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get(KEY_VARIABLE):
            headers["Authorization"] = f"Bearer {key}"
        try:
            with http_client(timeout or self.timeout, self.url.rstrip("/"), uses_proxies=False) as client:
                response = client.request(method, route, content=content, headers=headers)
            if response.is_success:
                return response.json() if route in _JSON_ROUTES else None
        except (HTTPError, ValueError) as error:
            raise Unreachable(f"{self.url} does not answer {route} ({error})") from None
        status = response.status_code
        answer = f"{self.url} answered {route} with status {status}: {response.text[:500]}"
        if status >= 500 or status == 429:
            raise Unreachable(answer)
        raise RunError(f"The vLLM server at {answer}{_HINTS.get(status, '')}")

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
        """Makes the vLLM server load an update's files."""
        if update.adapter:
            self._load_adapter(update)
            return
        self.begin_update()
        for part in update.parts:
            self.send_part({"path": str(part)})
        self.finish_update(update)

    def begin_update(self) -> None:
        self.call("/start_weight_update", {})

    def send_part(self, update_info: dict[str, Any]) -> None:
        self.call("/update_weights", {"update_info": update_info})

    def finish_update(self, update: WeightUpdate) -> None:
        """Ends an update of all weights. The server's version is set last, once they are verified."""
        self.call("/finish_weight_update", {})
        self._verify_arrivals()
        self._verify_head(update)
        self._mask(update)
        self._reset_caches()
        self.call("/update_weight_version", {"new_version": update.version})
        self._verify_version(update)

    def _load_adapter(self, update: WeightUpdate) -> None:
        self._mask(update)
        # Under a name that it has seen, vLLM would keep the old adapter.
        for old in self.adapters():
            self.call("/v1/unload_lora_adapter", {"lora_name": old})
        self._reset_caches()
        body = {"lora_name": update.version, "lora_path": str(update.adapter), "is_3d_lora_weight": update.is_fused}
        self.call("/v1/load_lora_adapter", body)
        self._verify_version(update)

    def _mask(self, update: WeightUpdate) -> None:
        if update.masked_ids:
            self.call("/collective_rpc", {"method": "surefoot_mask", "args": [json.dumps(update.masked_ids)]})

    def _verify_version(self, update: WeightUpdate) -> None:
        if not self.has_weights(update):
            raise RunError(f"The vLLM server at {self.url} accepted new weights, and does not hold them.")

    def _verify_arrivals(self) -> None:
        by_worker = self.call("/collective_rpc", {"method": "surefoot_missing"})["results"]
        missing = sorted({name for names in by_worker for name in json.loads(names)})
        if missing:
            raise RunError(
                f"An update left {len(missing)} weights in the vLLM server at {self.url} stale or half written, such "
                f"as {missing[0]}, so nothing was sampled from it. Use rollout.engine=native, or LoRA."
            )

    def _reset_caches(self) -> None:
        """Clears the encoder and prefix caches, with retries: vLLM refuses while any request holds a block."""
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
