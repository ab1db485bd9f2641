"""The `transformers` engine: `generate` with the model's own cache, one prompt at a time, and our draw."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from surefoot.batch import Placed
from surefoot.models.model import Model
from surefoot.models.network import Network
from surefoot.models.rope import long_rope_threshold
from surefoot.models.vision import decoder_of
from surefoot.ops.draw import draw
from surefoot.ops.head import Softmax
from surefoot.sampling.base import Deliver, Draft, Request, Sampler


@dataclass
class TransformersSampler(Sampler):
    stop_ids: frozenset[int]

    @torch.no_grad()
    def generate(self, model: Model, requests: Sequence[Request], deliver: Deliver, greedy: bool = False) -> None:
        from transformers import GenerationConfig

        lm = model.network.stock()
        # `generate` fills unset options from the checkpoint's, which may hold a top_k or a repetition penalty.
        saved, lm.generation_config = lm.generation_config, GenerationConfig()
        try:
            for index in range(len(requests)):
                model.run(partial(self._complete, model, index, requests[index], deliver, greedy))
        finally:
            lm.generation_config = saved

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

        def extended(ids: Tensor, length: int) -> Tensor:
            with _with_pictures(model.network, ids[0], request) if model.network.vision else nullcontext():
                return model.network.lm.generate(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=length - ids.shape[1],
                    do_sample=False,
                    use_cache=True,
                    synced_gpus=False,
                    logits_processor=[choose],
                    stopping_criteria=[all_done],
                )

        ids = torch.as_tensor(request.prompt, dtype=torch.int64, device=device).repeat(len(keys), 1)
        length = len(request.prompt) + request.max_tokens
        threshold = long_rope_threshold(model.network.text_config)
        if threshold and not model.network.vision and len(request.prompt) <= threshold < length - 1:
            # Past the threshold all positions are encoded anew, so the cache is made again.
            ids = extended(ids, threshold + 1)
        if drafts:
            extended(ids, length)


def _with_pictures(network: Network, prompt: Tensor, request: Request) -> AbstractContextManager[Any]:
    """Feeds the decoder the trainer's embeddings and positions, since models keep offsets from their last call."""
    placed = [Placed(picture, picture.start, len(prompt)) for picture in request.pictures]
    row, calls = network.row(prompt, torch.arange(len(prompt), device=prompt.device), placed), count()

    def feed(module: object, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        rows, age = len(request.keys), next(calls)
        positions = (row.positions.amax().view(1) + age if age else row.positions).movedim(0, -1)
        options["position_ids"] = positions.unsqueeze(-2).expand(*positions.shape[:-1], rows, -1)
        return arguments, options if age else options | {"inputs_embeds": row.inputs.expand(rows, -1, -1)}

    return decoder_of(network.lm).register_forward_pre_hook(feed, with_kwargs=True)
