"""Parses a YAML file, `key=value` words or Python keywords into a checked `Config`, and writes it as YAML."""

import difflib
import fnmatch
import re
from collections.abc import Mapping, Sequence
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from surefoot.config.presets import AGENT_PRESET, PRESETS
from surefoot.config.schema import Config
from surefoot.config.specs import DataSpec, RewardSpec
from surefoot.errors import InputError
from surefoot.plugins import VERIFIERS
from surefoot.redaction import hide_secrets

_REFUSED = {
    r"min_p|repetition_penalty": "The trainer could not score such samples as they were drawn. "
    "Use rollout.temperature, rollout.top_p or rollout.top_k.",
    r"push_to_hub|hub_model_id": "After the run, use: surefoot export RUN --to DIR --push OWNER/NAME.",
    r"micro_batch|accumulation|per_device": "That is derived: set batch.prompts, and batch.tokens for memory.",
}
_TEXT_SETTINGS = re.compile(r"model|resume_from|output|prompt|system|template|cluster|columns\..+")


def starts_with_file(words: Sequence[str]) -> bool:
    return bool(words) and ("=" not in words[0] or Path(words[0]).is_file())


def read_settings(words: Sequence[str], takes_file: bool = True) -> dict[str, Any]:
    """Reads the settings in a command line: an optional YAML file, then `key=value` words that override it."""
    settings: dict[str, Any] = {}
    for index, word in enumerate(words):
        key, equals, text = word.partition("=")
        if index == 0 and takes_file and starts_with_file(words):
            settings = read_yaml(Path(word))
        elif not equals or not key:
            raise InputError(f"Cannot read {word!r}. Write settings as key=value, and lists without spaces: [a,b].")
        else:
            settings = merge(settings, {key: _parse_value(key, text)})
    return settings


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}. Settings are key=value.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict | None):
        raise InputError(f"{path} must hold settings as `key: value` lines, such as `model: my-model`.")
    return merge({}, settings or {})


def _parse_value(key: str, text: str) -> Any:
    value = _parse_text(key, text)
    if key == "rollout.stop":
        return _with_line_breaks(value or [])
    if key in ("template", "prompt", "system"):
        return _with_line_breaks(value)
    return value


def _with_line_breaks(value: Any) -> Any:
    """Turns each literal `\\n` into a line break, since a shell passes it on as two characters."""
    if isinstance(value, list):
        return list(map(_with_line_breaks, value))
    if isinstance(value, str):
        return value.replace("\\n", "\n")
    return value


def _parse_text(key: str, text: str) -> Any:
    if _TEXT_SETTINGS.fullmatch(key) and text != "null":
        return text
    if text in ("null", ""):
        return None
    if key == "lora.base_bits" and text == "4":
        return 4
    if not text.startswith(("[", "{")):
        # pydantic reads numbers and booleans from text; YAML would turn 1:30 into 90 and cut at " #".
        return text
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        raise InputError(f"Cannot read {key}={text}. Write a list as [a,b] and a mapping as '{{a: 1}}'.") from None


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the nested settings `base` with `changes` laid over them, section by section. Keys may be dotted."""
    merged = dict(base)
    for dotted, value in changes.items():
        key, _, rest = str(dotted).partition(".")
        if rest:
            value = {rest: value}
        if isinstance(value, Mapping) and key not in ("data", "rewards"):
            section = merged.get(key)
            if not isinstance(section, Mapping):
                section = {}
            value = merge(section, value)
        merged[key] = value
    return merged


def load_config(settings: Mapping[str, Any]) -> Config:
    settings = merge({}, settings)
    if str(settings.get("environment")).startswith(VERIFIERS) and not settings.get("agent"):
        task_set = settings.pop("environment")  # It calls the model as an agent does, and brings its rows.
        settings = {"data": task_set} | settings | {"agent": task_set}
    preset = PRESETS.get(str(settings.get("algorithm", "grpo")), {})
    if settings.get("agent"):
        preset = merge(preset, AGENT_PRESET)
    try:
        config = Config.model_validate(merge(preset, settings))
    except ValidationError as error:
        raise InputError("\n".join(_explain(problem) for problem in error.errors()[:5])) from None
    if config.optim.lr != "auto" and "lr" not in settings.get("optim", {}):
        config = config.updated({"optim.lr": config.for_lora(config.optim.lr)})
    return config.updated({"output": config.output or f"runs/{config.algorithm}"})


def setting_names(model: type[BaseModel] = Config, prefix: str = "") -> list[str]:
    names = []
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            names += setting_names(type(field.default), f"{name}.")
        else:
            names.append(prefix + (field.alias or name))
    return names


@cache
def settings_matching(patterns: str) -> tuple[str, ...]:
    """Returns the names of the settings that match space-separated patterns such as `loss.kl` and `critic.*`."""
    names = setting_names()
    matching = []
    for pattern in patterns.split():
        found = fnmatch.filter(names, pattern)
        assert found, f"No setting is called {pattern}"
        matching += found
    return tuple(matching)


def value_of(config: Config, name: str) -> Any:
    return attrgetter("overrides" if name == "model_config" else name)(config)


def _explain(problem: Mapping[str, Any]) -> str:
    """Turns one of pydantic's validation errors into a message for the user."""
    key = ".".join(map(str, problem["loc"]))
    value = hide_secrets(problem["input"], key)
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        while isinstance(value, Mapping) and value:
            inner, value = next(iter(value.items()))
            key += f".{inner}"
        return f"Unknown setting {key}. {_suggestion(key)}"
    if problem["type"] == "model_type":
        in_section = [name for name in setting_names() if name.startswith(f"{key}.")]
        if in_section:
            return f"{key}={value!r:.80}: {key} is a section. Set one of {', '.join(in_section)}."
    if not key:
        return reason
    return f"{key}={value!r:.80}: {reason}."


def _suggestion(key: str) -> str:
    for pattern, advice in _REFUSED.items():
        if re.search(pattern, key):
            return advice
    list_item = re.match(r"(.*(data|rewards)\.\d+)\.", key)
    if list_item:
        item_key, list_name = list_item.groups()
        fields = RewardSpec.model_fields
        if list_name == "data":
            fields = DataSpec.model_fields
        accepted = [name for name, field in fields.items() if not field.exclude]
        return f"{item_key} takes {', '.join(accepted)}."
    names = setting_names()
    key = key.lstrip("-").replace("learning_rate", "lr")
    same_ending = [name for name in names if name.rpartition(".")[2] == key.rpartition(".")[2]]
    nearest = difflib.get_close_matches(key, same_ending or names, n=1, cutoff=0)
    return f"Did you mean {nearest[0]}?"


def shown_settings(config: Config) -> dict[str, Any]:
    """Returns the config as plain data with secrets hidden, the only form in which it leaves the process."""
    return hide_secrets(config.model_dump(mode="json", by_alias=True))


def dump_settings(settings: Mapping[str, Any]) -> str:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
