"""Dequantises FP8 checkpoints, whose matrices have a scale for each block, for each row or for the whole.

transformers' own loader takes the block size from the number of scales, which is wrong where blocks do not divide a
matrix evenly.
"""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from surefoot.models.convert.base import NamedTensors, Unmappable, write_weights

_WEIGHT_SCALES = ("_scale_inv", "_scale")
"""The suffixes that turn a weight's name into its scale's. Both kinds multiply the weight."""
_ACTIVATION_SCALES = ("activation_scale", "input_scale", "input_scale_ub", ".k_scale", ".v_scale", ".kv_scale")
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)


def _quantization_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}


def is_fp8(config: Mapping[str, Any]) -> bool:
    settings = _quantization_config(config)
    if settings.get("quant_method") == "compressed-tensors":
        return settings.get("format") == "float-quantized" and not settings.get("transform_config")
    return settings.get("quant_method") in ("fp8", "fbgemm_fp8")


def write_dequantized(config: Mapping[str, Any], source: Path, files: Sequence[Path], target: Path) -> None:
    """Writes an FP8 checkpoint dequantised to its config's dtype, with the config and tokenizer files of `source`."""
    target.mkdir()
    for file in source.iterdir():
        if file.suffix in (".json", ".model", ".txt", ".jinja", ".py") and not file.name.endswith(".index.json"):
            shutil.copyfile(file, target / file.name)
    plain = json.loads((source / "config.json").read_bytes())
    plain.pop("quantization_config", None)
    (plain.get("text_config") or {}).pop("quantization_config", None)
    (target / "config.json").write_text(json.dumps(plain, indent=2))

    dtype = torch.bfloat16
    if (config.get("dtype") or config.get("torch_dtype")) == "float32":
        dtype = torch.float32
    block = _block_size(_quantization_config(config))
    scales = _read_scales(files)
    scale_names = set()
    for name in scales:
        for suffix in _WEIGHT_SCALES:
            scale_names.add(name + suffix)

    def convert(name: str, tensor: Tensor) -> NamedTensors:
        if name in scale_names or name.endswith(_ACTIVATION_SCALES):
            return []
        if tensor.dtype not in _FP8 and name not in scales:
            return [(name, tensor)]
        if name not in scales:
            raise Unmappable(f"its FP8 weight {name} has no scale")
        if tensor.dtype not in _FP8:
            raise Unmappable(f"{name} has a scale, but is {tensor.dtype} and not FP8")
        return [(name, (tensor.float() * _per_element(name, scales[name], tensor.shape, block)).to(dtype))]

    write_weights(files, convert, target)


def _block_size(settings: Mapping[str, Any]) -> Sequence[int] | None:
    for group in (settings.get("config_groups") or {}).values():
        block = (group.get("weights") or {}).get("block_structure")
        if block:
            return block
    if settings.get("quant_method") == "fp8":
        return settings.get("weight_block_size", (128, 128))
    return None


def _read_scales(files: Sequence[Path]) -> dict[str, Tensor]:
    """Returns an FP8 checkpoint's quantisation scales by the name of their weight, which may lie in another file."""
    names = set()
    scales = {}
    for file in files:
        try:
            with safe_open(file, "pt") as tensors:
                for name in tensors.keys():  # noqa: SIM118
                    names.add(name)
                    if name.endswith(_WEIGHT_SCALES):
                        scales[name.removesuffix("_inv").removesuffix("_scale")] = tensors.get_tensor(name)
        except SafetensorError:
            raise Unmappable(f"{file.name} is damaged, or no safetensors file") from None
    return {name: scale for name, scale in scales.items() if name in names}


def _per_element(name: str, scale: Tensor, shape: torch.Size, block: Sequence[int] | None) -> Tensor:
    """Returns an FP8 weight's quantisation scale in a shape that broadcasts to the weight's, [..., rows, columns]."""
    if scale.dtype == torch.uint8:  # The exponent alone, as E8M0.
        scale = (scale.float() - 127).exp2()
    scale = scale.float()
    if scale.numel() == 1:
        return scale.reshape(())
    mismatch = Unmappable(f"the scales of {name}, {tuple(scale.shape)}, do not fit its shape, {tuple(shape)}")
    if scale.ndim != len(shape) or scale.shape[:-2] != shape[:-2]:
        raise mismatch
    for axis in (-2, -1):
        if scale.shape[axis] in (1, shape[axis]):
            continue
        if block is None or scale.shape[axis] != -(-shape[axis] // block[axis]):
            raise mismatch
        scale = scale.repeat_interleave(block[axis], axis).narrow(axis, 0, shape[axis])
    return scale
