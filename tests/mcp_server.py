"""An MCP server on stdio, or with a port as its argument, on 127.0.0.1."""

import os
import sys
from typing import Annotated

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, TextContent
from pydantic import BaseModel

server = MCPServer("tally", log_level="CRITICAL")
total = 0


class Weight(BaseModel):
    grams: int


@server.tool()
def tally(amount: int) -> int:
    """Adds to the total."""
    global total
    total += amount
    return total


@server.tool()
def fail(how: str) -> str:
    if how == "die":
        os._exit(1)
    raise ToolError("it went wrong")


@server.tool()
def weigh(as_promised: bool) -> Annotated[CallToolResult, Weight]:
    grams = 7 if as_promised else "some"
    result = CallToolResult(content=[TextContent(type="text", text="Weighed.")], structured_content={"grams": 7})
    Weight.model_validate = lambda *_, **__: None  # The SDK's server would not send a result that breaks its schema.
    return result.model_copy(update={"structured_content": {"grams": grams}})


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
