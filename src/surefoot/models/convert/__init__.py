"""Converts FP8 and custom-code checkpoints for transformers, once, into a cache. Their own code is never run."""

import hashlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from surefoot.errors import InputError, first_line
from surefoot.models.base_files import write_cached
from surefoot.models.convert import baichuan, chatglm, fp8, ovis
from surefoot.models.convert.base import Conversion, Unmappable, write_weights

_SMALL_FILES = ["*.json", "*.model", "*.txt", "*.jinja", "tokenization_*.py"]


def _converter(config: dict[str, Any]) -> Callable[[dict[str, Any], Path], Conversion] | None:
    if config.get("model_type") == "ovis2_5" and "llm_config" in config:
        return ovis.ovis2_5
    converters = {"baichuan": baichuan.convert, "chatglm": chatglm.convert, "ovis": ovis.ovis2}
    return converters.get(config.get("model_type", ""))


def converted_folder(
    place: str, config: dict[str, Any], given: str, weights: bool = True, revision: str | None = None
) -> str:
    """Returns a model folder that transformers can load: a converted copy, or `place` if it needs no conversion."""
    convert = _converter(config)
    if convert is None:
        return place
    try:
        source = _download(place, _SMALL_FILES, revision)
        conversion = convert(config, source)
        files = []
        if weights:
            files = _weight_files(place, revision)
        task = f"Mapping {given} to transformers' {conversion.config.model_type}"
        write = partial(_write, conversion, files)
        target = cached_folder(place, source, config, files, task, write, conversion.version)
    except Unmappable as reason:
        raise InputError(f"{given} cannot be mapped to one of transformers' classes: {reason}.") from None
    except ImportError as error:
        raise InputError(f"{given} needs a newer transformers, so upgrade it. {first_line(error)}") from None
    except (OSError, KeyError) as error:
        raise InputError(f"{given} could not be mapped to transformers' classes. {first_line(error)}") from None
    return str(target)


def dequantized_folder(
    place: str, config: dict[str, Any], given: str, remote_code: bool, revision: str | None = None
) -> str:
    """Returns the folder of a cached copy of an FP8 checkpoint with plain weights."""
    patterns = list(_SMALL_FILES)
    if remote_code:
        patterns.append("*.py")
    try:
        source = _download(place, patterns, revision)
        files = _weight_files(place, revision)
        write = partial(fp8.write_dequantized, config, source, files)
        return str(cached_folder(place, source, config, files, f"Dequantising {given}", write))
    except Unmappable as reason:
        raise InputError(f"{given} cannot be dequantised: {reason}. Use the model's bf16 checkpoint.") from None
    except OSError as error:
        raise InputError(f"{given} could not be dequantised into $HF_HOME/surefoot. {first_line(error)}") from None


def cached_folder(
    place: str,
    source: Path,
    config: dict[str, Any],
    files: list[Path],
    task: str,
    write: Callable[[Path], None],
    version: int = 1,
) -> Path:
    """Returns the cache folder of a converted model, which `write` fills unless it did so for the same weight files."""
    stamps = []
    for file in files:
        status = file.stat()
        stamps.append((file.name, status.st_size, status.st_mtime_ns))
    digest = hashlib.sha256(json.dumps([version, str(source), config, stamps]).encode()).hexdigest()[:12]
    return write_cached(f"{Path(place).name}-{digest}", task, write)


def _write(conversion: Conversion, files: list[Path], staging: Path) -> None:
    for part in (conversion.config, conversion.tokenizer, *conversion.extras):
        part.save_pretrained(staging)
    for name, content in conversion.files.items():
        (staging / name).write_text(json.dumps(content))
    write_weights(files, conversion.tensors, staging)


def _download(place: str, patterns: list[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    if Path(place).is_dir():
        return Path(place)
    return Path(snapshot_download(place, revision=revision, allow_patterns=patterns))


def _weight_files(place: str, revision: str | None) -> list[Path]:
    for pattern in ("model*.safetensors", "pytorch_model*.bin"):
        files = sorted(_download(place, [pattern], revision).glob(pattern))
        if files:
            return files
    raise Unmappable("it has no model*.safetensors or pytorch_model*.bin")
