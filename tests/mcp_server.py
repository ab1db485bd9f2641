"""An MCP server on stdio, or with a port as its argument, on 127.0.0.1."""

import os
import sys

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("tally", log_level="CRITICAL")
total = 0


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


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
