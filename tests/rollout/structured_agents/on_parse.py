import openai
from verdicts import Verdict, score


def solve(question, base_url, api_key, model):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "user", "content": question}]
    reply = client.chat.completions.parse(model=model, messages=messages, response_format=Verdict)
    return score(reply.choices[0].message.parsed)
