"""The gated delta rule, token by token, forward and backward. A head's state stays in the cache throughout.

For each token: `S *= exp(g)`, then `S += outer(k, beta * (v - k @ S))`, and the output is `q @ S`.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.ops.cpu.launch import Kernel
from surefoot.ops.cpu.simd import (
    LANES,
    Pointer,
    fill,
    full,
    helper,
    load,
    load_first,
    padded,
    scratch,
    store,
    store_first,
    total,
)

CHUNK = 8
"""The tokens between two states that the backward pass keeps. It recomputes those in between."""


def scan(normalize: bool, state: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the delta rule's outputs and last state. Query, key, value, g and beta are [rows, tokens, heads, ...]."""
    query, key, value, log_decay, beta = _prepared(normalize, *inputs)
    shape = (len(key), *key.shape[2:], value.shape[3])  # [rows, heads, key size, value size]
    if state is None:
        state = key.new_zeros(shape)
    output, state = _Scan.apply(state.float().expand(shape).contiguous(), query, key, value, log_decay, beta)
    return output.to(inputs[2].dtype), state


def step(normalize: bool, states: Tensor, slots: Tensor, *inputs: Tensor) -> Tensor:
    """Decodes one token per row with the delta rule, and updates the fp32 `states` at `slots` in place."""
    return _run(states, slots, *_prepared(normalize, *(tensor[:, None] for tensor in inputs)))[:, 0].to(inputs[2].dtype)


