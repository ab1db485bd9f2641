"""A role's view of a network. Policy, reference, critic and reward model are all a `Model`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.batch import Batch, Scores
from surefoot.models import lora
from surefoot.models.network import Network
from surefoot.ops.attention import Rule, packed_attention
from surefoot.ops.head import Softmax, logits_in_chunks, score_in_chunks
from surefoot.parallel.ulysses import Slice


@dataclass(frozen=True)
class Model:
    network: Network
    adapter: str | None = None
    head: str | None = None
    """The name of a scalar head, or None for the language-model head."""
    temperature: float = 1.0
    banned: Tensor | None = None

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
    def unsharded(self) -> Iterator["Model"]:
        with self.network.unsharded() as network:
            lora.activate(network.lm, self.adapter)
            yield replace(self, network=network)

    def score(self, batch: Batch, hits: bool = False) -> Scores:
        """With `hits`, the values are 1 where the target is the likeliest token and 0 elsewhere."""
        lora.activate(self.network.lm, self.adapter)
        return Scores(*self.network(lambda: self._score(batch, hits)))

    def _score(self, batch: Batch, hits: bool) -> tuple[Tensor, ...]:
        network, team = self.network, self.network.placement.world.team

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
            attention = partial(packed_attention, spans=batch.spans, rule=rule)
            return part.attend(attention, query, key, value) if team.size > 1 else attention(query, key, value)

        if team.size > 1:
            part = Slice(team, len(batch.tokens))
            hidden, held = (
                network.run_packed(part.cut(batch.tokens), part.cut(batch.positions), attend),
                part.holds(batch.sources),
            )
            scores = self._read(hidden[batch.sources[held] - part.start], batch.targets[held], hits)
            return tuple(part.join(score, held) for score in scores)
        if network.packed:
            hidden = network.run_packed(batch.tokens, batch.positions, attend)
        else:
            hidden = network.run_rows(batch, logits=not (self.head or network.plain_head))
        return self._read(hidden[batch.sources], batch.targets, hits)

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
            best = [logits.argmax(1) for _, logits in logits_in_chunks(hidden, layer.weight, layer.bias)]
            return (torch.cat([targets[:0], *best]) == targets).float(), nothing
        kind = self.network.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
        return score_in_chunks(hidden, layer.weight, layer.bias, targets, self.softmax, dtype)

    @torch.no_grad()
    def explain_overflow(self, tokens: np.ndarray) -> str:
        """Names the first layer whose output on `tokens` is not finite. The model must be unsharded."""
        broken: list[str] = []

        def watch(name: str, module: nn.Module, inputs: object, output: object) -> None:
            first = output[0] if isinstance(output, tuple) else output
            if isinstance(first, Tensor) and not first.isfinite().all():
                broken.append(name)

        lm = self.network.stock()
        hooks = [module.register_forward_hook(partial(watch, name)) for name, module in lm.named_modules()]
        try:
            ids = torch.as_tensor(tokens, dtype=torch.int64, device=self.network.device)[None]
            self.network(lambda: lm.base_model(input_ids=ids) if self.head else lm(input_ids=ids, logits_to_keep=1))
        finally:
            for hook in hooks:
                hook.remove()
        where = f"The first layer whose output is not finite is {broken[0]}." if broken else "Its layers are finite."
        if self.network.placement.dtype != torch.float32:
            return f"{where} Try precision=fp32, or a lower optim.lr."
        return f"{where} Check the model's weights, or lower optim.lr."
