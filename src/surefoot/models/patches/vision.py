"""Turns images into the decoder's inputs, by letting the model's own code run as far as its decoder.

So each family's towers, markers and multimodal positions stay transformers' business.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surefoot.batch import PackedImage
from surefoot.data.image_processor import ImageProcessor
from surefoot.groups import ImageSpan

CACHE_BYTES = 2**31


class DecoderInput(NamedTuple):
    """What a decoder is fed, with tokens along the first dimension."""

    inputs: Tensor
    """Token ids, or embeddings if the model takes images."""
    positions: Tensor
    """One number per token, or three where positions are multimodal."""


class _ImageFeatures(NamedTuple):
    """An image's tokens as the decoder gets them."""

    indices: Tensor  # [features]
    """The indices of the image's tokens that its features replace. The others are ordinary tokens."""
    embeddings: Tensor  # [features, hidden size]
    positions: Tensor | None  # [tokens, 3]


class _ReachedDecoder(Exception):
    """Ends the model's forward pass, with the decoder's inputs."""


def has_tower(lm: Any) -> bool:
    return getattr(lm.config, "vision_config", None) is not None


def _wraps_decoder(lm: Any) -> bool:
    return has_tower(lm) or hasattr(lm.config, "text_config")


def blocks_of(lm: Any) -> list[nn.Module]:
    lists = [child for child in decoder_of(lm).modules() if isinstance(child, nn.ModuleList)]
    return list(max(lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters())))


def decoder_of(lm: Any) -> Any:
    decoder = lm.base_model
    if _wraps_decoder(lm):
        decoder = lm.get_decoder()
    if hasattr(decoder, "lm_head"):  # Llama 4 names the whole language model as either.
        return getattr(decoder, "model", decoder)
    return decoder


def tower_of(lm: Any) -> Iterator[tuple[str, nn.Module]]:
    """Yields the modules before the decoder, by name: the image and audio encoders and their projections."""
    decoder = decoder_of(lm)
    if not _wraps_decoder(lm):
        return
    prefix = "" if lm.base_model is lm else f"{lm.base_model_prefix}."
    for name, module in lm.base_model.named_children():
        if module is not lm.get_output_embeddings() and decoder not in module.modules():
            yield prefix + name, module


class VisionEncoder:
    def __init__(self, image_processor: ImageProcessor, frozen: bool) -> None:
        """Encodes images for the decoder, and caches the vision tower's outputs if it is `frozen`."""
        self.image_processor = image_processor
        self.frozen = frozen
        self.cache: dict[bytes, _ImageFeatures] = {}
        self.cached_bytes = 0

    def clear_cache(self) -> None:
        self.cache = {}
        self.cached_bytes = 0

    def embed(self, lm: Any, tokens: Tensor, positions: Tensor, images: Sequence[PackedImage]) -> DecoderInput:
        embeddings = lm.get_input_embeddings()(tokens)  # [tokens, hidden size]
        if not self.frozen and torch.is_grad_enabled():
            # Sharded workers sum the same gradients, whether or not they had an image.
            embeddings = embeddings + 0 * sum(weight.flatten()[0] for weight in _trained_tower_weights(lm))
        if not images:
            return DecoderInput(embeddings, positions)
        indices = []
        replacements = []
        for image, start, subtree_end in images:
            features = self._features(lm, image)
            indices.append(features.indices + start)
            replacements.append(features.embeddings)
            if features.positions is None:
                continue
            if positions.ndim == 1:
                positions = positions[:, None].repeat(1, 3)
            end = start + len(image.tokens)
            positions[start:end] = positions[start] + features.positions.to(positions.device)
            positions[end:subtree_end] += int(features.positions.max()) + 1 - len(image.tokens)
        embeddings = embeddings.index_copy(
            0, torch.cat(indices).to(tokens.device), torch.cat(replacements).to(embeddings)
        )
        return DecoderInput(embeddings, positions)

    def _features(self, lm: Any, image: ImageSpan) -> _ImageFeatures:
        if not self.frozen:
            return self._encode(lm, image)
        features = self.cache.get(image.identity)
        if features is None:
            if self.cached_bytes > CACHE_BYTES:
                self.clear_cache()
            with torch.no_grad():
                indices, embeddings, positions = self._encode(lm, image)
            if positions is not None:
                positions = positions.cpu()
            features = _ImageFeatures(indices.cpu(), embeddings.cpu(), positions)
            self.cache[image.identity] = features
            self.cached_bytes += embeddings.nbytes
        return features

    def _encode(self, lm: Any, image: ImageSpan) -> _ImageFeatures:
        def stop(module: nn.Module, arguments: object, options: dict[str, Any]) -> None:
            raise _ReachedDecoder(options["inputs_embeds"][0], options.get("position_ids"))

        device = lm.get_input_embeddings().weight.device
        inputs = {name: value.to(device) for name, value in self.image_processor.model_inputs(image).items()}
        hook = decoder_of(lm).register_forward_pre_hook(stop, with_kwargs=True)
        try:
            lm.base_model(**inputs, use_cache=False)
        except _ReachedDecoder as reached:
            embeddings, positions = reached.args
        finally:
            hook.remove()
        indices = (embeddings != lm.get_input_embeddings()(inputs["input_ids"][0])).any(1).nonzero()[:, 0]
        if positions is not None:
            positions = positions[-3:, 0].T
        return _ImageFeatures(indices, embeddings[indices], positions)


def _trained_tower_weights(lm: Any) -> Iterator[Tensor]:
    for _, module in tower_of(lm):
        for weight in module.parameters():
            if weight.requires_grad:
                yield weight
