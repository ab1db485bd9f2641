"""Adapts a running OpenEnv server to our interface. One WebSocket is one episode."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any
from urllib.parse import urlsplit

from surefoot.errors import InputError, first_line, import_extra
from surefoot.plugins import OPENENV
from surefoot.web import http_client

Json = dict[str, Any]

_FULL = "CAPACITY_REACHED"
_RETRY_SECONDS = 0.05
_FENCE = re.compile(r"^```\w*\n|\n```$")


class OpenEnvServer:
    """A factory for episodes on the OpenEnv server at a URL."""

    def __init__(self, url: str) -> None:
        import httpx2

        self.url = url.rstrip("/")
        self._connect = import_extra("websockets.sync.client", "openenv", f"environment={OPENENV}URL").connect
        self._uses_proxy = urlsplit(url).hostname not in ("127.0.0.1", "localhost", "::1")
        try:
            with http_client(30, self.url, self._uses_proxy) as client:
                self.schema: Json = client.get("/schema").raise_for_status().json()["action"]
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, KeyError) as error:
            raise InputError(
                f"environment: no OpenEnv server answers there ({first_line(error)}). Start one, and give its address "
                f"as in {OPENENV}http://127.0.0.1:8000."
            ) from None
        self.schema.get("properties", {}).pop("metadata", None)

    def __call__(self) -> "OpenEnvEpisode":
        return OpenEnvEpisode(self)

    def connect(self) -> Any:
        url = re.sub(r"^http", "ws", f"{self.url}/ws")
        # No pings, since a server that is busy with a step would miss them.
        return self._connect(url, proxy=self._uses_proxy or None, max_size=2**27, ping_interval=None)

    def sessions_allowed(self, wanted: int) -> int:
        """Returns the server's limit of sessions, which it tells only when it is full, or `wanted` if so many fit."""
        with ExitStack() as sessions:
            for _ in range(wanted):
                kind, answer = sessions.enter_context(closing(self())).ask("state")
                if kind == "error" and answer.get("code") == _FULL:
                    return answer["max_sessions"]
        return wanted


class OpenEnvEpisode:
    def __init__(self, server: OpenEnvServer) -> None:
        self.server = server
        self._open = ExitStack()
        self.socket = self._open.enter_context(server.connect())

    def ask(self, kind: str, **fields: Any) -> tuple[str, Json]:
        from websockets import ConnectionClosed

        with suppress(ConnectionClosed):  # A full server has said so, and hung up.
            self.socket.send(json.dumps({"type": kind, **fields}))
        answer = json.loads(self.socket.recv())
        return answer["type"], answer["data"]

    def reset(self, *, seed: int, options: Mapping[str, Any]) -> str:
        """Resets with the arguments in the row's `reset` column, and adds an action's schema to the observation."""
        arguments = {"seed": seed, **(options.get("reset") or {})}
        kind, answer = self.ask("reset", data=arguments)
        while kind == "error" and answer.get("code") == _FULL:  # It frees a place some time after a session's end.
            self.close()
            time.sleep(_RETRY_SECONDS)
            self.socket = self._open.enter_context(self.server.connect())
            kind, answer = self.ask("reset", data=arguments)
        if kind == "error":
            raise InputError(f"the OpenEnv server says: {answer.get('message')}")
        return json.dumps({"observation": _observation(answer), "action_schema": self._schema()}, ensure_ascii=False)

    def _schema(self) -> Json:
        """Returns the schema of an action. That of an environment with MCP tools does not name them by itself."""
        schema = self.server.schema
        if schema.get("title") not in ("Action", "CallToolAction", "ListToolsAction"):
            return schema
        _, answer = self.ask("step", data={"type": "list_tools"})
        fields = {"type": {"const": "call_tool"}, "tool_name": {"type": "string"}, "arguments": {"type": "object"}}
        return {"properties": fields, "tools": answer.get("observation", {}).get("tools")}

    def step(self, reply: str) -> tuple[Any, float, bool]:
        action = self._action(reply)
        if action is None:
            return "Error: reply with one JSON object that follows action_schema.", 0.0, False
        kind, answer = self.ask("step", data=action)
        if kind == "error":
            problems = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in answer.get("errors", ())]
            return f"Error: {'; '.join(problems) or answer.get('message')}", 0.0, False
        return _observation(answer), float(answer["reward"] or 0), answer["done"]

    def _action(self, reply: str) -> Json | None:
        """Reads a reply as a JSON object or else as the action's one required field."""
        text = _FENCE.sub("", reply.strip())
        value = text
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
        if isinstance(value, dict):
            return value
        required = self.server.schema.get("required", ())
        if len(required) != 1:
            return None
        is_text = self.server.schema["properties"][required[0]].get("type") == "string"
        return {required[0]: text if is_text and not isinstance(value, str) else value}

    def close(self) -> None:
        self._open.close()


def _observation(answer: Json) -> Json:
    """Returns what the model is shown. The metadata often has random ids, or the solution."""
    return {name: value for name, value in answer["observation"].items() if name != "metadata"}
