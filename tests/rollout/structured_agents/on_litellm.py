import os

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # It would fetch its list of prices.

import litellm
from verdicts import Verdict, score


def solve(question, base_url, api_key, model):
    messages = [{"role": "user", "content": question}]
    reply = litellm.completion(f"openai/{model}", messages, api_base=base_url, api_key=api_key, response_format=Verdict)
    return score(Verdict.model_validate_json(reply.choices[0].message.content))
