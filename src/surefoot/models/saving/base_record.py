"""What a whole model remembers of its base: its name, its weights' type, and what rounding to that type would cost."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from surefoot.errors import InputError, first_line
from surefoot.internals import modules_in_fp32
from surefoot.models.base_files import read_json, write_json
from surefoot.models.spec import ModelSpec, is_hub_model

BASE_RECORD = "base_model.json"
_SAMPLED_WEIGHTS = 2**20
"""About this many of each tensor's weights are measured."""
_DTYPES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}


@dataclass(frozen=True)
class BaseRecord:
    name: str | None = None
    """The model on the Hub that the first stage began with."""
    dtype: str = "float32"
    rounding_cost: float = 0.0
    """The squared error of rounding to `dtype`, as a share of the squared update, averaged over the trained weights."""
    in_fp32: list[str] = field(default_factory=list)
    """The tensors that the base keeps in fp32 beside others in a shorter type."""

    @classmethod
    def saved_in(cls, folder: Path) -> Self:
        try:
            return cls(**read_json(folder / BASE_RECORD))
        except (ValueError, TypeError) as error:
            raise InputError(f"{folder / BASE_RECORD} cannot be read ({first_line(error)}). Remove it.") from None

    def save(self, folder: Path) -> None:
        write_json(folder / BASE_RECORD, asdict(self))


def base_name(spec: ModelSpec) -> str | None:
    """Returns the model on the Hub that the weights descend from, if that is known."""
    if is_hub_model(spec.quantized or spec.base):
        return spec.quantized or spec.base
    return BaseRecord.saved_in(Path(spec.base)).name


def measure(lm: Any, spec: ModelSpec, base: Mapping[str, Tensor], trained: Mapping[str, Tensor]) -> BaseRecord:
    """Returns a saved model's record of its base model: the name, the dtype, and the cost of rounding to that."""
    sizes: Counter[str] = Counter()
    for tensor in base.values():
        if tensor.dtype in _DTYPES:
            sizes[_DTYPES[tensor.dtype]] += tensor.numel()
    dtype = max(sizes, key=sizes.__getitem__, default="float32")
    in_fp32 = [name for name, tensor in base.items() if tensor.dtype == torch.float32]
    earlier = BaseRecord.saved_in(Path(spec.base))
    if dtype == "float32":  # So is the result of an earlier stage, which knows the type of its own base.
        dtype = earlier.dtype
        in_fp32 = earlier.in_fp32
    strict = modules_in_fp32(lm)
    in_fp32 = [name for name in trained if name in in_fp32 or any(part in name for part in strict)]
    if dtype == "float32":
        return BaseRecord(base_name(spec), in_fp32=in_fp32)

    total_cost = 0.0
    total_size = 0
    for name, tensor in trained.items():
        if tensor.dtype != torch.float32 or not tensor.numel() or name in in_fp32:
            continue
        start = base.get(name, base.get(name.removeprefix(f"{lm.base_model_prefix}.")))
        cost = _rounding_cost(tensor, start, getattr(torch, dtype), earlier.rounding_cost)
        if cost is not None:
            total_cost += cost * tensor.numel()
            total_size += tensor.numel()
    return BaseRecord(base_name(spec), dtype, round(total_cost / max(total_size, 1), 4), in_fp32)


def _rounding_cost(trained: Tensor, start: Tensor | None, dtype: torch.dtype, earlier_cost: float) -> float | None:
    """Returns a weight's rounding error in `dtype` as a share of its training update, or None if it is untrained."""
    trained = torch.atleast_1d(trained)  # [rows, ...]
    weights = trained[: max(1, _SAMPLED_WEIGHTS // trained[0].numel())]
    error = (weights.to(dtype).float() - weights).square().sum().item()
    if start is None or not start.is_floating_point() or start.shape[1:] != trained.shape[1:]:
        return 1.0 if error else None
    start = torch.atleast_1d(start)[: len(weights)]  # New tokens have no rows there.
    update = (weights[: len(start)] - start).square().sum().item()
    if not update:
        return earlier_cost if error else None
    return min(error / update, 1.0)
