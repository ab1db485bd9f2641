"""Compares each compiled kernel with its plain form, at the sizes and precisions that one backbone calls it with."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.batch import ModelInput, TreeLayout
from surefoot.models.backbone import Backbone
from surefoot.models.padded import forward_rows
from surefoot.models.patches.vision import DecoderInput
from surefoot.ops import flex
from surefoot.ops.attention import TreeAttention
from surefoot.ops.compiled_head import compiled_score_in_chunks
from surefoot.ops.head import score_in_chunks
from surefoot.ops.norm import compiled_rms_norm, rms_norm
from surefoot.ops.rotary import compiled_rotary, rotary
from surefoot.ops.swiglu import compiled_swiglu, swiglu
from surefoot.ops.tiles import AttentionParams
from surefoot.packing.tree import TokenSequence, build_prefix_tree

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.03}
"""The largest relative difference allowed, by the run's precision."""


@dataclass(frozen=True)
class Twins:
    """The plain and compiled forms of one of `FusedOps`. The first two arguments of each have a gradient."""

    label: str
    plain: Callable[..., Any]
    compiled: Callable[..., Any]


FUSED_OPS = {
    "rms_norm": Twins("The compiled norm", rms_norm, compiled_rms_norm),
    "rotary": Twins("The compiled rotary encoding", rotary, compiled_rotary),
    "swiglu": Twins("The compiled SwiGLU", swiglu, compiled_swiglu),
}


@dataclass
class Calls:
    """The recorded arguments of an operation, with one call for each distinct signature."""

    by_signature: dict[tuple[Any, ...], tuple[Any, ...]] = field(default_factory=dict)

    def add(self, *arguments: Any) -> None:
        self.by_signature.setdefault(tuple(map(_signature, arguments)), arguments)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return iter(self.by_signature.values())


def _signature(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.shape, argument.dtype
    return argument


def record_calls(backbone: Backbone, given: ModelInput, packing: bool, plain_head: bool) -> dict[str, Calls]:
    """Records the argument shapes of one forward pass's attention and fused-op calls. All workers call this."""
    calls = {name: Calls() for name in ("attention", *FUSED_OPS)}

    def recorded(name: str, *arguments: Any) -> Any:
        # Sharded weights are freed after their layer, so only shapes and dtypes are kept.
        calls[name].add(*map(_likeness, arguments))
        return FUSED_OPS[name].plain(*arguments)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        has_sinks = params.sinks is not None
        calls["attention"].add(query, key, params.scale, bool(params.window), params.chunked, params.softcap, has_sinks)
        return TreeAttention(given.layout)(layer, query, key, value, params)

    try:
        for name in FUSED_OPS:
            setattr(backbone.fused_ops, name, partial(recorded, name))
        if packing:
            row = DecoderInput(given.tokens, given.positions)
            backbone(lambda: backbone.forward_packed(row, attend, backbone.recurrence_of(given.layout)).states)
        else:
            backbone(lambda: forward_rows(backbone, given, given.sequences, logits=not plain_head).states)
    finally:
        for name, twins in FUSED_OPS.items():
            setattr(backbone.fused_ops, name, twins.plain)
    backbone.drop_gathered()
    return calls


def _likeness(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.new_empty(argument.shape)
    return argument


def fused_op_agrees(twins: Twins, calls: Calls, precision: torch.dtype) -> bool:
    generator = torch.Generator().manual_seed(0)
    for call in calls:
        arguments = list(call)
        for index, argument in enumerate(call):
            if isinstance(argument, Tensor):
                arguments[index] = _random(argument.shape, argument, generator)
        if not _agree(twins.compiled, twins.plain, arguments, 2, precision):
            return False
    return True


def head_agrees(backbone: Backbone) -> bool:
    """Returns whether the compiled LM head kernel matches the plain PyTorch one, on a narrow random layer."""
    vocab_size = backbone.lm.get_output_embeddings().out_features
    precision = backbone.placement.dtype
    generator = torch.Generator().manual_seed(0)
    like = torch.empty(0, device=backbone.device)
    arguments = [_random(shape, like, generator) / 2 for shape in [(24, 32), (vocab_size, 32), (vocab_size,)]]
    targets = torch.randint(vocab_size, (24,), generator=generator, device="cpu").to(backbone.device)
    options: dict[str, Any] = {"targets": targets, "softmax": backbone.softmax(), "dtype": precision}
    fast = partial(compiled_score_in_chunks, **options)
    return _agree(fast, partial(score_in_chunks, **options), arguments, len(arguments), precision)


def flex_agrees(calls: Calls) -> bool:
    """Returns whether FlexAttention equals plain attention, on a tree with full, partial and empty blocks."""
    sequences = []
    for number, (shared, own) in enumerate([(300, 30), (300, 150), (140, 7), (0, 90)], 1):
        sequences.append(TokenSequence(np.repeat([0, number], [shared, own])))
    layout = build_prefix_tree(sequences).layout
    generator = torch.Generator().manual_seed(0)
    for query, key, scale, has_window, chunked, softcap, has_sinks in calls:
        if not flex.supports(query):
            raise ValueError(f"it has no kernel for heads of size {query.shape[3]} in {query.dtype}")
        arguments = []
        for like in (query, key, key):
            arguments.append(_random((1, like.shape[1], len(layout), like.shape[3]), like, generator))
        arguments[0] /= scale * query.shape[3] ** 0.5  # Logits near 1, which bf16 holds well.
        if has_sinks:
            arguments.append(_random(query.shape[1:2], query, generator))
        # A row that is shorter than the window runs without it. A short window shows a mistake of one token.
        windows: list[int | None] = [None]
        if has_window:
            windows.append(3)
        for window in windows:
            attend = partial(_attend, layout, AttentionParams(scale, window, softcap, chunked=chunked))
            if not _agree(partial(attend, True), partial(attend, False), arguments, len(arguments), query.dtype):
                return False
    return True


def _attend(layout: TreeLayout, params: AttentionParams, use_flex: bool, *tensors: Tensor) -> Tensor:
    query, key, value, *sinks = tensors
    if sinks:
        params = params._replace(sinks=sinks[0])
    return TreeAttention(layout, use_flex)(0, query, key, value, params)


def _random(shape: Sequence[int], like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, device="cpu").to(like)


@torch.enable_grad()
def _agree(
    fast: Callable[..., Any], plain: Callable[..., Any], arguments: list[Any], num_leaves: int, precision: torch.dtype
) -> bool:
    """Returns whether two functions agree in their outputs and in the gradients of their first arguments."""
    leaves = [argument.requires_grad_() for argument in arguments[:num_leaves]]

    def results(function: Callable[..., Any]) -> list[Tensor]:
        outputs = function(*arguments)
        if isinstance(outputs, Tensor):
            outputs = (outputs,)
        generator = torch.Generator().manual_seed(1)
        grad_outputs = [_random(output.shape, output, generator) for output in outputs]
        return [*outputs, *torch.autograd.grad(outputs, leaves, grad_outputs)]

    for got, expected in zip(results(fast), results(plain), strict=True):
        if not (got.float() - expected.float()).norm() <= TOLERANCES[precision] * expected.float().norm():
            return False
    return True
