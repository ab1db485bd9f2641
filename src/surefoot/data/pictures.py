"""A vision-language model's processor: which tokens stand for an image, and what its tower is fed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from surefoot.config.schema import Images
from surefoot.data import images
from surefoot.data.messages import Unusable
from surefoot.errors import InputError, first_line
from surefoot.groups import Picture


class Pictures:
    def __init__(self, processor: Any, settings: Images) -> None:
        self.processor, self.settings = processor, settings
        self.tag: str = str(processor.image_token)
        """What a chat template writes for an image."""
        self._tokens: dict[Any, np.ndarray] = {}

    def describe(self, source: Any) -> Picture:
        size = images.measure(source, self.settings)
        try:
            if (layout := self._layout(size)) not in self._tokens:
                self._tokens[layout] = self._process(Image.new("RGB", size))["input_ids"][0].numpy().astype(np.int32)
        except ValueError as error:
            raise Unusable(f"the model's processor refuses its image ({first_line(error)})") from None
        return Picture(source, self._tokens[layout])

    def _layout(self, size: tuple[int, int]) -> Any:
        """Equal for sizes that get the same tokens. Running the processor on each size would be slow."""
        cutter = self.processor.image_processor
        patches = cutter.get_number_of_image_patches(size[1], size[0], {})
        return patches if isinstance(patches, tuple) or hasattr(cutter, "merge_size") or patches == 1 else size

    def open(self, picture: Picture) -> Image.Image:
        try:
            return images.load(picture.source, self.settings)
        except Unusable as reason:
            raise InputError(
                f"A row could be read when the run began, but now {reason}. Restore it, and resume."
            ) from None

    def model_inputs(self, picture: Picture) -> dict[str, Any]:
        inputs = self._process(self.open(picture))
        if not np.array_equal(inputs["input_ids"][0].numpy(), picture.tokens):
            raise InputError(f"The image {picture.source!s:.200} has changed its size since the run began.")
        return inputs

    def _process(self, image: Image.Image) -> dict[str, Any]:
        with torch.device("cpu"):
            return dict(self.processor(text=[self.tag], images=[image], add_special_tokens=False, return_tensors="pt"))


def locate(tokens: np.ndarray, pictures: Sequence[Picture]) -> tuple[Picture, ...]:
    """Those of the pictures that the sequence holds whole, each with its start."""
    haystack, found, at = tokens.astype(np.int32).tobytes(), [], 0
    for picture in pictures:
        while (at := haystack.find(picture.tokens.tobytes(), at)) > 0 and at % 4:
            at += 1
        if at < 0:
            break
        found.append(replace(picture, start=at // 4))
        at += picture.tokens.nbytes
    return tuple(found)
