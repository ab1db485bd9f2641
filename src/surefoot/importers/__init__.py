"""Turns another tool's launch script or YAML into a config. The script is read, and never run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.config import load_config
from surefoot.config.ignored import ignored_settings
from surefoot.config.parse import merge
from surefoot.errors import InputError
from surefoot.importers import deepspeed_chat, llm_tuning, swift, trl, verl
from surefoot.importers.files import CONFIG_SUFFIXES, read_config, read_text
from surefoot.importers.flag_mapper import FlagMapper
from surefoot.importers.ledger import as_yaml
from surefoot.importers.shell import Command, Script, as_written, is_known, read_script

TOOLS = {"verl": verl, "ms-swift": swift, "TRL": trl, "LLM-Tuning": llm_tuning, "DeepSpeed-Chat": deepspeed_chat}


class ImportedScript(NamedTuple):
    config: str
    """The config as YAML, whose comments account for every flag."""
    warnings: list[str]


def import_script(
    path: Path, environment: Mapping[str, str] | None = None, arguments: Sequence[str] = (), method: str | None = None
) -> ImportedScript:
    """Converts the first training command in another trainer's launch script or YAML into a surefoot config."""
    if path.suffix.lower() in CONFIG_SUFFIXES:
        script = _script_for_config(path, method, environment or {}, arguments)
    elif method:
        raise InputError(f"--method is for TRL's YAML. The command in {path} names its own, so leave it out.")
    else:
        script = read_script(read_text(path), path, environment or {}, arguments)
    found = []
    for command in script.commands:
        tool_name = next((name for name, tool in TOOLS.items() if tool.recognises(command)), None)
        if tool_name:
            found.append((tool_name, command))
    if not found:
        raise InputError(f"{path} holds no training command of {', '.join(TOOLS)}. See docs/migrating.md.")
    tool_name, command = found[0]
    mapper = TOOLS[tool_name].convert(command, path)
    mapper.close()
    if mapper.settings.get("optim.warmup"):  # All of these tools warm up from 0.
        mapper.settings["optim.warmup_from_zero"] = True
    mapper.warnings += script.guesses
    mapper.warnings += _unknown_words(command)
    if len(found) > 1:
        mapper.warnings.append(f"The script has {len(found)} training commands; only the first was read.")
    settings = merge({}, mapper.settings)
    _drop_refused_settings(settings, mapper, path)

    warnings = [f"{flag} is unsupported: {why}" for flag, why in mapper.entries["Unsupported"]]
    return ImportedScript(as_yaml(settings, tool_name, mapper), warnings + mapper.warnings)


def _script_for_config(
    path: Path, method: str | None, environment: Mapping[str, str], arguments: Sequence[str]
) -> Script:
    """Wraps a verl, TRL or ms-swift config file in the launch command with which that trainer would run it."""
    settings = read_config(path)
    guesses = []
    if "actor_rollout_ref" in settings:
        words = ["python", "-m", "verl.trainer.main_ppo", f"--config-name={path}"]
    elif "model_name_or_path" in settings and "stage" not in settings:  # `stage` marks LLaMA-Factory's.
        if not method:
            method = trl.method_of(settings, path)
            guesses.append(f"TRL's YAML names no method. This is read as `trl {method}`; --method gives another.")
        words = ["trl", method, "--config", str(path)]
    elif "model" in settings and ("dataset" in settings or "rlhf_type" in settings):
        words = ["swift", swift.subcommand_for(settings), str(path)]
    else:
        raise InputError(f"{path} holds no settings of verl, ms-swift or TRL. See docs/migrating.md.")
    return Script([Command([*words, *arguments], dict(environment))], guesses)


def _unknown_words(command: Command) -> list[str]:
    """Warns of each word in an imported shell command that cannot be expanded and so may hide more flags."""
    warnings = []
    for before, word in zip(command.words, command.words[1:], strict=False):
        if word and not is_known(word[0]) and "/" not in word and not before.startswith("-"):
            warnings.append(f"{as_written(word)} may hold more flags, which were not read. --env gives a variable.")
    return warnings


def _drop_refused_settings(settings: dict[str, Any], mapper: FlagMapper, path: Path) -> None:
    """Removes from an imported config the settings that training would refuse as ignored, and notes each removal."""
    try:
        ignored = ignored_settings(load_config(settings))
    except InputError as error:
        raise InputError(f"{path} gives settings that are not valid: {error}") from None
    for setting, rule in ignored.items():
        if rule.fix:
            section, _, key = setting.partition(".")
            value = settings[section].pop(key)
            mapper.entries["Not needed"].append((f"the setting {setting}", f"{value} is left out, as {rule.reason}"))
