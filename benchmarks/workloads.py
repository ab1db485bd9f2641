"""What surefoot and its peer are both given. It imports neither."""

import json
import resource
import zlib
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES = 8
PROMPTS = {"short": 8, "long": 4, "sft": 16, "dpo": 8}
NEW_TOKENS = {"short": 128, "long": 64}


def rows_of(workload: str, gsm8k: Path, steps: int) -> list[dict]:
    """Each step gets the same problems, so that steps can be compared."""
    test, train = ([json.loads(line) for line in (gsm8k / name).open()] for name in ("test.jsonl", "train.jsonl"))
    worked = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in train[:4])

    def turn(role: str, text: str) -> list[dict]:
        return [{"role": role, "content": text}]

    rows = []
    for problem, other in zip(test[: PROMPTS[workload]], train, strict=False):
        question = f"{worked}Question: {problem['question']}" if workload == "long" else problem["question"]
        right, wrong = turn("assistant", problem["answer"]), turn("assistant", other["answer"])
        replies = {"sft": {"completion": right}, "dpo": {"chosen": right, "rejected": wrong}}.get(workload, {})
        rows.append({"prompt": turn("user", question), **replies})
    return rows * steps


def text_hash(completion: str) -> float:
    """A reward under which no group is constant."""
    return zlib.crc32(completion.encode()) % 1000 / 1000


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
