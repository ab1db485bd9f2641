"""The `transformers` engine: `generate` with the model's own cache, one prompt at a time, and our draw."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from surefoot.models.model import Model
from surefoot.ops.draw import draw
from surefoot.ops.head import Softmax
from surefoot.sampling.base import Deliver, Draft, Request


@dataclass
class TransformersSampler:
    stop_ids: frozenset[int]

    @torch.no_grad()
    def generate(self, model: Model, requests: Sequence[Request], deliver: Deliver, greedy: bool = False) -> None:
        from transformers import GenerationConfig

        lm = model.network.stock()
        # `generate` fills unset options from the checkpoint's, which may hold a top_k or a repetition penalty.
        saved, lm.generation_config = lm.generation_config, GenerationConfig()
        try:
            for index in range(len(requests)):
                model.network(partial(self._complete, model, index, requests[index], deliver, greedy))
        finally:
            lm.generation_config = saved

    def shrink(self) -> bool:
        return False

    def _complete(self, model: Model, index: int, request: Request, deliver: Deliver, greedy: bool) -> None:
        device = model.network.device
        softmax = Softmax(temperature=model.temperature, banned=model.banned)
        keys = torch.tensor(list(request.keys), device=device)
        drafts = {sibling: Draft(request.max_tokens, self.stop_ids) for sibling in range(len(keys))}

        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            positions = torch.full_like(keys, ids.shape[1] - len(request.prompt))
            tokens, chosen = draw(softmax.logprobs(logits), keys, positions, greedy)
            for sibling, (token, logprob) in enumerate(zip(tokens.tolist(), chosen.tolist(), strict=True)):
                if sibling in drafts and (completion := drafts[sibling].extend(token, logprob)) is not None:
                    del drafts[sibling]
                    deliver(index, sibling, completion)
            return torch.zeros_like(logits).scatter(1, tokens[:, None], 1.0)

        def all_done(ids: Tensor, logits: Tensor, **_: object) -> Tensor:
            return torch.full((len(keys),), not drafts, device=device)

        ids = torch.as_tensor(request.prompt, dtype=torch.int64, device=device).repeat(len(keys), 1)
        model.network.lm.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=request.max_tokens,
            do_sample=False,
            use_cache=True,
            synced_gpus=False,
            logits_processor=[choose],
            stopping_criteria=[all_done],
        )
