"""Asks an OpenAI-compatible server one question, with the retries and the kinds of reply that its API has."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from surefoot.web import http_client

if TYPE_CHECKING:
    from httpx2 import Response

MAX_WAIT_SECONDS = 30.0
_BAD_QUESTION = (400, 413, 422)
"""With these statuses a server refuses what it was asked, such as a text that is too long."""
_UNFINISHED = {
    "length": "was cut off at its length limit",
    "content_filter": "was stopped by the server's content filter",
    "error": "ended in an error",
    "abort": "was aborted",
}
"""What went wrong, by `finish_reason`. The last two are OpenRouter's and vLLM's."""


@dataclass(eq=False)
class ChatError(Exception):
    """The server gave no whole reply. `kind` continues a sentence about the server, and `quote` is what it said."""

    kind: str
    quote: str = ""
    is_timeout: bool = False
    is_outage: bool = False
    """Whether the server would have failed on any question."""


@dataclass
class ChatClient:
    url: str
    model: str
    key: str = field(repr=False)
    timeout: float
    retries: int
    backoff: float
    sends_temperature: bool = True
    """Whether requests include a temperature. They do until the model refuses it, as reasoning models do."""

    @property
    def longest_wait(self) -> float:
        return (self.retries + 2) * self.timeout + self.retries * MAX_WAIT_SECONDS

    def ask(self, question: str) -> str:
        import httpx2

        attempt = 0
        while True:
            wait = self.backoff * 2**attempt
            try:
                response = self._post(question)
            except httpx2.TimeoutException:
                failure = ChatError(f"did not answer in {self.timeout:g} s", is_timeout=True, is_outage=True)
            except httpx2.HTTPError as error:
                failure = ChatError("cannot be reached", f"{self.url}: {error}", is_outage=True)
            else:
                status = response.status_code
                if response.is_success:
                    return _text_of(response.text)
                if self.sends_temperature and status in (400, 422) and "temperature" in response.text:
                    self.sends_temperature = False
                    continue
                failure = ChatError(f"answered HTTP {status}", response.text, is_outage=status not in _BAD_QUESTION)
                if not _may_work_later(response):
                    raise failure
                wait = max(wait, retry_after(response.headers))
            if attempt == self.retries:
                raise failure
            attempt += 1
            time.sleep(min(wait, MAX_WAIT_SECONDS))

    def _post(self, question: str) -> "Response":
        body: dict[str, Any] = {"model": self.model, "messages": [{"role": "user", "content": question}]}
        if self.sends_temperature:
            body["temperature"] = 0
        url = urlsplit(self.url)
        path = url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        address = url._replace(path=path).geturl()
        headers = {"Content-Type": "application/json"}
        is_azure = bool(url.query) or "/openai/deployments/" in path
        is_token = self.key.startswith("eyJ")  # Entra ID's are JSON web tokens.
        if self.key and is_azure and not is_token:
            headers["api-key"] = self.key
        elif self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        with http_client(self.timeout) as client:
            return client.post(address, content=json.dumps(body), headers=headers)


def _may_work_later(response: "Response") -> bool:
    advice = response.headers.get("x-should-retry")
    if advice in ("true", "false"):
        return advice == "true"
    if "insufficient_quota" in response.text:  # It comes with 429, like a rate limit.
        return False
    return response.status_code >= 500 or response.status_code in (408, 409, 429)


def retry_after(headers: Mapping[str, str]) -> float:
    """Returns the seconds that an HTTP response's Retry-After headers ask us to wait, or 0."""
    with suppress(ValueError):
        return float(headers.get("retry-after-ms", "")) / 1000
    with suppress(ValueError):
        return float(headers.get("Retry-After", ""))
    with suppress(ValueError):
        return parsedate_to_datetime(headers.get("Retry-After", "")).timestamp() - time.time()
    return 0.0


def _text_of(body: str) -> str:
    try:
        choice = json.loads(body)["choices"][0]
        message = choice["message"]
        text = message.get("content") or ""
        if isinstance(text, list):  # Reasoning comes as a part of another type.
            text = "".join(part["text"] for part in text if part.get("type") == "text")
        text = text.strip()
        unfinished = _UNFINISHED.get(choice.get("finish_reason"))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ChatError("sent something that is not a chat completion", body, is_outage=True) from None
    if unfinished:
        raise ChatError(unfinished, text[-200:], is_outage=choice["finish_reason"] in ("error", "abort"))
    if message.get("refusal"):
        raise ChatError("refused to answer", str(message["refusal"]))
    if not text:
        raise ChatError("sent a reply with no text", body)
    return text
