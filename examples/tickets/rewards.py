import json


def fields(completion: str, answer: str) -> float:
    """The share of the answer's fields that the completion has right."""
    expected = json.loads(answer)
    try:
        got = dict(json.loads(completion))
    except (ValueError, TypeError):
        return 0.0
    return sum(got.get(name) == value for name, value in expected.items()) / len(expected)
