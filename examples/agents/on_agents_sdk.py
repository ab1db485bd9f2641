"""An agent on the OpenAI Agents SDK: pip install openai-agents"""

import agents
from parcels import INSTRUCTION, city_of, truck_of

agents.set_tracing_disabled(True)
TOOLS = [agents.function_tool(truck_of), agents.function_tool(city_of)]


async def solve(question: str, base_url: str, api_key: str, model: str) -> str:
    provider = agents.OpenAIProvider(base_url=base_url, api_key=api_key)
    agent = agents.Agent("tracker", instructions=INSTRUCTION, tools=TOOLS, model=model)
    try:
        result = await agents.Runner.run(
            agent, question, max_turns=4, run_config=agents.RunConfig(model_provider=provider)
        )
    except (agents.MaxTurnsExceeded, agents.ModelBehaviorError):
        return ""
    return result.final_output
