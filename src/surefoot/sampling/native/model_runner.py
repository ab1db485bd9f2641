"""Runs a scheduled pass through the model, and draws its tokens."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from surefoot.models.model import Model
from surefoot.models.moe.routing import Routing, using_routing
from surefoot.models.patches.vision import DecoderInput
from surefoot.models.shapes import head_size, key_width, layer_configs, query_width
from surefoot.ops.attention import AttentionFunction
from surefoot.ops.paged.cache import SCALE_BYTES, KVCache
from surefoot.ops.paged.plain import PlainPagedAttention
from surefoot.ops.paged.segments import Span
from surefoot.ops.paged.tables import TritonPagedAttention, queries_per_segment, segment_tables
from surefoot.ops.recurrence import Recurrence, StateCache
from surefoot.ops.truncation import BANNED_LOGIT
from surefoot.sampling.grammar import allowed_tokens
from surefoot.sampling.native.cpu_graphs import CpuGraphRunner
from surefoot.sampling.native.cuda_graphs import CudaGraphRunner, bucket_for
from surefoot.sampling.native.inputs import draw_rows, spans_of, state_parents, token_arrays, token_ids, with_images
from surefoot.sampling.native.sequence import Pass, PassResult
from surefoot.sampling.native.step_buffers import StepBuffers
from surefoot.sampling.sampler import Drawn, RowParams, SamplerFeatures, compiled_sample, cpu_sample, sample


class ModelRunner:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.backbone = model.backbone
        self.uses_kernels = self.backbone.capabilities.paged_kernels
        layers = layer_configs(self.backbone.text_config)
        self.cache = KVCache(len(layers), self.backbone.device)
        self.states = StateCache()
        self.group = max(query_width(layer) // key_width(layer) for layer in layers)
        self.head_bytes = max(map(head_size, layers)) * self.backbone.placement.dtype.itemsize
        self.vocab_size = model.vocab_size
        self.mask_buffers: dict[int, Tensor] = {}
        self.graphs: CudaGraphRunner | None = None
        self.cpu_graphs: CpuGraphRunner | None = None
        if self.backbone.capabilities.cpu_kernels and not (self.backbone.state_bytes or self.backbone.num_experts):
            self.cpu_graphs = CpuGraphRunner(lambda inputs, attention: self._forward(inputs, attention)[0])

    def use_graphs(self, max_tokens: int, cache_slots: int, may_fall_back: bool = True) -> None:
        """Turns on CUDA graphs for decoding passes of up to `max_tokens`."""
        self.graphs = CudaGraphRunner(self.backbone.device, may_fall_back)
        self.buffers = StepBuffers.static(bucket_for(max_tokens), cache_slots, self.backbone.device)
        self.expert_buffers = self._expert_buffers(bucket_for(max_tokens))

    def slot_share(self) -> float:
        """Returns the most memory that a slot of the cache takes, as a share of one in the compute precision."""
        if self.cache.dtype is None:
            return 1.0
        size = min(map(head_size, layer_configs(self.backbone.text_config)))
        return (size + SCALE_BYTES * (self.cache.dtype == torch.int8)) / size / self.backbone.placement.dtype.itemsize

    def release(self) -> None:
        if self.cpu_graphs:
            self.cpu_graphs.release()
        self.cache.release()
        self.states.release()

    def max_queries(self, is_prefill: bool) -> int:
        return queries_per_segment(self.group, self.head_bytes, is_prefill)

    def kernel_attention(
        self, spans: list[Span], positions: Tensor, new_slots: Tensor, is_prefill: bool
    ) -> AttentionFunction:
        def tables(max_queries: int) -> list[Tensor]:
            return list(map(self._tensor, segment_tables(spans, len(positions), max_queries)))

        if not self.backbone.capabilities.cpu_kernels:
            max_queries = self.max_queries(is_prefill)
            return TritonPagedAttention(self.cache, positions, new_slots, tables(max_queries), max_queries)
        from surefoot.ops.cpu.paged import MAX_QUERIES, CpuPagedAttention

        return CpuPagedAttention(self.cache, positions, new_slots, tables(MAX_QUERIES))

    def run(self, scheduled: Pass) -> PassResult:
        if self.uses_kernels and not scheduled.has_prefill and not self.backbone.state_bytes:
            drawn = self.model.run(partial(self._decode_on_device, scheduled))
        else:
            drawn = self.model.run(partial(self._single_step, scheduled))
        tokens, logprobs, num_kept, *experts = drawn
        result = PassResult(tokens.tolist(), logprobs.tolist(), num_kept.tolist())
        if experts:
            return result._replace(experts=experts[0].cpu().numpy())
        return result

    def _forward(
        self, inputs: DecoderInput, attention: AttentionFunction, recurrence: Recurrence | None = None
    ) -> list[Tensor]:
        """Returns the hidden states [tokens, hidden size] and, for routing replay, the experts [tokens, routers, k]."""
        if not self.model.replays_experts:
            return [self.backbone.forward_packed(inputs, attention, recurrence).states]
        routing = Routing()
        with using_routing(routing):
            hidden = self.backbone.forward_packed(inputs, attention, recurrence).states
        return [hidden, routing.chosen().to(torch.int16)]

    def _expert_buffers(self, tokens: int) -> list[Tensor]:
        if not self.model.replays_experts:
            return []
        shape = (tokens, self.backbone.num_routers, self.model.experts_per_token)
        return [torch.empty(shape, dtype=torch.int16, device=self.backbone.device)]

    def _tensor(self, numbers: np.ndarray | list[int]) -> Tensor:
        return torch.as_tensor(numbers, device=self.backbone.device)

    def _allowed(self, scheduled: Pass) -> Tensor | None:
        """Returns the tokens that grammars allow at each of a pass's draws, as [draws, vocab]."""
        masks = [mask for sequence, _, draft in scheduled.draws for mask in sequence.completion.next_masks(draft)]
        return allowed_tokens(masks, self.vocab_size, self.backbone.device)

    def _sample(
        self, hidden: Tensor, params: RowParams, positions: Tensor, features: SamplerFeatures, allowed: Tensor | None
    ) -> Drawn:
        logits = self.backbone.lm.get_output_embeddings()(hidden)  # [rows, vocab]
        if allowed is not None and self.model.softmax.softcap:  # The cap would bring a banned logit back.
            return sample(logits, self.model.softmax, params, positions, features, allowed)
        if allowed is not None:
            logits = torch.where(allowed, logits, BANNED_LOGIT)
        if self.backbone.capabilities.compiled_draw:
            return compiled_sample(logits, self.model.softmax, params, positions, features)
        if self.backbone.capabilities.cpu_kernels:
            return cpu_sample(logits, self.model.softmax, params, positions, features)
        return sample(logits, self.model.softmax, params, positions, features)

    def _single_step(self, scheduled: Pass) -> tuple[Tensor, ...]:
        graph_size = None
        if self.cpu_graphs and not scheduled.has_prefill:
            graph_size = self.cpu_graphs.size_for(scheduled.num_tokens)
        size = graph_size or scheduled.num_tokens
        arrays = token_arrays(scheduled, size)
        ids = token_ids(scheduled.chunks) + [0] * (size - scheduled.num_tokens)
        inputs = DecoderInput(self._tensor(ids), self._tensor(arrays.rotary_positions[0]))
        if self.backbone.vision and scheduled.has_prefill:
            inputs = with_images(self.backbone, scheduled, inputs)
        spans = spans_of(scheduled)
        attention: AttentionFunction
        if self.uses_kernels or self.backbone.capabilities.cpu_kernels:
            positions = self._tensor(arrays.positions[0])
            attention = self.kernel_attention(
                spans, positions, self._tensor(arrays.new_slots[0]), scheduled.has_prefill
            )
        else:
            attention = PlainPagedAttention(self.cache, spans)
        recurrence = None
        if self.backbone.state_bytes:
            recurrence = Recurrence(state_parents(scheduled), self.backbone.device, self.states, scheduled.state_saves)
        if self.cpu_graphs and graph_size:
            hidden, *experts = [self.cpu_graphs.run(inputs, attention)]
        else:
            hidden, *experts = self._forward(inputs, attention, recurrence)
        rows, draw_positions, params = draw_rows(scheduled)
        if not rows:
            return (hidden[:0, 0],) * 3
        row_params = RowParams.of(params, self.backbone.device)
        places = self._tensor(rows)
        features = SamplerFeatures.of(params)
        drawn = self._sample(
            hidden[places], row_params, self._tensor(draw_positions), features, self._allowed(scheduled)
        )
        return (*drawn, *(chosen[places] for chosen in experts))

    def _decode_on_device(self, scheduled: Pass) -> tuple[Tensor, ...]:
        """Runs all decoding steps of a pass with no host sync between them. Rows that end keep running."""
        device = self.backbone.device
        size = scheduled.num_tokens
        if self.graphs:
            size = bucket_for(size)
        max_queries = self.max_queries(is_prefill=False)
        tables = segment_tables(spans_of(scheduled), size, max_queries)
        graphs = self.graphs
        if graphs and self.buffers.holds(size, tables):
            buffers = self.buffers.first(size)
            outputs = [*buffers.drawn, *(buffer[:size] for buffer in self.expert_buffers)]
        else:
            graphs = None
            buffers = StepBuffers.fitting(size, tables, device)
            outputs = [*buffers.drawn, *self._expert_buffers(size)]
        params = draw_rows(scheduled).params
        features = SamplerFeatures.of(params)
        buffers.load(token_ids(scheduled.chunks), params, tables)
        by_step = self._tensor(np.stack(token_arrays(scheduled, size), 1))  # [steps, 4, size]
        results = [output.new_empty(scheduled.steps, *output.shape) for output in outputs]
        allowed = self._allowed(scheduled)
        if allowed is not None:
            allowed = self._in_mask_buffer(allowed, size)
        step = partial(self._decode_step, buffers, outputs, max_queries, features, allowed)
        for index in range(scheduled.steps):
            buffers.token_arrays.copy_(by_step[index])
            if graphs:
                graphs.run((size, features, self.cache.dtype, allowed is None), step)
            else:
                step()
            for result, output in zip(results, outputs, strict=True):
                result[index].copy_(output)
            buffers.token_ids.copy_(buffers.drawn.tokens)
        return tuple(result[:, : scheduled.num_tokens].transpose(0, 1).flatten(0, 1) for result in results)

    def _in_mask_buffer(self, allowed: Tensor, size: int) -> Tensor:
        """Copies a pass's masks to where the graph of its size reads them."""
        rows = 1 << (size - 1).bit_length()
        if rows not in self.mask_buffers:
            self.mask_buffers[rows] = allowed.new_ones(rows, self.vocab_size)
        self.mask_buffers[rows][: len(allowed)] = allowed
        return self.mask_buffers[rows][:size]

    def _decode_step(
        self,
        buffers: StepBuffers,
        outputs: list[Tensor],
        max_queries: int,
        features: SamplerFeatures,
        allowed: Tensor | None,
    ) -> None:
        positions, rotary_positions, new_slots, draw_positions = buffers.token_arrays
        attention = TritonPagedAttention(self.cache, positions, new_slots, buffers.tables, max_queries)
        hidden, *experts = self._forward(DecoderInput(buffers.token_ids, rotary_positions), attention)
        drawn = self._sample(hidden, buffers.params, draw_positions, features, allowed)
        for output, tensor in zip(outputs, (*drawn, *experts), strict=True):
            output.copy_(tensor)
