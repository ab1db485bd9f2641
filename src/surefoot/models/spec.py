"""Finds out what a model name or folder holds, without loading weights."""

import json
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.config.parse import merge
from surefoot.config.revisions import by_repository, is_commit
from surefoot.errors import InputError, first_line
from surefoot.models.base_files import find_file, read_json
from surefoot.models.overrides import OVERRIDES_FILE, differences, overridden

HEAD_FILE = "score.safetensors"
"""The head of a reward model for which transformers has no classifier class."""
PROOF_FILE = "proof.json"
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "astra")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model")


@dataclass(frozen=True)
class ModelSpec:
    given: str
    """The setting and value as the user wrote them, such as `model=runs/sft`."""
    base: str
    """The folder or Hub name of the full weights."""
    adapter: str | None
    config: Any
    is_classifier: bool
    remote_code: bool = False
    quantized: str | None = None
    """The checkpoint of which `base` is a dequantised copy."""
    revision: str | None = None
    """The revision of `base`, if that is on the Hub."""
    adapter_revision: str | None = None
    add_tokens: tuple[str, ...] = ()
    has_own_weights: bool = False
    """Whether its adapter holds whole modules or some tokens' embeddings, besides LoRA's matrices and a head."""
    changes_base: bool = False
    """Whether PEFT changes the base's weights when it loads the adapter, as it does for PiSSA."""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """The settings in which `config` differs from the config that lies with `base`."""
    is_changed: bool = False
    """Whether `model_config` has made it another model than the one that was saved."""

    def with_overrides(self, overrides: Mapping[str, Any]) -> "ModelSpec":
        """Returns the spec with these changes to its config."""
        config = overridden(self.config, overrides)
        changes = differences(self.config.to_dict(), config.to_dict())
        return replace(self, config=config, overrides=merge(self.overrides, changes), is_changed=bool(changes))

    @property
    def is_own_adapter(self) -> bool:
        """Whether the model is a LoRA adapter that surefoot has trained, and so one that runs without being merged."""
        return bool(self.adapter) and any(Path(str(self.adapter), name).exists() for name in (PROOF_FILE, "step.txt"))

    @property
    def may_grow(self) -> bool:
        """Whether the model may have embeddings for added tokens that its base model lacks."""
        return bool(self.add_tokens) or self.has_own_weights

    @property
    def has_tower(self) -> bool:
        return getattr(self.config, "vision_config", None) is not None

    @property
    def needs_own_head(self) -> bool:
        """Whether a reward model's scalar head is saved in its own file, as transformers has no classifier for it."""
        from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

        if self.has_tower or Path(self.adapter or self.base, HEAD_FILE).exists():
            return True
        if self.remote_code and "AutoModelForSequenceClassification" in getattr(self.config, "auto_map", {}):
            return False
        return type(self.config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

    @property
    def kind(self) -> str:
        kind = "a language model"
        if self.is_classifier:
            kind = "a reward model (sequence classifier)"
        if self.adapter:
            return f"a LoRA adapter for {kind}"
        return kind

    @property
    def context(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def has_base_of(self, other: "ModelSpec") -> bool:
        """Returns whether two specs have the same base weights. Each run keeps a copy, so their folders may differ."""
        if self.overrides != other.overrides:
            return False
        if self.base == other.base:
            return self.revision == other.revision
        checksums = {sampled_checksum(Path(spec.base)) for spec in (self, other)}
        return len(checksums) == 1 and 0 not in checksums

    def added_ids(self, tokenizer: Any) -> list[int]:
        """Returns the ids of `add_tokens`, and of the last tokens if an adapter may have added them."""
        ids = set(tokenizer.convert_tokens_to_ids(list(self.add_tokens)))
        if self.has_own_weights:
            ids.add(len(tokenizer) - 1)
        return sorted(ids)

    def stop_ids(self) -> tuple[int, ...]:
        """Returns the tokens at which transformers' `generate` stops, without loading the model."""
        from transformers import GenerationConfig

        ids = getattr(self.config.get_text_config(), "eos_token_id", None)
        for name_or_path, revision in ((self.base, self.revision), (self.adapter, self.adapter_revision)):
            if name_or_path:
                with suppress(OSError, ValueError):
                    ids = GenerationConfig.from_pretrained(name_or_path, revision=revision).eos_token_id
        if isinstance(ids, int):
            return (ids,)
        return tuple(ids or ())

    def load_tokenizer(self) -> Any:
        from transformers import AddedToken

        tokenizer = self._saved_tokenizer()
        if self.add_tokens:
            tokens = [AddedToken(text, special=True, normalized=False) for text in self.add_tokens]
            tokenizer.add_tokens(tokens, special_tokens=True)
        return tokenizer

    def _saved_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        for name_or_path, revision in ((self.adapter, self.adapter_revision), (self.base, self.revision)):
            if not name_or_path or _is_folder_without_tokenizer(Path(name_or_path)):
                continue
            try:
                return AutoTokenizer.from_pretrained(
                    name_or_path, revision=revision, trust_remote_code=self.remote_code
                )
            except Exception as error:
                if name_or_path == self.base:
                    raise InputError(f"{self.given}: cannot load its tokenizer. {first_line(error)}") from None
        raise InputError(f"{self.given} has no tokenizer. Save one there with tokenizer.save_pretrained(folder).")

    def fingerprint(self) -> str:
        """Returns an identifier of the weights that does not depend on their folder. Reads a few samples of them."""
        parts = []
        for name_or_path in (self.quantized or self.base, self.adapter):
            if not name_or_path:
                continue
            if Path(name_or_path).is_dir():
                parts.append(f"weights {sampled_checksum(Path(name_or_path)):08x}")
            else:
                parts.append(name_or_path)
        return " + ".join(parts)


def _is_folder_without_tokenizer(path: Path) -> bool:
    return path.is_dir() and not any((path / name).exists() for name in _TOKENIZER_FILES)


def sampled_checksum(folder: Path) -> int:
    """Returns a checksum of a few samples of each weight file in a folder, or 0 if it has none."""
    checksum = 0
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("*model*.bin")]):
        with path.open("rb") as file:
            for eighth in range(8):
                file.seek(path.stat().st_size * eighth // 8)
                checksum = zlib.crc32(file.read(2**18), checksum)
    return checksum


def resolve_model(
    name: str, setting: str = "model", remote_code: bool = False, weights: bool = True, revisions: Sequence[str] = ()
) -> ModelSpec:
    """Describes the model that a name or folder holds. Without `weights`, none are needed, fetched or converted."""
    from transformers import AutoConfig, PreTrainedConfig

    from surefoot.models.convert import converted_folder, dequantized_folder, fp8

    given = f"{setting}={name}"
    name_or_path = _locate(name, given)
    pinned = by_repository(revisions)
    revision = pinned.get(name_or_path)
    adapter = _adapter_config(name_or_path, given, revision)
    base = name_or_path
    if adapter is not None:
        base = adapter.get("base_model_name_or_path") or ""
        given_base = f"{given} is a LoRA adapter, and its base model {base!r} (see adapter_config.json)"
        base = _locate(_proven_base(Path(name_or_path), base, given), given_base)
        revision = pinned.get(base) or _base_commit(adapter)
    quantized = None
    try:
        config_dict = PreTrainedConfig.get_config_dict(base, revision=revision)[0]
        if weights and fp8.is_fp8(config_dict):
            quantized = base
            base = dequantized_folder(base, config_dict, given, remote_code, revision)
        if not remote_code:
            base = converted_folder(base, config_dict, given, weights, revision)
        if Path(base).is_dir():
            revision = None
        config = AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=remote_code)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{given}: {base} {_why_unreachable(error)} ({first_line(error)})") from None
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(f"{given} comes with its own code. If you trust it, set remote_code=true.") from None
        raise InputError(f"{given}: transformers cannot read this model's config. {first_line(error)}") from None
    if adapter is None:
        adapter_path = None
        is_classifier = any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ())
    else:
        adapter_path = name_or_path
        is_classifier = adapter.get("task_type") == "SEQ_CLS"
    is_classifier = is_classifier or Path(name_or_path, HEAD_FILE).exists()
    spec = ModelSpec(
        given, base, adapter_path, config, is_classifier, remote_code, quantized, revision, pinned.get(name_or_path)
    )
    spec = replace(spec, changes_base=_changes_base(adapter))
    if adapter is not None and (file := find_file(name_or_path, OVERRIDES_FILE, spec.adapter_revision)):
        spec = replace(spec.with_overrides(read_json(file)), is_changed=False)
    if adapter and (adapter.get("trainable_token_indices") or without_heads(adapter.get("modules_to_save"))):
        return replace(spec, has_own_weights=True)
    return spec


