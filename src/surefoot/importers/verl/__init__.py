"""verl and Skywork-OR1, as of verl 0.9. Their batch sizes count prompts over all GPUs, as ours do."""

import re
from pathlib import Path
from typing import Any

from surefoot.errors import InputError
from surefoot.importers.files import find_beside, read_config
from surefoot.importers.flag_mapper import FlagMapper
from surefoot.importers.flags import flattened, read_options, read_overrides, typed
from surefoot.importers.shell import Command, as_written
from surefoot.importers.verl.rl import convert_rl
from surefoot.importers.verl.sft import convert_sft

_SFT_PROGRAM = re.compile(r"verl[./]trainer[./]\w*sft_trainer")
_RL_PROGRAM = re.compile(r"verl[./]trainer[./]main_ppo")
_STOCK_CONFIG = re.compile(r"(_generated_)?(ppo|dapo|sft)_\w*trainer\w*(\.yaml)?")


def recognises(command: Command) -> bool:
    for word in command.words:
        if "main_generation" in word or "main_eval" in word:
            return False
        if word.lstrip("+").startswith("actor_rollout_ref.") or _SFT_PROGRAM.search(word) or _RL_PROGRAM.search(word):
            return True
    return False


def convert(command: Command, script: Path) -> FlagMapper:
    options = read_options([word for word in command.words if not read_overrides([word])])
    in_file = _config_file(options, script)
    if in_file is None:
        name = as_written(str(options["config_name"]))
        raise InputError(f"The script's Hydra config {name} is not here. Import it from where it is run.")
    mapper = FlagMapper(in_file | read_overrides(command.words), command.variables)
    if any(_SFT_PROGRAM.search(word) for word in command.words):
        convert_sft(mapper, options)
    else:
        convert_rl(mapper)
    return mapper


def _config_file(options: dict[str, Any], script: Path) -> dict[str, Any] | None:
    """Returns the flags in a verl script's own Hydra config file, or None if the script names one that is missing."""
    if "config_name" not in options:
        return {}
    name = Path(str(options.get("config_path", "")), str(options["config_name"]))
    if not name.suffix:
        name = name.with_suffix(".yaml")
    file = find_beside(str(name), script)
    if file:
        settings = read_config(file)
        return flattened(typed({key: value for key, value in settings.items() if key not in ("hydra", "defaults")}))
    if _STOCK_CONFIG.fullmatch(name.name) and "megatron" in name.name:
        return {"model_engine": "megatron"}
    if _STOCK_CONFIG.fullmatch(name.name):
        return {}
    return None
