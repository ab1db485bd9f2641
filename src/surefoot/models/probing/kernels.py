"""Compares each compiled kernel with its plain form, at the sizes and precisions that one backbone calls it with."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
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


def cpu_ops() -> dict[str, Twins]:
    from surefoot.ops.cpu import rowwise

    return {name: replace(twins, compiled=getattr(rowwise, name)) for name, twins in FUSED_OPS.items()}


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


_CPU_VERDICTS: dict[str, bool] = {}
"""The verdicts so far, by all that they depend on, since a run's models often have the same shapes."""


def cpu_kernels_agree(backbone: Backbone, calls: dict[str, Calls]) -> bool:
    from surefoot.ops.cpu.softmax import score_chunk
    from surefoot.ops.cpu.tree import CpuTreeAttention

    precision = backbone.placement.dtype
    head = backbone.lm.get_output_embeddings()
    vocab_size = getattr(head, "out_features", 0)
    key = repr(([list(each.by_signature) for each in calls.values()], precision, vocab_size, backbone.softmax()))
    if key not in _CPU_VERDICTS:
        _CPU_VERDICTS[key] = (
            all(fused_op_agrees(twins, calls[name], precision) for name, twins in cpu_ops().items())
            and (not vocab_size or head_agrees(backbone, partial(score_in_chunks, kernel=score_chunk)))
            and attention_agrees(calls["attention"], CpuTreeAttention, [(40, 5), (40, 20), (17, 3), (0, 9)])
        )
    return _CPU_VERDICTS[key]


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


def head_agrees(backbone: Backbone, fast: Callable[..., Any]) -> bool:
    """Returns whether a fast LM head kernel matches the plain PyTorch one, on a narrow random layer."""
    vocab_size = backbone.lm.get_output_embeddings().out_features
    precision = backbone.placement.dtype
    generator = torch.Generator().manual_seed(0)
    like = torch.empty(0, device=backbone.device)
    arguments = [_random(shape, like, generator) / 2 for shape in [(24, 32), (vocab_size, 32), (vocab_size,)]]
    targets = torch.randint(vocab_size, (24,), generator=generator, device="cpu").to(backbone.device)
    options: dict[str, Any] = {"targets": targets, "softmax": backbone.softmax(), "dtype": precision}
    return _agree(partial(fast, **options), partial(score_in_chunks, **options), arguments, len(arguments), precision)


def flex_agrees(calls: Calls) -> bool:
    """Returns whether FlexAttention equals plain attention, on a tree with full, partial and empty blocks."""
    for query, *_ in calls:
        if not flex.supports(query):
            raise ValueError(f"it has no kernel for heads of size {query.shape[3]} in {query.dtype}")
    return attention_agrees(calls, partial(TreeAttention, use_flex=True), [(300, 30), (300, 150), (140, 7), (0, 90)])


def attention_agrees(
    calls: Calls, fast: Callable[[TreeLayout], TreeAttention], branches: list[tuple[int, int]]
) -> bool:
    """Returns whether a fast attention equals the plain one. Each branch has some shared tokens and some of its own."""
    sequences = []
    for number, (shared, own) in enumerate(branches, 1):
        sequences.append(TokenSequence(np.repeat([0, number], [shared, own])))
    layout = build_prefix_tree(sequences).layout
    generator = torch.Generator().manual_seed(0)
    for query, key, scale, has_window, chunked, softcap, has_sinks in calls:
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
            params = AttentionParams(scale, window, softcap, chunked=chunked)
            forms = [partial(_attend, form(layout), params) for form in (fast, TreeAttention)]
            if not _agree(forms[0], forms[1], arguments, len(arguments), query.dtype):
                return False
    return True


def _attend(attend: TreeAttention, params: AttentionParams, *tensors: Tensor) -> Tensor:
    query, key, value, *sinks = tensors
    if sinks:
        params = params._replace(sinks=sinks[0])
    return attend(0, query, key, value, params)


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
