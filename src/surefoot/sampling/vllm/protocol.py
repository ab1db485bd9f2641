"""The JSON of vLLM's generate route: the body of a request, and the trajectory in its response."""

import base64
import io
import math
from typing import Any

from surefoot.errors import RunError
from surefoot.groups import Trajectory
from surefoot.models.model import Model
from surefoot.sampling.base import GenerationRequest, SequenceState
from surefoot.sampling.vllm.client import Unreachable, WeightUpdate


def request_body(
    model: Model, request: GenerationRequest, update: WeightUpdate, stop_ids: frozenset[int], greedy: bool
) -> dict[str, Any]:
    """What all siblings send. `with_seed` completes it."""
    token_ids, images = _prompt_with_images(model, request)
    temperature = model.temperature
    if greedy:
        temperature = 0.0
    logit_bias = None
    if model.banned is not None:
        logit_bias = dict.fromkeys(model.banned.tolist(), -1e9)
    body: dict[str, Any] = {}
    if update.adapter:
        body["model"] = update.version
    body["token_ids"] = token_ids
    body["content_parts"] = images or None
    body["return_token_ids"] = bool(images)
    body["sampling_params"] = {
        "temperature": temperature,
        "max_tokens": request.max_tokens,
        "stop_token_ids": sorted(stop_ids),
        "ignore_eos": True,
        "logprobs": 0,
        "detokenize": False,
        "logit_bias": logit_bias,
    }
    return body


def _prompt_with_images(model: Model, request: GenerationRequest) -> tuple[list[int], list[dict[str, str]]]:
    """Each image's tokens are replaced by its tag, which vLLM expands itself."""
    token_ids = request.prompt.tolist()
    images: list[dict[str, str]] = []
    for image in reversed(request.images):
        assert model.backbone.vision
        processor = model.backbone.vision.image_processor
        tag_ids = processor.processor.tokenizer(processor.tag, add_special_tokens=False)["input_ids"]
        token_ids[image.start : image.start + len(image.tokens)] = tag_ids
        png = io.BytesIO()
        processor.open(image).save(png, "PNG", compress_level=1)
        encoded = base64.b64encode(png.getvalue()).decode()
        images.insert(0, {"type": "image_url", "url": f"data:image/png;base64,{encoded}"})
    return token_ids, images


def with_seed(body: dict[str, Any], key: int) -> dict[str, Any]:
    sampling_params = body["sampling_params"] | {"seed": key % 2**63}
    return body | {"sampling_params": sampling_params}


def parse_response(response: dict[str, Any], request: GenerationRequest, stop_ids: frozenset[int]) -> Trajectory:
    if request.images and response["prompt_token_ids"] != request.prompt.tolist():
        raise RunError("vLLM turns an image into other tokens than the trainer does. Use rollout.engine=native.")
    choice = response["choices"][0]
    tokens = choice["token_ids"] or ()
    logprob_entries = (choice["logprobs"] or {}).get("content") or ()
    sequence = SequenceState(request.max_tokens, stop_ids)
    for token, entry in zip(tokens, logprob_entries, strict=False):
        logprob = entry["logprob"]
        if logprob is None or logprob <= -9999:  # How vLLM writes what is not finite.
            logprob = math.nan
        trajectory = sequence.extend(token, logprob)
        if trajectory:
            return trajectory
    raise Unreachable(f"it ended a completion early ({choice['finish_reason']})")
