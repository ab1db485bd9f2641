"""The `transformers` engine: `generate` with the model's own cache, one prompt at a time, and our draw."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from surefoot.batch import PackedImage
from surefoot.models.backbone import Backbone
from surefoot.models.model import Model
from surefoot.models.rope import long_rope_threshold
from surefoot.models.vision import decoder_of
from surefoot.ops.draw import draw
from surefoot.ops.head import Softmax
from surefoot.sampling.base import Engine, GenerationRequest, OnFinished, SequenceState


@dataclass
class TransformersEngine(Engine):
    stop_ids: frozenset[int]

    @torch.no_grad()
    def generate(
        self, model: Model, requests: Sequence[GenerationRequest], on_finished: OnFinished, greedy: bool = False
    ) -> None:
        from transformers import GenerationConfig

        lm = model.backbone.with_default_attention()
        # `generate` fills unset options from the checkpoint's, which may hold a top_k or a repetition penalty.
        saved = lm.generation_config
        lm.generation_config = GenerationConfig()
        try:
            for index, request in enumerate(requests):
                model.run(partial(self._complete, model, index, request, on_finished, greedy))
        finally:
            lm.generation_config = saved

    def _complete(
        self, model: Model, index: int, request: GenerationRequest, on_finished: OnFinished, greedy: bool
    ) -> None:
        device = model.backbone.device
        softmax = Softmax(temperature=model.temperature, banned=model.banned)
        seeds = torch.tensor(list(request.seeds), device=device)
        running = {sibling: SequenceState(request.max_tokens, self.stop_ids) for sibling in range(len(seeds))}

        def sample_next(ids: Tensor, logits: Tensor) -> Tensor:
            # ids: [siblings, length], logits: [siblings, vocab]
            positions = torch.full_like(seeds, ids.shape[1] - len(request.prompt))
            tokens, logprobs = draw(softmax.logprobs(logits), seeds, positions, greedy)
            for sibling, (token, logprob) in enumerate(zip(tokens.tolist(), logprobs.tolist(), strict=True)):
                if sibling not in running:
                    continue
                trajectory = running[sibling].extend(token, logprob)
                if trajectory is not None:
                    del running[sibling]
                    on_finished(index, sibling, trajectory)
            # `generate` takes the argmax of these, which is the token that was drawn.
            return torch.zeros_like(logits).scatter(1, tokens[:, None], 1.0)

        def all_done(ids: Tensor, logits: Tensor, **_: object) -> Tensor:
            return torch.full((len(seeds),), not running, device=device)

        def generate_until(ids: Tensor, length: int) -> Tensor:
            with _with_images(model.backbone, ids[0], request):
                return model.backbone.lm.generate(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=length - ids.shape[1],
                    do_sample=False,
                    use_cache=True,
                    synced_gpus=False,
                    logits_processor=[sample_next],
                    stopping_criteria=[all_done],
                )

        ids = torch.as_tensor(request.prompt, dtype=torch.int64, device=device).repeat(len(seeds), 1)
        length = len(request.prompt) + request.max_tokens
        threshold = long_rope_threshold(model.backbone.text_config)
        if threshold and not model.backbone.vision and len(request.prompt) <= threshold < length - 1:
            # Past the threshold all positions are encoded anew, so the cache is made again.
            ids = generate_until(ids, threshold + 1)
        if running:
            generate_until(ids, length)


def _with_images(backbone: Backbone, prompt: Tensor, request: GenerationRequest) -> AbstractContextManager[Any]:
    """Feeds the decoder the trainer's embeddings and positions, since models keep offsets from their last call."""
    if not backbone.vision:
        return nullcontext()
    images = [PackedImage(image, image.start, len(prompt)) for image in request.images]
    row = backbone.embed(prompt, torch.arange(len(prompt), device=prompt.device), images)
    siblings = len(request.seeds)
    steps = count()

    def replace_inputs(module: object, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        step = next(steps)
        is_prefill = step == 0
        positions = row.positions
        if not is_prefill:
            positions = row.positions.amax().view(1) + step
        positions = positions.movedim(0, -1)  # [..., tokens]
        kwargs["position_ids"] = positions.unsqueeze(-2).expand(*positions.shape[:-1], siblings, -1)
        if is_prefill:
            kwargs = kwargs | {"inputs_embeds": row.inputs.expand(siblings, -1, -1)}
        return args, kwargs

    return decoder_of(backbone.lm).register_forward_pre_hook(replace_inputs, with_kwargs=True)
