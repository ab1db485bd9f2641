"""A linear layer for sampling, in fp32, bf16 or int8, whose weight is laid out in the order in which it is read."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.ops.cpu.launch import Kernel, empty
from surefoot.ops.cpu.products import ROWS, multiply
from surefoot.ops.cpu.simd import (
    LANES,
    Pointer,
    fill,
    full,
    helper,
    load,
    load_first,
    padded,
    pointer_like,
    quantize,
    scratch,
    store,
    store_first,
    total,
)

BLOCK = 64
"""How many of a row's inputs share a scale in int8. Rows have outliers, which then cost only their own block."""
CHUNK_ROWS = 128
"""The most rows that go through all panels together, so that they stay in the cache."""


class PackedLinear:
    """Computes `linear(inputs, weight, bias)` in `dtype`, from panels of `LANES` outputs. There is no gradient."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, in_int8: bool = False) -> None:
        """Packs a linear layer's `weight` [outputs, inputs], which must have an even number of inputs."""
        self.dtype = dtype
        self.in_int8 = in_int8
        self.outputs, self.inputs = weight.shape
        self.columns = empty(2, padded(self.outputs)).zero_()  # Each output's scale and bias.
        self.columns[0] = 1
        if bias is not None:
            self.columns[1, : self.outputs] = bias.to(dtype)
        if in_int8:
            weight = self._quantized(weight.contiguous())
        else:
            weight = weight.to(dtype).contiguous()
        self.words = weight.shape[1] * weight.element_size() // 4
        words = weight.view(torch.int32)  # [outputs, words]
        self.panels = words.new_empty(padded(self.outputs) // LANES, self.words, LANES)
        _lay_out(len(self.panels), words.numel(), words, self.panels, self.outputs, self.words)
        self.unscaled = torch.tensor([1, 0], dtype=torch.float32, device="cpu")

    def _quantized(self, weight: Tensor) -> Tensor:
        weight = pad(weight, (0, -self.inputs % BLOCK)) if self.inputs % BLOCK else weight
        rounded = empty(*weight.shape, dtype=torch.int8)
        _quantize_weight(self.outputs, weight.numel(), weight, rounded, self.columns, weight.shape[1])
        return rounded

    def __call__(self, inputs: Tensor, add_to: Tensor | None = None) -> Tensor:
        """Returns the layer's outputs, or adds them in place to the contiguous `add_to` and returns that."""
        if inputs.shape[-1] != self.inputs:
            raise ValueError(f"A linear layer with {self.inputs} inputs was given {inputs.shape[-1]}.")
        if inputs.dtype != self.dtype or not inputs.is_contiguous():
            inputs = inputs.to(self.dtype).contiguous()
        rows = inputs.numel() // self.inputs
        outputs = inputs.new_empty((*inputs.shape[:-1], self.outputs)) if add_to is None else add_to
        scales = self.unscaled
        blocks = 1
        if self.in_int8:
            blocks = 4 * self.words // BLOCK
            rounded = empty(rows * blocks * BLOCK, dtype=torch.int8)
            scales = empty(rows * (blocks + 1))
            _quantize_rows(rows, rows * self.inputs, inputs, rounded, scales, self.inputs, blocks)
            inputs = rounded
        tasks = -(-rows // CHUNK_ROWS) * padded(self.outputs) // LANES
        sizes = (rows, self.outputs, self.words, blocks, self.in_int8 * (blocks + 1), add_to is not None)
        _product(tasks, rows * self.outputs * self.words, inputs, scales, self.panels, self.columns, outputs, *sizes)
        return outputs


@Kernel
def _lay_out(tasks: range, weight: Pointer, panels: Pointer, outputs: int, words: int) -> None:
    for panel in tasks:
        for lane in range(LANES):
            output = min(panel * LANES + lane, outputs - 1)
            for word in range(words):
                panels[(panel * words + word) * LANES + lane] = weight[output * words + word]


@Kernel
def _quantize_weight(tasks: range, weight: Pointer, rounded: Pointer, scales: Pointer, width: int) -> None:
    for output in tasks:
        row = rounded + output * width
        scales[output] = quantize(row, weight + output * width, width)
        for index in range(width):
            row[index] ^= -128  # Processors multiply unsigned bytes by signed ones, so 128 is added.


@Kernel
def _quantize_rows(tasks: range, inputs: Pointer, rounded: Pointer, scales: Pointer, width: int, blocks: int) -> None:
    """Rounds a linear layer's inputs to int8 by blocks. A row's scales end with what the weights' added 128 adds."""
    for row in tasks:
        own = rounded + row * blocks * BLOCK
        fill(own + (blocks - 1) * BLOCK, BLOCK, 0)
        sums = full(0)
        for block in range(blocks):
            start = block * BLOCK
            scale = quantize(own + start, inputs + (row * width + start), min(BLOCK, width - start))
            scales[row * (blocks + 1) + block] = scale
            for index in range(start, start + BLOCK, LANES):
                sums += scale * load(own + index)
        scales[row * (blocks + 1) + blocks] = 128 * total(sums)


def _panel_product(rows: int) -> Callable[..., None]:
    """Returns the function that multiplies this many input rows by one panel of a linear layer's weight."""

    @helper
    def product(sums: Pointer, inputs: Pointer, scales: Pointer, panel: Pointer, sizes: Any, ahead: Pointer) -> None:
        words, blocks, scale_stride, ahead_stride = sizes
        depth = words // blocks
        for row in range(rows):
            store(sums + row * LANES, full(-scales[row * scale_stride + blocks]))
        for block in range(blocks):
            start = block * depth
            left = pointer_like(pointer_like(inputs, panel) + start, inputs)
            strides = (words, 1, LANES, ahead_stride)
            products = multiply(rows, left, strides, panel + start * LANES, depth, ahead + start * ahead_stride)
            for row in range(rows):
                store(sums + row * LANES, load(sums + row * LANES) + scales[row * scale_stride + block] * products[row])

    return product


_ALL_ROWS = _panel_product(ROWS)
_FOUR_ROWS = _panel_product(4)
_ONE_ROW = _panel_product(1)


@Kernel
def _product(
    tasks: range,
    inputs: Pointer,  # [rows, words]
    scales: Pointer,  # [rows, scale_stride]
    panels: Pointer,  # [panels, words, LANES]
    columns: Pointer,  # [2, panels x LANES]
    outputs: Pointer,  # [rows, width]
    rows: int,
    width: int,
    words: int,
    blocks: int,
    scale_stride: int,
    adds: bool,
) -> None:
    sums = scratch(ROWS * LANES, np.float32)
    for task in tasks:
        chunk, column = divmod(task * LANES, padded(width))
        panel = panels + column * words
        row = chunk * CHUNK_ROWS
        stop = min(rows, row + CHUNK_ROWS)
        # The next panel comes from memory while this one is used, a share with each group of rows.
        ahead = panel + words * LANES
        ahead_stride = LANES // max(1, (stop - row) // ROWS)
        while row < stop:
            left = pointer_like(pointer_like(inputs, panels) + row * words, inputs)
            arguments = (
                sums,
                left,
                scales + row * scale_stride,
                panel,
                (words, blocks, scale_stride, ahead_stride),
                ahead,
            )
            if stop - row >= ROWS:
                count = ROWS
                _ALL_ROWS(*arguments)
            elif stop - row >= 4:
                count = 4
                _FOUR_ROWS(*arguments)
            else:
                count = 1
                _ONE_ROW(*arguments)
            for index in range(count):
                result = load(sums + index * LANES) * load(columns + column) + load(columns + (padded(width) + column))
                target = outputs + ((row + index) * width + column)
                if adds:
                    result += load_first(target, width - column)
                store_first(target, result, width - column)
            row += count
            ahead += words * ahead_stride
