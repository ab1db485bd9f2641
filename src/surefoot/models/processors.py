"""Loads and saves a vision-language model's processor without its video part, which would need torchvision."""

import json
import shutil
from pathlib import Path
from typing import Any

from surefoot.config.sections import Images
from surefoot.data.image_processor import ImageProcessor
from surefoot.errors import InputError, first_line
from surefoot.models.spec import ModelSpec

FAMILIES = ("idefics3", "ovis2", "ovis2_5", "qwen2_5_vl", "glm4v")
"""Their images reach the decoder as embeddings and positions alone, and the tests hold them to transformers."""
_PROCESSOR_FILE = "processor_config.json"
_IMAGE_PROCESSOR_FILE = "preprocessor_config.json"
_FILES = (_PROCESSOR_FILE, _IMAGE_PROCESSOR_FILE, "video_preprocessor_config.json")


def load_image_processor(spec: ModelSpec, tokenizer: Any, settings: Images) -> ImageProcessor | None:
    """Also gives `tokenizer` the processor's chat template, which is the one that knows images."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

    if spec.config.model_type not in FAMILIES:
        return None
    name_or_path = spec.base
    revision = spec.revision
    if spec.adapter and _find_file(spec.adapter, _IMAGE_PROCESSOR_FILE, spec.adapter_revision):
        name_or_path = spec.adapter
        revision = spec.adapter_revision
    processor_class = PROCESSOR_MAPPING[type(spec.config)]
    unchecked_class = type(
        processor_class.__name__, (processor_class,), {"check_argument_for_proper_class": lambda *_: None}
    )
    try:
        options = processor_class.get_processor_dict(name_or_path, revision=revision)[0]
        image_processor = AutoImageProcessor.from_pretrained(
            name_or_path, revision=revision, backend="pil", **settings.processor
        )
        length_options = {name: value for name, value in options.items() if name.startswith("image_seq_len")}
        processor = unchecked_class(image_processor=image_processor, tokenizer=tokenizer, **length_options)
    except Exception as error:
        raise InputError(f"{spec.given}: cannot load its image processor. {first_line(error)}") from None
    for name in settings.processor:
        if not hasattr(type(image_processor), name):
            raise InputError(f"images.processor.{name} is no option of {type(image_processor).__name__}.")
    tokenizer.chat_template = options.get("chat_template") or tokenizer.chat_template
    flaw = ""
    if getattr(spec.config, "has_original_tower", False):
        flaw = (
            f"{spec.given} comes from an original Ovis2 checkpoint, whose images transformers tiles and scales in "
            "another way. It takes text only. For images, use Ovis2.5 or a checkpoint in transformers' own layout."
        )
    return ImageProcessor(processor, settings, flaw)


def save_processor(spec: ModelSpec, image_processor: ImageProcessor | None, target: Path) -> None:
    """The base's own files, with the image settings that the run used."""
    for name in _FILES:
        source = _find_file(spec.base, name, spec.revision)
        if source:
            shutil.copyfile(source, target / name)
    if not image_processor:
        return
    (saved,) = image_processor.processor.image_processor.save_pretrained(target)
    combined = target / _PROCESSOR_FILE
    if not combined.exists():
        return
    settings = json.loads(combined.read_bytes())
    if "image_processor" in settings:
        settings["image_processor"] = json.loads(Path(saved).read_bytes())
        combined.write_text(json.dumps(settings))


def _find_file(name_or_path: str, name: str, revision: str | None) -> str | None:
    from transformers.utils import cached_file

    try:
        return cached_file(name_or_path, name, revision=revision)
    except OSError:
        return None
