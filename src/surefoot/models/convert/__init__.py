"""Maps checkpoints that come with their own code to transformers' classes, once, into a cache. None of it is run."""

import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from surefoot.errors import InputError, first_line, log
from surefoot.models.convert import baichuan, chatglm, ovis
from surefoot.models.convert.base import Conversion, Unmappable, write_weights

_VERSION = 1
_SMALL_FILES = ["*.json", "*.model", "*.txt", "*.jinja", "tokenization_*.py"]


def _converter(config: dict[str, Any]) -> Callable[[dict[str, Any], Path], Conversion] | None:
    if config.get("model_type") == "ovis2_5" and "llm_config" in config:
        return ovis.ovis2_5
    return {"baichuan": baichuan.convert, "chatglm": chatglm.convert, "ovis": ovis.ovis2}.get(
        config.get("model_type", "")
    )


def native_folder(place: str, config: dict[str, Any], given: str, weights: bool = True) -> str:
    """`place` itself if transformers reads it as it is."""
    from filelock import FileLock
    from huggingface_hub import constants

    if (convert := _converter(config)) is None:
        return place
    try:
        source = _download(place, _SMALL_FILES)
        conversion = convert(config, source)
        files = _weight_files(place) if weights else []
        stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        digest = hashlib.sha256(json.dumps([_VERSION, str(source), config, stamps]).encode()).hexdigest()[:12]
        target = Path(constants.HF_HOME, "surefoot", f"{Path(place).name}-{digest}")
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target}.lock"):
            if not target.exists():
                log.info(f"Mapping {given} to transformers' {conversion.config.model_type}, once, into {target}")
                _write(conversion, files, target)
    except Unmappable as reason:
        raise InputError(f"{given} cannot be mapped to one of transformers' classes: {reason}.") from None
    except ImportError as error:
        raise InputError(f"{given} needs a newer transformers, so upgrade it. {first_line(error)}") from None
    except (OSError, KeyError) as error:
        raise InputError(f"{given} could not be mapped to transformers' classes. {first_line(error)}") from None
    if conversion.caveat:
        log.warning(f"{given}: {conversion.caveat}")
    return str(target)


def _write(conversion: Conversion, files: list[Path], target: Path) -> None:
    draft = Path(f"{target}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    for part in (conversion.config, conversion.tokenizer, *conversion.extras):
        part.save_pretrained(draft)
    for name, content in conversion.files.items():
        (draft / name).write_text(json.dumps(content))
    write_weights(files, conversion.tensors, draft)
    draft.rename(target)


def _download(place: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    return Path(place if Path(place).is_dir() else snapshot_download(place, allow_patterns=patterns))


def _weight_files(place: str) -> list[Path]:
    for pattern in ("model*.safetensors", "pytorch_model*.bin"):
        if files := sorted(_download(place, [pattern]).glob(pattern)):
            return files
    raise Unmappable("it has no model*.safetensors or pytorch_model*.bin")
