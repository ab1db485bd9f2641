"""Paged attention, plain and in Triton, against attention over each sequence alone."""

import json
import os
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch

from surefoot.device import has_fp8
from surefoot.ops.paged import segments, tables
from surefoot.ops.paged.cache import KVCache
from surefoot.ops.paged.plain import PlainPagedAttention
from surefoot.ops.paged.segments import Span, plan_segments
from surefoot.ops.tiles import AttentionParams

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SLOTS = 600


def random_spans(rng, count, longest_chunk):
    """Each leaves an earlier one somewhere, also among the tokens that are new in this pass."""
    free = rng.sample(range(1, SLOTS), SLOTS - 1)
    spans, tokens = [], 0
    for _ in range(count):
        slots = list(rng.choice(spans).slots) if spans else []
        slots = slots[: rng.choice([len(slots), rng.randint(0, len(slots))])]
        new = rng.choice([1, 1, 3, longest_chunk])
        slots += [free.pop() for _ in range(rng.randint(0, 25) + new)]
        spans.append(Span(range(tokens, tokens + new), np.array(slots)))
        tokens += new
    return spans


def triton_form(cache, spans):
    pytest.importorskip("triton")
    positions = np.concatenate([np.arange(len(span.slots))[-len(span.queries) :] for span in spans])
    new_slots = np.concatenate([span.slots[-len(span.queries) :] for span in spans])
    arrays = (positions, new_slots, *tables.segment_tables(spans, len(positions), 8))
    positions, new_slots, *rest = (torch.as_tensor(array, device=DEVICE) for array in arrays)
    return tables.TritonPagedAttention(cache, positions, new_slots, rest, 8)


def cpu_form(cache, spans):
    if DEVICE.type != "cpu":
        pytest.skip("the tensors are on a GPU")
    from surefoot.ops.cpu.paged import MAX_QUERIES, CpuPagedAttention

    plain = PlainPagedAttention(cache, spans)
    arrays = tables.segment_tables(spans, len(plain.positions), MAX_QUERIES)
    return CpuPagedAttention(cache, torch.tensor(plain.positions), plain.new_slots, list(map(torch.tensor, arrays)))


def attend(form, spans, query, keys, values, params):
    """`keys` and `values` are [slots, kv heads, size]. Those of the new tokens come only through the call."""
    new_slots = np.concatenate([span.slots[-len(span.queries) :] for span in spans])
    key, value = (store[new_slots].transpose(0, 1)[None] for store in (keys, values))
    cache = KVCache(2, DEVICE)
    cache.grow(SLOTS - 1)
    for stored, given in zip(cache.layer(1, key), (keys, values), strict=True):
        stored[1:] = given[1:]
        stored[new_slots] = torch.nan
    return form(cache, spans)(1, query, key, value, params)


