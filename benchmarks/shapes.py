"""GRPO steps on random weights of a given shape, on a GPU if there is one. It needs no network and no data.

python benchmarks/shapes.py [0.6b 8b 0.5b 7b tiny] [key=value ...]
"""

import gc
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
from surefoot.device import empty_cache, is_gpu, select_device
from surefoot.jobs.build import build_components, build_training_loop
from surefoot.jobs.setup import prepare
from surefoot.launch.job import Job
from surefoot.launch.worker import join
from surefoot.parallel.world import World

NAMES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "tie_word_embeddings",
)
SHAPES = {
    "tiny": ("llama", 1024, 256, 768, 4, 4, 2, 64, True),
    "0.5b": ("llama", 151936, 896, 4864, 24, 14, 2, 64, True),
    "7b": ("llama", 152064, 3584, 18944, 28, 28, 4, 128, False),
    "0.6b": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, True),
    "8b": ("qwen3", 151936, 4096, 12288, 36, 32, 8, 128, False),
    "llama-8b": ("llama", 128256, 4096, 14336, 32, 32, 8, 128, False),
    "tiny-experts": ("qwen3_moe", 1024, 256, 768, 4, 4, 2, 64, True),
    "experts": ("qwen3_moe", 151936, 2048, 6144, 6, 32, 4, 128, False),
}
"""A family and its sizes. `0.5b` and `7b` have Qwen2.5's, `0.6b` and `8b` Qwen3's, and `llama-8b` Llama 3.1's.

`experts` is Qwen3-30B-A3B with 6 of its 48 layers.
"""
SMALL = {"batch.prompts": 32}
LARGE = {"batch.prompts": 16, "lora.rank": 16}
SETTINGS = {"0.5b": SMALL, "7b": LARGE, "0.6b": SMALL, "8b": LARGE}
PROMPT_TOKENS = 200
DEVICE = select_device("auto", 0)
transformers.utils.logging.disable_progress_bar()


def config_for(shape: str) -> transformers.PreTrainedConfig:
    """It has no end token, so every completion runs to its limit."""
    family, *values = SHAPES[shape]
    sizes = dict(zip(NAMES, values, strict=True))
    if shape == "tiny-experts":
        sizes |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    return transformers.AutoConfig.for_model(family, **sizes, max_position_embeddings=32768, eos_token_id=None)


def matrix_weights(config: transformers.PreTrainedConfig) -> tuple[int, int]:
    """How many weights a token is multiplied by, in the layers and in the head."""
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    inner = config.intermediate_size
    if config.model_type == "qwen3_moe":
        inner = config.num_experts_per_tok * config.moe_intermediate_size
    layer = config.hidden_size * (attention + 3 * inner)
    return config.num_hidden_layers * layer, config.vocab_size * config.hidden_size


def peak_memory_gb() -> float:
    if is_gpu(DEVICE):
        return torch.cuda.max_memory_allocated() / 1e9
    return peak_gb()


def random_model(shape: str, dtype: torch.dtype) -> transformers.PreTrainedModel:
    torch.manual_seed(0)
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(config_for(shape), dtype=dtype)


def save_random_model(shape: str, folder: str) -> None:
    random_model(shape, torch.bfloat16).save_pretrained(folder)
    vocabulary = {f"w{number}": number for number in range(config_for(shape).vocab_size)}
    words = Tokenizer(models.WordLevel(vocabulary, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)


@contextmanager
def trainer_for(shape: str, changes: dict):
    rng = random.Random(0)
    rows = [{"prompt": " ".join(f"w{rng.randrange(1000)}" for _ in range(PROMPT_TOKENS))} for _ in range(256)]
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(shape, folder)
        gc.collect()
        empty_cache()
        settings = {"model": folder, "data": rows, "rewards": "workloads:text_hash"} | SETTINGS.get(shape, {})
        config = load_config(merge(merge({}, settings), changes))
        world = World(DEVICE)
        if config.parallel.offload:  # FSDP2 needs a process group, even of one.
            world = join(Job("train", config), DEVICE, init_method=f"file://{folder}/group", rank=0, world_size=1)
        with prepare(config, world) as setup:
            yield build_training_loop(setup, build_components(setup))


def report(shape: str, changes: dict) -> None:
    with trainer_for(shape, changes) as trainer:
        step = min(
            (trainer.step(at + 1)[0] for at in range(trainer.config.steps or 2)), key=lambda line: line["seconds"]
        )
        backbone, passes = trainer.source.policy.backbone, 6 if trainer.config.lora.rank else 8
    peak = peak_memory_gb()
    body, head = matrix_weights(config_for(shape))
    work = passes * (body * step["prompt_tokens"] + (body + head) * step["completion_tokens"])
    limit = work / matmul_rate(trainer.config.precision, DEVICE)
    print(
        f"{shape}: {step['completion_tokens']} completion tokens in {step['seconds']:.1f} s (sampling "
        f"{step['seconds_rollout']:.1f} s), {limit / step['seconds']:.0%} of the limit, peak {peak:.2f} GB, "
        f"log-prob gap {step['logprob_gap']:.3f}, FlexAttention {backbone.capabilities.flex_attention}, "
        f"CUDA graphs {backbone.capabilities.cuda_graphs}"
    )


if __name__ == "__main__":
    for shape in [word for word in sys.argv[1:] if word in SHAPES] or ["0.6b", "8b"]:
        report(shape, read_settings([word for word in sys.argv[1:] if word not in SHAPES]))
