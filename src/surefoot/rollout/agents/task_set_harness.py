"""verifiers' chat loop with a task's own tools, run in the episode's process so that nothing has to be installed."""

from argparse import Namespace
from contextlib import AsyncExitStack
from types import ModuleType
from typing import Any

import httpx
import openai
from verifiers.v1.configs.harness import HarnessConfig
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harness import Harness
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.runtimes import ProgramResult

__all__ = ["ChatHarness"]

# Its modules do not import each other, and work only as this one text.
_program: Any = ModuleType("verifiers_chat_program")
exec(CHAT_PROGRAM_SOURCE, vars(_program))


class ChatHarness(Harness[HarnessConfig]):
    APPENDS_SYSTEM_PROMPT = True
    SUPPORTS_MCP = True
    SUPPORTS_RESUME = True
    SUPPORTS_TOOL_INTERCEPTION = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> ProgramResult:
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        if isinstance(prompt, str):
            messages.append({"role": "user", "content": prompt})
        elif prompt:
            messages += map(message_to_wire, prompt)
        servers = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        options = Namespace(api_key=secret, tool_interception_url=tool_interception_url, bash=0, edit=0, search=0)
        async with AsyncExitStack() as stack:
            tools, dispatch, connections = await _program.connect_mcp({"mcpServers": servers}, stack)
            client = await stack.enter_async_context(
                openai.AsyncOpenAI(base_url=endpoint, api_key=secret, timeout=None)
            )
            gate = await stack.enter_async_context(httpx.AsyncClient(timeout=None)) if tool_interception_url else None
            asker = _program.Compactor(client, ctx.model, tools, False, None)
            await _program.run_chat_loop(options, asker, messages, dispatch, connections, gate)
        return ProgramResult(exit_code=0, stdout="", stderr="")
