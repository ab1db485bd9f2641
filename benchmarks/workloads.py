"""What surefoot and its peer are both given. It imports neither."""

import json
import resource
import time
import zlib
from pathlib import Path

from PIL import Image

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_OPTIONS = {"do_image_splitting": False, "size": {"longest_edge": 512}}
PROMPTS = {"short": 8, "long": 4, "sft": 16, "dpo": 8, "ppo": 16, "images": 8}
SAMPLES = {"short": 8, "long": 8, "ppo": 1, "images": 8}
NEW_TOKENS = {"short": 128, "long": 64, "ppo": 64, "images": 4}


def rows_of(workload: str, gsm8k: Path, steps: int, prompts: int | None = None) -> list[dict]:
    """Each step gets the same problems, so that steps can be compared, but new images, so that none is cached."""
    test, train = ([json.loads(line) for line in (gsm8k / name).open()] for name in ("test.jsonl", "train.jsonl"))
    worked = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in train[:4])

    def turn(role: str, text: str) -> list[dict]:
        return [{"role": role, "content": text}]

    prompts, rows = prompts or PROMPTS[workload], []
    if workload == "images":
        question = turn("user", "How many circles are there? Answer with one number.")
        return [
            {"prompt": question, "image": Image.effect_noise((512, 512), 60).convert("RGB")}
            for _ in range(prompts * steps)
        ]
    for problem, other in zip(test[:prompts], train, strict=False):
        question = f"{worked}Question: {problem['question']}" if workload == "long" else problem["question"]
        right, wrong = turn("assistant", problem["answer"]), turn("assistant", other["answer"])
        replies = {"sft": {"completion": right}, "dpo": {"chosen": right, "rejected": wrong}}.get(workload, {})
        rows.append({"prompt": turn("user", question), **replies})
    return rows * steps


def text_hash(completion: str) -> float:
    """A reward under which no group is constant."""
    return zlib.crc32(completion.encode()) % 1000 / 1000


def share_of_low_words(completion: str) -> float:
    """Of the words w0, w1, ... of `shapes.py`. The tiny shape starts at an eighth."""
    words = completion.split()
    return sum(int(word[1:]) < 128 for word in words) / max(1, len(words))


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def matmul_rate(precision: str, device: object = "cpu") -> float:
    """The best FLOP/s of one `linear` that a run in this precision could have."""
    import torch

    from surefoot.device import is_gpu

    rows, inner, outer = 2048, 576, 3072
    if is_gpu(torch.device(device)):
        rows, inner, outer = 8192, 8192, 8192
    dtypes = [torch.float32]
    if precision == "bf16":
        # Where bf16 is emulated, fp32 is the faster, and so remains the limit.
        dtypes.append(torch.bfloat16)
    best = float("inf")
    for dtype in dtypes:
        inputs, weight = (torch.randn(size, inner, dtype=dtype, device=device) for size in (rows, outer))
        for _ in range(20):
            began = time.perf_counter()
            torch.nn.functional.linear(inputs, weight)[0, 0].item()
            best = min(best, time.perf_counter() - began)
    return 2 * rows * inner * outer / best
