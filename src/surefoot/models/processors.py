"""Loads and saves a vision-language model's processor without its video part, which would need torchvision."""

import json
import shutil
from pathlib import Path
from typing import Any

from surefoot.config.schema import Images
from surefoot.data.pictures import Pictures
from surefoot.errors import InputError, first_line
from surefoot.models.folders import Folder

FAMILIES = ("idefics3", "ovis2", "ovis2_5", "qwen2_5_vl", "glm4v")
"""Their images reach the decoder as embeddings and positions alone, and the tests hold them to transformers."""
_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def load_pictures(folder: Folder, tokenizer: Any, settings: Images) -> Pictures | None:
    """Also gives `tokenizer` the processor's chat template, which is the one that knows images."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

    if folder.config.model_type not in FAMILIES:
        return None
    place = folder.adapter if folder.adapter and _file(folder.adapter, _FILES[1]) else folder.base
    kind = PROCESSOR_MAPPING[type(folder.config)]
    unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    try:
        options = kind.get_processor_dict(place)[0]
        cutter = AutoImageProcessor.from_pretrained(place, backend="pil", **settings.processor)
        known = {name: value for name, value in options.items() if name.startswith("image_seq_len")}
        processor = unchecked(image_processor=cutter, tokenizer=tokenizer, **known)
    except Exception as error:
        raise InputError(f"{folder.given}: cannot load its image processor. {first_line(error)}") from None
    if unknown := [name for name in settings.processor if not hasattr(type(cutter), name)]:
        raise InputError(f"images.processor.{unknown[0]} is no option of {type(cutter).__name__}.")
    tokenizer.chat_template = options.get("chat_template") or tokenizer.chat_template
    return Pictures(processor, settings)


def save_processor(base: str, pictures: Pictures | None, target: Path) -> None:
    """The base's own files, with the image settings that the run used."""
    for name in _FILES:
        if source := _file(base, name):
            shutil.copyfile(source, target / name)
    if pictures:
        (saved,) = pictures.processor.image_processor.save_pretrained(target)
        combined = target / _FILES[0]
        if combined.exists() and "image_processor" in (settings := json.loads(combined.read_bytes())):
            combined.write_text(json.dumps(settings | {"image_processor": json.loads(Path(saved).read_bytes())}))


def _file(place: str, name: str) -> str | None:
    from transformers.utils import cached_file

    try:
        return cached_file(place, name)
    except OSError:
        return None
