"""Tells LoRA layers which adapter the pass under way uses. That belongs to the pass, and no module holds it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import nn

_ADAPTER: ContextVar[str | None] = ContextVar("adapter", default=None)


def current_adapter() -> str | None:
    return _ADAPTER.get()


@contextmanager
def using_adapter(adapter: str | None) -> Iterator[None]:
    """Holds for this thread alone. With None, the base model runs."""
    token = _ADAPTER.set(adapter)
    try:
        yield
    finally:
        _ADAPTER.reset(token)


class _AdaptersOfPass:
    """Stands in for a peft layer's list of active adapters."""

    def __iter__(self) -> Iterator[str]:
        adapter = current_adapter()
        if adapter is not None:
            yield adapter


def follow_passes(lm: nn.Module) -> None:
    """Makes the model's LoRA layers take their adapter from the pass that runs them."""
    from peft.tuners.lora import LoraLayer, ParamWrapper

    for layer in lm.modules():
        if isinstance(layer, LoraLayer):
            layer._active_adapter = _AdaptersOfPass()
        if isinstance(layer, ParamWrapper):
            layer.forward = partial(_run_with_adapted_parameters, layer)


def _run_with_adapted_parameters(wrapper: Any, *inputs: Any, **options: Any) -> Any:
    """For fused experts. peft's own form changes the module during the call, and keeps a cache that threads share."""
    adapter = current_adapter()
    base = wrapper.get_base_layer()
    adapted = copy.copy(base)
    adapted._parameters = dict(base._parameters)
    while wrapper is not base:  # There is one wrapper for each adapted parameter.
        if adapter in wrapper.lora_A:
            adapted._parameters[wrapper.parameter_name] = wrapper.get_param() + wrapper.get_delta_weight(adapter)
        wrapper = wrapper.base_layer
    return adapted(*inputs, **options)
