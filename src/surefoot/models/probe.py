"""Decides whether a network takes the fast path, by comparing that path with transformers' own forward pass."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from surefoot.batch import Batch, Span
from surefoot.errors import first_line, log
from surefoot.groups import Completion, Example, Group
from surefoot.models import attention
from surefoot.models.network import Network
from surefoot.models.precision import in_float32
from surefoot.models.vision import Row, decoder_of
from surefoot.ops.attention import PackedAttention, flash_agrees
from surefoot.ops.cache import SharedCache
from surefoot.parallel.pack import pack, shape_of
from surefoot.parallel.plan import plan

PROMPT, TAIL = 5, 4
TOLERANCE = 2e-4
"""Of a relative difference in fp32. In bf16, rounding alone can exceed what a wrong window changes."""


@torch.no_grad()
def probe(network: Network, vocabulary: int, longest: int) -> str | None:
    """Sets `network.packed` and `network.plain_head`. Returns why the general path is needed, if it is."""
    blocks = network.blocks

    def run(work: Callable[[], Tensor]) -> Tensor:
        def widened() -> Tensor:
            with in_float32(network.lm, blocks):
                return work()

        return network(widened, autocast=False).float()

    world = network.placement.world
    # Sharded workers must stay in step, so the first one's verdict holds for all.
    network.plain_head = world.gather(_has_plain_head(network, run, probe_batch(network, vocabulary)))[0]
    reason = attention.obstacle(network.text_config, longest)
    if not network.plain_head:
        reason = reason or "its logits are not a plain function of its last hidden state"
    try:
        reason = reason or _compare(network, run, vocabulary)
    except Exception as error:
        reason = f"it does not run on transformers' attention interface as expected ({first_line(error)})"
    reason = world.gather(reason)[0]
    network.packed, network.obstacle = reason is None, reason
    network.release()
    if network.packed and network.device.type == "cuda" and network.placement.dtype == torch.bfloat16:
        network.use_flash = passes("Flash attention", lambda: flash_agrees(network.device))
    return reason


def passes(form: str, equals_plain_form: Callable[[], bool]) -> bool:
    """Whether a CUDA form may be used. If not, the run goes on with the plain one and says so."""
    try:
        if equals_plain_form():
            return True
        fault = "it differs from the plain form"
    except Exception as error:
        fault = first_line(error)
    log.warning(f"{form} is not used, so steps are slower: {fault}")
    return False


def probe_batch(network: Network, vocabulary: int, first_sibling: int = 1) -> Batch:
    """A prompt with two siblings. `first_sibling` changes that one alone."""

    def tokens(seed: int, count: int) -> np.ndarray:
        return np.random.default_rng(seed).integers(vocabulary // 8, vocabulary, count)

    siblings = [Completion(tokens(seed, TAIL + 1), np.ones(TAIL + 1, bool)) for seed in (first_sibling, 2)]
    group = Group(Example(""), tokens(0, PROMPT), tuple(siblings))
    return pack([group], plan([shape_of(group)], 1, 100)[0][0], network.device)


def _differs(got: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> bool:
    """NaN is no difference: a model that overflows is diagnosed later, on the user's own rows."""
    return bool(((got - expected).norm(dim=-1) / expected.norm(dim=-1)).mean() > tolerance)


def _has_plain_head(network: Network, run: Callable[..., Tensor], batch: Batch) -> bool:
    layer = network.lm.get_output_embeddings()
    if layer is None:
        return True  # A classifier, which has scalar heads only.
    if not isinstance(layer, torch.nn.Linear) or decoder_of(network.lm) is network.lm:
        return False
    expected = run(lambda: network.run_rows(batch, logits=True).states).log_softmax(1)
    got = network.softmax().logprobs(run(lambda: layer(network.run_rows(batch).states)))
    return not _differs(got - got.mean(1, keepdim=True), expected - expected.mean(1, keepdim=True))


def _compare(network: Network, run: Callable[..., Tensor], vocabulary: int) -> str | None:
    def packed(batch: Batch) -> Tensor:
        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, rule: attention.Rule) -> Tensor:
            calls.append(layer)
            return PackedAttention(batch.spans)(layer, query, key, value, rule)

        return fed(batch, slice(None), attend)

    def fed(batch: Batch, places: slice, attend: attention.Attend) -> Tensor:
        return run(lambda: network.run_packed(Row(batch.tokens[places], batch.positions[places]), attend).states)

    calls: list[int] = []
    batch = probe_batch(network, vocabulary)
    expected, got = run(lambda: network.run_rows(batch).states), packed(batch)
    if not calls:
        return "it does not use transformers' attention interface"
    if _differs(packed(probe_batch(network, vocabulary, first_sibling=3))[-TAIL:], got[-TAIL:], TOLERANCE / 10):
        return "sequences packed into one row affect each other"
    if _differs(got, expected):
        return "a packed pass differs from its plain forward pass"

    cache = SharedCache(1, PROMPT, 1, 2)
    fed(batch, slice(PROMPT), cache.prefill([0], [Span(PROMPT)]))
    for age in range(2):
        place = slice(PROMPT + age, PROMPT + age + 1)
        attend = cache.seat([0], 2).attention(batch.positions[place] - PROMPT)
        if _differs(fed(batch, place, attend), expected[place]):
            return "decoding from a cache differs from a full pass"
    return None
