"""Follows an update into a vLLM model, so that no weight stays stale unseen. It imports nothing from surefoot.

vLLM reloads a model by swapping its parameters for meta tensors, and recording what their loaders are given. A layer
that gets nothing keeps its old weights, and one that gets a part has garbage in the rest. Neither is an error there.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _get_current_dispatch_mode
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.model_loader.reload.meta import materialize_layer
from vllm.model_executor.model_loader.reload.utils import get_tensor_load_numel


class Arrivals(TorchFunctionMode):
    """Counts what is written into each parameter while it is active. Make it once the reload has begun."""

    def __init__(self, model: nn.Module, shared: set[str]) -> None:
        """Watches a model's parameters, except for the `shared` ones, which are another's second name."""
        self.places: dict[int, tuple[str, nn.Module, Tensor]] = {}
        """Each parameter with its name and its layer, by its storage."""
        for name, weight in model.named_parameters():
            if name not in shared:
                self.places[_storage(weight)] = (name, model.get_submodule(name.rpartition(".")[0]), weight)
        self.written: defaultdict[str, dict[Any, int]] = defaultdict(dict)
        """The size of each region that has been written, by the parameter's name."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (Tensor.copy_, Tensor.fill_, Tensor.__setitem__) or _storage(args[0]) not in self.places:
            return result
        region = args[0][args[1]] if function is Tensor.__setitem__ else args[0]
        name, layer, weight = self.places[_storage(args[0])]
        is_recorded = _get_current_dispatch_mode() is not None  # vLLM's counter runs around each recorded loader.
        if weight.is_meta and not is_recorded:
            if function is not Tensor.copy_ or region.shape != weight.shape:
                return result
            _load_directly(layer, name.rpartition(".")[2], args[1])
        self.written[name][region.storage_offset(), region.shape, region.stride()] = region.numel()
        return result

    def missing(self) -> list[str]:
        """Names the parameters that have not been written in full."""
        names = []
        for name, _, weight in self.places.values():
            if sum(self.written[name].values()) < get_tensor_load_numel(weight):
                names.append(name)
        return names


def _load_directly(layer: nn.Module, name: str, value: Tensor) -> None:
    """Keeps a copy that a model makes past its parameter's loader, as gpt-oss does with its experts and sinks."""
    info = layerwise.get_layerwise_info(layer)
    materialize_layer(layer, info)
    getattr(layer, name).data.copy_(value)
    info.load_numel += value.numel()
    if info.load_numel >= info.load_numel_total:
        layerwise._layerwise_process(layer, info)


def _storage(tensor: Tensor) -> int:
    """Returns what all views of a tensor have in common. A meta tensor has no address."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.untyped_storage()._cdata
