"""Tokenizers for the chat templates of released models: bytes, with each template's markers as special tokens."""

import re

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_NAMES = """
deepseek_r1_distill deepseekv3 gemma3 gemma4 glm4_7 glm4moe gptoss lfm2 lfm2_2_5 llama3_1 llama3_2 mistral
mistral_medium_3_5 mistral_v3 nemotron_3_nano olmo3_instruct olmo3_think phi4_mini qwen2_5 qwen2_5_base qwen3
qwen3_5_nothink qwen3_5_think qwen3_6 qwen3_coder qwen3_thinking_2507
"""
NAMES = _NAMES.split()
WITH_TOOLS = [name for name in NAMES if name != "lfm2"]
WITH_OWN_TOOLS = sorted({*WITH_TOOLS} - {"gemma3", "mistral", "mistral_v3", "olmo3_think", "phi4_mini"})
MARKERS = re.compile(
    r"<[|｜][^<>\s'\"{}]+>|<[a-z_]+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>|<\|\"\|>"
)


def tokenizer_for(template):
    source = template or ""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    markers = sorted({*MARKERS.findall(source), "<|user|>", "<|assistant|>", "<|system|>"})
    eos = "<｜end▁of▁sentence｜>" if "<｜end▁of▁sentence｜>" in source else "</s>"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=eos, extra_special_tokens=markers
    )
    tokenizer.chat_template = template
    return tokenizer


def real_tokenizer(public_data, name):
    return tokenizer_for((public_data / "chat_templates" / f"{name}.jinja").read_text("utf-8"))
