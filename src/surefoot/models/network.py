"""One set of transformers weights, with the adapters and scalar heads of the roles that use it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from surefoot.batch import Batch
from surefoot.models import attention
from surefoot.ops.cache import Attend
from surefoot.ops.head import Softmax
from surefoot.parallel.shard import Placement, whole

T = TypeVar("T")


class Network(nn.Module):
    def __init__(self, lm: Any, placement: Placement) -> None:
        super().__init__()
        # Evaluation mode for good: dropout would make the trainer differ from the sampler, and one plan from another.
        self.lm: Any = lm.eval()
        self.heads = nn.ModuleDict()
        self.placement = placement
        self.text_config = lm.config.get_text_config()
        self.stock_attention = self.text_config._attn_implementation
        self.packed = False
        """Whether it takes the fast path. The probe decides."""
        self.plain_head = False
        """Whether the logits are `softmax()` of the output layer, so that they can be made in chunks."""
        self.weights: dict[str, nn.Parameter] = {}
        """The stored weights. FSDP swaps others into the modules while they run."""
        self._copies: list[Network] = []

    @property
    def device(self) -> torch.device:
        return self.placement.world.device

    @property
    def sharded(self) -> bool:
        return bool(self._copies)

    def place(self, recompute: bool = False) -> None:
        for module in self.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device))
        if self.placement.shards(self):
            hollow: dict[int, Any] = {id(self.placement): self.placement}
            for weight in self.parameters():
                hollow[id(weight)] = nn.Parameter(torch.empty(0, device=self.device), requires_grad=False)
            self._copies = [copy.deepcopy(self, hollow)]
        lists = [child for child in self.lm.modules() if isinstance(child, nn.ModuleList)]
        blocks = list(max(lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters())))
        for block in blocks if recompute else ():
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        self.placement.place(self, blocks)
        self.weights = dict(self.named_parameters())

    def forward(self, work: Callable[[], T], autocast: bool = True) -> T:
        """Whatever reads the weights runs through here, since FSDP gathers them around this call."""
        dtype = self.placement.dtype
        with torch.autocast(self.device.type, torch.bfloat16, enabled=autocast and dtype == torch.bfloat16):
            return work()

    def release(self) -> None:
        """Drops gathered weights, which FSDP keeps after a forward pass that has no backward pass."""
        for module in self.modules() if self.sharded else ():
            getattr(module, "reshard", lambda: None)()

    @contextmanager
    def unsharded(self) -> Iterator["Network"]:
        """The current weights, usable without the other workers. All workers must enter together."""
        if not self.sharded:
            yield self
            return
        twin = self._copies[0]
        twin.packed, twin.plain_head = self.packed, self.plain_head
        try:
            for name, weight in twin.named_parameters():
                weight.data = whole(self.weights[name], self.placement.dtype)
            yield twin
        finally:
            for weight in twin.parameters():
                weight.data = weight.new_empty(0)

    def softmax(self, temperature: float = 1.0, banned: Tensor | None = None) -> Softmax:
        config = self.text_config
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return Softmax(scale, getattr(config, "final_logit_softcapping", None), temperature, banned)

    def stock(self) -> Any:
        """The model as transformers runs it."""
        self.text_config._attn_implementation = self.stock_attention
        return self.lm

    def run_packed(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The last hidden state of each token of a flat row."""
        self.text_config._attn_implementation = attention.NAME
        output = self.lm.base_model(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, surefoot_attend=attend
        )
        return output.last_hidden_state[0]

    def run_rows(self, batch: Batch, logits: bool = False) -> Tensor:
        """The same through stock attention, with each sequence in a row of its own, padded on the right."""
        rows: list[Tensor] = []
        places = torch.arange(len(batch.tokens), device=self.device)
        for span, part in zip(batch.spans, places.split([span.size for span in batch.spans]), strict=True):
            prompt, *tails = part.split([span.prompt, *span.tails])
            rows += [torch.cat([prompt, tail]) for tail in tails] or [prompt]
        grid = pad_sequence(rows, batch_first=True, padding_value=-1)
        inputs = {"input_ids": batch.tokens[grid], "attention_mask": (grid >= 0).long(), "use_cache": False}
        output = self.stock()(**inputs).logits if logits else self.stock().base_model(**inputs).last_hidden_state
        cells = torch.arange(grid.numel(), device=self.device)
        first_cell = places.new_zeros(len(places) + 1).scatter_reduce(
            0, grid.flatten() + 1, cells, "amin", include_self=False
        )
        return output.flatten(0, 1)[first_cell[1:]]
