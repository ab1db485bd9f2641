"""One set of transformers weights, with the adapters and scalar heads of the roles that use it."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from surefoot.batch import Batch, Placed
from surefoot.models import attention, rope
from surefoot.models.active_adapter import current_adapter, using_adapter
from surefoot.models.fuse import fuse
from surefoot.models.vision import Row, Vision, decoder_of
from surefoot.ops.attention import Attend
from surefoot.ops.head import Softmax
from surefoot.parallel.shard import Placement, whole

T = TypeVar("T")


class Hidden(NamedTuple):
    states: Tensor
    """Per token: the last hidden state."""
    routers: Tensor | None
    """Per token, layer and expert: the router's logit, if it was asked for."""

    def at(self, places: Tensor) -> "Hidden":
        return Hidden(self.states[places], None if self.routers is None else self.routers[places])


class Network(nn.Module):
    def __init__(self, lm: Any, placement: Placement, vision: Vision | None = None) -> None:
        super().__init__()
        # Evaluation mode for good: dropout would make the trainer differ from the sampler, and one plan from another.
        self.lm: Any = lm.eval()
        self.heads = nn.ModuleDict()
        self.placement, self.vision = placement, vision
        self.text_config = decoder_of(lm).config
        self.stock_attention = self.text_config._attn_implementation
        self.packed = False
        """Whether it takes the fast path. The probe decides."""
        self.obstacle: str | None = None
        """Why it does not."""
        self.plain_head = False
        """Whether the logits are `softmax()` of the output layer, so that they can be made in chunks."""
        self.use_flash = self.use_graphs = False
        """Whether the CUDA forms of attention and decoding were found equal to the plain ones."""
        self.weights: dict[str, nn.Parameter] = {}
        """The stored weights. FSDP swaps others into the modules while they run."""
        self.sharded = False
        self._twins: list[Network] = []

    @property
    def device(self) -> torch.device:
        return self.placement.world.device

    @property
    def blocks(self) -> list[nn.Module]:
        """The decoder's layers."""
        lists = [child for child in decoder_of(self.lm).modules() if isinstance(child, nn.ModuleList)]
        return list(max(lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters())))

    def place(self, recompute: bool = False, in_fp32: Collection[str] = ()) -> None:
        """`in_fp32` names frozen weights that are not to be rounded to the compute precision."""
        fuse(decoder_of(self.lm))
        if rope.length_threshold(self.text_config):
            rope.encode_rows_apart(decoder_of(self.lm))
        for module in self.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device))
        self.sharded = self.placement.shards(self)
        self._twins = [self._hollow_copy()] if self.sharded else []  # FSDP's modules cannot be copied later.
        blocks = self.blocks
        for block in blocks if recompute else ():
            block.forward = partial(_recomputed, block)
        if self.device.type == "cpu" and not self.sharded:
            # Spares each micro-batch a gradient as large as the table, of which it touches a few rows.
            self.lm.get_input_embeddings().sparse = True
        self.placement.place(self, blocks, in_fp32)
        self.weights = dict(self.named_parameters())

    def _hollow_copy(self) -> "Network":
        same: dict[int, Any] = {id(each): each for each in (self.placement, self.vision)} | {id(self._twins): []}
        for weight in self.parameters():
            same[id(weight)] = nn.Parameter(torch.empty(0, device=self.device), requires_grad=False)
        return copy.deepcopy(self, same)

    def forward(self, work: Callable[[], T], adapter: str | None = None, autocast: bool = True) -> T:
        """Whatever reads the weights runs through here, since FSDP gathers them around this call."""
        autocast = autocast and self.placement.dtype == torch.bfloat16
        with using_adapter(adapter), torch.autocast(self.device.type, torch.bfloat16, enabled=autocast):
            return work()

    def release(self) -> None:
        """Drops gathered weights, which FSDP keeps after a forward pass that has no backward pass."""
        for module in self.modules() if self.sharded else ():
            getattr(module, "reshard", lambda: None)()

    @contextmanager
    def unsharded(self, instead: Mapping[str, Tensor] | None = None) -> Iterator["Network"]:
        """The weights, with some given `instead`, usable without the other workers. All must enter together."""
        if not self.sharded and not instead:
            yield self
            return
        while len(self._twins) < 2:  # One may be sampling in a thread when the other is needed.
            self._twins.append((self._twins[0] if self._twins else self)._hollow_copy())
        twin, weights = self._twins[bool(instead)], {**self.weights, **(instead or {})}
        for finding in ("packed", "plain_head", "use_flash", "use_graphs"):
            setattr(twin, finding, getattr(self, finding))
        try:
            for name in self.weights:
                _set_weight(twin, name, weights[name], self.placement.dtype)
            yield twin
        finally:
            for weight in twin.parameters():
                if type(weight) is nn.Parameter:
                    weight.data = weight.new_empty(0)

    def softmax(self, temperature: float = 1.0, banned: Tensor | None = None) -> Softmax:
        config = self.text_config
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return Softmax(scale, getattr(config, "final_logit_softcapping", None), temperature, banned)

    def stock(self) -> Any:
        """The model as transformers runs it."""
        self.text_config._attn_implementation = self.stock_attention
        return self.lm

    def row(self, tokens: Tensor, positions: Tensor, pictures: Sequence[Placed] = ()) -> Row:
        """What the decoder is fed for these tokens."""
        return self.vision.row(self.lm, tokens, positions, pictures) if self.vision else Row(tokens, positions)

    def run_packed(self, row: Row, attend: Attend, routed: bool = False) -> Hidden:
        self.text_config._attn_implementation = attention.NAME
        positions = row.positions[None] if row.positions.ndim == 1 else row.positions.T[:, None]
        return self._decode(row.inputs[None], routed, position_ids=positions, surefoot_attend=attend)

    def run_rows(self, batch: Batch, routed: bool = False, logits: bool = False) -> Hidden:
        """The same through stock attention, with each sequence in a row of its own, padded on the right."""
        output, cells, _ = self._run_grid(batch, routed, logits, as_sampled=False)
        return output.at(cells)

    def run_actions(self, batch: Batch, routed: bool, logits: bool, as_sampled: bool) -> Hidden:
        """`run_rows` at the places that predict the actions.

        If `as_sampled`, a token's output is what it was when the token was the last, before the sequence grew.
        """
        output, cells, width = self._run_grid(batch, routed, logits, as_sampled)
        cells = cells[batch.sources]  # [actions]
        if rope.long_rope_threshold(self.text_config) and not as_sampled:
            # A prompt's output depends on its row's length, so a first action is read from its completion's row too.
            rows = torch.zeros_like(batch.lengths).scatter_reduce(0, batch.owners, cells // width, "amax")
            cells = rows[batch.owners] * width + cells % width
        return output.at(cells)

    def _run_grid(self, batch: Batch, routed: bool, logits: bool, as_sampled: bool) -> tuple[Hidden, Tensor, int]:
        """The output per cell of the padded rows, the first cell that holds each token, and the rows' width."""
        rows: list[Tensor] = []
        places = torch.arange(len(batch.tokens), device=self.device)
        for span, part in zip(batch.spans, places.split([span.size for span in batch.spans]), strict=True):
            prompt, *tails = part.split([span.prompt, *span.tails])
            rows += [torch.cat([prompt, tail]) for tail in tails] or [prompt]
        threshold = rope.long_rope_threshold(self.text_config)
        if as_sampled and threshold:
            # The early tokens had the short factors. A token is read from the first row that holds it.
            rows = [row[:threshold] for row in rows] + [row for row in rows if len(row) > threshold]
        grid = pad_sequence(rows, batch_first=True, padding_value=-1)
        row, options = self.row(batch.tokens, batch.positions, batch.pictures), {"attention_mask": (grid >= 0).long()}
        if row.positions.ndim > 1:
            options["position_ids"] = row.positions[grid].permute(2, 0, 1)
        elif rope.length_threshold(self.text_config):
            options["position_ids"] = (grid >= 0).cumsum(1) - 1  # Padding must not lengthen a row.
        self.stock()
        output = self._decode(row.inputs[grid], routed, logits, **options)
        cells = torch.arange(grid.numel(), device=self.device)
        first_cell = places.new_zeros(len(places) + 1).scatter_reduce(
            0, grid.flatten() + 1, cells, "amin", include_self=False
        )
        return output, first_cell[1:], grid.shape[1]

    def _decode(self, inputs: Tensor, routed: bool, logits: bool = False, **options: Any) -> Hidden:
        options |= {"inputs_embeds" if inputs.is_floating_point() else "input_ids": inputs, "use_cache": False}
        if routed:
            options["output_router_logits"] = True
        output = self.lm(**options) if logits else decoder_of(self.lm)(**options)
        routers = []
        if routed:
            for each in getattr(output, "router_logits", None) or ():
                routers.append(each.reshape(-1, each.shape[-1]))  # [tokens, experts]
        states = output.logits if logits else output.last_hidden_state
        return Hidden(states.flatten(0, 1), torch.stack(routers, 1) if routers else None)


def _recomputed(block: nn.Module, *inputs: Any, **options: Any) -> Any:
    adapter = current_adapter()

    def forward(*inputs: Any, **options: Any) -> Any:
        with using_adapter(adapter):  # The backward pass runs this again, after the pass has ended.
            return type(block).forward(block, *inputs, **options)

    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    return checkpoint(forward, *inputs, use_reentrant=False, **options)


def _set_weight(twin: Network, name: str, weight: Tensor, dtype: torch.dtype) -> None:
    if weight.is_floating_point():
        twin.get_parameter(name).data = whole(weight, dtype)
    else:  # A 4-bit weight carries its own scales, and never changes.
        owner, _, attribute = name.rpartition(".")
        setattr(twin.get_submodule(owner), attribute, weight)
