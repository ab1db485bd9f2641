from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from verdicts import Verdict, score


async def solve(question, base_url, api_key, model):
    chat = OpenAIChatModel(model, provider=OpenAIProvider(base_url=base_url, api_key=api_key))
    return score((await Agent(chat, output_type=Verdict).run(question)).output)
