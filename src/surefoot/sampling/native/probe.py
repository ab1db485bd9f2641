"""Checks the engine's kernels and CUDA graphs against their reference versions, on the run's own model."""

import asyncio
import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from surefoot.device import is_gpu
from surefoot.errors import InputError
from surefoot.models.model import Model
from surefoot.models.patches.vision import DecoderInput
from surefoot.models.probing.probe import is_usable
from surefoot.ops.paged.cache import CACHE_DTYPES, KVCache
from surefoot.ops.paged.plain import PlainPagedAttention
from surefoot.ops.paged.segments import Span
from surefoot.ops.tiles import AttentionParams
from surefoot.sampling.base import SamplingParams, run_to_completion
from surefoot.sampling.completion import StopRules
from surefoot.sampling.native.engine import NativeEngine
from surefoot.sampling.native.model_runner import ModelRunner
from surefoot.sampling.native.packed_layers import packed_product
from surefoot.sampling.native.scheduler import Limits
from surefoot.sampling.sampler import Drawn, RowParams, SamplerFeatures, compiled_sample, cpu_sample, sample


def probe_engine(model: Model) -> None:
    """Records which sampling kernels work in the backbone's capabilities. All workers call this together."""
    if is_gpu(model.backbone.device):
        probe_gpu(model)
    elif model.backbone.capabilities.cpu_kernels:
        _probe_cpu(model)
    if model.sampled_in:
        _check_8_bits(model)


def _probe_cpu(model: Model) -> None:
    backbone = model.backbone
    with model.unsharded() as unsharded:
        checks = (
            partial(draws_agree, model, cpu_sample),
            partial(linear_agrees, model),
            partial(kernels_agree, unsharded),
        )
        has_kernels = is_usable("The set of CPU kernels", lambda: all(check() for check in checks))
    backbone.capabilities = replace(backbone.capabilities, cpu_kernels=has_kernels)


def _check_8_bits(model: Model) -> None:
    capabilities = model.backbone.capabilities
    with model.unsharded() as unsharded:
        has_kernels = capabilities.cpu_kernels or capabilities.paged_kernels
        if not (has_kernels and linear_agrees(model, in_8_bits=True) and kernels_agree(unsharded, model.sampled_in)):
            raise InputError(
                f"The kernels of rollout.precision={model.sampled_in} fail with this model here. Remove it."
            )
    model.backbone.capabilities = replace(capabilities, eight_bits=True)


@torch.no_grad()
def linear_agrees(model: Model, in_8_bits: bool = False) -> bool:
    """Whether a packed linear layer matches the plain one, on random numbers."""
    generator = torch.Generator().manual_seed(0)
    placement = model.backbone.placement
    shapes = [(13, 144), (48, 144), (48,)]
    drawn = [torch.randn(shape, generator=generator, device="cpu") for shape in shapes]
    inputs, weight, bias = (tensor.to(placement.world.device, placement.dtype) for tensor in drawn)
    got = packed_product(weight, bias, placement.dtype, in_8_bits)(inputs)
    expected = linear(inputs.float(), weight.float(), bias.float())
    return bool((got - expected).norm() <= (0.06 if in_8_bits else 0.01) * expected.norm())


def probe_gpu(model: Model) -> None:
    backbone = model.backbone
    has_draw = is_usable("The compiled draw", lambda: draws_agree(model, compiled_sample))
    with model.unsharded() as unsharded:
        has_kernels = is_usable("Triton's paged attention", lambda: kernels_agree(unsharded))
    backbone.capabilities = replace(backbone.capabilities, compiled_draw=has_draw, paged_kernels=has_kernels)
    # Each worker must gather weights as often as the others, whatever it has found.
    if all(backbone.placement.world.all_gather_object(has_kernels)) and not backbone.state_bytes:
        has_graphs = _graphs_are_usable(model)
        backbone.capabilities = replace(backbone.capabilities, cuda_graphs=has_graphs)
        gc.collect()  # The trial's copy of the weights is in a cycle of modules, and the plan has no room for two.


def draws_agree(model: Model, fast: Callable[..., Drawn]) -> bool:
    """Whether a fast sampler matches the eager one, on random logits over the model's vocabulary."""
    backbone = model.backbone
    params = [SamplingParams(seed, max_tokens=1, temperature=0.5 + seed / 16) for seed in range(16)]
    shape = (len(params), backbone.lm.get_output_embeddings().out_features)
    logits = 3 * torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    logits = logits.to(backbone.device, backbone.placement.dtype)
    positions = torch.arange(len(params), device=backbone.device)
    arguments = (logits, model.softmax, RowParams.of(params, backbone.device), positions, SamplerFeatures.of(params))
    got = fast(*arguments)
    expected = sample(*arguments)
    is_close = (got.logprobs - expected.logprobs).abs() <= 1e-4
    return bool((is_close & (got.tokens == expected.tokens)).all())


@torch.no_grad()
def kernels_agree(model: Model, precision: str | None = None) -> bool:
    """Whether the paged attention kernels match the plain form in each layer of an unsharded model, on a small tree."""
    backbone = model.backbone
    runner = ModelRunner(model)
    runner.cache.dtype = CACHE_DTYPES[precision]
    tolerance = 0.3 if precision else 0.02
    plain_cache = KVCache(len(runner.cache.addresses), backbone.device)
    for cache in (runner.cache, plain_cache):
        cache.grow(64)
    trunk = np.arange(1, 42)
    branch = np.array([*trunk[:36], 50, 51, 52])
    prefill = [Span(range(40), trunk[:-1]), Span(range(40, 42), branch[:-1])]
    decode = [Span(range(1), trunk), Span(range(1, 2), branch)]
    agreements = []

    def compare(spans: list[Span]) -> None:
        plain = PlainPagedAttention(plain_cache, spans)
        positions = torch.as_tensor(plain.positions, device=backbone.device)
        kernels = runner.kernel_attention(spans, positions, plain.new_slots, is_prefill=spans is prefill)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
            # The plain form in fp32, since in bf16 it rounds large logits more than the kernels do.
            expected = plain(layer, query.float(), key.float(), value.float(), params)
            got = kernels(layer, query, key, value, params)
            agreements.append(bool((got - expected).norm() <= tolerance * expected.norm()))
            return got

        tokens = plain.new_slots % backbone.text_config.vocab_size
        model.run(lambda: backbone.forward_packed(DecoderInput(tokens, positions), attend))

    compare(prefill)
    compare(decode)
    return all(agreements)


def _graphs_are_usable(model: Model) -> bool:
    """Whether decoding from a CUDA graph gives what it gives without one, also after the cache has moved."""
    limits = Limits(cache_slots=128, rows=4, prefill_tokens=8, decode_steps=3)
    engine = NativeEngine(StopRules(frozenset(), str), limits)
    engine.update_weights(replace(model, sampled_in=None))

    async def sampled_logprobs() -> np.ndarray:
        requests = [engine.generate(np.arange(1, 6), SamplingParams(seed, max_tokens=6)) for seed in range(4)]
        return np.concatenate([generation.logprobs for generation in await asyncio.gather(*requests)])

    def agrees() -> bool:
        expected = run_to_completion(sampled_logprobs())
        engine.runner.use_graphs(limits.rows, limits.cache_slots, may_fall_back=False)
        for _ in range(2):
            engine.restart(limits)
            if not np.allclose(run_to_completion(sampled_logprobs()), expected, atol=1e-3):
                return False
        return True

    try:
        return is_usable("Decoding from a CUDA graph", agrees)
    finally:
        engine.sleep()
