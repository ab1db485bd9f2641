"""The JSON of vLLM's generate route: the body of a request, and the completion in its response."""

import base64
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from surefoot.errors import RunError
from surefoot.groups import ImageSpan
from surefoot.models.model import Model
from surefoot.ops.draw import derive_seed
from surefoot.sampling.base import Generation, SamplingParams
from surefoot.sampling.completion import Completion
from surefoot.sampling.vllm.client import Unreachable

MAX_BIASED_IDS = 1024
"""vLLM's limit on the `logit_bias` entries of one request."""


def masked_ids(model: Model) -> tuple[int, ...]:
    """Returns the banned token ids for the vLLM server to mask, if they are too many for a request's `logit_bias`."""
    if model.banned is None or len(model.banned) <= MAX_BIASED_IDS:
        return ()
    return tuple(model.banned.tolist())


def prompt_body(model: Model, prompt: np.ndarray, images: Sequence[ImageSpan]) -> dict[str, Any]:
    """Returns the prompt's part of a vLLM request body, its token ids and images, which a group's samples share."""
    token_ids, parts = _prompt_with_images(model, prompt, images)
    return {"token_ids": token_ids, "content_parts": parts or None, "return_token_ids": bool(parts)}


def sampling_body(model: Model, params: SamplingParams, stop_ids: frozenset[int]) -> dict[str, Any]:
    logit_bias = None
    if model.banned is not None and len(model.banned) <= MAX_BIASED_IDS:
        logit_bias = dict.fromkeys(model.banned.tolist(), -1e9)
    seed = params.seed
    if params.earlier:  # vLLM's generator cannot skip ahead, and would repeat the noise of the reply's first tokens.
        seed = derive_seed(seed, len(params.earlier))
    return {
        "seed": seed % 2**63,
        "temperature": params.temperature,
        "top_k": params.top_k,
        "top_p": params.top_p,
        "max_tokens": params.max_tokens,
        "stop_token_ids": sorted(stop_ids),
        "stop": list(params.stop),
        # vLLM then looks for the strings in the same text as we do.
        "detokenize": bool(params.stop),
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "ignore_eos": True,
        "logprobs": 0,
        "logit_bias": logit_bias,
        "structured_outputs": params.grammar and {"grammar": params.grammar.lark},
    }


def _prompt_with_images(
    model: Model, prompt: np.ndarray, images: Sequence[ImageSpan]
) -> tuple[list[int], list[dict[str, str]]]:
    """Returns the prompt with each image's tokens replaced by its tag, which vLLM expands, and the images as PNG."""
    token_ids = prompt.tolist()
    parts: list[dict[str, str]] = []
    for image in reversed(images):
        assert model.backbone.vision
        processor = model.backbone.vision.image_processor
        tag_ids = processor.processor.tokenizer(processor.tag, add_special_tokens=False)["input_ids"]
        token_ids[image.start : image.start + len(image.tokens)] = tag_ids
        png = io.BytesIO()
        processor.open(image).save(png, "PNG", compress_level=1)
        encoded = base64.b64encode(png.getvalue()).decode()
        parts.insert(0, {"type": "image_url", "url": f"data:image/png;base64,{encoded}"})
    return token_ids, parts


def parse_response(
    response: dict[str, Any], prompt: np.ndarray, has_images: bool, completion: Completion
) -> Generation:
    if has_images and response["prompt_token_ids"] != prompt.tolist():
        raise RunError("vLLM turns an image into other tokens than the trainer does. Use rollout.engine=native.")
    choice = response["choices"][0]
    logprobs = []
    for entry in (choice["logprobs"] or {}).get("content") or ():
        logprob = entry["logprob"]
        if logprob is None or logprob <= -9999:  # How vLLM writes what is not finite.
            logprob = math.nan
        logprobs.append(logprob)
    tokens = (choice["token_ids"] or [])[: len(logprobs)]
    completion.extend(tokens, logprobs[: len(tokens)])
    if not completion.finish_reason and tokens and choice.get("stop_reason") in completion.params.stop:
        completion.finish_reason = "stop_string"  # vLLM sees a leading space that our decoding drops.
    if not completion.finish_reason:
        raise Unreachable(f"it ended a completion early ({choice['finish_reason']})")
    details = (response.get("usage") or {}).get("prompt_tokens_details") or {}
    return completion.generation(tokens_prefilled=len(prompt) - (details.get("cached_tokens") or 0))
