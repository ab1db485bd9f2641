"""A role's view of a network. Policy, reference, critic and reward model are all a `Model`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.batch import Batch, Scores
from surefoot.groups import Completion, Group, Picture
from surefoot.models.fuse import compute_dtype
from surefoot.models.network import Hidden, Network
from surefoot.models.shapes import experts_per_token
from surefoot.models.vision import Row
from surefoot.ops.attention import PackedAttention
from surefoot.ops.head import Softmax, chunks, score_in_chunks
from surefoot.parallel.pack import pack
from surefoot.parallel.plan import Piece
from surefoot.parallel.ulysses import Slice

T = TypeVar("T")


@dataclass(frozen=True)
class Model:
    network: Network
    adapter: str | None = None
    head: str | None = None
    """The name of a scalar head, or None for the language-model head."""
    temperature: float = 1.0
    banned: Tensor | None = None
    router: float = 0.0
    """Weight of the load-balancing loss of a mixture of experts."""
    as_sampled: bool = False
    """Whether it scores each token as a sampler saw it. That matters where LongRoPE changes as a sequence grows."""

    @property
    def softmax(self) -> Softmax:
        return self.network.softmax(self.temperature, self.banned)

    def trained_weights(self) -> dict[str, nn.Parameter]:
        def is_own(name: str) -> bool:
            if name.startswith("heads."):
                return name.split(".")[1] == self.head
            return self.adapter is None or self.adapter in name.split(".")

        return {name: weight for name, weight in self.network.weights.items() if weight.requires_grad and is_own(name)}

    @contextmanager
    def unsharded(self, instead: Mapping[str, Tensor] | None = None) -> Iterator["Model"]:
        with self.network.unsharded(instead) as network:
            yield replace(self, network=network)

    def run(self, work: Callable[[], T]) -> T:
        """One pass of `work` over the network, with this role's adapter."""
        return self.network(work, self.adapter)

    def score(self, batch: Batch, hits: bool = False) -> Scores:
        """With `hits`, the values are 1 where the target is the likeliest token and 0 elsewhere."""
        return Scores(*self.run(lambda: self._score(batch, hits)))

    def _score(self, batch: Batch, hits: bool) -> tuple[Tensor, ...]:
        network, team = self.network, self.network.placement.world.team
        routed = self.router > 0 and torch.is_grad_enabled()
        if not network.packed:
            logits = not (self.head or network.plain_head)
            return self._scores(network.run_actions(batch, routed, logits, self.as_sampled), batch, slice(None), hits)
        row = network.row(batch.tokens, batch.positions, batch.pictures)
        attend = PackedAttention(batch.spans, network.use_flash)
        if team.size == 1:
            return self._scores(network.run_packed(row, attend, routed).at(batch.sources), batch, slice(None), hits)
        part = Slice(team, len(batch.tokens))
        held = part.holds(batch.sources)
        hidden = network.run_packed(Row(*map(part.cut, row)), partial(part.attend, attend), routed)
        scores = self._scores(hidden.at(batch.sources[held] - part.start), batch, held, hits, part.sum)
        return tuple(part.join(score, held) for score in scores)

    def _scores(
        self,
        hidden: Hidden,
        batch: Batch,
        held: Tensor | slice,
        hits: bool,
        total: Callable[[Tensor], Tensor] = lambda own: own,
    ) -> tuple[Tensor, ...]:
        """`hidden` is of the actions that this worker `held`, and `total` sums over the workers with the others."""
        scores = self._read(hidden.states, batch.targets[held], hits)
        if hidden.routers is None:
            return scores
        # Switch Transformer's loss, with the experts' loads taken per completion, so that no plan can change it.
        probs, owners = hidden.routers.float().softmax(2), batch.owners[held]
        chosen = torch.zeros_like(probs).scatter(2, probs.topk(experts_per_token(self.network.text_config))[1], 1.0)
        loads = total(probs.new_zeros(len(batch.lengths), *probs.shape[1:]).index_add(0, owners, chosen))
        return *scores, probs.shape[2] * (loads[owners] * probs).sum(2).mean(1) / batch.lengths[owners] ** 2

    def _read(self, hidden: Tensor, targets: Tensor, hits: bool) -> tuple[Tensor, Tensor]:
        nothing = hidden.new_zeros(len(hidden), dtype=torch.float32)
        if self.head:
            weight: Tensor = self.network.heads[self.head].get_parameter("weight")
            return (hidden.float() * weight.float()).sum(1), nothing
        if not self.network.plain_head:  # `hidden` is the model's own logits.
            softmax = Softmax(temperature=self.temperature, banned=self.banned)
            return ((hidden.argmax(1) == targets).float(), nothing) if hits else softmax.score(hidden, targets)
        layer = self.network.lm.get_output_embeddings()
        if hits:
            best = [layer(hidden[rows]).argmax(1) for rows in chunks(hidden, layer.weight)]
            return (torch.cat([targets[:0], *best]) == targets).float(), nothing
        return score_in_chunks(hidden, layer.weight, layer.bias, targets, self.softmax, compute_dtype(hidden))

    @torch.no_grad()
    def explain_overflow(self, group: Group, tail: np.ndarray, pictures: Sequence[Picture] = ()) -> str:
        """Names the first layer whose output on the prompt and `tail` is not finite. The model must be unsharded."""
        broken: list[str] = []

        def watch(name: str, module: nn.Module, inputs: object, output: object) -> None:
            first = output[0] if isinstance(output, tuple) else output
            if isinstance(first, Tensor) and not first.isfinite().all():
                broken.append(name)

        def run() -> None:
            hidden = network.run_rows(batch, logits=not (self.head or network.plain_head)).states
            if network.plain_head and not self.head:
                network.lm.get_output_embeddings()(hidden[-1:])

        network, tokens = self.network, np.append(tail, 0)
        alone = group.with_completions([Completion(tokens, np.zeros(len(tokens), bool), pictures=tuple(pictures))])
        batch = pack([alone], [Piece(0, (0,), 0)], network.device)
        if network.vision:
            network.vision.forget()  # So that the tower runs, and is watched.
        hooks = [module.register_forward_hook(partial(watch, name)) for name, module in network.lm.named_modules()]
        try:
            self.run(run)
        finally:
            for hook in hooks:
                hook.remove()
        where = f"The first layer whose output is not finite is {broken[0]}." if broken else "Its layers are finite."
        if self.network.placement.dtype != torch.float32:
            return f"{where} Try precision=fp32, or a lower optim.lr."
        return f"{where} Check the model's weights, or lower optim.lr."
