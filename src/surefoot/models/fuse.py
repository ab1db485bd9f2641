"""Swaps quicker forms into a decoder's modules, after checking that they compute the same."""

import copy
import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.ops.norm import rms_norm
from surefoot.ops.swiglu import swiglu


def compute_dtype(tensor: Tensor) -> torch.dtype:
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def fuse(decoder: nn.Module) -> None:
    """Norms and rotary angles also come in the compute precision, where transformers' own leave fp32 to be cast."""
    offsets: dict[tuple[type, float], int | None] = {}
    for module in decoder.modules():
        kind = type(module)
        if kind.__name__.endswith("RotaryEmbedding"):
            module.register_forward_hook(_cast_angles)
        if _is_swiglu(module):
            module.forward = partial(_mlp, module)
        eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        if kind.__name__.endswith("RMSNorm") and eps and [name for name, _ in module.named_parameters()] == ["weight"]:
            if (kind, eps) not in offsets:
                offsets[kind, eps] = _weight_offset(module, eps)
            if (offset := offsets[kind, eps]) is not None:
                module.forward = partial(_norm, module, eps, offset)


def _weight_offset(module: Any, eps: float) -> int | None:
    """0 if the module scales by its weight, 1 if by one more, as Gemma's does, and None if it does something else."""
    size = module.weight.numel()
    weight, inputs = torch.linspace(0.5, 2, size, device="cpu"), torch.linspace(-1, 2, size, device="cpu") * eps**0.5
    try:
        expected = torch.func.functional_call(module, {"weight": weight}, inputs[None])
    except (TypeError, RuntimeError):
        return None
    forms = (rms_norm(inputs[None], weight + offset, eps, torch.float32) for offset in (0, 1))
    return next((offset for offset, got in enumerate(forms) if torch.allclose(got, expected, atol=1e-5)), None)


def _norm(module: Any, eps: float, offset: int, inputs: Tensor) -> Tensor:
    return rms_norm(inputs, module.weight.float() + offset if offset else module.weight, eps, compute_dtype(inputs))


def _is_swiglu(module: Any) -> bool:
    """Runs it with stand-ins for its three projections, on numbers large enough to meet any clamp."""
    parts = {"gate_proj": torch.neg, "up_proj": torch.fliplr, "down_proj": torch.asinh}
    if module._modules.keys() != {*parts, "act_fn"} or len(inspect.signature(module.forward).parameters) > 1:
        return False
    hollow, inputs = copy.copy(module), torch.linspace(-7, 8, 32, device="cpu").sinh().view(1, 2, 16)
    hollow._modules = module._modules | parts
    try:
        return not module._parameters and torch.allclose(type(module).forward(hollow, inputs), _mlp(hollow, inputs))
    except (AttributeError, TypeError, RuntimeError):
        return False


def _mlp(module: Any, inputs: Tensor) -> Tensor:
    return module.down_proj(swiglu(module.gate_proj(inputs), module.up_proj(inputs)))


def _cast_angles(module: nn.Module, inputs: object, angles: Any) -> Any:
    return tuple(each.to(compute_dtype(each)) for each in angles) if isinstance(angles, tuple) else angles
