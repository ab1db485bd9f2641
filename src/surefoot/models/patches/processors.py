"""Loads and saves a vision-language model's processor without its video part, which would need torchvision."""

import json
from pathlib import Path
from typing import Any

from surefoot.config.sections import Images
from surefoot.data.image_processor import ImageProcessor
from surefoot.errors import InputError, first_line
from surefoot.models.base_files import find_file, read_json, write_json
from surefoot.models.spec import ModelSpec

FAMILIES = ("idefics3", "ovis2", "ovis2_5", "qwen2_5_vl", "glm4v")
"""The supported vision families, whose images reach the decoder as embeddings and positions alone."""
_PROCESSOR_FILE = "processor_config.json"
_IMAGE_PROCESSOR_FILE = "preprocessor_config.json"


def load_image_processor(spec: ModelSpec, tokenizer: Any, settings: Images) -> ImageProcessor | None:
    """Loads a vision model's processor, and gives `tokenizer` its chat template, which knows images."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

    if spec.config.model_type not in FAMILIES:
        return None
    name_or_path = spec.base
    revision = spec.revision
    files = (_IMAGE_PROCESSOR_FILE, _PROCESSOR_FILE)
    if spec.adapter and any(find_file(spec.adapter, name, spec.adapter_revision) for name in files):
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


def save_processor(image_processor: ImageProcessor, target: Path) -> None:
    """Writes the run's image processor settings over the base model's in the folder `target`, if they differ."""
    live = image_processor.processor.image_processor
    settings = json.loads(live.to_json_string())
    combined = read_json(target / _PROCESSOR_FILE)
    original = combined.get("image_processor") or read_json(target / _IMAGE_PROCESSOR_FILE)
    if original and json.loads(type(live).from_pretrained(target).to_json_string()) == settings:
        return
    settings |= {key: original[key] for key in ("image_processor_type", "processor_class") if key in original}
    write_json(target / _IMAGE_PROCESSOR_FILE, settings)
    if "image_processor" in combined:
        write_json(target / _PROCESSOR_FILE, combined | {"image_processor": settings})
