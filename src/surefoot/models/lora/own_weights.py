"""What an adapter trains besides LoRA's matrices: whole modules, and the embeddings of some tokens.

PEFT's own wrappers for these know one active adapter for the whole model. Here each pass gets those of its own.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from surefoot.errors import InputError
from surefoot.internals import children, is_grouped, own_weights, with_parts
from surefoot.models.lora.active_adapter import current_adapter

WHOLE = "own_weights"
ROWS = "own_rows"


def unwrapped(layer: Any) -> Any:
    """Returns the base layer inside a LoRA wrapper, or the layer itself if it has none."""
    return getattr(layer, "base_layer", layer)


def modules_named(lm: nn.Module, names: Sequence[str]) -> dict[str, nn.Module]:
    """Returns the modules whose full name ends in one of `names`, as PEFT finds them."""
    endings = tuple(f".{name}" for name in names)
    return {name: module for name, module in lm.named_modules() if f".{name}".endswith(endings)}


def add_whole(module: nn.Module, name: str, adapter: str) -> None:
    """Gives a LoRA adapter its own trainable copy of each weight in `module`, as PEFT's `modules_to_save` does."""
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
    is_quantized = not all(weight.is_floating_point() for weight in module.parameters())
    has_buffers = any(name in module.state_dict() for name, _ in module.named_buffers())
    has_experts = any(map(is_grouped, module.modules()))  # A worker may have loaded only its own.
    if is_container or is_quantized or has_buffers or has_experts:
        raise InputError(
            f"lora.modules_to_save cannot hold {name}, which is a list of modules, is quantised, or has buffers or "
            "fused experts. Name the plain layers in it, or leave it out."
        )
    for inner_name, part in list(module.named_modules()):
        weights = dict(part.named_parameters(recurse=False))
        if not weights or is_own(inner_name) or "lora_" in inner_name:
            continue
        if WHOLE not in children(part):
            part.add_module(WHOLE, nn.ModuleDict())
            part.__class__ = _following_passes(type(part))  # type: ignore[arg-type]
        copies = {key: nn.Parameter(weight.detach().float().clone()) for key, weight in weights.items()}
        part.get_submodule(WHOLE).add_module(adapter, nn.ParameterDict(copies))


@cache
def _following_passes(module_class: Any) -> Any:
    def get(module: nn.Module, name: str) -> Any:
        adapter = current_adapter()
        if adapter is not None and name in own_weights(module):
            copies = getattr(children(module)[WHOLE], adapter, ())
            if name in copies:
                return copies[name]  # type: ignore[call-overload]
        return module_class.__getattr__(module, name)

    return type(module_class.__name__, (module_class,), {"__getattr__": get})


class _Rows(nn.Module):
    """One adapter's rows of an embedding table or of the head."""

    ids: Tensor  # [rows]

    def __init__(self, table: Tensor, ids: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("ids", torch.tensor(ids, device=table.device), persistent=False)
        self.weight = nn.Parameter(table.detach()[self.ids].float())
        self.base_rows = self.weight.detach().cpu().clone()  # [rows, hidden size]


def add_rows(layers: Sequence[Any], ids: Sequence[int], adapter: str) -> None:
    """Gives a LoRA adapter a trainable copy of the embedding rows of the tokens `ids`, shared by tied `layers`."""
    rows = _Rows(layers[0].weight, ids)
    for layer in layers:
        if ROWS not in children(layer):
            layer.add_module(ROWS, nn.ModuleDict())
            layer.register_forward_hook(_embed_rows if isinstance(layer, nn.Embedding) else _score_rows)
        layer.own_rows[adapter] = rows


def base_rows(lm: nn.Module) -> dict[str, Tensor]:
    """Returns the base model's values of the token embedding rows that LoRA adapters train, by weight name."""
    return {f"{name}.weight": module.base_rows for name, module in lm.named_modules() if isinstance(module, _Rows)}


def _rows_of_pass(layer: Any) -> _Rows | None:
    return getattr(children(layer).get(ROWS), current_adapter() or "", None)


def _embed_rows(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    rows = _rows_of_pass(layer)
    if rows is None:
        return output
    is_own_token, places = (inputs[0][..., None] == rows.ids).max(-1)
    small = with_parts(layer, {"weight": rows.weight})  # Some families' layers scale what they look up.
    small.padding_idx = None
    small.sparse = False
    return torch.where(is_own_token[..., None], type(layer).forward(small, places).to(output.dtype), output)


def _score_rows(layer: Any, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
    rows = _rows_of_pass(layer)
    if rows is None:
        return logits
    bias = None
    if layer.bias is not None:
        bias = layer.bias[rows.ids]
    return logits.index_copy(-1, rows.ids, linear(inputs[0], rows.weight, bias).to(logits.dtype))


def head_product(head: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the arguments for one `linear` call that gives the LM head's logits under the active LoRA adapter."""
    adapter = current_adapter()
    layer = unwrapped(head)
    weight = layer.weight  # [vocabulary, hidden size]
    rows = _rows_of_pass(layer)
    if rows is not None:
        weight = weight.index_copy(0, rows.ids, rows.weight.to(weight.dtype))
    if adapter in getattr(head, "lora_A", ()):
        # Side by side, since a small update would be lost to rounding if it were added to the matrix.
        reduced = head.lora_A[adapter](hidden) * head.scaling[adapter]  # [tokens, rank]
        hidden = torch.cat([hidden, reduced.to(hidden.dtype)], 1)
        weight = torch.cat([weight, head.lora_B[adapter].weight.to(weight.dtype)], 1)
    return hidden, weight, layer.bias


def is_own(name: str) -> bool:
    return not {WHOLE, ROWS}.isdisjoint(name.split("."))
