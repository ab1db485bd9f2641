"""Finds out what a backbone can do, by comparing each fast form with transformers' own forward pass."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from surefoot.batch import ModelInput
from surefoot.device import is_gpu
from surefoot.errors import first_line, log
from surefoot.models.backbone import Backbone, Capabilities
from surefoot.models.lora.own_weights import unwrapped
from surefoot.models.moe.routing import Routing, using_routing
from surefoot.models.padded import forward_rows
from surefoot.models.patches import attention
from surefoot.models.patches.vision import DecoderInput, decoder_of
from surefoot.models.precision import in_float32
from surefoot.models.probing import kernels
from surefoot.ops.attention import AttentionFunction, TreeAttention
from surefoot.ops.compiled_head import compiled_score_in_chunks
from surefoot.ops.paged.cache import KVCache
from surefoot.ops.paged.plain import PlainPagedAttention
from surefoot.ops.paged.segments import Span
from surefoot.ops.recurrence import Recurrence, StateCache
from surefoot.ops.tiles import AttentionParams
from surefoot.packing.pack import pack_sequences
from surefoot.packing.tree import TokenSequence

PROMPT_LEN = 5
REPLY_LEN = 4
TOLERANCE = 2e-4
"""The largest relative difference allowed, in fp32. In bf16, rounding can exceed what a wrong window changes."""


@torch.no_grad()
def probe(backbone: Backbone, longest: int) -> Capabilities:
    """Tests which fast paths, such as packing, a model supports up to `longest` tokens. All workers call this."""
    world = backbone.placement.world
    # Sharded workers must stay in step, so the first one's verdict holds for all.
    plain_head = world.all_gather_object(_has_plain_head(backbone))[0]
    obstacle = attention.obstacle(backbone.text_config, longest)
    if obstacle is None and not plain_head:
        obstacle = "its logits are not a plain function of its last hidden state"
    obstacle = world.all_gather_object(obstacle or _obstacle_or_error(backbone))[0]
    capabilities = Capabilities(obstacle, plain_head, routing=obstacle is None and _routers_are_seen(backbone))
    backbone.drop_gathered()
    if is_gpu(backbone.device):
        return choose_kernels(backbone, capabilities)
    return _choose_cpu_kernels(backbone, capabilities)


def _choose_cpu_kernels(backbone: Backbone, capabilities: Capabilities) -> Capabilities:
    """Turns on the CPU's kernels if all of them equal their plain forms on every worker."""
    calls = kernels.record_calls(backbone, probe_input(backbone), capabilities.packing, capabilities.plain_head)
    with_kernels = replace(capabilities, cpu_kernels=True)
    obstacle = None
    if backbone.state_bytes and capabilities.packing:  # Scans have no plain twin but the family's own code.
        backbone.capabilities = with_kernels
        obstacle = _obstacle_or_error(backbone)
        backbone.drop_gathered()

    def agree() -> bool:
        return obstacle is None and kernels.cpu_kernels_agree(backbone, calls)

    if not all(backbone.placement.world.all_gather_object(is_usable("The set of CPU kernels", agree))):
        return capabilities
    for name, twins in kernels.cpu_ops().items():
        setattr(backbone.fused_ops, name, twins.compiled)
    return with_kernels


@torch.no_grad()
def choose_kernels(backbone: Backbone, capabilities: Capabilities) -> Capabilities:
    """Enables each compiled GPU kernel that matches its plain PyTorch version on every worker."""
    world = backbone.placement.world
    precision = backbone.placement.dtype
    calls = kernels.record_calls(backbone, probe_input(backbone), capabilities.packing, capabilities.plain_head)

    def works(form: str, agrees: Callable[[], bool]) -> bool:
        return all(world.all_gather_object(is_usable(form, agrees)))

    compiled = set()
    for name, twins in kernels.FUSED_OPS.items():
        agrees = partial(kernels.fused_op_agrees, twins, calls[name], precision)
        if any(calls[name]) and works(twins.label, agrees):
            setattr(backbone.fused_ops, name, twins.compiled)
            compiled.add(name)
    has_head = capabilities.plain_head and backbone.lm.get_output_embeddings() is not None
    if has_head and works("The compiled head", partial(kernels.head_agrees, backbone, compiled_score_in_chunks)):
        compiled.add("head")
    flex_attention = False
    if capabilities.packing and precision == torch.bfloat16:
        flex_attention = works("FlexAttention", partial(kernels.flex_agrees, calls["attention"]))
    return replace(capabilities, flex_attention=flex_attention, compiled=frozenset(compiled))


def is_usable(form: str, equals_plain_form: Callable[[], bool]) -> bool:
    """Returns whether a kernel matches its plain PyTorch version, and warns that the slower one is used if not."""
    try:
        if equals_plain_form():
            return True
        fault = "it differs from the plain form"
    except Exception as error:
        fault = first_line(error)
    log.warning(f"{form} is not used, so steps are slower: {fault}")
    return False


