"""The tools of MCP servers, through the official SDK."""

import asyncio
import json
import shlex
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from typing import Any

from surefoot.errors import InputError, first_line, import_extra
from surefoot.plugins import MCP
from surefoot.processes.plain_environment import plain_environment

CONNECT_SECONDS = 120.0
"""The time allowed for connecting to a server. Commands such as `npx` and `uvx` first download it."""


def list_tools(server: str, variables: Sequence[str]) -> list[dict[str, Any]]:
    """Returns the name, description and parameters of each tool that `mcp:COMMAND` or `mcp:URL` has."""
    client = _client(server, variables)
    try:
        with ThreadPoolExecutor(1) as thread:  # Ours may already run an event loop, as a notebook's does.
            tools = thread.submit(asyncio.run, _list(client)).result()
    except Exception as error:
        raise InputError(
            f"tools={server} did not list its tools ({_describe(error)}). Give a command that speaks MCP on its stdin "
            "and stdout, or the URL of a running Streamable HTTP server, as in mcp:http://127.0.0.1:8000/mcp."
        ) from None
    if not tools:
        raise InputError(f"tools={server} has no tools. Remove it, or name another server.")
    return [
        {"name": each.name, "description": each.description or "", "parameters": each.input_schema} for each in tools
    ]


async def _list(client: Any) -> list[Any]:
    async with asyncio.timeout(CONNECT_SECONDS), client:
        page = await client.list_tools()
        tools = list(page.tools)
        while page.next_cursor:
            page = await client.list_tools(cursor=page.next_cursor)
            tools += page.tools
    return tools


class McpConnections:
    """One episode's MCP connections. A server given as a command runs once per episode, so no state is shared."""

    def __init__(self, variables: Sequence[str]) -> None:
        self.variables = variables
        self.mcp = _sdk()
        self.clients: dict[str, Any] = {}
        self.exits = AsyncExitStack()

    async def connect(self, server: str) -> None:
        if server not in self.clients:
            try:
                self.clients[server] = await self.exits.enter_async_context(_client(server, self.variables))
            except Exception as error:
                raise InputError(f"the tool's server cannot be reached ({_describe(error)})") from None

    async def call(self, server: str, name: str, arguments: Mapping[str, Any]) -> str:
        try:
            result = await self.clients[server].call_tool(name, dict(arguments))
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, self.mcp.MCPError) and error.code != self.mcp.types.CONNECTION_CLOSED:
                return f"Error: {error.message}"
            if type(error) is RuntimeError and "structured content" in str(error):  # The SDK checks the output schema.
                return f"Error: {str(error).splitlines()[0]}"
            del self.clients[server]  # The next call connects again.
            raise InputError(f"the tool's server failed ({_describe(error)})") from None
        text = "\n".join(map(_as_text, result.content))
        if result.structured_content is not None and not _repeats(result.content, result.structured_content):
            text = "\n".join(filter(None, [text, json.dumps(result.structured_content, ensure_ascii=False)]))
        if result.is_error:
            return f"Error: {text}"
        return text

    async def close(self) -> None:
        await self.exits.aclose()


def _sdk() -> Any:
    return import_extra("mcp", "mcp", f"tools={MCP}")


def _client(server: str, variables: Sequence[str]) -> Any:
    mcp = _sdk()
    address = server.removeprefix(MCP).strip()
    if address.startswith(("http://", "https://")):
        return mcp.Client(address)
    try:
        command, *arguments = shlex.split(address)
    except ValueError:
        raise InputError(f"Cannot read tools={server}. Write it as in tools='mcp:python server.py'.") from None
    parameters = mcp.StdioServerParameters(command=command, args=arguments, env=plain_environment(variables))
    # A notebook's `sys.stderr`, which is the SDK's default, has no descriptor to hand on.
    return mcp.Client(mcp.stdio_client(parameters, errlog=sys.__stderr__))


def _as_text(block: Any) -> str:
    """Converts a content block of an MCP tool's result to text. An image or a sound is only named."""
    resource = getattr(block, "resource", block)
    if hasattr(resource, "text"):
        return resource.text
    if hasattr(resource, "uri"):
        return f"[{resource.uri}]"
    return f"[{block.type}]"


def _repeats(blocks: Sequence[Any], structured: Any) -> bool:
    """Returns whether a result's text says what its structured content does, as the specification advises."""
    texts = list(map(_as_text, blocks))
    values = list(texts)
    for index, text in enumerate(texts):
        with suppress(ValueError, RecursionError):
            values[index] = json.loads(text)
    if isinstance(structured, dict) and list(structured) == ["result"] and structured not in values:
        structured = structured["result"]  # So the SDK wraps what is not an object.
    return bool(texts) and structured in (*texts, *values, texts, values)


def _describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return first_line(error)
