"""Models, rows and settings for which memory is traced. Each case is (shape, lengths, settings)."""

from dataclasses import dataclass

TINY = {
    "model_type": "qwen3",
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
QWEN2_7B = {
    "model_type": "qwen2",
    "vocab_size": 152_064,
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
QWEN3_8B = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
QWEN3_4B = QWEN3_8B | {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True}
QWEN3_30B = QWEN3_8B | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


@dataclass(frozen=True)
class Lengths:
    """Of the made-up rows, in tokens."""

    rows: int = 2
    shared_prefix: int = 4
    """What all prompts begin with."""
    prompt: int = 6
    reply: int = 8


LORA = {"lora.rank": 16}
TOP_P = {"rollout.top_p": 0.9}
RECOMPUTE = {"batch.recompute": True}
SFT = {"algorithm": "sft"}
CHATS = Lengths(rows=4, shared_prefix=16, prompt=500, reply=1500)
LONG_CHATS = Lengths(rows=4, shared_prefix=16, prompt=1000, reply=7000)
REASONING = Lengths(rows=1, shared_prefix=16, prompt=200, reply=1000)
MANY_PROMPTS = Lengths(rows=128, shared_prefix=16, prompt=200, reply=4000)
SHARED_PREFIX = Lengths(rows=32, shared_prefix=4000, prompt=30, reply=12)
"""With 8 samples, that is 256 short replies under one long shared prefix."""

UPDATES = {
    "7B SFT, full": (QWEN2_7B, CHATS, SFT),
    "7B SFT, full, recomputed": (QWEN2_7B, LONG_CHATS, SFT | RECOMPUTE),
    "7B SFT, LoRA": (QWEN2_7B, CHATS, SFT | LORA),
    "7B SFT, LoRA, recomputed": (QWEN2_7B, LONG_CHATS, SFT | LORA | RECOMPUTE),
    "7B GRPO, full, shared prefix": (QWEN2_7B, SHARED_PREFIX, {}),
    "7B GRPO, LoRA, shared prefix": (QWEN2_7B, SHARED_PREFIX, LORA),
    "7B GRPO, LoRA, shared prefix, recomputed": (QWEN2_7B, SHARED_PREFIX, LORA | RECOMPUTE),
    "8B GRPO, full, two passes": (QWEN3_8B, REASONING, {"batch.tokens": 4300}),
    "8B GRPO, LoRA": (QWEN3_8B, REASONING, LORA),
    "8B GRPO, LoRA, top-p": (QWEN3_8B, REASONING, LORA | TOP_P),
    "8B GRPO, LoRA, recomputed": (QWEN3_8B, REASONING, LORA | RECOMPUTE),
    "8B DPO, full, recomputed": (QWEN3_8B, CHATS, {"algorithm": "dpo"} | RECOMPUTE),
    "8B PPO, LoRA": (QWEN3_8B, CHATS, {"algorithm": "ppo"} | LORA),
    "8B reward model, full, Adafactor": (QWEN3_8B, REASONING, {"algorithm": "reward", "optim.name": "adafactor"}),
}
SAMPLING = {
    "7B sampling, LoRA, shared prefix, top-p": (QWEN2_7B, SHARED_PREFIX, LORA | TOP_P),
    "8B sampling, LoRA, 1,024 rows": (QWEN3_8B, MANY_PROMPTS, LORA),
    "8B sampling, full, Adafactor, 1,024 rows": (QWEN3_8B, MANY_PROMPTS, {"optim.name": "adafactor"}),
    "4B sampling, full, tied head, 1,024 rows": (QWEN3_4B, MANY_PROMPTS, {"optim.name": "adafactor"}),
}


def of_32k(rows):
    return Lengths(rows=rows, shared_prefix=16, prompt=1000, reply=2**15 - 1024)


CLUSTERS = {
    "8B on 8 GPUs": (QWEN3_8B, of_32k(8), 8, RECOMPUTE),
    "8B on 8 GPUs, `parallel.sequence=4`": (QWEN3_8B, of_32k(2), 8, RECOMPUTE | {"parallel.sequence": 4}),
    "30B with experts on 32": (QWEN3_30B, of_32k(32), 32, RECOMPUTE),
    "30B with experts on 32, `parallel.experts=8`": (QWEN3_30B, of_32k(32), 32, RECOMPUTE | {"parallel.experts": 8}),
}
"""With the number of workers before the settings."""
