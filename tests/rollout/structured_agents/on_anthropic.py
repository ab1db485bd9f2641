import anthropic
from verdicts import Verdict, score


def solve(question, base_url, api_key, model):
    client = anthropic.Anthropic(base_url=base_url, api_key=api_key)
    messages = [{"role": "user", "content": question}]
    return score(
        client.messages.parse(model=model, max_tokens=99, messages=messages, output_format=Verdict).parsed_output
    )
