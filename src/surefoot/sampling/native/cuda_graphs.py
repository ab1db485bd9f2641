"""Replays the decoding step from CUDA graphs, which spares launching each kernel from Python.

Batch sizes are rounded up, and each keeps its graph for the run. The graphs stay valid because new weights are copied
into the old ones' memory, and the kernels look up the cache's address on the device. A pass with a prefill has none.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import torch

from surefoot.collector import gc_paused
from surefoot.device import empty_cache, is_out_of_memory, sampling_stream
from surefoot.errors import first_line, log


def bucket_for(tokens: int) -> int:
    """Returns the size of the CUDA graph for a pass. From 32 tokens on, at most a fifth of it is padding."""
    power = 1 << (tokens - 1).bit_length()
    if power <= 32:
        return power
    return tokens + -tokens % (power // 8)


class CudaGraphRunner:
    """Captures each CUDA graph when it is first needed, and keeps it for the run. All share one memory pool."""

    def __init__(self, device: torch.device, may_fall_back: bool = True) -> None:
        """Sets up CUDA graph capture. Unless `may_fall_back`, a failed capture raises instead of running eagerly."""
        self.may_fall_back = may_fall_back
        self.can_capture = True
        self.stream = sampling_stream(device)
        self.pool = torch.cuda.graph_pool_handle()
        self.graphs: dict[Hashable, Any] = {}

    def run(self, key: Hashable, step: Callable[[], None]) -> None:
        """Replays `step` from its graph, capturing it if need be. It must be idempotent and use only static buffers."""
        if key not in self.graphs and self.can_capture:
            self._add(key, step)
        if key in self.graphs:
            self.graphs[key].replay()
        else:
            step()

    def _add(self, key: Hashable, step: Callable[[], None]) -> None:
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                step()  # Compiling, and cuBLAS's workspace for this very stream, must not be captured.
                try:
                    self.graphs[key] = self._capture(step)
                except Exception as error:
                    if is_out_of_memory(error) or not self.may_fall_back:
                        raise
                    self.can_capture = False
                    log.warning(f"No more CUDA graphs are captured, so sampling is slower: {first_line(error)}")
        finally:
            torch.cuda.current_stream().wait_stream(self.stream)

    @gc_paused()  # A dropped engine's graphs die in a collection, and freeing one would spoil the capture.
    def _capture(self, step: Callable[[], None]) -> Any:
        empty_cache()  # The pool cannot use the allocator's idle blocks, and none can be freed during a capture.
        graph = torch.cuda.CUDAGraph()
        # In asynchronous training, the trainer's thread goes on meanwhile.
        graph.capture_begin(self.pool, capture_error_mode="thread_local")
        try:
            step()
        except BaseException:
            with suppress(Exception):  # Ending a broken capture fails too, which would hide the cause.
                graph.capture_end()
            raise
        graph.capture_end()
        return graph
