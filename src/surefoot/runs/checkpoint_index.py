"""torch keeps a checkpoint's index of tensors as a pickle. This reads it without letting it name anything else."""

import pickle
from enum import Enum, EnumType
from pathlib import Path, PosixPath
from typing import Any

import torch.distributed.checkpoint as dcp

from surefoot.errors import InputError

_ALLOWED = {
    "torch.distributed.checkpoint.metadata": (
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", "float32", "int64", "int32", "int16", "uint8"),
}


class SafeReader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with (Path(self.path) / ".metadata").open("rb") as file:
            metadata = _IndexUnpickler(file).load()
        if not all(isinstance(item, dcp.TensorStorageMetadata) for item in metadata.state_dict_metadata.values()):
            raise InputError(f"{self.path} holds objects other than tensors, so surefoot did not write it.")
        return metadata


class _IndexUnpickler(pickle.Unpickler):
    """Unpickles a checkpoint's index from any supported Python version, allowing only known classes."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):  # How early releases of Python 3.11 pickle an enum's member.
            return _enum_member
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":  # The second is Python 3.13's.
            return PosixPath
        if name not in _ALLOWED.get(module, ()):
            raise _refusal(f"{module}.{name}")
        return super().find_class(module, name)


def _enum_member(owner: Any, name: str) -> Enum:
    if not isinstance(owner, EnumType) or name not in owner.__members__:
        raise _refusal(f"the attribute {name}")
    return owner[name]


def _refusal(named: str) -> InputError:
    return InputError(f"A checkpoint's index refers to {named}, so surefoot did not write it. Not loaded.")
