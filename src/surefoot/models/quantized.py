"""Which quantised checkpoints are read and how, and QLoRA's 4-bit base."""

import importlib.util
from collections.abc import Iterable, Mapping
from typing import Any

from surefoot.errors import InputError
from surefoot.models.shapes import fused_expert_weights
from surefoot.parallel.shard import Placement

_READ_BY_TRANSFORMERS = ("mxfp4", "bitsandbytes")
_QUANTIZED_SUFFIXES = ("_scale_inv", ".weight_scale", ".qweight", ".weight_packed")
_REMEDY = "Use the model's bf16 checkpoint, with lora.rank=16 lora.base_bits=4 if memory is short."


def scheme_of(config: Any) -> str | None:
    """Returns the `quant_method` of a model's config, if it is quantised."""
    settings = getattr(config, "quantization_config", None)
    settings = settings or getattr(config.get_text_config(), "quantization_config", None)
    if not settings:
        return None
    if not isinstance(settings, Mapping):
        settings = settings.to_dict()
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return settings.get("quant_method") or "an unnamed scheme"


def dequantizing_options(config: Any, given: str) -> dict[str, Any]:
    """Returns the `from_pretrained` keywords that dequantise a model. `convert.fp8` has already handled FP8."""
    from transformers import Mxfp4Config

    scheme = scheme_of(config)
    if scheme is not None and scheme not in _READ_BY_TRANSFORMERS:
        raise InputError(
            f"{given} is quantised with {scheme}, which cannot be trained. FP8, MXFP4 and bitsandbytes can. {_REMEDY}"
        )
    if scheme == "mxfp4":
        return {"quantization_config": Mxfp4Config(dequantize=True)}
    return {}


def check_no_scale_is_left(unread: Iterable[str], given: str) -> None:
    """Refuses a checkpoint with unread quantisation scales, without which its weights would be far off."""
    for name in sorted(unread):
        if name.endswith(_QUANTIZED_SUFFIXES):
            raise InputError(
                f"{given} holds quantised weights, such as {name}, that its config.json does not describe. Restore "
                f"its quantization_config. {_REMEDY}"
            )


def four_bit_options(placement: Placement) -> dict[str, Any]:
    from transformers import BitsAndBytesConfig

    if not importlib.util.find_spec("bitsandbytes"):
        raise InputError('lora.base_bits=4 needs bitsandbytes. Install the extra: pip install ".[qlora]"')
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=placement.dtype)
    return {"quantization_config": config, "device_map": {"": placement.world.device}, "dtype": placement.dtype}


def keep_four_bit_layout(lm: Any) -> None:
    """Stops bitsandbytes from repacking weights on a bf16 CPU, after which they would pass no gradients."""
    for module in lm.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def unquantized_experts(skeleton: Any, bytes_per_weight: int, given: str) -> str | None:
    """Returns a message if the model has fused experts, which bitsandbytes cannot quantise, or else None."""
    experts = fused_expert_weights(skeleton)
    if not experts:
        return None
    total = skeleton.num_parameters()
    return (
        f"lora.base_bits=4 cannot quantise the fused experts of {given}, which are {experts / total:.0%} of its "
        f"weights and would still take {experts * bytes_per_weight / 1e9:.3g} GB. Leave lora.base_bits out: the frozen "
        f"model then takes {total * bytes_per_weight / 1e9:.3g} GB, which parallel.shard=full divides among workers."
    )
