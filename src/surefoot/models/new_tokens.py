"""Gives a model embeddings for the tokens that its base lacks: those of `add_tokens`, or of an adapter."""

from dataclasses import replace
from typing import Any

import torch

from surefoot.models.spec import ModelSpec


def new_tokens(spec: ModelSpec) -> dict[int, list[int]]:
    """Maps the id of each token that the base lacks to the pieces that the base's tokenizer splits it into."""
    if not spec.may_grow:
        return {}
    known = replace(spec, adapter=None, add_tokens=()).load_tokenizer()
    tokenizer = spec.load_tokenizer()
    pieces = {}
    for token, index in tokenizer.get_added_vocab().items():
        if index >= len(known):
            pieces[index] = known.encode(token, add_special_tokens=False)
    return pieces


def added_token_ids(spec: ModelSpec) -> list[int]:
    """Returns the ids of `add_tokens`, whether they are new or not."""
    if not spec.add_tokens:
        return []
    return sorted(set(spec.load_tokenizer().convert_tokens_to_ids(list(spec.add_tokens))))


def rows_needed(spec: ModelSpec) -> int:
    """Returns how many embedding rows the new and added tokens need, or 0 if there are none."""
    return max([*new_tokens(spec), *added_token_ids(spec)], default=-1) + 1


@torch.no_grad()
def add_embeddings(lm: Any, spec: ModelSpec) -> None:
    """Adds rows for new tokens. Each begins as the mean of its pieces, which is the same on every worker."""
    pieces = new_tokens(spec)
    size = rows_needed(spec)
    old_size = lm.get_input_embeddings().weight.shape[0]
    if size > old_size:
        lm.resize_token_embeddings(size, mean_resizing=False)
    layers = [layer for layer in (lm.get_input_embeddings(), lm.get_output_embeddings()) if layer is not None]
    for layer in layers:
        if size > old_size:
            layer.weight[old_size:] = layer.weight[:old_size].float().mean(0)
        if size > old_size and getattr(layer, "bias", None) is not None:
            layer.bias[old_size:] = layer.bias[:old_size].float().mean()  # As transformers sets it for PEFT.
        for index, own in pieces.items():
            if own := [piece for piece in own if piece < old_size]:
                layer.weight[index] = layer.weight[own].float().mean(0)
