"""Lets layers with a state run on a packed row: short convolutions, gated DeltaNet and Mamba2.

transformers' families call each kind's function by one name. Under that name they find ours, which runs the family's
own function on each branch. That uses flash-linear-attention's and mamba-ssm's kernels where they are installed.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from surefoot.models.patches.rebind import globals_used, rebound
from surefoot.ops.recurrence import Recurrence, Scan

KEYWORD = "surefoot_recurrence"
"""The keyword argument that carries a pass's `Recurrence` through the decoder."""
CONVOLUTION = "causal_conv1d_forward"
DELTA_RULE = "torch_chunk_gated_delta_rule"
MAMBA2 = "mamba2_scan_forward"
MIN_CHUNK = 16
CPU_DELTA_CHUNK = 64


def mixers_of(decoder: nn.Module) -> list[Any]:
    """Returns the decoder's modules that have a recurrent state. Each kind begins with a convolution."""
    return [module for module in decoder.modules() if CONVOLUTION in globals_used(type(module).forward)]


def convolved_width(decoder: nn.Module) -> int:
    """Returns the channels that one token brings to the recurrent layers' convolutions, summed over the layers."""
    layers = [layer for mixer in mixers_of(decoder) for layer in mixer.modules()]
    return sum(layer.in_channels for layer in layers if isinstance(layer, nn.Conv1d))


def state_bytes(decoder: nn.Module) -> int:
    """Returns the bytes of recurrent state that one sequence takes, in fp32."""
    count = 0
    for mixer in mixers_of(decoder):
        for layer in mixer.modules():
            if isinstance(layer, nn.Conv1d):
                count += layer.in_channels * (layer.kernel_size[0] - 1) * layer.dilation[0]
        used = globals_used(type(mixer).forward)
        if DELTA_RULE in used:
            count += mixer.num_v_heads * mixer.head_k_dim * mixer.head_v_dim
        if MAMBA2 in used:
            count += mixer.num_heads * mixer.head_dim * mixer.ssm_state_size
    return 4 * count


def follow_trees(decoder: nn.Module) -> None:
    for mixer in mixers_of(decoder):
        family = inspect.unwrap(type(mixer).forward).__globals__
        ours: dict[str, Callable[..., Any]] = {
            CONVOLUTION: _convolution,
            DELTA_RULE: partial(_delta_rule, family, mixer.layer_idx),
            MAMBA2: partial(_mamba2, family),
        }
        replacements = {name: partial(_either, family[name], ours[name]) for name in ours if name in family}
        forward = rebound(type(mixer).forward, replacements)
        if forward:
            mixer.forward = partial(forward, mixer)


def _either(original: Callable[..., Any], ours: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if KEYWORD not in options:
        return original(*arguments, **options)
    return ours(options.pop(KEYWORD), *arguments, **options)


def _convolution(
    recurrence: Recurrence,
    conv1d: nn.Conv1d,
    inputs: Tensor,
    cache: None,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **_: Any,
) -> Tensor:
    # inputs: [1, channels, tokens]
    layer = ("convolution", layer_idx, state_idx)
    output = recurrence.convolve(layer, inputs[0].T, conv1d.weight[:, 0], conv1d.dilation[0])
    if conv1d.bias is not None:
        output = output + conv1d.bias
    output = output.to(inputs.dtype)
    if activation is not None:
        output = ACT2FN[activation](output)
    return output.T[None]


def _delta_rule(
    family: dict[str, Any],
    layer_idx: int,
    recurrence: Recurrence,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    # query, key, value: [1, tokens, heads, head size]; g (the log of the decay) and beta: [1, tokens, heads]
    layer = ("delta rule", layer_idx)
    inputs = [tensor[0] for tensor in (query, key, value, g, beta)]
    if recurrence.has_cpu_kernels:
        from surefoot.ops.cpu import delta_rule

        if recurrence.cache and recurrence.can_step(layer):
            stored = (recurrence.cache.layers[layer], recurrence.root_slots)
            return delta_rule.step(use_qk_l2norm_in_kernel, *stored, *inputs)[None], None
        return recurrence.scan(layer, partial(delta_rule.scan, use_qk_l2norm_in_kernel), inputs)[None], None

    def scan(state: Tensor | None, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor) -> Any:
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
        function = family[DELTA_RULE]
        if query.shape[1] == 1 and not torch.is_grad_enabled():  # Its kernel has no backward pass.
            function = family["torch_recurrent_gated_delta_rule"]
        elif query.is_cpu:
            function = partial(function, chunk_size=_chunk_size(query.shape[1], CPU_DELTA_CHUNK))
        return function(query, key, value, g=g, beta=beta, initial_state=state, **options)

    return recurrence.scan(layer, _recomputed(scan), inputs)[None], None


def _mamba2(
    family: dict[str, Any],
    recurrence: Recurrence,
    mixer: Any,
    inputs: Tensor,
    B: Tensor,
    C: Tensor,
    dt: Tensor,
    cache: None,
    **_: Any,
) -> Tensor:
    # inputs: [1, tokens, heads x head size]; B and C: [1, tokens, groups x state size]; dt: [1, tokens, heads]
    heads = inputs[0].unflatten(1, (mixer.num_heads, -1))
    B = B[0].unflatten(1, (mixer.n_groups, -1))
    C = C[0].unflatten(1, (mixer.n_groups, -1))
    # The step is made here, so that padding has a step of 0.
    step = softplus(dt[0].float() + mixer.dt_bias).clamp(*mixer.time_step_limit)
    A = -mixer.A_log.float().exp()  # [heads]

    def update(state: Tensor, heads: Tensor, step: Tensor, B: Tensor, C: Tensor) -> Tensor:
        wide_step = step[:, :, None].expand(state.shape[:3])
        wide_A = A[:, None, None].expand(state.shape[1:])
        return family["mamba2_selective_state_update"](state, heads, wide_step, wide_A, B, C).float()

    def scan(state: Tensor | None, heads: Tensor, step: Tensor, B: Tensor, C: Tensor) -> Any:
        length = heads.shape[1]
        if length == 1 and state is not None and not torch.is_grad_enabled():
            return update(state, heads[:, 0], step[:, 0], B[:, 0], C[:, 0])[:, None], state
        options = {"initial_states": state, "return_final_states": True}
        output, state = family["mamba2_chunk_scan"](
            heads, step, A, B, C, _chunk_size(length, mixer.chunk_size), **options
        )
        return output.float(), state.float()

    layer = ("mamba2", mixer.layer_idx)
    if recurrence.can_step(layer):
        output = recurrence.step(layer, update, [heads, step, B, C])
    else:
        output = recurrence.scan(layer, _recomputed(scan), [heads, step, B, C])
    return (output + mixer.D[:, None] * heads).flatten(1)[None]


def _chunk_size(length: int, most: int) -> int:
    """Returns a recurrent layer's scan chunk size, which is smaller for a short sequence so as to pad less."""
    return min(most, max(MIN_CHUNK, 1 << (length - 1).bit_length()))


def _recomputed(scan: Scan) -> Scan:
    """Wraps a recurrent layer's scan in activation checkpointing, if gradients are enabled."""
    if not torch.is_grad_enabled():
        return scan
    return partial(checkpoint, scan, use_reentrant=False, preserve_rng_state=False)
