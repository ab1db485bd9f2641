"""Where a backbone computes in fp32 although the run's precision is bf16."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from surefoot.internals import own_weights
from surefoot.models.moe.experts import expert_weights


def unrounded_weights(model: nn.Module, trained: set[torch.Tensor] | None = None) -> set[str]:
    """Names the trained weights that reach the computation in fp32: all but linear layers' and grouped experts'."""
    from transformers.pytorch_utils import Conv1D

    unrounded: set[nn.Parameter] = set()
    for module in model.modules():
        if type(module) not in (nn.Linear, Conv1D):
            unrounded.update(module.parameters(recurse=False))
    unrounded -= set(expert_weights(model).values())
    if trained is None:
        trained = {weight for weight in model.parameters() if weight.requires_grad}
    return {name for name, weight in model.named_parameters() if weight in trained and weight in unrounded}


@contextmanager
def in_float32(model: nn.Module, blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Makes the model compute from fp32 copies of its weights, of which one block's exist at a time."""
    in_blocks = {module for block in blocks for module in block.modules()}
    with ExitStack() as whole_pass, ExitStack() as one_block:

        def enter(block: nn.Module, inputs: object) -> None:
            _widen(block.modules(), one_block)

        def leave(block: nn.Module, inputs: object, output: object) -> None:
            one_block.close()

        _widen([module for module in model.modules() if module not in in_blocks], whole_pass)
        for block in blocks:
            # These run between FSDP's hooks, while the block's weights are gathered.
            whole_pass.enter_context(block.register_forward_pre_hook(enter))
            whole_pass.enter_context(block.register_forward_hook(leave, prepend=True, always_call=True))
        yield


def _widen(modules: Iterable[Any], undo: ExitStack) -> None:
    for module in modules:
        weights = own_weights(module)
        undo.callback(weights.update, dict(weights))
        for name, weight in weights.items():
            if weight is not None and weight.is_floating_point():
                weights[name] = weight.float()
        if hasattr(module, "compute_dtype"):  # A 4-bit layer.
            undo.callback(setattr, module, "compute_dtype", module.compute_dtype)
            module.compute_dtype = torch.float32
