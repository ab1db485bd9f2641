"""The `transformers` engine: `generate` with the model's own cache, one prompt at a time, and our draw."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from surefoot.batch import PackedImage
from surefoot.device import is_out_of_memory
from surefoot.errors import RunError, first_line
from surefoot.groups import ImageSpan
from surefoot.models.backbone import Backbone
from surefoot.models.model import Model
from surefoot.models.patches.rope import long_rope_threshold
from surefoot.models.patches.vision import decoder_of
from surefoot.sampling.completion import StopRules
from surefoot.sampling.grammar import allowed_tokens
from surefoot.sampling.in_process import InProcessEngine, Request
from surefoot.sampling.sampler import RowParams, SamplerFeatures, sample


class TransformersEngine(InProcessEngine):
    model: Model

    def __init__(self, stop_rules: StopRules) -> None:
        super().__init__(stop_rules)
        self.waiting: dict[tuple[Any, ...], list[Request]] = {}
        """The waiting requests, grouped by prompt."""
        self.gathered_weights = ExitStack()

    def update_weights(self, model: Model, weight_overrides: Mapping[str, Tensor] | None = None) -> None:
        self.sleep()
        self.model = self.gathered_weights.enter_context(model.unsharded(weight_overrides))

    def sleep(self) -> None:
        self.waiting = {}
        self.gathered_weights.close()

    def add(self, request: Request) -> None:
        key = (request.params.group, request.prompt.tobytes(), *(image.identity for image in request.images))
        self.waiting.setdefault(key, []).append(request)

    def step(self) -> None:
        """Runs transformers' `generate` to the end for all waiting requests that share the oldest one's prompt."""
        from transformers import GenerationConfig

        siblings = [request for request in self.waiting.pop(next(iter(self.waiting))) if not request.future.done()]
        if not siblings:
            return
        lm = self.model.backbone.with_default_attention()
        # `generate` fills unset options from the checkpoint's, which may hold a top_k or a repetition penalty.
        saved = lm.generation_config
        lm.generation_config = GenerationConfig()
        try:
            self.model.run(partial(_complete, self.model, siblings))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(f"Out of memory while sampling; lower rollout.max_tokens. ({first_line(error)})") from None
        finally:
            lm.generation_config = saved
        self.decode_passes += max(len(request.completion.tokens) for request in siblings)
        for request in siblings:
            request.finish(tokens_prefilled=len(request.prompt))


def _complete(model: Model, siblings: Sequence[Request]) -> None:
    backbone = model.backbone
    prompt = siblings[0].prompt
    softmax = model.softmax_of_own_logits
    params = [request.params for request in siblings]
    row_params = RowParams.of(params, backbone.device)
    drawn_earlier = torch.tensor([len(row.earlier) for row in params], device=backbone.device)  # [siblings]

    def is_finished() -> bool:
        return all(request.completion.finish_reason for request in siblings)

    def sample_next(ids: Tensor, logits: Tensor) -> Tensor:
        # ids: [siblings, length], logits: [siblings, vocab]
        positions = drawn_earlier + ids.shape[1] - len(prompt)
        masks = [None if each.completion.finish_reason else each.completion.next_masks()[0] for each in siblings]
        allowed = allowed_tokens(masks, logits.shape[1], logits.device)
        drawn = sample(logits, softmax, row_params, positions, SamplerFeatures.of(params), allowed)
        for request, *draws in zip(siblings, *(tensor[:, None].tolist() for tensor in drawn), strict=True):
            if not request.completion.finish_reason:
                request.completion.extend(*draws)
        # `generate` takes the argmax of these, which is the token that was drawn.
        return torch.zeros_like(logits).scatter(1, drawn.tokens[:, None], 1.0)

    def all_done(ids: Tensor, logits: Tensor, **_: object) -> Tensor:
        return torch.full((len(siblings),), is_finished(), device=backbone.device)

    def generate_until(ids: Tensor, length: int) -> Tensor:
        with _with_images(backbone, ids, siblings[0].images):
            return backbone.lm.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=length - ids.shape[1],
                do_sample=False,
                use_cache=True,
                synced_gpus=False,
                logits_processor=[sample_next],
                stopping_criteria=[all_done],
            )

    ids = torch.as_tensor(prompt, dtype=torch.int64, device=backbone.device).repeat(len(siblings), 1)
    length = len(prompt) + max(row.max_tokens for row in params)
    threshold = long_rope_threshold(backbone.text_config)
    if threshold and not backbone.vision and len(prompt) <= threshold < length - 1:
        # Past the threshold all positions are encoded anew, so the cache is made again.
        ids = generate_until(ids, threshold + 1)
    if not is_finished():
        generate_until(ids, length)


def _with_images(backbone: Backbone, ids: Tensor, images: Sequence[ImageSpan]) -> AbstractContextManager[Any]:
    """Returns a context in which transformers' `generate` gets the trainer's own image embeddings and positions."""
    if not backbone.vision:
        return nullcontext()
    siblings, length = ids.shape
    packed_images = [PackedImage(image, image.start, length) for image in images]
    row = backbone.embed(ids[0], torch.arange(length, device=ids.device), packed_images)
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
