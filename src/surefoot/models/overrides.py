"""`model_config`: changes to a model's config, such as YaRN's, in the words of transformers 4 or 5."""

import difflib
from collections.abc import Mapping
from typing import Any

from surefoot.errors import InputError, first_line

OVERRIDES_FILE = "model_config.json"
"""An adapter's changes to the config of its base. A whole model has them in its own config."""
ROPE = "rope_parameters"
_TEXT = "text_config"


def overridden(config: Any, overrides: Mapping[str, Any]) -> Any:
    """Returns a copy of a transformers config with these changes. A decoder's settings need no `text_config`."""
    if not overrides:
        return config
    content = config.to_dict()
    own = dict(overrides)
    decoders = own.pop(_TEXT, {}) if content.get(_TEXT) else {}
    if content.get(_TEXT):
        decoders = decoders | {key: own.pop(key) for key in list(own) if key in content[_TEXT] or "rope_" in key}
        _apply(content[_TEXT], decoders)
    _apply(content, own)
    try:
        changed = type(config).from_dict(content)
    except Exception as error:
        raise InputError(f"model_config: transformers refuses it. {first_line(error)}") from None
    changed.name_or_path = config.name_or_path
    return changed


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings in which two configs differ, as transformers and vLLM take them."""
    changed = {key: value for key, value in after.items() if value != before.get(key)}
    for key in changed:
        if key.endswith("_config") and before.get(key):
            changed[key] = differences(before[key], after[key])
    return changed


def _apply(content: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    overrides = dict(overrides)
    rope: dict[str, Any] = {}
    for name in overrides.keys() & {"rope_scaling", ROPE}:
        if not isinstance(overrides[name], Mapping):
            raise InputError(f"model_config.{name} takes a mapping, such as '{{rope_type: yarn, factor: 4}}'.")
        rope |= overrides.pop(name)
    if "rope_theta" in overrides:
        rope["rope_theta"] = overrides.pop("rope_theta")
    if rope:
        _apply_rope(content, rope)
    for key, value in overrides.items():
        if key not in content:
            nearest = difflib.get_close_matches(key, content, n=1, cutoff=0)
            raise InputError(f"model_config.{key}: this model's config has no such setting. Did you mean {nearest[0]}?")
        if isinstance(value, Mapping) and isinstance(content[key], dict):
            _apply(content[key], value)
        else:
            content[key] = value


def _apply_rope(content: dict[str, Any], changes: dict[str, Any]) -> None:
    """Changes a config's rotary encoding. YaRN also makes its context `factor` times as long."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = content.get(ROPE)
    if not rope:
        raise InputError("model_config: this model has no rotary position encoding to change.")
    if "full_attention" in changes:  # It names each type of layer.
        content[ROPE] = {kind: own and own | (changes.get(kind) or {}) for kind, own in rope.items()}
        return
    rope = rope.get("full_attention", rope)  # Layers with a window see no further than before.
    if "type" in changes:
        changes["rope_type"] = changes.pop("type")
    for key, value in changes.items():
        rope[key] = _number(key, value) if key in ("factor", "rope_theta") else value
    rope.pop("type", None)
    kinds = ["default", *ROPE_INIT_FUNCTIONS]
    if rope["rope_type"] not in kinds:
        raise InputError(f"model_config: rope_type={rope['rope_type']} is not one of {', '.join(kinds)}.")
    if rope["rope_type"] == "default" and "factor" in changes:
        raise InputError("model_config: `factor` has no effect by itself. Add rope_type, as in rope_type: yarn.")
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        original = rope.setdefault("original_max_position_embeddings", content["max_position_embeddings"])
        content["max_position_embeddings"] = int(original * rope["factor"])


def _number(key: str, value: Any) -> float:
    try:
        return float(value)  # YAML reads 1e6 as text.
    except (TypeError, ValueError):
        raise InputError(f"model_config: {key}={value!r} is not a number.") from None
