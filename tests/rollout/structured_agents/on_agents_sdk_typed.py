import agents
import openai
from verdicts import Verdict, score

agents.set_tracing_disabled(True)


async def solve(question, base_url, api_key, model):
    agents.set_default_openai_client(openai.AsyncOpenAI(base_url=base_url, api_key=api_key))
    result = await agents.Runner.run(agents.Agent("rater", model=model, output_type=Verdict), question)
    return score(result.final_output)
