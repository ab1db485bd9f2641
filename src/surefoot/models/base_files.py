"""Gives a saved model its base's own files, changed only where training changed them.

What transformers writes in their place is misread by its older versions, by llama.cpp and by Ollama.
"""

import json
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from surefoot.errors import first_line, log

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_FILES = (
    "tokenizer*",
    "*vocab.*",
    "*.model",
    "*.tiktoken",
    "merges.txt",
    "tekken.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
OTHER_FILES = ("*processor_config.json", "LICEN[CS]E*", "[Ll]icen[cs]e*", "NOTICE*", "[Nn]otice*", "*USE_POLICY*")
"""Whatever else lies beside a model may be private, or describe the weights as they were before training."""
_DTYPE_KEYS = ("dtype", "torch_dtype")
_NOT_TRAINED = ("transformers_version", "_name_or_path", *_DTYPE_KEYS)


def find_file(name_or_path: str, name: str, revision: str | None) -> Path | None:
    from transformers.utils import cached_file

    try:
        return Path(cached_file(name_or_path, name, revision=revision))
    except (OSError, ValueError):
        return None


def local_folder(name_or_path: str, revision: str | None) -> Path | None:
    """Returns the local folder of a loaded model, unless it is gone, and downloads the files that loading skipped."""
    from huggingface_hub import is_offline_mode, snapshot_download

    file = find_file(name_or_path, CONFIG, revision)
    if file is None:
        return None
    if not Path(name_or_path).is_dir() and not is_offline_mode():
        patterns = [GENERATION_CONFIG, *_patterns_beside(file.parent)]
        try:
            snapshot_download(name_or_path, revision=revision, allow_patterns=patterns, ignore_patterns="*/*.py")
        except Exception as error:  # The Hub's errors have no common base, and none may cost a run its result.
            log.warning(f"Only the cached files of {name_or_path} are saved with the model ({first_line(error)}).")
    return file.parent


def copy_files(source: Path, target: Path, patterns: Iterable[str] | None = None) -> None:
    """Copies a model's files that match `patterns`: by default, all that belong beside its weights and configs."""
    for pattern in patterns or _patterns_beside(source):
        for file in source.glob(pattern):
            if file.is_file() and not file.name.startswith("."):
                copied = target / file.relative_to(source)
                copied.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copied)


def _patterns_beside(folder: Path) -> list[str]:
    patterns = [*TOKENIZER_FILES, *OTHER_FILES]
    if any("auto_map" in read_json(folder / name) for name in (CONFIG, "tokenizer_config.json")):
        patterns.append("*.py")
    return patterns


def write_once(target: Path, write: Callable[[Path], None]) -> None:
    """Creates a folder unless it exists, so that it appears only once `write` has filled it."""
    if target.is_dir():
        return
    staging = Path(f"{target}.partial")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        write(staging)
        staging.rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_cached(name: str, task: str, write: Callable[[Path], None]) -> Path:
    """Returns the folder of this name in surefoot's cache, which the first process to ask for it writes."""
    from filelock import FileLock
    from huggingface_hub import constants

    target = Path(constants.HF_HOME, "surefoot", name)
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        if not target.exists():
            log.info(f"{task}, once, into {target}")
            write_once(target, write)
    return target


def read_json(file: Path) -> dict[str, Any]:
    """Returns the object in a JSON file, or an empty dict if there is no such file."""
    if not file.is_file():
        return {}
    return json.loads(file.read_bytes())


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def restore_config(config: Any, base: Path, target: Path) -> None:
    """Replaces a saved model's config.json with its base model's original, if that can be made to mean the same."""
    content = read_json(base / CONFIG)
    written = read_json(target / CONFIG)
    if content.get("model_type") != written.get("model_type"):
        return

    def understood(folder: Path) -> dict[str, Any]:
        return _trained_part(type(config).from_json_file(folder / CONFIG).to_dict())

    wanted = understood(target)
    _apply_changes(content, understood(base), wanted)
    write_json(target / CONFIG, content)
    if understood(target) != wanted:
        write_json(target / CONFIG, written)
    set_dtype(target, "float32")


def _trained_part(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if key not in _NOT_TRAINED}
    return {key: _trained_part(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _apply_changes(content: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> None:
    for key in before.keys() - after.keys():
        content.pop(key, None)
    for key, value in after.items():
        if key in before and value == before[key]:
            continue
        if key == "text_config" and key in before:
            # Older multimodal configs have the decoder's settings at the top.
            _apply_changes(content.get(key) or content, before[key], value)
        elif key == "rope_parameters" and key not in content:  # Older readers know only these two names.
            rope = dict(value.get("full_attention", value))
            content["rope_theta"] = rope.pop("rope_theta", None)
            content["rope_scaling"] = rope
        else:
            content[key] = value


def set_dtype(folder: Path, dtype: str) -> None:
    """Names the weights' type in config.json, under the keys that it already uses."""

    def replace_in(settings: dict[str, Any]) -> None:
        for key, value in settings.items():
            if key in _DTYPE_KEYS and isinstance(value, str):
                settings[key] = dtype
            elif isinstance(value, dict):
                replace_in(value)

    content = read_json(folder / CONFIG)
    if not any(content.get(key) for key in _DTYPE_KEYS):
        content |= dict.fromkeys(_DTYPE_KEYS, dtype)
    replace_in(content)
    write_json(folder / CONFIG, content)
