"""A role's view of a backbone. Policy, reference, critic and reward model are all a `Model`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from surefoot.batch import ModelInput, Scores, Support
from surefoot.models.backbone import Backbone, DecoderOutput
from surefoot.models.lora.dropout import lora_dropout
from surefoot.models.lora.own_weights import head_product
from surefoot.models.moe.routing import Routing, using_routing
from surefoot.models.padded import forward_padded
from surefoot.models.patches.fuse import compute_dtype
from surefoot.models.patches.vision import DecoderInput
from surefoot.models.shapes import experts_per_token
from surefoot.ops.attention import AttentionFunction
from surefoot.ops.compiled_head import compiled_score_in_chunks
from surefoot.ops.divergence import TeacherOutput, score_against, score_against_in_chunks
from surefoot.ops.head import Softmax, chunks, score_in_chunks
from surefoot.parallel.ulysses import SequenceShard

T = TypeVar("T")


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


class _LocalOutput(NamedTuple):
    """The outputs that predict this worker's part of the targets. That is all of them, unless workers share a pass."""

    output: DecoderOutput
    is_local: Tensor | slice = slice(None)  # [loss tokens]
    gather: Callable[[Tensor], Tensor] = _unchanged
    """Gathers the values for this worker's targets into values for all targets."""
    experts: Tensor | None = None  # [its targets, routers, k]


