"""Attention over a packed row in which siblings share their prompt. Memory is linear in the row's length.

Tensors are [1, heads, tokens, head size]; keys and values may have fewer heads than queries.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from surefoot.batch import Span

QUERY_BLOCK = 256


class Rule(NamedTuple):
    """How one layer turns queries and keys into weights."""

    scale: float
    window: int | None = None
    softcap: float | None = None

    def logits(self, query: Tensor, key: Tensor) -> Tensor:
        logits = (query @ key.mT).float() * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


def packed_attention(query: Tensor, key: Tensor, value: Tensor, spans: Sequence[Span], rule: Rule) -> Tensor:
    if rule.window and rule.window >= max(span.prompt + max(span.tails, default=0) for span in spans):
        rule = rule._replace(window=None)
    if query.device.type == "cpu" and not rule.window and not rule.softcap:
        return _MergedAttention.apply(query, key, value, spans, rule.scale)
    return attention_by_sequence(query, key, value, spans, rule)


def attention_by_sequence(query: Tensor, key: Tensor, value: Tensor, spans: Sequence[Span], rule: Rule) -> Tensor:
    """The form for any device: each tail gets its own copy of the prompt's keys and values."""
    sizes = [size for span in spans for size in (span.prompt, *span.tails)]
    parts = zip(query.split(sizes, 2), key.split(sizes, 2), value.split(sizes, 2), strict=True)
    outputs = []
    for span in spans:
        queries, prompt_keys, prompt_values = next(parts)
        outputs.append(_attend_as_suffix(queries, prompt_keys, prompt_values, rule))
        for _ in span.tails:
            queries, keys, values = next(parts)
            keys, values = torch.cat([prompt_keys, keys], 2), torch.cat([prompt_values, values], 2)
            outputs.append(_attend_as_suffix(queries, keys, values, rule))
    return torch.cat(outputs, 2)


def _attend_as_suffix(query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
    """Causal attention in which the queries are the last positions of the keys."""
    from torch.nn.attention.bias import causal_lower_right

    # CUDA's fp32 kernel takes no grouped heads, and its fall-back holds the whole square of weights.
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    queries, keys = query.shape[2], key.shape[2]
    if not rule.window and not rule.softcap:
        return scaled_dot_product_attention(query, key, value, causal_lower_right(queries, keys), scale=rule.scale)
    blocks, end = [], keys - queries
    for block in query.split(QUERY_BLOCK, 2):
        seen = slice(max(0, end - rule.window + 1) if rule.window else 0, end + block.shape[2])
        blocks.append(checkpoint(_attend_block, block, key[:, :, seen], value[:, :, seen], rule, use_reentrant=False))
        end = seen.stop
    return torch.cat(blocks, 2)


def _attend_block(query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
    places = torch.arange(key.shape[2], device=key.device)
    distance = places[-query.shape[2] :, None] - places
    unseen = (distance < 0) | (distance >= (rule.window or key.shape[2]))
    return rule.logits(query, key).masked_fill(unseen, -torch.inf).softmax(-1).to(value.dtype) @ value


def _tiles(spans: Sequence[Span]) -> Iterator[tuple[slice, slice, bool]]:
    """(queries, keys, causal) for each kernel call: every part on itself, then all tails on their prompt."""
    start = 0
    for span in spans:
        prompt = slice(start, start + span.prompt)
        for size in (span.prompt, *span.tails):
            yield slice(start, start + size), slice(start, start + size), True
            start += size
        if span.tails:
            yield slice(prompt.stop, start), prompt, False


class _MergedAttention(torch.autograd.Function):
    """Needs no mask and copies no keys. The CPU flash kernel returns log-sum-exps, by which the tiles are merged."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: Sequence[Span], scale: float) -> Tensor:
        _, heads, tokens, size = query.shape
        output = query.new_empty(1, tokens, heads, size).transpose(1, 2)
        logsum = query.new_empty(1, tokens, heads, dtype=torch.float32).transpose(1, 2)
        for rows, seen, causal in _tiles(spans):
            part, part_logsum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                query[:, :, rows], key[:, :, seen], value[:, :, seen], is_causal=causal, scale=scale
            )
            if not causal:
                share = torch.sigmoid(part_logsum - logsum[:, :, rows])[..., None]
                part = torch.lerp(output[:, :, rows].float(), part.float(), share)
                part_logsum = torch.logaddexp(part_logsum, logsum[:, :, rows])
            output[:, :, rows], logsum[:, :, rows] = part, part_logsum
        ctx.save_for_backward(query, key, value, output, logsum)
        ctx.spans, ctx.scale = spans, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, logsum = ctx.saved_tensors
        totals = [torch.zeros_like(part) for part in (query, key, value)]
        for rows, seen, causal in _tiles(ctx.spans):
            # Given the merged output and log-sum-exp, the kernel returns this tile's share of the gradient.
            inputs = grad[:, :, rows], query[:, :, rows], key[:, :, seen], value[:, :, seen]
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *inputs, output[:, :, rows], logsum[:, :, rows], 0.0, causal, scale=ctx.scale
            )
            for total, places, part in zip(totals, (rows, seen, seen), parts, strict=True):
                total[:, :, places] += part
        return *totals, None, None
