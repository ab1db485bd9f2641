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
    device_type = tensor.device.type
    if torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return tensor.dtype


def fuse(decoder: nn.Module) -> None:
    """Norms and rotary angles also come in the compute precision, where transformers' own leave fp32 to be cast."""
    offsets: dict[tuple[type, float], int | None] = {}
    for module in decoder.modules():
        module_class = type(module)
        if module_class.__name__.endswith("RotaryEmbedding"):
            module.register_forward_hook(_cast_angles)
        if _is_swiglu(module):
            module.forward = partial(_mlp, module)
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
            module.forward = partial(_norm, module, eps, offset)


def _weight_offset(module: Any, eps: float) -> int | None:
    """0 if the module scales by its weight, 1 if by one more, as Gemma's does, and None if it does something else."""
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


def _norm(module: Any, eps: float, offset: int, inputs: Tensor) -> Tensor:
    weight = module.weight
    if offset:
        weight = weight.float() + offset
    return rms_norm(inputs, weight, eps, compute_dtype(inputs))


def _is_swiglu(module: Any) -> bool:
    """Runs it with stand-ins for its three projections, on numbers large enough to meet any clamp."""
    stand_ins = {"gate_proj": torch.neg, "up_proj": torch.fliplr, "down_proj": torch.asinh}
    if module._modules.keys() != {*stand_ins, "act_fn"} or len(inspect.signature(module.forward).parameters) > 1:
        return False
    if module._parameters:
        return False
    probe = copy.copy(module)
    probe._modules = module._modules | stand_ins
    inputs = torch.linspace(-7, 8, 32, device="cpu").sinh().view(1, 2, 16)
    try:
        expected = type(module).forward(probe, inputs)
        return torch.allclose(expected, _mlp(probe, inputs))
    except (AttributeError, TypeError, RuntimeError):
        return False


def _mlp(module: Any, inputs: Tensor) -> Tensor:
    return module.down_proj(swiglu(module.gate_proj(inputs), module.up_proj(inputs)))


def _cast_angles(module: nn.Module, inputs: object, angles: Any) -> Any:
    if not isinstance(angles, tuple):
        return angles
    return tuple(tensor.to(compute_dtype(tensor)) for tensor in angles)
