"""The private parts of PyTorch, transformers, PEFT and Ray that surefoot relies on. No other module names any."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any


def own_weights(module: Any) -> dict[str, Any]:
    """Returns a torch module's live dict of its own parameters, which also takes tensors that are no parameters."""
    return module._parameters


def children(module: Any) -> dict[str, Any]:
    """Returns a torch module's live dict of submodules, which also takes plain functions."""
    return module._modules


def with_parts(module: Any, weights: Mapping[str, Any], modules: Mapping[str, Any] | None = None) -> Any:
    """Returns a shallow copy of a module, with some of its parameters and children replaced."""
    changed = copy.copy(module)
    changed._parameters = {**module._parameters, **weights}
    changed._modules = {**module._modules, **(modules or {})}
    return changed


def share_children(source: Any, target: Any) -> Any:
    """Makes the torch module `target` share the submodule dict of `source`, so that a replacement affects both."""
    target._modules = source._modules
    return target


def dispatch_mode(handle: Callable[[Any, Any, Any], Any]) -> Any:
    """Returns a context in which each of this thread's operators goes to `handle`, with its arguments and keywords."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Or each call would pay for turning the compiler off.

        def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
            return handle(operator, arguments, options or {})

    return Mode()


def set_collective_timeout(group: Any, seconds: float) -> None:
    from torch.distributed.distributed_c10d import _set_pg_timeout

    _set_pg_timeout(timedelta(seconds=seconds), group)


def collectives_entered() -> int:
    """Counts the collectives that this process has entered, in every process group and backend, FSDP's included."""
    from torch.distributed.distributed_c10d import _world

    count = 0
    for group in list(_world.pg_map):
        backends: dict[type, Any] = {type(backend): backend for backend in map(group._get_backend, group._device_types)}
        count += sum(backend._get_sequence_number_for_group() for backend in backends.values())
    return count


def torch_library() -> str:
    """Returns the file of PyTorch's extension module, through which the symbols of its C interface are found."""
    import torch

    return torch._C.__file__


def onednn_linear() -> tuple[Any, Any]:
    """Returns oneDNN's operators that lay out a linear layer's weight, and that multiply by such a weight."""
    import torch

    return torch.ops.mkldnn._reorder_linear_weight, torch.ops.mkldnn._linear_pointwise.default


def scaled_product(left: Any, right: Any, left_scales: Any, right_scales: Any, bias: Any) -> Any:
    """Multiplies two FP8 matrices into bf16, with a scale for each row of `left` and each column of `right`."""
    import torch

    return torch._scaled_mm(left, right, left_scales, right_scales, bias, out_dtype=torch.bfloat16)


def softmax_backward(grad: Any, probabilities: Any) -> Any:
    import torch

    return torch._softmax_backward_data(grad, probabilities, -1, probabilities.dtype)


def attention_name(config: Any) -> str:
    return config._attn_implementation


def set_attention_name(config: Any, name: str) -> None:
    config._attn_implementation = name


def is_grouped(module: Any) -> bool:
    """Returns whether a module follows transformers' experts interface, whose flags describe all that it computes."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def gate_experts(module: Any, gate_and_up: Any) -> Any:
    return module._apply_gate(gate_and_up)


def normalize_experts(module: Any, outputs: Any, expert_ids: Any) -> Any:
    return module._apply_post_expert_norm(outputs, expert_ids)


def modules_in_fp32(lm: Any) -> Sequence[str]:
    """Returns the name fragments of the modules that transformers always keeps in fp32 for this model."""
    return getattr(lm, "_keep_in_fp32_modules_strict", None) or ()


def as_stored(lm: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Returns weights under the names and in the shapes that checkpoints have, which differ in some families."""
    from transformers.core_model_loading import revert_weight_conversion

    return {name: tensor.contiguous() for name, tensor in revert_weight_conversion(lm, tensors).items()}


def unused_names(lm: Any, stored: Iterable[str]) -> list[str]:
    """Names the tensors of a checkpoint that `lm` has no place for, such as Qwen3.5's layers that draft tokens."""
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    conversions = getattr(lm, "_weight_conversions", None) or ()
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    own = dict.fromkeys(lm.state_dict(), True)
    unused = []
    for name in stored:
        loaded_as = rename_source_key(name, renamings, converters, lm.base_model_prefix, own)[0]
        if name not in own and loaded_as not in own:
            unused.append(name)
    return unused


def parse_json_dialect(text: str, dialect: dict[str, Any]) -> Any:
    from transformers.utils.chat_parsing.content_parsers import parse_content

    return parse_content(text, "json", dialect)


def set_active_adapters(layer: Any, names: Iterable[str]) -> None:
    """Makes a PEFT layer iterate over `names` in each forward pass, for the adapters to apply."""
    layer._active_adapter = names


def swaps_features(wrapper: Any) -> bool:
    """Returns whether PEFT has exchanged the input and output sizes of the fused experts that `wrapper` adapts."""
    return getattr(wrapper, "_did_swap_in_out_features", False)


def free_resources_by_node() -> dict[str, dict[str, float]]:
    from ray._private.state import available_resources_per_node

    return available_resources_per_node()
