"""Tokenizers for the chat templates of released models: bytes, with each template's markers as special tokens."""

import re

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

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
