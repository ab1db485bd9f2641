"""Refuses a setting that training would ignore, where the result would not be the one that was asked for."""

from collections.abc import Iterator, Mapping
from typing import Any

from surefoot.config.ignored import Rule, ignored_settings
from surefoot.config.parse import load_config, setting_names, settings_matching, shown_settings, value_of
from surefoot.config.presets import PRESETS
from surefoot.config.schema import Config
from surefoot.errors import InputError
from surefoot.jobs.requests.request import Request
from surefoot.plugins import split_reference
from surefoot.redaction import HIDDEN
from surefoot.runs.stored import is_in_its_run, stored_run


def refuse_ignored(config: Config, request: Request) -> None:
    """Refuses settings that training would ignore and that have a fix, unless they are inherited or switched off."""
    problems = []
    for name, rule in ignored_settings(config).items():
        if rule.fix is None or _is_switched_off(rule, request):
            continue
        if all(_compared(config, name) != _compared(other, name) for other in _inherited_configs(config, request)):
            problems.append(f"{name}={value_of(config, name)} would be ignored: {rule.reason}. {rule.fix}.")
    if problems:
        raise InputError("\n".join(problems))


def _compared(config: Config, name: str) -> Any:
    value = value_of(config, name)
    if name.endswith(".function") and value:
        return split_reference(value)[1]  # A run stores the file's absolute path.
    return value


def _inherited_configs(config: Config, request: Request) -> Iterator[Config]:
    """Yields the configs that this one may have inherited values from, without the user asking for them."""
    yield Config()
    if _lists_everything(request.settings):
        yield from map(Config.model_validate, PRESETS.values())
    if resumed := stored_run(config.output):
        yield load_config(resumed.settings)
    if request.file and is_in_its_run(request.file) and request.in_file.get("algorithm") == config.algorithm:
        yield load_config(request.in_file)


def _lists_everything(settings: Mapping[str, Any]) -> bool:
    """Returns whether the settings have every config section, as a run's saved config.yaml does."""
    return all(name.partition(".")[0] in settings for name in setting_names() if "." in name)


def _is_switched_off(rule: Rule, request: Request) -> bool:
    if rule.switch is None:
        return False
    section, _, key = rule.switch.partition(".")
    for settings in (request.beside, request.in_file):
        if key in (settings.get(section) or {}) and not _lists_everything(settings):
            return True
    return False


def refuse_others(config: Config, presets: Mapping[str, Any], taken: str, user: str) -> None:
    """Refuses each setting that a command would ignore: one that differs from `presets` and is not in `taken`."""
    usual = load_config({**presets, "output": f"runs/{config.algorithm}"})
    for name in setting_names():
        is_changed = value_of(config, name) != value_of(usual, name)
        if is_changed and name not in settings_matching(taken):
            raise InputError(f"{name} would be ignored by {user}. Remove it. These are taken: {taken}.")


def refuse_hidden(config: Config) -> None:
    """Refuses a config that has a redaction mark in place of a secret, and registers its secrets for hiding in logs."""
    shown_settings(config)
    for name in ("rewards", "tools", "agent", "environment", "teacher", "cluster", "vllm.urls", "vllm.options"):
        if HIDDEN in repr(value_of(config, name)):
            raise InputError(
                f"{name} has {HIDDEN} in place of a secret, as secrets are never stored. Give {name} again with the "
                "secret in it, or have your code read the secret from an environment variable."
            )
