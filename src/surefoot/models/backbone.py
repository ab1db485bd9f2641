"""One set of transformers weights, with the adapters and scalar heads of the roles that use it."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from surefoot.batch import PackedImage, TreeLayout
from surefoot.device import has_matrix_unit, is_gpu
from surefoot.internals import attention_name, set_attention_name
from surefoot.models.lora.active_adapter import using_adapter
from surefoot.models.lora.dropout import at_positions
from surefoot.models.moe import experts, routing
from surefoot.models.pass_state import current_state, holding
from surefoot.models.patches import attention, recurrent, rope
from surefoot.models.patches.fuse import FusedOps, fuse
from surefoot.models.patches.vision import DecoderInput, VisionEncoder, blocks_of, decoder_of
from surefoot.ops.attention import AttentionFunction, TreeAttention
from surefoot.ops.head import Softmax
from surefoot.ops.recurrence import Recurrence
from surefoot.parallel.shard import Placement, full_tensor

T = TypeVar("T")


class DecoderOutput(NamedTuple):
    states: Tensor  # [tokens, hidden size], or [tokens, vocabulary] if logits were asked for
    router_logits: Tensor | None  # [tokens, layers, experts], if they were asked for

    def select(self, indices: Tensor, shared: bool = False) -> "DecoderOutput":
        if shared and self.states.requires_grad:
            # A prompt's last token is selected once for each reply, and those gradients are to be summed in fp32.
            states = self.states.float()[indices].to(self.states.dtype)
        else:
            states = self.states[indices]
        if self.router_logits is None:
            return DecoderOutput(states, None)
        return DecoderOutput(states, self.router_logits[indices])


@dataclass(frozen=True)
class Capabilities:
    """What the probe has found that a backbone can do."""

    packing_obstacle: str | None = "it has not been probed"
    """Why the backbone cannot run packed sequences (the fast path), or None if it can."""
    plain_head: bool = False
    """Whether the logits are `softmax()` of the output layer, so that they can be made in chunks."""
    routing: bool = False
    """Whether the experts that its routers choose can be recorded and replayed."""
    flex_attention: bool = False
    compiled: frozenset[str] = frozenset()
    """Which of `rms_norm`, `rotary`, `swiglu` and `head` run as compiled kernels."""
    cpu_kernels: bool = False
    """Whether the kernels of `ops.cpu` are used, for the update and for sampling."""
    compiled_draw: bool = False
    paged_kernels: bool = False
    cuda_graphs: bool = False
    eight_bits: bool = False
    """Whether the sampler's 8-bit kernels were asked for, and work."""

    @property
    def packing(self) -> bool:
        return self.packing_obstacle is None


