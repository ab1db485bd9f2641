"""The measurements of `gpu_report.py`, which starts this once for each: python gpu_parts.py PART FIGURES.json"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import fmean
from unittest import mock

import numpy as np
import peft
import shapes
import torch
import transformers
from shapes import DEVICE, PROMPT_TOKENS
from workloads import matmul_rate

from surefoot import device
from surefoot.config import Config
from surefoot.jobs.checks.fit import planned
from surefoot.ops.paged.cache import KVCache
from surefoot.ops.paged.segments import Span
from surefoot.ops.paged.tables import TritonPagedAttention, queries_per_segment, segment_tables
from surefoot.ops.tiles import AttentionParams
from surefoot.rollout.runner import RolloutRequest
from surefoot.simulation.step import Lengths, simulate_step

ON_GPU = device.is_gpu(DEVICE)
DTYPE = torch.bfloat16 if device.has_fast_bf16(DEVICE) else torch.float32
PUBLISHED_PEAKS = {
    "H100 80GB HBM3": (989e12, 3.35e12),
    "H100 PCIe": (756e12, 2.0e12),
    "A100-SXM4-80GB": (312e12, 2.039e12),
    "A100-SXM4-40GB": (312e12, 1.555e12),
    "H200": (989e12, 4.8e12),
}
"""NVIDIA's figures for dense bf16 FLOP/s and for bytes/s, by the end of the device's name."""
SHORT_RUN = 2
"""New tokens of a run whose time is taken off, so that prefill and setting up do not count as decoding."""


@dataclass(frozen=True)
class Workload:
    shape: str
    prompts: int
    samples: int
    new_tokens: int
    lora_rank: int
    plain_rows: int = 0
    """Sequences in one pass of the plain training step."""
    offload: bool = False

    @property
    def rows(self) -> int:
        return self.prompts * self.samples

    def __str__(self) -> str:
        trained = f"LoRA of rank {self.lora_rank}" if self.lora_rank else "all weights trained"
        prompts = f"{self.prompts} prompts of {PROMPT_TOKENS} tokens"
        if self.offload:
            trained += " through FSDP2 with offload"
        return f"`{self.shape}`: {prompts} × {self.samples} samples of {self.new_tokens}, {trained}"

    def update_flop(self) -> float:
        """The least that the update needs: each prompt once, and no gradient for a frozen weight."""
        config = shapes.config_for(self.shape)
        body, head = shapes.matrix_weights(config)
        prompt_tokens = self.prompts * PROMPT_TOKENS
        new_tokens = self.rows * self.new_tokens
        per_weight = 4 if self.lora_rank else 6
        pairs = prompt_tokens * PROMPT_TOKENS / 2 + new_tokens * (PROMPT_TOKENS + self.new_tokens / 2)
        per_pair = 12 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
        return per_weight * (body * prompt_tokens + (body + head) * new_tokens) + per_pair * pairs

    def decode_bytes(self) -> float:
        """The least that a token for every row reads, on average: the weights, and each key and value once."""
        config = shapes.config_for(self.shape)
        cached_tokens = self.prompts * PROMPT_TOKENS + self.rows * (SHORT_RUN + self.new_tokens) / 2
        per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        return DTYPE.itemsize * (sum(shapes.matrix_weights(config)) + cached_tokens * per_token)


WORKLOADS = {
    "tiny": Workload("tiny", prompts=2, samples=4, new_tokens=64, lora_rank=0, plain_rows=4),
    "0.6b": Workload("0.6b", prompts=16, samples=8, new_tokens=512, lora_rank=0, plain_rows=8),
    "8b": Workload("8b", prompts=8, samples=8, new_tokens=512, lora_rank=16, plain_rows=4),
    "long": Workload("0.6b", prompts=2, samples=8, new_tokens=8192, lora_rank=0),
    "experts": Workload("experts", prompts=8, samples=8, new_tokens=256, lora_rank=16),
    "offload": Workload("0.6b", prompts=8, samples=8, new_tokens=256, lora_rank=0, offload=True),
}
if not ON_GPU:
    WORKLOADS["long"] = replace(WORKLOADS["tiny"], prompts=1, new_tokens=256)
    WORKLOADS["experts"] = replace(WORKLOADS["tiny"], shape="tiny-experts")
    WORKLOADS["offload"] = replace(WORKLOADS["tiny"], offload=True)


def seconds_of(work: Callable[[], object]) -> float:
    device.synchronize(DEVICE)
    began = time.perf_counter()
    work()
    device.synchronize(DEVICE)
    return time.perf_counter() - began


def device_name() -> str:
    if ON_GPU:
        return torch.cuda.get_device_name(DEVICE)
    return f"A CPU, with {torch.get_num_threads()} of its threads"


@cache
def peaks() -> tuple[float, float, str]:
    """FLOP/s, bytes/s, and where they are from."""
    for ending, (flop_rate, bandwidth) in PUBLISHED_PEAKS.items():
        if device_name().endswith(ending):
            return flop_rate, bandwidth, "as published"
    flop_rate = matmul_rate("bf16", DEVICE)
    source, target = torch.ones(2, 2**27, dtype=torch.uint8, device=DEVICE)
    bandwidth = 2 * len(source) / min(seconds_of(lambda: target.copy_(source)) for _ in range(10))
    return flop_rate, bandwidth, "as measured on a product and a copy"


def decoding_figures(workload: Workload, generate: Callable[[int], object]) -> dict:
    generate(SHORT_RUN)  # Warms up.
    seconds = seconds_of(lambda: generate(workload.new_tokens)) - seconds_of(lambda: generate(SHORT_RUN))
    per_token = seconds / (workload.new_tokens - SHORT_RUN)
    share = workload.decode_bytes() / peaks()[1] / per_token
    return {"decode_rate": workload.rows / per_token, "bandwidth_share": share}


def update_figures(workload: Workload, seconds: float) -> dict:
    return {
        "update_rate": workload.rows * workload.new_tokens / seconds,
        "flop_share": workload.update_flop() / peaks()[0] / seconds,
    }


def forms_in_use(trainer) -> str:
    capabilities = trainer.source.policy.backbone.capabilities
    forms = [f"compiled `{name}`" for name in sorted(capabilities.compiled)]
    others = {
        "FlexAttention": capabilities.flex_attention,
        "paged kernels": capabilities.paged_kernels,
        "CUDA graphs": capabilities.cuda_graphs,
    }
    forms += [form for form, is_used in others.items() if is_used]
    return f"GPU forms in use: {', '.join(forms) or 'none'}."


def machine() -> Iterator[dict]:
    flop_rate, bandwidth, source = peaks()
    versions = f"torch {torch.__version__} and transformers {transformers.__version__}"
    limits = f"Its peaks are {flop_rate / 1e12:.3g} TFLOP/s and {bandwidth / 1e9:,.0f} GB/s, {source}."
    precision = str(DTYPE).removeprefix("torch.")
    yield {"summary": f"{device_name()}, in {precision}, with {versions}. {limits}"}


def learn() -> Iterator[dict]:
    settings = {"rewards": "workloads:share_of_low_words", "steps": 24, "optim.lr": 3e-3, "batch.prompts": 4}
    with shapes.trainer_for("tiny", settings | {"rollout": {"samples": 8, "max_tokens": 8}}) as trainer:
        rewards = [trainer.step(step + 1)[0]["reward"] for step in range(settings["steps"])]
    change = f"The reward went from {rewards[0]:.2f} to {fmean(rewards[-3:]):.2f} in {len(rewards)} steps."
    if not rewards[0] < 0.25 or not fmean(rewards[-3:]) > 0.5:
        raise SystemExit(f"{change} It must go from under 0.25 to over 0.5.")
    yield {"summary": f"{change} {forms_in_use(trainer)}"}


def simulated_figures(workload: Workload, config: Config) -> dict:
    """What the simulator says of the same step on an H100."""
    config = config.updated({"device": "cuda", "precision": "bf16", "limits.prompt_tokens": PROMPT_TOKENS})
    step = simulate_step(*planned(config, 1, 80), Lengths(PROMPT_TOKENS, workload.new_tokens))
    return {
        "decode_rate": step.reply_tokens / step.sampling.seconds,
        "update_rate": step.reply_tokens / step.update_seconds,
        "peak_gb": step.peak_bytes / 1e9,
    }


def attention() -> Iterator[dict]:
    """Times a layer's paged attention for 8B's heads, in groups of 8 replies, at each size of `segment_kernel`."""
    from triton.runtime.errors import OutOfResources

    from surefoot.ops.paged import kernels

    rows, keys, repeats = (128, 2048, 50) if ON_GPU else (2, 8, 1)
    heads, kv_heads, size = (32, 8, 128) if ON_GPU else (4, 1, 16)
    spans = []
    for row in range(rows):
        prompt = 1 + row // 8 * PROMPT_TOKENS + np.arange(PROMPT_TOKENS)
        own = 1 + rows * PROMPT_TOKENS + row * keys + np.arange(keys)
        spans.append(Span(range(row, row + 1), np.concatenate([prompt, own])))
    query, key = (torch.randn(1, count, rows, size, dtype=DTYPE, device=DEVICE) for count in (heads, kv_heads))
    cache = KVCache(1, DEVICE)
    cache.grow(rows * (PROMPT_TOKENS + keys))
    for stored in cache.layer(0, key):
        stored.normal_()
    positions = torch.full((rows,), PROMPT_TOKENS + keys - 1, device=DEVICE)
    new_slots = torch.tensor([span.slots[-1] for span in spans], device=DEVICE)
    read = (rows * keys + rows / 8 * PROMPT_TOKENS) * 2 * kv_heads * size * DTYPE.itemsize
    options_for = kernels.segment_options

    def share_of_bandwidth(queries: int, changes: dict) -> float:
        tables = [torch.as_tensor(table, device=DEVICE) for table in segment_tables(spans, rows, queries)]
        attend = TritonPagedAttention(cache, positions, new_slots, tables, queries)
        once = partial(attend, 0, query, key, key, AttentionParams(size**-0.5, None, None, None))
        with mock.patch.object(
            kernels, "segment_options", lambda *given, **named: options_for(*given, **named) | changes
        ):
            once()  # Compiles.
            return read * repeats / seconds_of(lambda: [once() for _ in range(repeats)]) / peaks()[1]

    today = share_of_bandwidth(queries_per_segment(heads // kv_heads, size * DTYPE.itemsize, is_prefill=False), {})
    shares = {}
    grid = product((4, 8), (32, 64, 128), (2, 4), (3, 5)) if ON_GPU else [(4, 64, 4, 3)]
    for queries, block_keys, warps, stages in grid:
        sizes = f"{queries} queries, {block_keys} keys, {warps} warps, {stages} stages"
        with suppress(OutOfResources):
            changes = {"BLOCK_KEYS": block_keys, "num_warps": warps, "num_stages": stages}
            shares[sizes] = share_of_bandwidth(queries, changes)
            print(f"{sizes}: {shares[sizes]:.0%}")
        best = "; ".join(f"{shares[name]:.0%} with {name}" for name in sorted(shares, key=shares.get)[:-4:-1])
        yield {"summary": f"Today's sizes reach {today:.0%} of the bandwidth. The best reach {best}."}


def surefoot(workload: Workload) -> Iterator[dict]:
    settings = {"steps": 2, "batch.prompts": workload.prompts, "lora.rank": workload.lora_rank}
    settings["rollout"] = {"samples": workload.samples, "max_tokens": workload.new_tokens}
    if workload.offload:
        settings["parallel"] = {"offload": True, "shard": "full"}
    with shapes.trainer_for(workload.shape, settings) as trainer:
        if not workload.offload:  # The formula knows nothing of it.
            yield {"simulated": simulated_figures(workload, trainer.config)}
        source = trainer.source
        steps = [trainer.step(step + 1)[0] for step in range(settings["steps"])]
        for metrics in steps:
            if metrics["updates"] != 1 or metrics["completion_tokens"] != workload.rows * workload.new_tokens:
                raise SystemExit(f"A step did not sample and train in full: {metrics}")
        # A step ends before its last kernels do, so its own `seconds_update` would be too short.
        groups = source.next_step(len(steps)).groups
        seconds = seconds_of(lambda: trainer.train_on(groups, len(steps)))
        yield update_figures(workload, seconds)

        def generate(max_tokens: int) -> None:
            # New prompts each time, so that no run finds another's in the cache.
            source.rollouts.run(source.policy, RolloutRequest(source.stream.next_batch(), workload.samples, max_tokens))

        yield decoding_figures(workload, generate)
        gap = max(metrics["logprob_gap"] for metrics in steps)
        whole = f"A whole step takes {steps[-1]['seconds']:.1f} s, and the log-prob gap is {gap:.2g}."
        yield {"summary": f"{workload}. {whole} {forms_in_use(trainer)}"}


def random_tokens(rows: int, tokens: int) -> torch.Tensor:
    return torch.randint(1000, (rows, tokens), device=DEVICE)


def generate(workload: Workload) -> Iterator[dict]:
    model = shapes.random_model(workload.shape, DTYPE).eval()
    prompts = random_tokens(workload.prompts, PROMPT_TOKENS).repeat_interleave(workload.samples, 0)
    options = {"attention_mask": torch.ones_like(prompts), "do_sample": True, "top_k": 0, "pad_token_id": 0}
    yield decoding_figures(workload, lambda max_tokens: model.generate(prompts, max_new_tokens=max_tokens, **options))
    yield {"summary": f"All {workload.rows} sequences in one call, with default settings and no adapter."}


def plain(workload: Workload) -> Iterator[dict]:
    if workload.lora_rank:
        lora = peft.LoraConfig(r=workload.lora_rank, target_modules="all-linear")
        model = peft.get_peft_model(shapes.random_model(workload.shape, DTYPE), lora)
    else:
        model = shapes.random_model(workload.shape, torch.float32)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-6, fused=True)
    sequences = random_tokens(workload.rows, PROMPT_TOKENS + workload.new_tokens)

    def step() -> None:
        for tokens in sequences.split(workload.plain_rows):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DTYPE.itemsize == 2):
                logits = model(tokens[:, :-1], use_cache=False, logits_to_keep=workload.new_tokens).logits
            targets = tokens[:, PROMPT_TOKENS:]
            torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step()  # Warms up.
    yield update_figures(workload, seconds_of(step))
    yield {"summary": f"transformers and fused AdamW, with {workload.plain_rows} sequences in a pass."}


def main(part: str, saved: Path) -> None:
    """Each figure is saved as soon as it is there, since the next may fail."""
    shape, _, name = part.rpartition("-")
    measure = {function.__name__: function for function in (machine, learn, attention, surefoot, generate, plain)}[name]
    arguments = [WORKLOADS[shape]] if shape else []
    peaks()  # While the device is empty.
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    figures = {}
    for found in measure(*arguments):
        figures |= found
        if shape:
            figures["peak_gb"] = shapes.peak_memory_gb()
        saved.write_text(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