def adapter_changes_base(name: str, revisions: Sequence[str]) -> bool:
    with suppress(InputError):  # `resolve_model` says what is wrong.
        place = _locate(name, name)
        return _changes_base(_adapter_config(place, name, by_repository(revisions).get(place)))
    return False


def _changes_base(adapter: dict[str, Any] | None) -> bool:
    return str((adapter or {}).get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE)


def _proven_base(adapter: Path, named: str, given: str) -> str:
    """Returns the folder of the base model that a LoRA adapter was trained on, which may have moved along with it."""
    fingerprint = ""
    with suppress(OSError, ValueError, LookupError, TypeError):  # Loading the model reports a damaged proof.
        fingerprint = json.loads((adapter / PROOF_FILE).read_bytes())["base"] or ""
    if not fingerprint.startswith("weights ") or is_hub_model(named):
        return named
    parts = Path(named).parts
    nearby = [folder.joinpath(*parts[-count:]) for folder in (adapter, *adapter.parents[:3]) for count in (2, 1, 3)]
    # A copied run has a base of its own, which comes before that of the original.
    for folder in (nearby[0], nearby[3], Path(named), *nearby):
        if f"weights {sampled_checksum(folder):08x}" == fingerprint:
            return str(folder)
    if Path(named).is_dir():
        raise InputError(
            f"{given} is a LoRA adapter, and {named} no longer holds the base that it was trained on. Put that base "
            f"back, or give its folder as base_model_name_or_path in {adapter / 'adapter_config.json'}."
        )
    return named


