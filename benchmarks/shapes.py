"""GRPO steps on random weights of a given shape, on a GPU if there is one. It needs no network and no data.

python benchmarks/shapes.py [0.5b 7b tiny] [key=value ...]
"""

import random
import sys
import tempfile
from contextlib import contextmanager

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from workloads import matmul_rate, peak_gb

from surefoot.config import load_config, read_settings
from surefoot.config.parse import merge
from surefoot.jobs.build import build_components, build_training_loop
from surefoot.jobs.setup import prepare
from surefoot.parallel.world import World

NAMES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    "tiny": (1024, 256, 768, 4, 4, 2),
    "0.5b": (151936, 896, 4864, 24, 14, 2),
    "7b": (152064, 3584, 18944, 28, 28, 4),
}
"""The two larger ones are Qwen2.5's."""
SETTINGS = {"tiny": {}, "0.5b": {"batch.prompts": 32}, "7b": {"batch.prompts": 16, "lora.rank": 16}}
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
transformers.utils.logging.disable_progress_bar()


def save_random_model(shape: str, folder: str) -> None:
    """It has no end token, so every completion runs to its limit."""
    sizes = dict(zip(NAMES, SHAPES[shape], strict=True))
    config = transformers.LlamaConfig(
        **sizes, max_position_embeddings=32768, tie_word_embeddings=shape != "7b", eos_token_id=None
    )
    with DEVICE:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(sizes["vocab_size"])}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)


@contextmanager
def trainer_for(shape: str, changes: dict):
    rng = random.Random(0)
    rows = [{"prompt": " ".join(f"w{rng.randrange(1000)}" for _ in range(200))} for _ in range(256)]
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(shape, folder)
        torch.cuda.empty_cache()
        settings = {"model": folder, "data": rows, "rewards": "workloads:text_hash"} | SETTINGS[shape]
        with prepare(load_config(merge(merge({}, settings), changes)), World(DEVICE)) as setup:
            yield build_training_loop(setup, build_components(setup))


def report(shape: str, changes: dict) -> None:
    with trainer_for(shape, changes) as trainer:
        step = min(
            (trainer.step(at + 1)[0] for at in range(trainer.config.steps or 2)), key=lambda line: line["seconds"]
        )
        backbone, passes = trainer.source.policy.backbone, 6 if trainer.config.lora.rank else 8
    peak = torch.cuda.max_memory_allocated() / 1e9 if DEVICE.type == "cuda" else peak_gb()
    vocabulary, width = SHAPES[shape][:2]
    body = sum(weight.numel() for weight in backbone.lm.model.layers.parameters())
    work = passes * (body * step["prompt_tokens"] + (body + vocabulary * width) * step["completion_tokens"])
    limit = work / matmul_rate(DEVICE, *((8192, 8192, 8192) if DEVICE.type == "cuda" else ()))
    print(
        f"{shape}: {step['completion_tokens']} completion tokens in {step['seconds']:.1f} s (sampling "
        f"{step['seconds_rollout']:.1f} s), {limit / step['seconds']:.0%} of the limit, peak {peak:.2f} GB, "
        f"log-prob gap {step['logprob_gap']:.3f}, FlexAttention {backbone.capabilities.flex_attention}, "
        f"CUDA graphs {backbone.capabilities.cuda_graphs}"
    )


if __name__ == "__main__":
    for shape in [word for word in sys.argv[1:] if word in SHAPES] or ["0.5b", "7b"]:
        report(shape, read_settings([word for word in sys.argv[1:] if word not in SHAPES]))