class Backbone(nn.Module):
    def __init__(self, lm: Any, placement: Placement, vision: VisionEncoder | None = None) -> None:
        super().__init__()
        # Evaluation mode for good: dropout would make the trainer differ from the sampler, and one plan from another.
        self.lm: Any = lm.eval()
        self.heads = nn.ModuleDict()
        self.placement = placement
        self.vision = vision
        self.text_config = decoder_of(lm).config
        self.default_attention = attention_name(self.text_config)
        self.state_bytes = recurrent.state_bytes(decoder_of(lm))
        """The bytes of recurrent state that one sequence takes, over all layers."""
        self.num_experts = routing.num_experts(decoder_of(lm))
        self.num_routers = 0
        self.capabilities = Capabilities()
        self.fused_ops = FusedOps()
        self.weights: dict[str, nn.Parameter] = {}
        """The stored weights. FSDP swaps others into the modules while they run."""
        self.sharded = False
        self._weightless_copies: list[Backbone] = []
        """Copies of the modules without weights, which `unsharded` fills."""

    @property
    def device(self) -> torch.device:
        return self.placement.world.device

    @property
    def blocks(self) -> list[nn.Module]:
        return blocks_of(self.lm)

    def place(self, recompute: bool = False, in_fp32: Collection[str] = ()) -> None:
        """Patches the model's modules, and moves or shards its weights. Frozen ones named in `in_fp32` stay fp32."""
        fuse(decoder_of(self.lm), self.fused_ops)
        recurrent.follow_trees(decoder_of(self.lm))
        experts.take_over(decoder_of(self.lm), self.placement)
        self.num_routers = routing.watch_routers(decoder_of(self.lm))
        if rope.length_threshold(self.text_config):
            rope.encode_rows_apart(decoder_of(self.lm))
        for module in self.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device))
        self.sharded = self.placement.shards(self)
        if self.sharded:
            self._weightless_copies = [self.weightless_copy()]
        blocks = self.blocks
        if recompute:
            for block in blocks:
                block.forward = partial(_recomputed, block)
        if not is_gpu(self.device) and not self.sharded:
            # Spares each micro-batch a gradient as large as the table, of which it touches a few rows.
            self.lm.get_input_embeddings().sparse = True
        self.placement.place(self, blocks, in_fp32, experts.expert_weights(self))
        self.weights = dict(self.named_parameters())

    def weightless_copy(self) -> "Backbone":
        """Returns a copy of the modules without weights, to be filled by `set_weight`."""
        if self._weightless_copies:  # FSDP's modules cannot be copied, so a sharded backbone has made one beforehand.
            return self._weightless_copies[0].weightless_copy()
        same: dict[int, Any] = {
            id(self.placement): self.placement,
            id(self.vision): self.vision,
            id(self._weightless_copies): [],
        }
        for weight in self.parameters():
            same[id(weight)] = nn.Parameter(torch.empty(0, device=self.device), requires_grad=False)
        return copy.deepcopy(self, same)

    def forward(self, work: Callable[[], T], adapter: str | None = None, autocast: bool = True) -> T:
        """Runs `work` with a LoRA `adapter` active. All reads of weights go through here, so that FSDP gathers them."""
        autocast = autocast and self.placement.dtype == torch.bfloat16
        with using_adapter(adapter), torch.autocast(self.device.type, torch.bfloat16, enabled=autocast):
            return work()

    def drop_gathered(self) -> None:
        """Frees gathered weights, which FSDP keeps after a forward-only pass, even once the shards change.

        Do not name this `reshard`. FSDP would hide it with its own method, which leaves out the blocks.
        """
        for module in self._fsdp_units():
            module.reshard()

    def set_gradient_sync(self, enabled: bool) -> None:
        """Sets whether the next backward pass reduces sharded gradients. Until one does, they add up unsharded."""
        for module in self._fsdp_units():
            module.set_requires_gradient_sync(enabled, recurse=False)

    def _fsdp_units(self) -> list[Any]:
        if not self.sharded:
            return []
        return [module for module in self.modules() if hasattr(module, "set_requires_gradient_sync")]

    @contextmanager
    def unsharded(self, weight_overrides: Mapping[str, Tensor] | None = None) -> Iterator["Backbone"]:
        """Yields the model with gathered weights, or their overrides, to run without collectives. All workers enter."""
        if not self.sharded and not weight_overrides:
            yield self
            return
        while len(self._weightless_copies) < 2:  # One may be sampling in a thread when the other is needed.
            self._weightless_copies.append(self.weightless_copy())
        filled = self._weightless_copies[bool(weight_overrides)]
        filled.capabilities = self.capabilities
        weights = {**self.weights, **(weight_overrides or {})}
        try:
            for name in self.weights:
                filled.set_weight(name, weights[name], self.placement.dtype)
            yield filled
        finally:
            filled.drop_weights()

    def set_weight(self, name: str, weight: Tensor, dtype: torch.dtype | None) -> None:
        """Sets a parameter to `weight`, sharing its memory unless it has to be gathered or cast."""
        if weight.is_floating_point():
            self.get_parameter(name).data = full_tensor(weight, dtype)
        else:  # A 4-bit weight carries its own scales, and never changes.
            owner, _, attribute = name.rpartition(".")
            setattr(self.get_submodule(owner), attribute, weight)

    def drop_weights(self) -> None:
        for weight in self.parameters():
            if type(weight) is nn.Parameter:
                weight.data = weight.new_empty(0)

    def softmax(self, temperature: float = 1.0, banned: Tensor | None = None) -> Softmax:
        config = self.text_config
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return Softmax(scale, getattr(config, "final_logit_softcapping", None), temperature, banned)

    def with_default_attention(self) -> Any:
        """Switches back to transformers' own attention, and returns the model."""
        set_attention_name(self.text_config, self.default_attention)
        return self.lm

    def embed(self, tokens: Tensor, positions: Tensor, images: Sequence[PackedImage] = ()) -> DecoderInput:
        """Returns the decoder's input for these tokens, with any images embedded."""
        if self.vision is None:
            return DecoderInput(tokens, positions)
        with ExitStack() as modes:
            if images and self.capabilities.cpu_kernels and self.vision.frozen and not has_matrix_unit():
                from surefoot.ops.cpu.encoder import EncoderAttention

                modes.enter_context(EncoderAttention())
            return self.vision.embed(self.lm, tokens, positions, images)

    def attention_of(self, layout: TreeLayout) -> TreeAttention:
        if self.capabilities.cpu_kernels:
            from surefoot.ops.cpu.tree import CpuTreeAttention

            return CpuTreeAttention(layout)
        return TreeAttention(layout, self.capabilities.flex_attention)

    def recurrence_of(self, layout: TreeLayout) -> Recurrence | None:
        if not self.state_bytes:
            return None
        return Recurrence.of_tree(layout, self.device)

    def forward_packed(
        self, row: DecoderInput, attend: AttentionFunction, recurrence: Recurrence | None = None, router: bool = False
    ) -> DecoderOutput:
        """Runs a row of packed sequences through the decoder with our attention. Recurrent layers need `recurrence`."""
        set_attention_name(self.text_config, attention.NAME)
        options: dict[str, Any] = {"surefoot_attend": attend, "surefoot_positions": row.positions}
        if recurrence:
            recurrence.has_cpu_kernels = self.capabilities.cpu_kernels
            options[recurrent.KEYWORD] = recurrence
        if row.positions.ndim == 1:
            position_ids = row.positions[None]  # [1, tokens]
        else:
            position_ids = row.positions.T[:, None]  # [3, 1, tokens]
        return self.run_decoder(row.inputs[None], router, position_ids=position_ids, **options)

    def run_decoder(self, inputs: Tensor, router: bool, logits: bool = False, **options: Any) -> DecoderOutput:
        """Runs the decoder on ids, [rows, tokens], or embeddings. The output has the rows end to end."""
        if inputs.is_floating_point():
            options["inputs_embeds"] = inputs
        else:
            options["input_ids"] = inputs
        if router:
            options["output_router_logits"] = True
        with at_positions(inputs, options.get("position_ids")):
            if logits:
                output = self.lm(use_cache=False, **options)
                states = output.logits
            else:
                output = decoder_of(self.lm)(use_cache=False, **options)
                states = output.last_hidden_state
        router_logits = None
        if router and getattr(output, "router_logits", None):
            router_logits = torch.stack([layer.reshape(-1, layer.shape[-1]) for layer in output.router_logits], 1)
        return DecoderOutput(states.flatten(0, 1), router_logits)


def _recomputed(block: nn.Module, *inputs: Any, **options: Any) -> Any:
    state = current_state()

    def forward(*inputs: Any, **options: Any) -> Any:
        with holding(state):  # The backward pass runs this again, after the pass has ended.
            return type(block).forward(block, *inputs, **options)

    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    return checkpoint(forward, *inputs, use_reentrant=False, **options)