def probe_input(backbone: Backbone, first_reply: int = 0) -> ModelInput:
    """Returns a packed test input of a random prompt with two replies. `first_reply` varies only the first reply."""
    vocabulary = backbone.lm.get_input_embeddings().weight.shape[0] * 7 // 8

    def tokens(seed: int, count: int) -> np.ndarray:
        return np.random.default_rng(seed).integers(vocabulary // 8, vocabulary, count)

    prompt = tokens(0, PROMPT_LEN)
    # These first tokens differ, so the replies branch at once, and always in the same order.
    first, second = sorted([vocabulary // 8, vocabulary // 8 + 1], key=lambda token: np.int64(token).tobytes())
    replies = [[first, *tokens(2 + first_reply, REPLY_LEN - 1)], [second, *tokens(1, REPLY_LEN - 1)]]
    return pack_sequences([TokenSequence(np.concatenate([prompt, reply])) for reply in replies], backbone.device)


def _in_float32(backbone: Backbone, work: Callable[[], Tensor]) -> Tensor:
    blocks = backbone.blocks

    def widened() -> Tensor:
        with in_float32(backbone.lm, blocks):
            return work()

    return backbone(widened, autocast=False).float()


def _differs(got: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> bool:
    """Returns whether the mean relative error is too large. NaN is not: overflow is diagnosed later, on real rows."""
    return bool(((got - expected).norm(dim=-1) / expected.norm(dim=-1)).mean() > tolerance)


def _has_plain_head(backbone: Backbone) -> bool:
    lm_head = backbone.lm.get_output_embeddings()
    if lm_head is None:
        return True  # A classifier, which has scalar heads only.
    if not isinstance(unwrapped(lm_head), torch.nn.Linear) or decoder_of(backbone.lm) is backbone.lm:
        return False
    given = probe_input(backbone)
    own_logits = _in_float32(backbone, lambda: forward_rows(backbone, given, given.sequences, logits=True).states)
    our_logits = _in_float32(backbone, lambda: lm_head(forward_rows(backbone, given, given.sequences).states))
    expected = own_logits.log_softmax(1)
    got = backbone.softmax().logprobs(our_logits)
    return not _differs(got - got.mean(1, keepdim=True), expected - expected.mean(1, keepdim=True))


def _routers_are_seen(backbone: Backbone) -> bool:
    if not backbone.num_routers:
        return False
    given = probe_input(backbone)
    routing = Routing()
    with using_routing(routing):
        backbone(lambda: forward_rows(backbone, given, given.sequences).states)
    return len(routing.own_choices) == backbone.num_routers


def _obstacle_or_error(backbone: Backbone) -> str | None:
    try:
        return _packing_obstacle(backbone)
    except Exception as error:
        return f"it does not run on transformers' attention interface as expected ({first_line(error)})"


def _packing_obstacle(backbone: Backbone) -> str | None:
    layers_seen: list[int] = []

    def forward(given: ModelInput, tokens: slice, attend: AttentionFunction, recurrence: Recurrence | None) -> Tensor:
        embedded = DecoderInput(given.tokens[tokens], given.positions[tokens])
        return _in_float32(backbone, lambda: backbone.forward_packed(embedded, attend, recurrence).states)

    def forward_tree(given: ModelInput) -> Tensor:
        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
            layers_seen.append(layer)
            return TreeAttention(given.layout)(layer, query, key, value, params)

        return forward(given, slice(None), attend, backbone.recurrence_of(given.layout))

    given = probe_input(backbone)
    expected = _in_float32(backbone, lambda: forward_rows(backbone, given, given.sequences).states)
    got = forward_tree(given)  # [tokens, hidden size]
    if not layers_seen:
        return "it does not use transformers' attention interface"
    beside_another = forward_tree(probe_input(backbone, first_reply=1))
    if _differs(beside_another[-REPLY_LEN:], got[-REPLY_LEN:], TOLERANCE / 10):
        return "sequences packed into one row affect each other"
    if _differs(got[np.concatenate(given.sequences).tolist()], expected):
        return "a packed pass differs from its plain forward pass"

    cache = KVCache(max(layers_seen) + 1, backbone.device)
    cache.grow(PROMPT_LEN + 2)
    states = StateCache()
    states.grow(1)
    for start, stop in pairwise([0, PROMPT_LEN, PROMPT_LEN + 1, PROMPT_LEN + 2]):
        attend = PlainPagedAttention(cache, [Span(range(stop - start), np.arange(1, stop + 1))])
        recurrence = None
        if backbone.state_bytes:
            parents = np.array([~1, *range(stop - start - 1)])  # Slot 1 starts empty.
            recurrence = Recurrence(parents, backbone.device, states, {1: stop - start - 1})
        if _differs(forward(given, slice(start, stop), attend, recurrence), expected[start:stop]):
            return "decoding from a cache differs from a full pass"
    return None
