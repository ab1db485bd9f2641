"""An agent on smolagents: pip install smolagents openai"""

import smolagents
from parcels import INSTRUCTION, city_of, truck_of

TOOLS = [smolagents.tool(truck_of), smolagents.tool(city_of)]


def solve(question: str, base_url: str, api_key: str, model: str) -> str:
    chat_model = smolagents.OpenAIModel(model, api_base=base_url, api_key=api_key)
    agent = smolagents.ToolCallingAgent(TOOLS, chat_model, instructions=INSTRUCTION, max_steps=3, verbosity_level=-1)
    return str(agent.run(question))
