"""Tells LoRA layers which adapter the pass under way uses. That belongs to the pass, and no module holds it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor, nn

from surefoot.internals import is_grouped, set_active_adapters, swaps_features, with_parts
from surefoot.models.pass_state import holding, pass_variable
from surefoot.ops.grouped import LowRank
from surefoot.ops.merged_lora import is_plain_lora

_ADAPTER = pass_variable("adapter")


def current_adapter() -> str | None:
    return _ADAPTER.get()


def using_adapter(adapter: str | None) -> AbstractContextManager[None]:
    """Returns a context in which LoRA layers use `adapter`. With None, the base model runs."""
    return holding({_ADAPTER: adapter})


class _AdaptersOfPass:
    """Stands in for a peft layer's list of active adapters."""

    def __iter__(self) -> Iterator[str]:
        adapter = current_adapter()
        if adapter is not None:
            yield adapter


def follow_passes(lm: nn.Module) -> None:
    """Makes the model's LoRA layers use the adapter that the current forward pass has chosen, not a fixed one."""
    from peft.tuners.lora import Linear, LoraLayer, ParamWrapper

    for layer in lm.modules():
        if isinstance(layer, LoraLayer):
            set_active_adapters(layer, _AdaptersOfPass())
        if type(layer) is Linear and type(layer.base_layer) is nn.Linear:
            layer.forward = partial(_run_linear, layer)
        if isinstance(layer, ParamWrapper):
            layer.forward = partial(_run_with_adapted_parameters, layer)


def _run_linear(layer: Any, inputs: Tensor) -> Tensor:
    """Runs a LoRA layer with its update added in place. PEFT's own forward makes three more tensors of that size."""
    adapter = current_adapter()
    if adapter is None or not is_plain_lora(layer, adapter):
        return type(layer).forward(layer, inputs)
    outputs = layer.base_layer(inputs.flatten(0, -2))  # [tokens, outputs]
    reduced = layer.lora_A[adapter](layer.lora_dropout[adapter](inputs)).flatten(0, -2)  # [tokens, rank]
    expand = layer.lora_B[adapter].weight * layer.scaling[adapter]  # [outputs, rank]
    return outputs.addmm_(reduced.to(outputs.dtype), expand.T.to(outputs.dtype)).unflatten(0, inputs.shape[:-1])


def _run_with_adapted_parameters(wrapper: Any, *inputs: Any, **options: Any) -> Any:
    """Runs fused MoE experts with the current pass's LoRA adapter, without mutating the module as peft would."""
    adapter = current_adapter()
    base = wrapper.get_base_layer()
    wrappers = []
    while wrapper is not base:  # There is one wrapper for each adapted parameter.
        if adapter in wrapper.lora_A:
            wrappers.append(wrapper)
        wrapper = wrapper.base_layer
    if is_grouped(base):
        return base(*inputs, **options, updates={each.parameter_name: _update(each, adapter) for each in wrappers})
    weights = {each.parameter_name: each.get_param() + each.get_delta_weight(adapter) for each in wrappers}
    adapted = with_parts(base, weights)
    if isinstance(base.forward, partial):  # Our patched forward is bound to the original module.
        adapted.forward = partial(base.forward.func, adapted, *base.forward.args[1:])
    return adapted(*inputs, **options)


def _update(wrapper: Any, adapter: str | None) -> LowRank:
    """Returns the two low-rank factors of a LoRA update to fused experts, whose product is peft's delta weight."""
    first = wrapper.lora_A[adapter].weight.unflatten(0, (wrapper.num_experts, -1))  # [experts, rank, in]
    second = wrapper.lora_B[adapter].weight.unflatten(1, (-1, wrapper.num_experts))  # [out, rank, experts]
    update = LowRank(second.permute(2, 0, 1) * wrapper.scaling[adapter], first)
    if swaps_features(wrapper):
        return update
    return update.transposed()
