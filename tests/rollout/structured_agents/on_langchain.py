from langchain_openai import ChatOpenAI
from verdicts import Verdict, score


def solve(question, base_url, api_key, model):
    chat = ChatOpenAI(base_url=base_url, api_key=api_key, model=model)
    return score(chat.with_structured_output(Verdict).invoke(question))
