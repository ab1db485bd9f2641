"""Swaps quicker forms into a decoder's modules, after checking that they compute the same."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.internals import children, own_weights, with_parts
from surefoot.models.patches.rebind import globals_used, rebound
from surefoot.ops.norm import rms_norm
from surefoot.ops.rotary import rotary
from surefoot.ops.swiglu import swiglu

ROTARY_NAME = "apply_rotary_pos_emb"
"""The function that transformers' attention modules call, a global of each family's file."""


@dataclass
class FusedOps:
    """What a fused decoder's modules call. The probe puts in each compiled form that it finds equal to the plain."""

    rms_norm: Callable[..., Tensor] = rms_norm
    rotary: Callable[..., tuple[Tensor, Tensor]] = rotary
    swiglu: Callable[..., Tensor] = swiglu

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedOps":
        return self  # A copy of the decoder may be made before the probe has run.


def compute_dtype(tensor: Tensor) -> torch.dtype:
    device_type = tensor.device.type
    if torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return tensor.dtype


def fuse(decoder: nn.Module, ops: FusedOps) -> None:
    """Patches in our norms, rotary encoding and SwiGLU. They output the compute precision, not fp32 to be cast."""
    offsets: dict[tuple[type, float], int | None] = {}
    rotary_forwards: dict[type, Callable[..., Any] | None] = {}
    for module in decoder.modules():
        module_class = type(module)
        if module_class not in rotary_forwards:
            rotary_forwards[module_class] = _with_fused_rotary(module_class.forward, ops)
        forward = rotary_forwards[module_class]
        if forward and "forward" not in vars(module):
            module.forward = partial(forward, module)
        if module_class.__name__.endswith("RotaryEmbedding"):
            module.register_forward_hook(_cast_angles)
        if _is_swiglu(module):
            module.forward = partial(_mlp, module, ops)
        eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        if not module_class.__name__.endswith("RMSNorm") or not eps:
            continue
        parameter_names = [name for name, _ in module.named_parameters()]
        if parameter_names != ["weight"]:
            continue
        if (module_class, eps) not in offsets:
            offsets[module_class, eps] = _weight_offset(module, eps)
        offset = offsets[module_class, eps]
        if offset is not None:
            module.forward = partial(_norm, module, ops, eps, offset)


def _weight_offset(module: Any, eps: float) -> int | None:
    """Returns what a norm adds to its weight: 0, or 1 as in Gemma, or None if it is no plain RMSNorm."""
    size = module.weight.numel()
    weight = torch.linspace(0.5, 2, size, device="cpu")
    inputs = torch.linspace(-1, 2, size, device="cpu") * eps**0.5
    try:
        expected = torch.func.functional_call(module, {"weight": weight}, inputs[None])
    except (TypeError, RuntimeError):
        return None
    for offset in (0, 1):
        actual = rms_norm(inputs[None], weight + offset, eps, torch.float32)
        if torch.allclose(actual, expected, atol=1e-5):
            return offset
    return None


def _norm(module: Any, ops: FusedOps, eps: float, offset: int, inputs: Tensor) -> Tensor:
    weight = module.weight
    if offset:
        weight = weight.float() + offset
    return ops.rms_norm(inputs, weight, eps, compute_dtype(inputs))


def _is_swiglu(module: Any) -> bool:
    """Returns whether a module is a plain SwiGLU MLP, by running it on numbers large enough to meet any clamp."""
    stand_ins = {"gate_proj": torch.neg, "up_proj": torch.fliplr, "down_proj": torch.asinh}
    if children(module).keys() != {*stand_ins, "act_fn"} or len(inspect.signature(module.forward).parameters) > 1:
        return False
    if own_weights(module):
        return False
    probe = with_parts(module, {}, stand_ins)
    inputs = torch.linspace(-7, 8, 32, device="cpu").sinh().view(1, 2, 16)
    try:
        expected = type(module).forward(probe, inputs)
        return torch.allclose(expected, _mlp(probe, FusedOps(), inputs))
    except (AttributeError, TypeError, RuntimeError):
        return False


def _mlp(module: Any, ops: FusedOps, inputs: Tensor) -> Tensor:
    return module.down_proj(ops.swiglu(module.gate_proj(inputs), module.up_proj(inputs)))


def _with_fused_rotary(forward: Any, ops: FusedOps) -> Callable[..., Any] | None:
    """Returns a copy of a class's `forward` that calls our rotary encoding, or None if its own differs."""
    original = globals_used(forward).get(ROTARY_NAME)
    if original is None or not _is_plain_rotary(original):
        return None
    return rebound(forward, {ROTARY_NAME: partial(_rotary, original, ops)})


def _is_plain_rotary(original: Callable[..., Any]) -> bool:
    """Returns whether a family's rotary function equals ours. Some pair neighbours, or turn the other way."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 4, 3, 8), (2, 2, 3, 8), (2, 3, 8), (2, 3, 8)]
    arguments = [torch.randn(shape, generator=generator, device="cpu") for shape in shapes]
    got = rotary(*arguments)
    try:
        pairs = zip(got, original(*arguments), strict=True)
        return all(torch.allclose(ours, theirs, atol=1e-5) for ours, theirs in pairs)
    except Exception:  # It was called with what it does not expect, so it may raise anything.
        return False


def _rotary(original: Callable[..., Any], ops: FusedOps, *arguments: Any, **options: Any) -> Any:
    """Applies our fused rotary embedding, or transformers' original for an unusual call, such as a partial rotation."""
    if options or len(arguments) != 4:
        return original(*arguments, **options)
    query, key, cos, sin = arguments
    same_sizes = query.ndim == 4 and cos.ndim == 3 and query.shape[2:] == key.shape[2:] == cos.shape[1:]
    if not same_sizes or not query.dtype == key.dtype == cos.dtype or cos.requires_grad:
        return original(*arguments)
    return ops.rotary(query, key, cos, sin)


def _cast_angles(module: nn.Module, inputs: object, angles: Any) -> Any:
    if not isinstance(angles, tuple):
        return angles
    return tuple(tensor.to(compute_dtype(tensor)) for tensor in angles)
