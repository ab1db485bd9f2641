"""RMSNorm, SwiGLU and rotary encoding, forward and backward, each in one pass over memory."""

import math
from functools import partial

import torch
from torch import Tensor

from surefoot.ops.cpu.launch import Kernel, empty
from surefoot.ops.cpu.simd import LANES, LOG2_E, Pointer, Vector, exp2, full, helper, load_first, store_first, total
from surefoot.ops.rotary import Rotary
from surefoot.ops.swiglu import SavesInputs

ROWS_PER_SUM = 64
"""The rows whose parts of a norm's weight gradient one task sums, so that the sum is the same on any threads."""


def _as_rows(tensor: Tensor) -> tuple[Tensor, int]:
    """Returns a tensor whose rows are dense and evenly spaced, with their stride."""
    if tensor.is_contiguous():
        return tensor, tensor.shape[-1]
    tensor = tensor.reshape(-1, tensor.shape[-1])
    if tensor.stride(1) != 1:
        tensor = tensor.contiguous()
    return tensor, tensor.stride(0)


def rms_norm(inputs: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    if weight.shape != inputs.shape[-1:]:
        raise ValueError(f"A norm of {list(weight.shape)} was given {list(inputs.shape)}.")
    if torch.is_grad_enabled():
        return SavesInputs.apply(partial(_norm, eps, dtype), partial(_norm_backward, eps), inputs, weight)
    return _norm(eps, dtype, inputs, weight)


def _norm(eps: float, dtype: torch.dtype, inputs: Tensor, weight: Tensor) -> Tensor:
    outputs = inputs.new_empty(inputs.shape, dtype=dtype)
    width = inputs.shape[-1]
    _norm_kernel(inputs.numel() // width, inputs.numel(), *_as_rows(inputs), weight.contiguous(), outputs, width, eps)
    return outputs


def _norm_backward(eps: float, grad: Tensor, inputs: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    width = inputs.shape[-1]
    rows = inputs.numel() // width
    grad_inputs = inputs.new_empty(inputs.shape)
    sums = empty(math.ceil(rows / ROWS_PER_SUM), width).zero_()
    given = (grad.contiguous(), *_as_rows(inputs), weight.contiguous())
    _norm_backward_kernel(len(sums), inputs.numel(), *given, grad_inputs, sums, rows, width, eps)
    return grad_inputs, sums.sum(0)


@helper
def _inverse_rms(row: Pointer, width: int, eps: float) -> float:
    squares = full(0)
    for index in range(0, width, LANES):
        vector = load_first(row + index, width - index)
        squares += vector * vector
    return 1 / math.sqrt(total(squares) / width + eps)


@Kernel
def _norm_kernel(
    tasks: range, inputs: Pointer, stride: int, weight: Pointer, outputs: Pointer, width: int, eps: float
) -> None:
    for row in tasks:
        own = inputs + row * stride
        inverse_rms = _inverse_rms(own, width, eps)
        for index in range(0, width, LANES):
            left = width - index
            result = load_first(own + index, left) * inverse_rms * load_first(weight + index, left)
            store_first(outputs + (row * width + index), result, left)


@Kernel
def _norm_backward_kernel(
    tasks: range,
    grad: Pointer,
    inputs: Pointer,
    stride: int,
    weight: Pointer,
    grad_inputs: Pointer,
    grad_weights: Pointer,  # [tasks, width]
    rows: int,
    width: int,
    eps: float,
) -> None:
    for task in tasks:
        sums = grad_weights + task * width
        for row in range(task * ROWS_PER_SUM, min(rows, (task + 1) * ROWS_PER_SUM)):
            own = inputs + row * stride
            own_grad = grad + row * width
            inverse_rms = _inverse_rms(own, width, eps)
            along_input = full(0)
            for index in range(0, width, LANES):
                left = width - index
                product = load_first(own_grad + index, left) * load_first(own + index, left) * inverse_rms
                along_input += product * load_first(weight + index, left)
                store_first(sums + index, load_first(sums + index, left) + product, left)
            # Normalising removes the gradient's component along the input.
            projection = total(along_input) * inverse_rms / width
            for index in range(0, width, LANES):
                left = width - index
                weighted = load_first(own_grad + index, left) * load_first(weight + index, left)
                result = (weighted - load_first(own + index, left) * projection) * inverse_rms
                store_first(grad_inputs + (row * width + index), result, left)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        return SavesInputs.apply(_swiglu, _swiglu_backward, gate, up)
    return _swiglu(gate, up)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    outputs = gate.new_empty(gate.shape)
    width = gate.shape[-1]
    _swiglu_kernel(gate.numel() // width, gate.numel(), *_as_rows(gate), *_as_rows(up), outputs, width)
    return outputs


def _swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grads = (gate.new_empty(gate.shape), up.new_empty(up.shape))
    width = gate.shape[-1]
    given = (grad.contiguous(), *_as_rows(gate), *_as_rows(up))
    _swiglu_backward_kernel(gate.numel() // width, gate.numel(), *given, *grads, width)
    return grads


@helper
def _sigmoid(vector: Vector) -> Vector:
    return 1 / (1 + exp2(vector * -LOG2_E))


@Kernel
def _swiglu_kernel(
    tasks: range, gates: Pointer, gate_stride: int, ups: Pointer, up_stride: int, outputs: Pointer, width: int
) -> None:
    for row in tasks:
        for index in range(0, width, LANES):
            left = width - index
            gate = load_first(gates + (row * gate_stride + index), left)
            up = load_first(ups + (row * up_stride + index), left)
            store_first(outputs + (row * width + index), gate * _sigmoid(gate) * up, left)


@Kernel
def _swiglu_backward_kernel(
    tasks: range,
    grads: Pointer,
    gates: Pointer,
    gate_stride: int,
    ups: Pointer,
    up_stride: int,
    grad_gates: Pointer,
    grad_ups: Pointer,
    width: int,
) -> None:
    for row in tasks:
        for index in range(0, width, LANES):
            left = width - index
            place = row * width + index
            grad = load_first(grads + place, left)
            gate = load_first(gates + (row * gate_stride + index), left)
            up = load_first(ups + (row * up_stride + index), left)
            sigmoid = _sigmoid(gate)
            store_first(grad_gates + place, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), left)
            store_first(grad_ups + place, grad * gate * sigmoid, left)


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    if torch.is_grad_enabled():
        return Rotary.apply(_rotate, query, key, cos, sin)
    return _rotate(query, key, cos, sin, backward=False)


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> tuple[Tensor, Tensor]:
    angles = (cos.contiguous(), sin.contiguous(), cos.numel() // cos.shape[2])
    return _rotated(query, angles, backward), _rotated(key, angles, backward)


def _rotated(inputs: Tensor, angles: tuple[Tensor, Tensor, int], backward: bool) -> Tensor:
    rows, heads, tokens, size = inputs.shape
    if inputs.stride(3) != 1:
        inputs = inputs.contiguous()
    # Tokens go first in memory, as the projections laid them out.
    outputs = inputs.new_empty_strided(inputs.shape, (tokens * heads * size, size, heads * size, 1))
    sizes = (heads, tokens, size // 2)
    _rotary_kernel(rows * tokens, inputs.numel(), inputs, *inputs.stride()[:3], *angles, outputs, *sizes, backward)
    return outputs


@Kernel
def _rotary_kernel(
    tasks: range,
    inputs: Pointer,
    row_stride: int,
    head_stride: int,
    token_stride: int,
    cos: Pointer,  # [angle_rows, 2 x half], as is `sin`
    sin: Pointer,
    angle_rows: int,
    outputs: Pointer,
    heads: int,
    tokens: int,
    half: int,
    backward: bool,
) -> None:
    for task in tasks:
        row, token = divmod(task, tokens)
        for index in range(0, half, LANES):
            left = half - index
            angle = task % angle_rows * 2 * half + index
            first_cos = load_first(cos + angle, left)
            second_cos = load_first(cos + (angle + half), left)
            first_sin = load_first(sin + angle, left)
            second_sin = load_first(sin + (angle + half), left)
            if backward:
                first_sin, second_sin = 0 - second_sin, 0 - first_sin
            for head in range(heads):
                source = inputs + (row * row_stride + head * head_stride + token * token_stride + index)
                target = outputs + ((task * heads + head) * 2 * half + index)
                first = load_first(source, left)
                second = load_first(source + half, left)
                store_first(target, first * first_cos - second * first_sin, left)
                store_first(target + half, second * second_cos + first * second_sin, left)
