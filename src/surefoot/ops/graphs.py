"""Repeats a decoding step. On CUDA a graph of it is replayed, which spares launching each kernel from Python."""

from collections.abc import Callable

import torch

_WORTH_CAPTURING = 6


def repeat(step: Callable[[], None], times: int, use_graph: bool) -> None:
    """`step` changes its tensors in place, and reads nothing back to the host."""
    if not use_graph or times < _WORTH_CAPTURING:
        for _ in range(times):
            step()
        return
    step()  # Whatever happens only once, such as casting the weights, must not be captured.
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            step()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    for _ in range(times - 1):
        graph.replay()
    torch.cuda.current_stream().synchronize()  # The graph's memory is freed on return.
