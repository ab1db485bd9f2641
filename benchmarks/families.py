"""A GRPO step of a hybrid and of a mixture of experts, on the fast path and on the general one, with random weights.

python benchmarks/families.py GSM8K_FOLDER [qwen3_5 gpt_oss] [short long replay] [key=value ...]
"""

import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from step import trainer_for
from workloads import MODEL

SHAPES = {
    "qwen3_5": {
        "model_type": "qwen3_5_text",
        "hidden_size": 512,
        "intermediate_size": 1792,
        "num_hidden_layers": 20,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "gpt_oss": {
        "model_type": "gpt_oss",
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_hidden_layers": 16,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "num_local_experts": 32,
    },
}
"""About 130 million weights each, with the proportions and head sizes of Qwen3.5-0.8B and gpt-oss-20b."""


def save_random_model(family: str, folder: str) -> int:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = transformers.AutoConfig.for_model(**SHAPES[family], vocab_size=len(tokenizer))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.num_parameters()


def one_step(workload: str, gsm8k: Path, changes: list[str], general: bool = False) -> dict:
    forced = nullcontext()
    if general:
        forced = patch("surefoot.models.patches.attention.obstacle", lambda *_: "the benchmark asks for it")
    with forced, trainer_for(workload, gsm8k, 1, changes) as (trainer, _):
        return trainer.step(1)[0]


def describe(step: dict) -> str:
    return f"{step['seconds']:.1f} s, of which sampling {step['seconds_rollout']:.1f} s"


def report(family: str, gsm8k: Path, parts: list[str], changes: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        print(f"{family}: {save_random_model(family, folder) / 1e6:.0f} million weights", flush=True)
        changes = [f"model={folder}", *changes]
        for workload in ("short", "long"):
            if workload in parts:
                fast = one_step(workload, gsm8k, changes)
                print(f"  {workload}, fast: {describe(fast)}", flush=True)
                general = one_step(workload, gsm8k, changes, general=True)
                ratio = general["seconds"] / fast["seconds"]
                print(f"  {workload}, general: {describe(general)}; {ratio:.1f} times as long", flush=True)
        if "replay" in parts and family == "gpt_oss":
            for replays in (False, True):
                settings = [*changes, "precision=bf16", "batch.prompts=2", f"rollout.replay_experts={replays}"]
                step = one_step("short", gsm8k, settings)
                disagreement = step.get("expert_disagreement", "not recorded")
                print(f"  replay {replays}: log-prob gap {step['logprob_gap']:.5f}, disagreement {disagreement}")


if __name__ == "__main__":
    words = sys.argv[2:]
    parts = [word for word in words if word in ("short", "long", "replay")] or ["short", "long", "replay"]
    for family in [word for word in words if word in SHAPES] or SHAPES:
        report(family, Path(sys.argv[1]), parts, [word for word in words if "=" in word])
