"""Turns pictures into the decoder's inputs, by letting the model's own code run as far as its decoder.

So each family's towers, markers and multimodal positions stay transformers' business.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surefoot.batch import Placed
from surefoot.data.pictures import Pictures
from surefoot.groups import Picture

CACHE_BYTES = 2**31


class Row(NamedTuple):
    """What a decoder is fed, with tokens along the first dimension."""

    inputs: Tensor
    """Ids, or embeddings."""
    positions: Tensor
    """One number per token, or three where positions are multimodal."""


class _Seen(NamedTuple):
    """A picture's tokens as the decoder gets them."""

    places: Tensor
    embeddings: Tensor
    """For those places. The other tokens are ordinary ones."""
    positions: Tensor | None


class _AtDecoder(Exception):
    pass


def has_tower(lm: Any) -> bool:
    return getattr(lm.config, "vision_config", None) is not None


def _wraps_decoder(lm: Any) -> bool:
    return has_tower(lm) or hasattr(lm.config, "text_config")


def decoder_of(lm: Any) -> Any:
    decoder = lm.base_model
    if _wraps_decoder(lm):
        decoder = lm.get_decoder()
    if hasattr(decoder, "lm_head"):  # Llama 4 names the whole language model as either.
        return getattr(decoder, "model", decoder)
    return decoder


def tower_of(lm: Any) -> Iterator[tuple[str, nn.Module]]:
    """All that lies before the decoder, by name: the image and audio encoders and their projections."""
    decoder = decoder_of(lm)
    if not _wraps_decoder(lm):
        return
    prefix = "" if lm.base_model is lm else f"{lm.base_model_prefix}."
    for name, module in lm.base_model.named_children():
        if module is not lm.get_output_embeddings() and decoder not in module.modules():
            yield prefix + name, module


class Vision:
    def __init__(self, pictures: Pictures, frozen: bool) -> None:
        """A frozen tower's results are kept, and roles that have the same tower share one `Vision`."""
        self.pictures, self.frozen = pictures, frozen
        self.cache: dict[Any, _Seen] = {}
        self.cached_bytes = 0

    def forget(self) -> None:
        self.cache, self.cached_bytes = {}, 0

    def row(self, lm: Any, tokens: Tensor, positions: Tensor, placed: Sequence[Placed]) -> Row:
        embeddings = lm.get_input_embeddings()(tokens)
        if not self.frozen and torch.is_grad_enabled():
            # Sharded workers sum the same gradients, whether or not they had an image.
            weights = (weight for _, module in tower_of(lm) for weight in module.parameters() if weight.requires_grad)
            embeddings = embeddings + 0 * sum(weight.flatten()[0] for weight in weights)
        places, features = [], []
        for picture, start, reach in placed:
            seen, stop = self._see(lm, picture), start + len(picture.tokens)
            places.append(seen.places + start)
            features.append(seen.embeddings)
            if seen.positions is not None:
                positions = positions if positions.ndim > 1 else positions[:, None].repeat(1, 3)
                positions[start:stop] = positions[start] + seen.positions.to(positions.device)
                positions[stop:reach] += int(seen.positions.max()) + 1 - len(picture.tokens)
        if placed:
            embeddings = embeddings.index_copy(
                0, torch.cat(places).to(tokens.device), torch.cat(features).to(embeddings)
            )
        return Row(embeddings, positions)

    def _see(self, lm: Any, picture: Picture) -> _Seen:
        if not self.frozen:
            return self._encode(lm, picture)
        key = picture.source if isinstance(picture.source, str | bytes) else id(picture.source)
        if (seen := self.cache.get(key)) is None:
            if self.cached_bytes > CACHE_BYTES:
                self.forget()
            with torch.no_grad():
                places, embeddings, positions = self._encode(lm, picture)
            seen = self.cache[key] = _Seen(
                places.cpu(), embeddings.cpu(), None if positions is None else positions.cpu()
            )
            self.cached_bytes += embeddings.nbytes
        return seen

    def _encode(self, lm: Any, picture: Picture) -> _Seen:
        def stop(module: nn.Module, arguments: object, options: dict[str, Any]) -> None:
            raise _AtDecoder(options["inputs_embeds"][0], options.get("position_ids"))

        device = lm.get_input_embeddings().weight.device
        inputs = {name: value.to(device) for name, value in self.pictures.model_inputs(picture).items()}
        hook = decoder_of(lm).register_forward_pre_hook(stop, with_kwargs=True)
        try:
            lm.base_model(**inputs, use_cache=False)
        except _AtDecoder as reached:
            embeddings, positions = reached.args
        finally:
            hook.remove()
        places = (embeddings != lm.get_input_embeddings()(inputs["input_ids"][0])).any(1).nonzero()[:, 0]
        return _Seen(places, embeddings[places], None if positions is None else positions[-3:, 0].T)