@dataclass(frozen=True)
class Model:
    """All that a pass needs to know besides its tokens. Roles share a backbone, and nothing is switched on it."""

    backbone: Backbone
    adapter: str | None = None
    head: str | None = None
    """The name of a scalar head, or None for the language-model head."""
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    banned: Tensor | None = None
    """Token ids that are never drawn."""
    router_weight: float = 0.0
    """The weight of the load-balancing loss of a mixture of experts."""
    replays_experts: bool = False
    """Whether the sampler records each token's experts, and training passes replay them."""
    sampled_in: str | None = None
    """`int8` or `fp8`, if the native engine is to hold this role's weights and cache in 8 bits."""
    as_sampled: bool = False
    """Whether it scores each token as a sampler saw it. That matters where LongRoPE changes as a sequence grows."""
    teacher: "Model | None" = None
    """The model to distil from. With one, this model's scores include its `divergence` from it."""
    divergence: str = "reverse"
    ends: Tensor | None = None  # [end tokens]
    """Tokens that count as one: a target among them gets the log-prob of them all."""

    @property
    def is_packed(self) -> bool:
        """Whether the model runs packed sequences, which is the fast path."""
        return self.backbone.capabilities.packing

    @property
    def softmax(self) -> Softmax:
        return replace(self.backbone.softmax(self.temperature, self.banned), top_k=self.top_k, top_p=self.top_p)

    @property
    def softmax_of_own_logits(self) -> Softmax:
        """The softmax for the logits that transformers returns, which are already scaled and capped."""
        return replace(self.softmax, scale=1.0, softcap=None)

    @property
    def vocab_size(self) -> int:
        return self.backbone.text_config.vocab_size

    @property
    def experts_per_token(self) -> int:
        return experts_per_token(self.backbone.text_config)

    def trained_weights(self) -> dict[str, nn.Parameter]:
        weights = {}
        for name, weight in self.backbone.weights.items():
            if weight.requires_grad and self._owns(name):
                weights[name] = weight
        return weights

    def _owns(self, name: str) -> bool:
        if name.startswith("heads."):
            return name.split(".")[1] == self.head
        return self.adapter is None or self.adapter in name.split(".")

    @contextmanager
    def unsharded(self, weight_overrides: Mapping[str, Tensor] | None = None) -> Iterator["Model"]:
        with self.backbone.unsharded(weight_overrides) as backbone:
            yield replace(self, backbone=backbone)

    def run(self, work: Callable[[], T]) -> T:
        """Runs `work` as one forward pass over the shared weights, with this model's LoRA adapter active."""
        return self.backbone(work, self.adapter)

    def score(self, model_input: ModelInput, hits: bool = False, router: bool = False) -> Scores:
        """Returns the target tokens' log-probs or values from one forward pass. With `hits`, 1 if likeliest, else 0."""
        teacher = None
        if self.teacher:
            teacher = self.teacher._teach(model_input.hinted or model_input, self.divergence)
            if self.teacher.backbone is not self.backbone:
                self.teacher.backbone.drop_gathered()
        return self.run(lambda: self._score(model_input, hits, router, teacher))

    def _score(self, model_input: ModelInput, hits: bool, router: bool, teacher: TeacherOutput | None) -> Scores:
        output, is_local, gather, experts = self._decode(model_input, router)
        targets = model_input.targets[is_local]
        support = model_input.support[is_local]
        if teacher:
            teacher = teacher._replace(states=teacher.states[is_local])
            scores = self._scores_against(teacher, output.states, targets, support)
        else:
            scores = Scores(*self._values_and_entropy(output.states, targets, support, hits))
        if self.ends is not None:
            scores = scores._replace(values=self._with_one_end(scores.values, output.states, targets, support))
        if output.router_logits is not None:
            scores = scores._replace(router_probs=output.router_logits.float().softmax(2))
        return scores._replace(experts=experts).map(gather)

    def likeliest(self, model_input: ModelInput, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the targets' untempered log-probs, and the log-probs and ids [targets, count] of the likeliest."""

        def work() -> tuple[Tensor, Tensor, Tensor]:
            states = self._decode(model_input, router=False).output.states
            head = self.backbone.lm.get_output_embeddings()
            parts = []
            for rows in chunks(states, head.weight):
                if self.backbone.capabilities.plain_head:
                    logprobs = self.backbone.softmax(1.0, None).logprobs(head(states[rows]))
                else:
                    logprobs = states[rows].float().log_softmax(1)
                parts.append((logprobs.gather(1, model_input.targets[rows, None])[:, 0], *logprobs.topk(count, 1)))
            values, top_values, top_ids = map(torch.cat, zip(*parts, strict=True))
            return values, top_values, top_ids

        return self.run(work)

    def _with_one_end(self, values: Tensor, hidden: Tensor, targets: Tensor, support: Support) -> Tensor:
        assert self.ends is not None
        places = torch.isin(targets, self.ends).nonzero()[:, 0]  # [endings]
        rows = places.repeat_interleave(len(self.ends))  # [endings x end tokens]
        each_end, _ = self._values_and_entropy(hidden[rows], self.ends.repeat(len(places)), support[rows], hits=False)
        return values.index_copy(0, places, each_end.view(-1, len(self.ends)).logsumexp(1))

    def _decode(self, model_input: ModelInput, router: bool) -> _LocalOutput:
        backbone = self.backbone
        if not self.is_packed:
            wants_logits = not (self.head or backbone.capabilities.plain_head)
            return _LocalOutput(forward_padded(backbone, model_input, router, wants_logits, self.as_sampled))
        embedded = backbone.embed(model_input.tokens, model_input.positions, model_input.images)
        attend: AttentionFunction = backbone.attention_of(model_input.layout)
        places = model_input.logit_indices
        is_local: Tensor | slice = slice(None)
        gather: Callable[[Tensor], Tensor] = _unchanged
        cp_mesh = backbone.placement.world.cp_mesh
        if cp_mesh is not None:
            shard = SequenceShard(cp_mesh, len(model_input.tokens))
            embedded = DecoderInput(shard.slice(embedded.inputs), shard.slice(embedded.positions))
            attend = partial(shard.attend, attend)
            is_local = shard.contains(places)  # [loss tokens]
            gather = partial(shard.all_gather, is_local=is_local)
            places = places[is_local] - shard.start
        routing = self._routing(model_input, places, is_local)
        with using_routing(routing):
            output = backbone.forward_packed(embedded, attend, backbone.recurrence_of(model_input.layout), router)
        experts = None
        if routing:
            experts = routing.chosen()[places]
        return _LocalOutput(output.select(places, shared=True), is_local, gather, experts)

    def _routing(self, model_input: ModelInput, places: Tensor, is_local: Tensor | slice) -> Routing | None:
        if not self.backbone.capabilities.routing:
            return None
        if self.replays_experts and model_input.experts is not None:
            return Routing(places, model_input.experts[is_local])
        return Routing()

    @torch.no_grad()
    def _teach(self, model_input: ModelInput, divergence: str) -> TeacherOutput:
        backbone = self.backbone
        softmax = self.softmax if backbone.capabilities.plain_head else self.softmax_of_own_logits

        def work() -> tuple[Tensor, Tensor | None, Tensor | None]:
            output, _, gather, _ = self._decode(model_input, router=False)
            states = gather(output.states)
            if not backbone.capabilities.plain_head:
                return states, None, None
            states, weight, bias = head_product(backbone.lm.get_output_embeddings(), states)
            return states, _outlasting(weight, backbone), _outlasting(bias, backbone)

        with lora_dropout(0.0, 0, backbone.device):  # The teacher may be the student's own adapter.
            return TeacherOutput(*self.run(work), softmax, divergence, self.ends)

    def _scores_against(self, teacher: TeacherOutput, hidden: Tensor, targets: Tensor, support: Support) -> Scores:
        if self.backbone.capabilities.plain_head:
            hidden, weight, bias = head_product(self.backbone.lm.get_output_embeddings(), hidden)
            values, entropy, divergence = score_against_in_chunks(
                hidden, weight, bias, targets, support, self.softmax, teacher, compute_dtype(hidden)
            )
        else:
            values, entropy, divergence = score_against(hidden, targets, support, self.softmax_of_own_logits, teacher)
        return Scores(values, entropy, divergence=divergence)

    def _values_and_entropy(
        self, hidden: Tensor, targets: Tensor, support: Support, hits: bool
    ) -> tuple[Tensor, Tensor]:
        no_entropy = hidden.new_zeros(len(hidden), dtype=torch.float32)
        if self.head:
            head = self.backbone.heads[self.head].get_parameter("weight")  # [1, hidden size]
            return (hidden.float() * head.float()).sum(1), no_entropy
        if not self.backbone.capabilities.plain_head:  # `hidden` is the model's own logits.
            if hits:
                return (hidden.argmax(1) == targets).float(), no_entropy
            return self.softmax_of_own_logits.score(hidden, targets, support)
        lm_head = self.backbone.lm.get_output_embeddings()
        if hits:
            likeliest = [lm_head(hidden[rows]).argmax(1) for rows in chunks(hidden, lm_head.weight)]
            return (torch.cat([targets[:0], *likeliest]) == targets).float(), no_entropy
        softmax = self.softmax
        dtype = compute_dtype(hidden)
        hidden, weight, bias = head_product(lm_head, hidden)
        takes_all = not softmax.truncates and support.masks is None
        if "head" in self.backbone.capabilities.compiled and takes_all:
            return compiled_score_in_chunks(hidden, weight, bias, targets, softmax, dtype)
        if self.backbone.capabilities.cpu_kernels and takes_all:
            from surefoot.ops.cpu.softmax import score_chunk

            return score_in_chunks(hidden, weight, bias, targets, softmax, dtype, kernel=score_chunk)
        return score_in_chunks(hidden, weight, bias, targets, softmax, dtype, support)


def _outlasting(weight: Tensor | None, backbone: Backbone) -> Tensor | None:
    """Returns a detached weight that stays valid after its pass, when FSDP has freed what it gathered."""
    if weight is None:
        return None
    if backbone.sharded:
        return weight.detach().clone()
    return weight.detach()
