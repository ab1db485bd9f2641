"""Chooses the type in which an export stores its weights, and copies them in that type."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from surefoot.errors import InputError, log
from surefoot.models import base_files
from surefoot.models.lora.adapter_files import read_weights
from surefoot.models.saving import weight_files
from surefoot.models.saving.base_record import BaseRecord
from surefoot.models.spec import ModelSpec

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
AFFORDABLE_COST = 0.1
"""The largest `BaseRecord.rounding_cost` at which weights are stored in their base's type."""
PART_BYTES = 2**32
"""No more than this is held in memory."""


def choose_dtype(record: BaseRecord, asked: str | None) -> str | None:
    """Returns the dtype in which to export weights, by torch's name, or None to leave them. `asked` is `--dtype`."""
    is_affordable = record.rounding_cost <= AFFORDABLE_COST
    cost = f"Rounding to {record.dtype} would make an error of {record.rounding_cost**0.5:.0%} of the update"
    if asked:
        if DTYPES[asked] == record.dtype and not is_affordable:
            log.warning(f"{cost}, so --dtype {asked} loses some of the training.")
        return DTYPES[asked]
    if not is_affordable:
        log.info(f"{cost}, so the weights stay in fp32. --dtype overrides that.")
        return None
    if record.dtype == "float32":
        return None
    return record.dtype


def copy_whole(source: Path, target: Path, asked: str | None, may_move: bool) -> None:
    """Copies a full model's weights, in the export's dtype, to the folder `target`, which holds its config.json."""
    record = BaseRecord.saved_in(source)
    dtype = choose_dtype(record, asked)
    if dtype is None:
        for file in weight_files.files_in(source):
            transfer = shutil.move if may_move else shutil.copyfile
            transfer(file, target / file.name)
        return
    tensors = weight_files.mapped_tensors(source)
    if not tensors or "quantization_config" in base_files.read_json(source / base_files.CONFIG):
        raise InputError(f"--dtype needs plain weights in safetensors, which {source} lacks. Leave it out.")
    part: dict[str, Tensor] = {}
    part_bytes = 0
    for name, tensor in tensors.items():
        if part_bytes >= PART_BYTES:
            weight_files.write_part(part, target)
            part = {}
            part_bytes = 0
        part[name] = _rounded(name, tensor, "float32" if name in record.in_fp32 else dtype)
        part_bytes += part[name].nbytes
    weight_files.write_part(part, target)
    weight_files.join_parts(target)
    base_files.set_dtype(target, dtype)
    if dtype != "float32":
        BaseRecord(record.name, dtype, 0.0, record.in_fp32).save(target)


def copy_adapter(spec: ModelSpec, target: Path, asked: str | None) -> None:
    """Copies an adapter's weights. It is small, so it keeps its type unless another is asked for."""
    if asked is None:
        base_files.copy_files(Path(spec.adapter or ""), target, ["adapter_model.*"])
        return
    tensors = {name: _rounded(name, tensor, DTYPES[asked]) for name, tensor in read_weights(spec).items()}
    save_file(tensors, target / "adapter_model.safetensors", {"format": "pt"})


def _rounded(name: str, tensor: Tensor, dtype: str) -> Tensor:
    if not tensor.is_floating_point():
        return tensor.clone(memory_format=torch.contiguous_format)
    rounded = tensor.to(getattr(torch, dtype), copy=True).contiguous()
    if dtype == "float16" and (rounded.isinf() & tensor.isfinite()).any():
        raise InputError(f"{name} has weights that are too large for fp16. Use --dtype bf16 or --dtype fp32.")
    return rounded