def without_heads(modules_to_save: Sequence[str] | None) -> list[str]:
    """Returns `modules_to_save` without a classifier's head, which PEFT lists under both of its usual names."""
    return [name for name in modules_to_save or () if name not in ("score", "classifier")]


def _why_unreachable(error: OSError) -> str:
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error.__cause__, GatedRepoError):
        return "is gated. Ask for access on its Hub page, and set HF_TOKEN or run `hf auth login`."
    return (
        "is neither a folder here nor a Hub model that can be reached. Check the spelling, the network, and HF_TOKEN "
        "for a gated model."
    )


class HubBase(NamedTuple):
    name: str
    commit: str | None


def hub_base_of(name: str, revision: str | None) -> HubBase | None:
    """Returns the base of an adapter, if it is on the Hub."""
    try:
        adapter = _adapter_config(_locate(name, name), name, revision) or {}
    except InputError:
        return None  # `resolve_model` says what is wrong.
    base = adapter.get("base_model_name_or_path") or ""
    if not is_hub_model(base):
        return None
    return HubBase(base, _base_commit(adapter))


def _base_commit(adapter: dict[str, Any]) -> str | None:
    """Returns the base's commit in an adapter's config, if any. Some tools write their own name under `revision`."""
    if is_commit(adapter.get("revision")):
        return adapter["revision"]
    return None


def is_hub_model(name: str) -> bool:
    path = Path(name).expanduser()
    if not name or name.count("/") > 1 or name[0] in "./~" or path.exists():
        return False
    is_missing_local_model = "/" in name and path.parent.is_dir() and path.parent.name in ("runs", "models")
    return not is_missing_local_model


def _locate(name: str, given: str) -> str:
    path = Path(name).expanduser()
    if not name or not path.is_dir():
        if is_hub_model(name):
            return name
        raise InputError(f"{given}: there is no such folder. Give a model's folder, a run's folder or a Hub name.")
    if (path / "final").is_dir():
        path = path / "final"
    if (path / "config.json").exists() or (path / "adapter_config.json").exists():
        return str(path.resolve())
    if (path / "config.yaml").exists() and (path / "metrics.jsonl").exists():
        raise InputError(f"{given} is a run that has saved nothing yet. Wait for its first checkpoint.")
    found = ", ".join(sorted(child.name for child in path.iterdir())[:8]) or "nothing"
    raise InputError(f"{given} holds no config.json, adapter_config.json or final/, so it is no model. Found: {found}.")


def _adapter_config(name_or_path: str, given: str, revision: str | None) -> dict[str, Any] | None:
    from transformers.utils import find_adapter_config_file

    try:
        path = find_adapter_config_file(name_or_path, revision=revision)
    except (OSError, ValueError):
        return None  # Reading the model's config will fail too, and say why.
    if not path:
        return None
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise InputError(f"{given}: {path} is not valid JSON ({error}).") from None
