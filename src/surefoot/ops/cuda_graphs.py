"""Repeats a decoding step. On CUDA a graph of it is replayed, which spares launching each kernel from Python."""

from collections.abc import Callable
from typing import Any

import torch

_MIN_STEPS_TO_CAPTURE = 6


class CudaGraphRunner:
    def __init__(self, use_graphs: bool) -> None:
        self.stream = None
        if use_graphs:
            self.stream = torch.cuda.Stream()
        self.graph: Any = None
        """The last graph, whose memory pool the next one takes over."""

    def __call__(self, step: Callable[[], None], times: int) -> None:
        """`step` changes its tensors in place, and reads nothing back to the host."""
        if self.stream is None or times < _MIN_STEPS_TO_CAPTURE:
            for _ in range(times):
                step()
            return
        step()  # Whatever happens only once, such as casting the weights, must not be captured.
        graph = torch.cuda.CUDAGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            memory_pool = None
            if self.graph:
                memory_pool = self.graph.pool()
            graph.capture_begin(memory_pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self.stream)
        self.graph = graph
        for _ in range(times - 1):
            graph.replay()
