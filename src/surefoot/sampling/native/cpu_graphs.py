"""Replays a decoder's pass on a CPU as the list of kernels that it ran, which spares transformers' Python.

Passes of up to 64 tokens are recorded, except for models with experts or states. The first replay is compared with a
plain pass.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surefoot.device import TUNING
from surefoot.errors import log
from surefoot.internals import dispatch_mode
from surefoot.models.patches.vision import DecoderInput
from surefoot.ops.attention import AttentionFunction
from surefoot.ops.tiles import AttentionParams

Forward = Callable[[DecoderInput, AttentionFunction], Tensor]

PASSES_BEFORE_CAPTURE = 3
"""How often a size must come up before it gets a graph, since capturing costs what a few replays save."""
_ALLOCATIONS = ("empty", "new_empty", "empty_strided", "new_empty_strided", "empty_like")
_READ_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class CpuGraphRunner:
    """Captures graphs as they are needed. Attention is in none, so the cache and its tables may change."""

    def __init__(self, forward: Forward) -> None:
        self.forward = forward
        self.graphs: dict[int, _Graph] = {}
        self.passes: Counter[int] = Counter()
        self.can_capture = True
        self.is_proven = False
        """Whether a replay has given what the decoder itself gives, for other tokens than it was captured with."""

    def release(self) -> None:
        """Drops the graphs, whose kernels hold the addresses of the weights."""
        for graph in self.graphs.values():
            graph.steps.clear()  # They refer to the graph, so its tensors would wait for the garbage collector.
        self.graphs = {}
        self.passes = Counter()

    def size_for(self, tokens: int) -> int | None:
        """Returns the tokens to pad a decoding pass to for replay, or None if it is to run without a graph."""
        size = next((size for size in TUNING["cpu"].graph_tokens if size >= tokens), None)
        if size is None or not self.can_capture:
            return None
        self.passes[size] += 1
        return size if self.passes[size] > PASSES_BEFORE_CAPTURE else None

    def run(self, inputs: DecoderInput, attention: AttentionFunction) -> Tensor:
        """Captures or replays a decoding pass, and returns its hidden states in memory that the next one overwrites."""
        size = len(inputs.inputs)
        if size not in self.graphs:
            self.graphs[size] = _Graph(self.forward, inputs, attention)
            self.can_capture = not self.graphs[size].reads_values
            return self.graphs[size].output
        output = self.graphs[size].replay(inputs, attention)
        if self.is_proven:
            return output
        expected = self.forward(inputs, attention)
        self.is_proven = torch.allclose(output[0], expected[0], rtol=0, atol=0, equal_nan=True)
        if not self.is_proven:
            self.can_capture = False
            log.warning("Decoding from a recorded pass differs from the plain form, so it is not used, and is slower.")
        return expected


class _Graph:
    def __init__(self, forward: Forward, inputs: DecoderInput, attention: AttentionFunction) -> None:
        """Runs the decoder once, and records its kernels and operators for replay."""
        from surefoot.ops.cpu.launch import recording

        self.recording = recording
        self.inputs = inputs
        self.attention = attention
        self.steps: list[Callable[[], object]] = []
        self.tensors: list[Any] = []
        """All that the pass made, since kernels hold only addresses."""
        self.reads_values = False
        """Whether Python read a tensor's values, so that another pass might have gone another way."""
        self.is_attending = False
        with recording(self.steps), dispatch_mode(self._record):
            self.output = forward(inputs, self._record_attention)

    def replay(self, inputs: DecoderInput, attention: AttentionFunction) -> Tensor:
        self.attention = attention
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given)
        with torch.autocast("cpu", enabled=False):  # Its casts are among the steps.
            for step in self.steps:
                step()
        return self.output

    def _record(self, operator: Any, arguments: Any, options: Any) -> Any:
        result = operator(*arguments, **options)
        if self.is_attending:
            return result
        self.tensors.append(result)
        self.reads_values |= not (isinstance(result, Tensor | tuple | list) and _READ_VALUES.isdisjoint(operator.tags))
        if operator is torch.ops.aten.add.Tensor:
            self.steps.append(partial(torch.add, *arguments, **options, out=result))
        elif not operator.is_view and operator.overloadpacket.__name__ not in _ALLOCATIONS:
            self.steps.append(partial(_run_into, result, operator, arguments, options))
        return result

    def _record_attention(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        self.is_attending = True
        with self.recording(None):
            output = self.attention(layer, query, key, value, params)
        self.is_attending = False
        self.steps.append(lambda: output.copy_(self.attention(layer, query, key, value, params)))
        return output


def _run_into(results: Any, operator: Any, arguments: Any, options: Any) -> None:
    new = operator(*arguments, **options)
    if isinstance(results, Tensor):
        results.copy_(new)
    else:
        for result, part in zip(results, new, strict=True):
            result.copy_(part)
