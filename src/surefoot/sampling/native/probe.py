"""Checks the engine's GPU kernels and CUDA graphs against their reference versions, on the run's own model."""

import asyncio
import gc
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from surefoot.models.model import Model
from surefoot.models.patches.vision import DecoderInput
from surefoot.models.probing.probe import is_usable
from surefoot.ops.paged.cache import KVCache
from surefoot.ops.paged.plain import PlainPagedAttention
from surefoot.ops.paged.segments import Span
from surefoot.ops.paged.tables import TritonPagedAttention, segment_tables
from surefoot.ops.tiles import AttentionParams
from surefoot.sampling.base import SamplingParams, run_to_completion
from surefoot.sampling.completion import StopRules
from surefoot.sampling.native.engine import NativeEngine
from surefoot.sampling.native.model_runner import ModelRunner
from surefoot.sampling.native.scheduler import Limits
from surefoot.sampling.sampler import RowParams, SamplerFeatures, compiled_sample, sample


def probe_engine(model: Model) -> None:
    """Records which sampling kernels work in the backbone's capabilities. All workers call this together."""
    backbone = model.backbone
    has_draw = is_usable("The compiled draw", lambda: draws_agree(model))
    with model.unsharded() as unsharded:
        has_kernels = is_usable("Triton's paged attention", lambda: kernels_agree(unsharded))
    backbone.capabilities = replace(backbone.capabilities, compiled_draw=has_draw, paged_kernels=has_kernels)
    # Each worker must gather weights as often as the others, whatever it has found.
    if all(backbone.placement.world.all_gather_object(has_kernels)) and not backbone.state_bytes:
        has_graphs = _graphs_are_usable(model)
        backbone.capabilities = replace(backbone.capabilities, cuda_graphs=has_graphs)
        gc.collect()  # The trial's copy of the weights is in a cycle of modules, and the plan has no room for two.


def draws_agree(model: Model) -> bool:
    """Whether the compiled sampler matches the eager one, on random logits over the model's vocabulary."""
    backbone = model.backbone
    params = [SamplingParams(seed, max_tokens=1, temperature=0.5 + seed / 16) for seed in range(16)]
    shape = (len(params), backbone.lm.get_output_embeddings().out_features)
    logits = 3 * torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    logits = logits.to(backbone.device, backbone.placement.dtype)
    positions = torch.arange(len(params), device=backbone.device)
    arguments = (logits, model.softmax, RowParams.of(params, backbone.device), positions, SamplerFeatures.of(params))
    got = compiled_sample(*arguments)
    expected = sample(*arguments)
    is_close = (got.logprobs - expected.logprobs).abs() <= 1e-4
    return bool((is_close & (got.tokens == expected.tokens)).all())


@torch.no_grad()
def kernels_agree(model: Model) -> bool:
    """Whether Triton's paged attention matches the plain one in each layer of an unsharded model, on a small tree."""
    backbone = model.backbone
    runner = ModelRunner(model)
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
        max_queries = runner.max_queries(is_prefill=spans is prefill)
        arrays = segment_tables(spans, len(positions), max_queries)
        tables = [torch.as_tensor(array, device=backbone.device) for array in arrays]
        kernels = TritonPagedAttention(runner.cache, positions, plain.new_slots, tables, max_queries)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
            # The plain form in fp32, since in bf16 it rounds large logits more than the kernels do.
            expected = plain(layer, query.float(), key.float(), value.float(), params)
            got = kernels(layer, query, key, value, params)
            agreements.append(bool((got - expected).norm() <= 0.02 * expected.norm()))
            return got

        model.run(lambda: backbone.forward_packed(DecoderInput(plain.new_slots, positions), attend))

    compare(prefill)
    compare(decode)
    return all(agreements)


def _graphs_are_usable(model: Model) -> bool:
    """Whether decoding from a CUDA graph gives what it gives without one, also after the cache has moved."""
    limits = Limits(cache_slots=128, rows=4, prefill_tokens=8, decode_steps=3)
    engine = NativeEngine(StopRules(frozenset(), str), limits)
    engine.update_weights(model)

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
