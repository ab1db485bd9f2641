"""Saves a tokenizer by editing its base's files: the added tokens, the named tokens and the chat template."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from surefoot.data.template.defaults import Source
from surefoot.models.base_files import TOKENIZER_FILES, read_json, write_json

_CONFIG = "tokenizer_config.json"
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")


def save_tokenizer(tokenizer: Any, chat_template: Source | None, target: Path, remote_code: bool) -> None:
    """Saves a tokenizer by editing its base model's files in `target`, or if that fails, by writing new ones."""
    stored = _load(target, remote_code)
    if stored is not None and _tokens_of(stored) != _tokens_of(tokenizer):
        _add_tokens(tokenizer, stored, target)
        _name_tokens(tokenizer, stored, target)
        stored = _load(target, remote_code)
    if stored is None or _tokens_of(stored) != _tokens_of(tokenizer) or _rules_of(stored) != _rules_of(tokenizer):
        stale: Sequence[str] = TOKENIZER_FILES
        if stored is not None and stored.get_vocab().items() <= tokenizer.get_vocab().items():
            stale = ["special_tokens_map.json", "chat_template.*"]
        for pattern in stale:
            for file in target.glob(pattern):
                file.unlink()
        tokenizer.save_pretrained(target)
        stored = tokenizer
    if chat_template and chat_template != stored.chat_template:
        write_chat_template(chat_template, target)


def write_chat_template(chat_template: Source, folder: Path) -> None:
    """Writes a chat template to every file of a model's folder in which some library looks for it."""
    named = chat_template if isinstance(chat_template, dict) else {"default": chat_template}
    others = folder / "additional_chat_templates"
    shutil.rmtree(others, ignore_errors=True)
    for name, source in named.items():
        file = folder / "chat_template.jinja"
        if name != "default":
            others.mkdir(exist_ok=True)
            file = others / f"{Path(name).name}.jinja"
        file.write_text(source, encoding="utf-8")
    entry: Any = chat_template
    if isinstance(chat_template, dict):
        entry = [{"name": name, "template": source} for name, source in named.items()]
    write_json(folder / _CONFIG, read_json(folder / _CONFIG) | {"chat_template": entry})
    for name in _PROCESSOR_FILES:
        content = read_json(folder / name)
        if "chat_template" in content and "default" in named:
            write_json(folder / name, content | {"chat_template": named["default"]})


def _load(folder: Path, remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    with suppress(Exception):  # Tokenizers raise anything for files that are missing or of another kind.
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=remote_code)
    return None


def _tokens_of(tokenizer: Any) -> tuple[Any, ...]:
    return _added_tokens(tokenizer), tokenizer.special_tokens_map, len(tokenizer)


def _added_tokens(tokenizer: Any) -> dict[int, dict[str, Any]]:
    return {index: token.__getstate__() for index, token in sorted(tokenizer.added_tokens_decoder.items())}


def _rules_of(tokenizer: Any) -> dict[str, Any]:
    """Returns a tokenizer's full definition, or else its vocabulary, for comparing how two of them split text."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer.get_vocab()
    return json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}


def _add_tokens(tokenizer: Any, stored: Any, folder: Path) -> None:
    added = _added_tokens(tokenizer)
    known = _added_tokens(stored)
    if added == known:
        return
    decoder = {str(index): token for index, token in added.items()}
    write_json(folder / _CONFIG, read_json(folder / _CONFIG) | {"added_tokens_decoder": decoder})
    if content := read_json(folder / "tokenizer.json"):
        listed = [{"id": index, **token} for index, token in added.items()]
        write_json(folder / "tokenizer.json", content | {"added_tokens": listed})
    # Readers of a SentencePiece model look here for the tokens beyond it.
    file = folder / "added_tokens.json"
    if file.exists() or any(folder.glob("*.model")):
        new = {token["content"]: index for index, token in added.items() if index >= len(stored)}
        write_json(file, read_json(file) | new)


def _name_tokens(tokenizer: Any, stored: Any, folder: Path) -> None:
    changed = {}
    for role, token in tokenizer.special_tokens_map.items():
        if token != stored.special_tokens_map.get(role):
            changed[role] = token
    for name in (_CONFIG, "special_tokens_map.json"):
        if changed and (name == _CONFIG or (folder / name).exists()):
            write_json(folder / name, read_json(folder / name) | changed)
