"""An agent on the `openai` client alone."""

import json

import openai
from parcels import INSTRUCTION, city_of, truck_of
from pydantic import TypeAdapter

TOOLS = {tool.__name__: TypeAdapter(tool) for tool in (truck_of, city_of)}
SCHEMAS = [
    {"type": "function", "function": {"name": name, "parameters": tool.json_schema()}} for name, tool in TOOLS.items()
]


async def solve(question: str, base_url: str, api_key: str, model: str) -> str:
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": question}]
    for _ in range(4):
        reply = (await client.chat.completions.create(model=model, messages=messages, tools=SCHEMAS)).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            try:
                result = TOOLS[call.function.name].validate_python(json.loads(call.function.arguments))
            except (KeyError, ValueError) as error:
                result = f"Error: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
    return ""