def _prepared(normalize: bool, *inputs: Tensor) -> list[Tensor]:
    query, key, value, log_decay, beta = (tensor.float() for tensor in inputs)
    if normalize:
        query = query * (query.square().sum(3, keepdim=True) + 1e-6).rsqrt()
        key = key * (key.square().sum(3, keepdim=True) + 1e-6).rsqrt()
    if key.shape[2] < value.shape[2]:
        query, key = (tensor.repeat_interleave(value.shape[2] // key.shape[2], 2) for tensor in (query, key))
    return [tensor.contiguous() for tensor in (query * key.shape[3] ** -0.5, key, value, log_decay, beta)]


def _run(states: Tensor, slots: Tensor, *inputs: Tensor) -> Tensor:
    rows, tokens, heads, key_size = inputs[1].shape
    output = torch.empty_like(inputs[2])
    sizes = (tokens, heads, key_size, output.shape[3])
    _forward(rows * heads, output.numel() * key_size, *inputs, states, slots, output, *sizes)
    return output


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first_state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(first_state, *inputs)
        state = first_state.clone()
        return _run(state, torch.arange(len(state), device=state.device), *inputs), state

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, grad_state: Tensor) -> tuple[Tensor, ...]:
        first_state, *inputs = ctx.saved_tensors
        rows, tokens, heads, key_size = inputs[1].shape
        value_size = inputs[2].shape[3]
        grads = [torch.empty_like(tensor) for tensor in inputs]
        grad_state = grad_state.clone(memory_format=torch.contiguous_format)
        threads = min(torch.get_num_threads(), rows * heads)
        history = first_state.new_empty(threads, CHUNK + math.ceil(tokens / CHUNK), key_size, value_size)
        tensors = (*inputs, first_state, grad_output.contiguous(), *grads, grad_state, history)
        _backward(threads, grad_output.numel() * key_size, *tensors, threads, rows, tokens, heads, key_size, value_size)
        return grad_state, *grads


@helper
def _token_at(inputs: Any, place: int, sizes: Any) -> Any:
    """Returns one token's query, key, value, decay and beta for one head of the delta rule."""
    query, key, value, log_decay, beta = inputs
    key_size, value_size = sizes
    return (
        query + place * key_size,
        key + place * key_size,
        value + place * value_size,
        math.exp(log_decay[place]),
        beta[place],
    )


@helper
def _find_error(error: Pointer, state: Pointer, token: Any, sizes: Any) -> None:
    """Writes a token's value less what the delta rule's decayed state holds for its key."""
    _, key, value, decay, _ = token
    key_size, value_size = sizes
    for column in range(0, value_size, LANES):
        store(error + column, load_first(value + column, value_size - column))
    for row in range(key_size):
        for column in range(0, value_size, LANES):
            held = load_first(state + (row * value_size + column), value_size - column)
            store(error + column, load(error + column) - key[row] * decay * held)


@helper
def _advance(target: Pointer, state: Pointer, output: Pointer, error: Pointer, token: Any, sizes: Any) -> None:
    """Writes the delta rule's state after one more token, which may replace `state`, and the token's output."""
    query, key, _, decay, beta = token
    key_size, value_size = sizes
    _find_error(error, state, token, sizes)
    fill(output, value_size, 0)
    for row in range(key_size):
        for column in range(0, value_size, LANES):
            place = row * value_size + column
            new = load_first(state + place, value_size - column) * decay + key[row] * beta * load(error + column)
            store_first(target + place, new, value_size - column)
            store(output + column, load(output + column) + query[row] * new)


@helper
def _copy(target: Pointer, source: Pointer, count: int) -> None:
    for index in range(0, count, LANES):
        store_first(target + index, load_first(source + index, count - index), count - index)


@Kernel
def _forward(
    tasks: range,
    query: Pointer,
    key: Pointer,
    value: Pointer,
    log_decay: Pointer,
    beta: Pointer,
    states: Pointer,  # [slots, heads, key size, value size]
    slots: Pointer,  # [rows]
    outputs: Pointer,
    tokens: int,
    heads: int,
    key_size: int,
    value_size: int,
) -> None:
    inputs = (query, key, value, log_decay, beta)
    sizes = (key_size, value_size)
    error = scratch(2 * padded(value_size), np.float32)
    output = error + padded(value_size)
    for task in tasks:
        row, head = divmod(task, heads)
        state = states + (slots[row] * heads + head) * key_size * value_size
        for place in range(row * tokens * heads + head, (row + 1) * tokens * heads, heads):
            _advance(state, state, output, error, _token_at(inputs, place, sizes), sizes)
            _copy(outputs + place * value_size, output, value_size)


@helper
def _retreat(
    grad_state: Pointer, state: Pointer, grad_output: Pointer, room: Pointer, token: Any, grads: Any, sizes: Any
) -> None:
    """Takes the delta rule's gradient back over one token, given the `state` before it, and writes the token's own."""
    query, key, _, decay, beta = token
    grad_query, grad_key, grad_value, grad_log_decay, grad_beta = grads
    key_size, value_size = sizes
    error = room
    grad_write = room + padded(value_size)  # By `beta * error`, which the token writes under its key.
    _find_error(error, state, token, sizes)
    fill(grad_write, value_size, 0)
    for row in range(key_size):
        along_query = full(0)
        for column in range(0, value_size, LANES):
            place = row * value_size + column
            left = value_size - column
            pull = load_first(grad_output + column, left)
            along_query += (load_first(state + place, left) * decay + key[row] * beta * load(error + column)) * pull
            grad = load_first(grad_state + place, left) + query[row] * pull
            store_first(grad_state + place, grad, left)
            store(grad_write + column, load(grad_write + column) + key[row] * grad)
        grad_query[row] = total(along_query)
    along_beta = full(0)
    for column in range(0, value_size, LANES):
        store_first(grad_value + column, beta * load(grad_write + column), value_size - column)
        along_beta += load(grad_write + column) * load(error + column)
    grad_beta[0] = total(along_beta)
    along_decay = full(0)
    for row in range(key_size):
        along_key = full(0)
        for column in range(0, value_size, LANES):
            place = row * value_size + column
            left = value_size - column
            decayed = load_first(state + place, left) * decay
            grad = load_first(grad_state + place, left)
            along_key += grad * load(error + column) - decayed * load(grad_write + column)
            grad -= key[row] * beta * load(grad_write + column)
            along_decay += grad * decayed
            store_first(grad_state + place, grad * decay, left)
        grad_key[row] = beta * total(along_key)
    grad_log_decay[0] = total(along_decay)


@Kernel
def _backward(
    tasks: range,
    query: Pointer,
    key: Pointer,
    value: Pointer,
    log_decay: Pointer,
    beta: Pointer,
    first_states: Pointer,
    grad_outputs: Pointer,
    grad_query: Pointer,
    grad_key: Pointer,
    grad_value: Pointer,
    grad_log_decay: Pointer,
    grad_beta: Pointer,
    grad_states: Pointer,  # Those of the last states, which become those of the first.
    history: Pointer,  # [threads, CHUNK + chunks, key size, value size]
    threads: int,
    rows: int,
    tokens: int,
    heads: int,
    key_size: int,
    value_size: int,
) -> None:
    inputs = (query, key, value, log_decay, beta)
    sizes = (key_size, value_size)
    size = key_size * value_size
    chunks = (tokens + CHUNK - 1) // CHUNK
    room = scratch(2 * padded(value_size), np.float32)
    unused = room + padded(value_size)
    for thread in tasks:
        recent = history + thread * (CHUNK + chunks) * size
        kept = recent + CHUNK * size
        for task in range(thread, rows * heads, threads):
            first = task // heads * tokens * heads + task % heads
            _copy(recent, first_states + task * size, size)
            for index in range((chunks - 1) * CHUNK + 1):
                if index % CHUNK == 0:
                    _copy(kept + index // CHUNK * size, recent, size)
                _advance(recent, recent, unused, room, _token_at(inputs, first + index * heads, sizes), sizes)
            for start in range((chunks - 1) * CHUNK, -1, -CHUNK):
                count = min(CHUNK, tokens - start)
                _copy(recent, kept + start // CHUNK * size, size)
                for index in range(count - 1):
                    token = _token_at(inputs, first + (start + index) * heads, sizes)
                    _advance(recent + (index + 1) * size, recent + index * size, unused, room, token, sizes)
                for index in range(count - 1, -1, -1):
                    place = first + (start + index) * heads
                    by_key = (grad_query + place * key_size, grad_key + place * key_size)
                    grads = (*by_key, grad_value + place * value_size, grad_log_decay + place, grad_beta + place)
                    pull = grad_outputs + place * value_size
                    token = _token_at(inputs, place, sizes)
                    _retreat(grad_states + task * size, recent + index * size, pull, room, token, grads, sizes)
