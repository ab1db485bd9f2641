"""Finds out what a model name or folder holds, without loading weights."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.errors import InputError, first_line

HEAD_FILE = "score.safetensors"
"""The head of a reward model for which transformers has no classifier class."""
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model")


@dataclass(frozen=True)
class Folder:
    given: str
    """As the user wrote it, with the setting: `model=runs/sft`."""
    base: str
    """Where the full weights are."""
    adapter: str | None
    config: Any
    is_classifier: bool
    remote_code: bool = False
    quantized: str | None = None
    """The checkpoint of which `base` is a dequantised copy."""

    @property
    def has_tower(self) -> bool:
        return getattr(self.config, "vision_config", None) is not None

    @property
    def needs_own_head(self) -> bool:
        """Whether a scalar head goes on the language model, and into `HEAD_FILE`, for want of a classifier class."""
        from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

        if self.has_tower or Path(self.adapter or self.base, HEAD_FILE).exists():
            return True
        if self.remote_code and "AutoModelForSequenceClassification" in getattr(self.config, "auto_map", {}):
            return False
        return type(self.config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

    @property
    def kind(self) -> str:
        kind = "a reward model (sequence classifier)" if self.is_classifier else "a language model"
        return f"a LoRA adapter for {kind}" if self.adapter else kind

    @property
    def context(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        places = [place for place in (self.adapter, self.base) if place]
        for place in places:
            if not Path(place).is_dir() or any((Path(place) / name).exists() for name in _TOKENIZER_FILES):
                try:
                    return AutoTokenizer.from_pretrained(place, trust_remote_code=self.remote_code)
                except Exception as error:
                    if place == self.base:
                        raise InputError(f"{self.given}: cannot load its tokenizer. {first_line(error)}") from None
        raise InputError(f"{self.given} has no tokenizer. Save one there with tokenizer.save_pretrained(folder).")

    def fingerprint(self) -> str:
        """Tells whether a resumed run has the same weights, wherever they now lie. Reads a few samples of them."""
        marks = []
        for place in filter(None, (self.quantized or self.base, self.adapter)):
            checksum = 0
            for path in sorted([*Path(place).glob("*.safetensors"), *Path(place).glob("*model*.bin")]):
                with path.open("rb") as file:
                    for eighth in range(8):
                        file.seek(path.stat().st_size * eighth // 8)
                        checksum = zlib.crc32(file.read(2**18), checksum)
            marks.append(f"weights {checksum:08x}" if Path(place).is_dir() else place)
        return " + ".join(marks)


def find(name: str, setting: str = "model", remote_code: bool = False, weights: bool = True) -> Folder:
    """Without `weights`, none are fetched or mapped, and the folder may have none."""
    from transformers import AutoConfig, PreTrainedConfig

    from surefoot.models.convert import dequantized_folder, fp8, native_folder

    given = f"{setting}={name}"
    place = _locate(name, given)
    adapter = _adapter_config(place, given)
    base = place
    if adapter is not None:
        base = adapter.get("base_model_name_or_path") or ""
        given_base = f"{given} is a LoRA adapter, and its base model {base!r} (see adapter_config.json)"
        base = _locate(base, given_base)
    quantized = None
    try:
        written = PreTrainedConfig.get_config_dict(base)[0]
        if weights and fp8.is_fp8(written):
            quantized = base
            base = dequantized_folder(base, written, given, remote_code)
        base = base if remote_code else native_folder(base, written, given, weights)
        config = AutoConfig.from_pretrained(base, trust_remote_code=remote_code)
    except InputError:
        raise
    except OSError as error:
        raise InputError(
            f"{given}: {base} is neither a folder here nor a Hub model that can be reached. Check the spelling, the "
            f"network, and HF_TOKEN for a gated model. ({first_line(error)})"
        ) from None
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(f"{given} comes with its own code. If you trust it, set remote_code=true.") from None
        raise InputError(f"{given}: transformers cannot read this model's config. {first_line(error)}") from None
    is_classifier = any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ())
    if adapter is not None:
        is_classifier = adapter.get("task_type") == "SEQ_CLS"
    is_classifier = is_classifier or Path(place, HEAD_FILE).exists()
    return Folder(given, base, None if adapter is None else place, config, is_classifier, remote_code, quantized)


def _locate(name: str, given: str) -> str:
    path = Path(name).expanduser()
    if not name or not path.is_dir():
        is_hub_name = name and name.count("/") <= 1 and name[0] not in "./~" and not path.exists()
        if is_hub_name and not ("/" in name and path.parent.is_dir() and path.parent.name in ("runs", "models")):
            return name
        raise InputError(f"{given}: there is no such folder. Give a model's folder, a run's folder or a Hub name.")
    if (path / "final").is_dir():
        path = path / "final"
    if (path / "config.json").exists() or (path / "adapter_config.json").exists():
        return str(path.resolve())
    if (path / "checkpoints").is_dir() or (path / "manifest.json").exists():
        raise InputError(f"{given} is a checkpoint or an unfinished run. Use `surefoot export {name} --to DIR` first.")
    found = ", ".join(sorted(child.name for child in path.iterdir())[:8]) or "nothing"
    raise InputError(f"{given} holds no config.json, adapter_config.json or final/, so it is no model. Found: {found}.")


def _adapter_config(place: str, given: str) -> dict[str, Any] | None:
    from transformers.utils import find_adapter_config_file

    try:
        path = find_adapter_config_file(place)
    except (OSError, ValueError):
        return None  # Reading the model's config will fail too, and say why.
    try:
        return json.loads(Path(path).read_bytes()) if path else None
    except ValueError as error:
        raise InputError(f"{given}: {path} is not valid JSON ({error}).") from None