def one_by_one(spans, query, keys, values, params):
    group = query.shape[1] // keys.shape[1]
    outputs = []
    for span in spans:
        for end, token in enumerate(span.queries, len(span.slots) - len(span.queries) + 1):
            seen = span.slots[:end][-(params.window or end) :]
            if params.chunked:
                seen = span.slots[(end - 1) // params.window * params.window : end]
            key, value = (store[seen].double().repeat_interleave(group, 1) for store in (keys, values))
            logits = (key * query[0, :, token]).sum(2) * params.scale  # [keys, heads]
            if params.softcap:
                logits = params.softcap * torch.tanh(logits / params.softcap)
            if params.sinks is not None:
                logits = torch.cat([logits, params.sinks[None]])
            outputs.append((logits.softmax(0)[: len(seen), :, None] * value).sum(0))
    return torch.stack(outputs, 1)[None]


def random_inputs(spans, dtype=torch.float32, heads=6, head_size=24):
    query = torch.randn(1, heads, spans[-1].queries.stop, head_size)
    return [each.to(DEVICE, dtype) for each in (query, *torch.randn(2, SLOTS, 2, head_size))]


CASES = [(form, seed) for form in (PlainPagedAttention, cpu_form) for seed in range(32)]
CASES += [(triton_form, seed) for seed in range(8)]


@pytest.mark.parametrize(("form", "seed"), CASES)
def test_random_trees(form, seed, monkeypatch):
    monkeypatch.setattr(segments, "MIN_SHARED_KEYS", 4)
    monkeypatch.setattr(tables, "MIN_SPLIT_KEYS", (16, 256)[seed % 3 == 0])
    rng = random.Random(seed)
    torch.manual_seed(seed)
    spans = random_spans(rng, rng.randint(1, 9), 20)
    if form is not triton_form and seed % 5 == 0:
        spans = random_spans(rng, 3, 150)
    dtype = (torch.float32, torch.bfloat16)[seed % 4 == 3]
    sinks = (None, torch.randn(6, device=DEVICE))[seed // 4 % 2]
    params = AttentionParams(0.3, (None, 7)[seed % 2], (None, 1.5)[seed // 2 % 2], sinks, chunked=seed % 6 == 1)
    inputs = random_inputs(spans, dtype)
    got = attend(form, spans, *inputs, params)
    assert got.dtype == dtype
    tolerance = 1e-5 if dtype == torch.float32 else 0.03
    torch.testing.assert_close(got.double(), one_by_one(spans, *inputs, params), atol=tolerance, rtol=0)


def rounded_to(dtype, heads):
    if dtype == torch.int8:
        scales = heads.abs().amax(-1, keepdim=True) / 127
        return (heads / scales).round() * scales
    return heads.clamp(-448, 448).to(dtype).float()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("form", "dtype"), [(cpu_form, torch.int8), (triton_form, torch.float8_e4m3fn)])
def test_a_cache_in_8_bits_attends_to_the_rounded_keys_and_values(form, dtype):
    if DEVICE.type == "cuda" and not has_fp8(DEVICE):
        pytest.skip("this GPU has no FP8")
    torch.manual_seed(0)
    cache = KVCache(1, DEVICE)
    cache.dtype = dtype
    cache.grow(40)
    slots = np.arange(1, 40)
    query, keys, values = random_inputs([Span(range(39), slots)])
    # They are exact in 8 bits, as Triton's interpreter rounds in another way than a GPU.
    keys, values = (rounded_to(dtype, store + store.sign() / 8) for store in (keys, values))
    values[3, 0, 0] *= 2**14 if dtype != torch.int8 else 1
    params = AttentionParams(0.3)
    expected = one_by_one([Span(range(39), slots)], query, keys, rounded_to(dtype, values), params)
    for new in (slice(0, 38), slice(38, 39)):
        key, value = (store[slots[new]].transpose(0, 1)[None] for store in (keys, values))
        got = form(cache, [Span(range(len(slots[new])), slots[: new.stop])])(0, query[:, :, new], key, value, params)
        torch.testing.assert_close(got.double(), expected[:, :, new], atol=1e-5, rtol=1e-5)
    assert cache.layers[0][0].dtype == dtype


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter computes with numpy.
@pytest.mark.parametrize("form", [PlainPagedAttention, cpu_form, triton_form])
@pytest.mark.parametrize("spoiled", [1, 2], ids=["key", "value"])
def test_what_is_not_finite_reaches_only_the_queries_that_see_it(form, spoiled):
    spans = [Span(range(6), np.arange(1, 7)), Span(range(6, 8), np.array([1, 2, 3, 7, 8]))]
    inputs = random_inputs(spans)
    clean = attend(form, spans, *inputs, AttentionParams(0.3))
    inputs[spoiled][5] = torch.nan
    got = attend(form, spans, *inputs, AttentionParams(0.3))
    others = [0, 1, 2, 3, 6, 7]
    torch.testing.assert_close(got[:, :, others], clean[:, :, others])
    assert got[:, :, 4:6].isnan().all()


def test_each_shared_key_is_read_once():
    system, prompts = list(range(1, 101)), [list(range(start, start + 40)) for start in (200, 300)]
    spans = []
    for row in range(8):
        spans.append(Span(range(row, row + 1), np.array([*system, *prompts[row % 2], 400 + row, 500 + row])))
    reads = Counter(slot for segment in plan_segments(spans, 8) for slot in segment.slots)
    assert len(reads) == 100 + 2 * 40 + 8 * 2 and set(reads.values()) == {1}


def test_the_kernels_compile_for_gpus_within_their_shared_memory():
    pytest.importorskip("triton")
    script = os.path.join(os.path.dirname(__file__), "compile_kernels.py")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, script], env=environment, stdout=subprocess.PIPE, check=True)
    shared_bytes = json.loads(done.stdout)
    kernels = {name.partition(" ")[0] for name in shared_bytes}
    assert kernels == {"store_kernel", "segment_kernel", "merge_kernel"}
    assert 0 < max(shared_bytes.values()) <= 99 * 1024, shared_bytes
