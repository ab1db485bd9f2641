"""Stands in for CUDA graphs on a CPU. A replay runs no Python: only the recorded operators, on the same memory."""

import re
from contextlib import ExitStack, nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from surefoot.ops import compiled

WAITING_OPERATORS = r"_local_scalar_dense|nonzero|lift_fresh|equal|masked_select|unique|repeat_interleave\.Tensor"
TRANSFERS = {"tolist", "numpy", "item", "cpu", "tensor", "as_tensor", "from_numpy", "__bool__", "__int__"}


class Transfers(TorchFunctionMode):
    """Lists the calls that would move data between host and device."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in TRANSFERS:
            self.calls.append(function.__name__)
        return function(*args, **kwargs or {})


class Recorder(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert not re.search(WAITING_OPERATORS, str(operator)), f"{operator} waits for the device"
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            # An alias keeps the address, even if the tensor itself is later given other memory.
            self.calls.append((operator, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result))))
        return result


class RecordedGraph:
    def capture_begin(self, pool, capture_error_mode):
        self.calls, self.modes = [], ExitStack()
        self.transfers = self.modes.enter_context(Transfers())
        self.modes.enter_context(Recorder(self.calls))

    def capture_end(self):
        self.modes.close()
        assert not self.transfers.calls, f"{self.transfers.calls} inside a graph"

    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, recorded in self.calls:
                for output, fresh in zip(tree_leaves(recorded), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if output.data_ptr() != fresh.data_ptr():
                        output.copy_(fresh)


def install(monkeypatch):
    """Returns the list of the streams that are made."""
    streams = []

    class Stream:  # A class, since transformers uses it in annotations, and may be imported after this.
        def __init__(self, *_, **options):
            streams.append(self)

        def wait_stream(self, other):
            pass

    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: streams[0])
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(compiled, "_compile", lambda function: function)  # Compiled code has no operators to record.
    return streams
