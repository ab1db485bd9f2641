"""Describes a part of the weights in the words of vLLM's IPC transfer, by which its workers read our GPU memory."""

import base64
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from surefoot.device import synchronize

Handles = dict[str, list[Any]]
"""A handle for each of a part's tensors, by the UUID of the GPU that they lie on."""


def share(part: Mapping[str, Tensor], gpus: Sequence[torch.device]) -> Handles:
    """Puts the tensors on each of these GPUs. PyTorch keeps their memory until the server has let go of it."""
    handles = {}
    for gpu in gpus:
        copies = [tensor.to(gpu) for tensor in part.values()]
        synchronize(gpu)
        handles[str(torch.cuda.get_device_properties(gpu).uuid)] = [reduce_tensor(copy)[1] for copy in copies]
    return handles


def update_info(part: Mapping[str, Tensor], shared: Sequence[Handles]) -> dict[str, Any]:
    """Returns the request that makes each of a machine's vLLM workers load the part from its own GPU."""
    by_gpu = {uuid: handles for each in shared for uuid, handles in each.items()}
    by_tensor = [dict(zip(by_gpu, handles, strict=True)) for handles in zip(*by_gpu.values(), strict=True)]
    return {
        "names": list(part),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in part.values()],
        "shapes": [list(tensor.shape) for tensor in part.values()],
        "ipc_handles_pickled": base64.b64encode(pickle.dumps(by_tensor)).decode(),
    }
