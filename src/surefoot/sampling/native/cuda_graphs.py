"""Replays the decoding step from CUDA graphs, which spares launching each kernel from Python."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from surefoot.device import sampling_stream


def bucket_for(tokens: int) -> int:
    """The size of the graph that serves a pass. From 32 tokens on, at most a fifth of it is padding."""
    power = 1 << (tokens - 1).bit_length()
    if power <= 32:
        return power
    return tokens + -tokens % (power // 8)


class CudaGraphRunner:
    """Each graph is captured when it is first needed, and kept for the run. All share one pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self.stream = sampling_stream(device)
        self.pool = torch.cuda.graph_pool_handle()
        self.graphs: dict[Hashable, Any] = {}

    def run(self, key: Hashable, step: Callable[[], None]) -> None:
        """`step` reads and writes only memory that lasts, and gives the same result if it is run twice."""
        if key not in self.graphs:
            self.graphs[key] = self._capture(step)
        self.graphs[key].replay()

    def _capture(self, step: Callable[[], None]) -> Any:
        graph = torch.cuda.CUDAGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            step()  # Compiling, and cuBLAS's workspace for this very stream, must not be captured.
            # With a lag, the trainer's thread goes on meanwhile.
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self.stream)
        return graph
