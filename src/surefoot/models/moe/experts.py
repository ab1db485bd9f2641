"""Runs a layer's fused experts in the compute precision, with their LoRA updates, and across workers."""

import copy
import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.errors import InputError
from surefoot.internals import children, gate_experts, is_grouped, normalize_experts, own_weights, with_parts
from surefoot.models.patches.fuse import compute_dtype
from surefoot.ops.grouped import LowRank, grouped_product
from surefoot.parallel.experts import ExpertShard
from surefoot.parallel.shard import Placement, is_sharded


def expert_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the stacked weights of grouped experts, which have a row for each expert, by name."""
    weights: dict[str, nn.Parameter] = {}
    for prefix, module in model.named_modules():
        if is_grouped(module):
            weights |= {f"{prefix}.{name}": weight for name, weight in _stacks(module).items()}
    return weights


def _stacks(module: Any) -> dict[str, Any]:
    return {name: weight for name, weight in own_weights(module).items() if name.endswith(("_proj", "_proj_bias"))}


def take_over(decoder: nn.Module, placement: Placement) -> None:
    """Replaces the forward pass of each fused MoE experts module with ours, unless the two compute differently."""
    agrees: dict[type, bool] = {}
    for module in decoder.modules():
        if not is_grouped(module):
            continue
        if type(module) not in agrees:
            agrees[type(module)] = _agrees_with_own_forward(module, placement)
        if agrees[type(module)]:
            module.forward = partial(_forward, module, placement)
        elif placement.expert_mesh:
            raise InputError(
                f"parallel.experts cannot divide {type(module).__name__}, as it computes in a way of its own."
            )
        else:
            module.forward = partial(_own_forward, module)


@torch.no_grad()
def _agrees_with_own_forward(module: Any, placement: Placement) -> bool:
    """Returns whether our MoE experts forward pass matches transformers' own, on two experts with random weights."""
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu") / shape[-1] ** 0.5

    weights = {}
    updates = {}
    for name, weight in _stacks(module).items():
        weights[name] = drawn(2, *weight.shape[1:])
        if weight.ndim == 3:
            updates[name] = LowRank(drawn(2, weight.shape[1], 4), drawn(2, 4, weight.shape[2]))
    in_fp32 = {name: copy.deepcopy(child).float() for name, child in children(module).items()}
    small = with_parts(module, weights, in_fp32)
    small.num_experts = 2
    width = small.down_proj.shape[2 if module.is_transposed else 1]
    hidden = drawn(6, width) * width**0.5
    chosen = torch.tensor([[0, 1], [1, 0]], device="cpu").repeat(3, 1)  # [tokens, k]
    shares = drawn(6, 2).abs()
    expected = _own_forward(small, hidden, chosen, shares, updates=updates)
    results = [_forward(small, placement, hidden, chosen, shares, updates=updates)]
    if placement.expert_mesh:  # Each row then goes to its expert alone, and is weighted afterwards.
        rows = hidden.repeat_interleave(2, 0)
        outputs = _own_forward(small, rows, chosen.view(-1, 1), rows.new_ones(len(rows), 1), updates=updates)
        results.append(_weighted_sum(outputs.unflatten(0, chosen.shape), shares))
    return all((result - expected).norm() <= 1e-4 * expected.norm() for result in results)


def _own_forward(module: Any, *inputs: Tensor, **options: Any) -> Tensor:
    """Runs transformers' own forward pass of fused MoE experts, with the LoRA updates added to their weights."""
    weights = dict(own_weights(module))
    for name, (left, right) in options.pop("updates", {}).items():
        weights[name] = weights[name] + (left @ right).to(weights[name].dtype)
    return type(module).forward(with_parts(module, weights), *inputs, **options)


def _forward(module: Any, placement: Placement, *inputs: Tensor, **options: Any) -> Tensor:
    updates: dict[str, LowRank] = options.pop("updates", {})
    if options:  # Families name the three differently.
        inputs = inspect.signature(type(module).forward).bind(module, *inputs, **options).args[1:]
    hidden, chosen, shares = inputs  # [tokens, width], [tokens, k], [tokens, k]
    dtype = compute_dtype(hidden)
    # transformers would compute in the weights' own precision, which is fp32 where they are trained.
    if not is_sharded(module.down_proj):
        local = with_parts(module, {name: weight.to(dtype) for name, weight in _stacks(module).items()})
        return _run(local, updates, hidden.to(dtype), chosen, shares).to(hidden.dtype)

    assert placement.expert_mesh
    shard = ExpertShard(placement.expert_mesh, module.num_experts)
    local = with_parts(module, {name: shard.local_weights(weight, dtype) for name, weight in _stacks(module).items()})
    local.num_experts = shard.num_local
    updates = {name: LowRank(*map(shard.local_rows, update)) for name, update in updates.items()}

    def run_local(rows: Tensor, ids: Tensor) -> Tensor:
        return _run(local, updates, rows, ids[:, None], rows.new_ones(len(rows), 1))

    return _weighted_sum(shard.run(run_local, hidden.to(dtype), chosen), shares).to(hidden.dtype)


def _run(module: Any, updates: dict[str, LowRank], hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    if not updates:
        return type(module).forward(module, hidden, chosen, shares)
    # Adding each update to its weights would cost a copy of them per pass, and bf16 would round a small one away.
    ids, order = chosen.flatten().sort(stable=True)
    last_ids = torch.arange(module.num_experts, device=ids.device)
    ends = torch.searchsorted(ids, last_ids, right=True, out_int32=True)  # [experts]

    def project(name: str, rows: Tensor) -> Tensor:
        weights = getattr(module, name)
        update = updates.get(name)
        if not module.is_transposed:
            weights = weights.mT
            update = update and update.transposed()
        output = grouped_product(rows.to(weights.dtype), weights, ends, update)
        if module.has_bias:
            return output + getattr(module, f"{name}_bias")[ids]
        return output

    rows = hidden[order // chosen.shape[1]]  # [tokens x k, width]
    if module.has_gate:
        inner = gate_experts(module, project("gate_up_proj", rows))
    else:
        inner = module.act_fn(project("up_proj", rows))
    outputs = project("down_proj", inner)
    if getattr(module, "has_post_expert_norm", False):
        outputs = normalize_experts(module, outputs, ids)
    return _weighted_sum(outputs[order.argsort()].unflatten(0, chosen.shape), shares)


def _weighted_sum(outputs: Tensor, shares: Tensor) -> Tensor:
    """Sums each token's expert outputs, [tokens, k, width], weighted by `shares`, [tokens, k]."""
    return (outputs * shares[..., None]).sum(1)
