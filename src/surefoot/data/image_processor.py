"""A vision-language model's processor: which tokens stand for an image, and what its tower is fed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from surefoot.config.sections import Images
from surefoot.data import images
from surefoot.data.rows.messages import UnusableRow
from surefoot.errors import InputError, first_line
from surefoot.groups import ImageSpan


class ImageProcessor:
    def __init__(self, processor: Any, settings: Images, flaw: str = "") -> None:
        self.processor = processor
        self.settings = settings
        self.flaw = flaw
        """Why the model would not see images as it should, with the fix. Empty if it would."""
        self.tag: str = str(processor.image_token)
        """The placeholder that a chat template writes for an image."""
        self._tokens: dict[Any, np.ndarray] = {}

    def describe(self, source: Any) -> ImageSpan:
        size = images.measure(source, self.settings)
        try:
            layout = self._layout(size)
            if layout not in self._tokens:
                inputs = self._process(Image.new("RGB", size))
                self._tokens[layout] = inputs["input_ids"][0].numpy().astype(np.int32)
        except ValueError as error:
            raise UnusableRow(f"the model's processor refuses its image ({first_line(error)})") from None
        return ImageSpan(source, self._tokens[layout], images.digest(source))

    def _layout(self, size: tuple[int, int]) -> Any:
        """Returns a key that is equal for image sizes with the same tokens, to spare a processor run for each size."""
        image_processor = self.processor.image_processor
        if not hasattr(image_processor, "get_number_of_image_patches"):  # Ovis2's, in transformers 5.19 and before.
            return size
        width, height = size
        patches = image_processor.get_number_of_image_patches(height, width, {})
        if isinstance(patches, tuple) or hasattr(image_processor, "merge_size") or patches == 1:
            return patches
        return size

    def open(self, span: ImageSpan) -> Image.Image:
        try:
            return images.load(span.source, self.settings)
        except UnusableRow as reason:
            raise InputError(
                f"A row could be read when the run began, but now {reason}. Restore it, and resume."
            ) from None

    def model_inputs(self, span: ImageSpan) -> dict[str, Any]:
        inputs = self._process(self.open(span))
        if not np.array_equal(inputs["input_ids"][0].numpy(), span.tokens):
            raise InputError(f"The image {span.source!s:.200} has changed its size since the run began.")
        return inputs

    def _process(self, image: Image.Image) -> dict[str, Any]:
        with torch.device("cpu"):
            return dict(self.processor(text=[self.tag], images=[image], add_special_tokens=False, return_tensors="pt"))


def locate(tokens: np.ndarray, spans: Sequence[ImageSpan]) -> tuple[ImageSpan, ...]:
    """Finds each image's placeholder tokens in `tokens`, and returns the spans of whole ones with their starts."""
    token_bytes = 4
    haystack = tokens.astype(np.int32).tobytes()
    found = []
    offset = 0
    for span in spans:
        needle = span.tokens.tobytes()
        offset = haystack.find(needle, offset)
        while offset > 0 and offset % token_bytes:  # This match begins inside a token.
            offset = haystack.find(needle, offset + 1)
        if offset < 0:
            break
        found.append(replace(span, start=offset // token_bytes))
        offset += len(needle)
    return tuple(found)
