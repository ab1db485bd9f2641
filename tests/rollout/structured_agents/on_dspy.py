import os
import tempfile

os.environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "DSPY_CACHEDIR": tempfile.mkdtemp()}

import dspy
from verdicts import Verdict, score


class Rate(dspy.Signature):
    question: str = dspy.InputField()
    verdict: Verdict = dspy.OutputField()


class Capable(dspy.LM):
    """DSPy asks for a schema only from the models on its list."""

    supports_response_schema = True


def solve(question, base_url, api_key, model):
    with dspy.context(lm=Capable(f"openai/{model}", api_base=base_url, api_key=api_key), adapter=dspy.JSONAdapter()):
        return score(dspy.Predict(Rate)(question=question).verdict)
