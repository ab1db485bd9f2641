"""TRL's commands and scripts, with flags or a YAML file, as of TRL 1.20."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from surefoot.data.rows.messages import as_list
from surefoot.errors import InputError
from surefoot.importers import hf_trainer, trl_data, trl_rl
from surefoot.importers.files import find_beside, read_config
from surefoot.importers.flag_mapper import SWITCHED_OFF, FlagMapper, refuse
from surefoot.importers.flags import read_options, required_file, typed
from surefoot.importers.shell import Command

METHODS = {
    "sft": {"algorithm": "sft", "optim.lr": 2e-5},
    "dpo": {"algorithm": "dpo", "optim.lr": 1e-6},
    "kto": {"algorithm": "kto", "optim.lr": 1e-6},
    "orpo": {"algorithm": "dpo", "loss.preference": "orpo", "optim.lr": 1e-6},
    "reward": {"algorithm": "reward", "optim.lr": 1e-4},
    "grpo": {"algorithm": "grpo", "optim.lr": 1e-6},
    "rloo": {"algorithm": "rloo", "optim.lr": 1e-6},
    "distillation": {"algorithm": "distill", "optim.lr": 1e-6},
}
_OTHER_METHODS = ("online_dpo", "nash_md", "cpo", "ppo", "gkd", "bco", "xpo", "prm")
_METHOD_NAME = re.compile(rf"(?<![a-z])({'|'.join([*_OTHER_METHODS, *METHODS])})(?![a-z])")
_TELLING_KEYS = (
    ("teacher_model_name_or_path", ("distillation", "gkd")),
    ("simpo_gamma cpo_alpha", ("cpo",)),
    ("reward_funcs num_generations reward_model_name_or_path max_completion_length", ("grpo", "rloo")),
    ("desirable_weight undesirable_weight", ("kto",)),
    ("center_rewards_coefficient", ("reward",)),
    ("packing dataset_text_field assistant_only_loss completion_only_loss max_seq_length", ("sft",)),
    ("beta", ("dpo", "kto", "orpo", "cpo", "bco", "online_dpo")),
)
"""Keys that only some methods take, with the likeliest of those first."""
NOT_NEEDED = {
    "lora_task_type": "it follows from the algorithm",
    r"bnb_4bit_\w+|use_bnb_nested_quant": "a 4-bit base is always NF4",
    r"(torch_)?dtype": "trained weights are always fp32, and `precision` is that of the computation",
    "ignore_bias_buffers|env": "surefoot starts its own workers",
}


def recognises(command: Command) -> bool:
    return _find_method(command.words) is not None


def method_of(settings: Mapping[str, Any], file: Path) -> str:
    """Guesses which TRL method a YAML file is for, from its keys, its path and its output's name."""
    candidates = (*METHODS, *_OTHER_METHODS)
    telling = [methods for keys, methods in _TELLING_KEYS if settings.keys() & set(keys.split())]
    if telling:
        candidates = telling[0]
    for name in (file.stem, file.parent.name, Path(str(settings.get("output_dir", ""))).name):
        # A later stage's name often begins with the earlier one's, as in sft-dpo.
        named = [method for method in _METHOD_NAME.findall(name.lower()) if method in candidates]
        if named:
            return named[-1]
    if not telling:
        raise InputError(f"{file} does not say which of TRL's methods it is for. Add one, as in --method sft.")
    return candidates[0]


def _find_method(words: list[str]) -> tuple[int, str] | None:
    """Finds a TRL command in a shell command's words, and returns the index where its name ends, and its method."""
    takes_config = any(word.startswith("--config") and not word.startswith("--config_") for word in words)
    names_data = any(word.startswith("--dataset_name") for word in words)
    for position, word in enumerate(words):
        if position and Path(words[position - 1]).name == "trl" and _METHOD_NAME.fullmatch(word):
            return position, word
        is_script = word.endswith(".py") or word.startswith("trl.scripts.")
        named = _METHOD_NAME.search(Path(word).name)
        if is_script and named and (takes_config or names_data):
            return position, named[1]
    return None


def convert(command: Command, script: Path) -> FlagMapper:
    position, method = _find_method(command.words) or (0, "")
    launcher = read_options([word for word in command.words[:position] if Path(word).name != "trl"])
    mapper = _mapper_for(launcher | read_options(command.words[position + 1 :]), command.variables, script)
    if method == "cpo" and mapper.get("loss_type") == "simpo":
        mapper.apply("loss_type", METHODS["dpo"] | {"loss.preference": "simpo"})
        hf_trainer.convert_simpo(mapper, default_gamma=0.5)
    elif method in METHODS:
        mapper.settings |= METHODS[method]
    elif method in ("ppo", "gkd"):
        raise InputError(
            f"TRL's {method} script cannot be imported. See algorithm=ppo and distill in docs/algorithms.md."
        )
    else:
        refuse(f"TRL's {method}", f"It has {', '.join(METHODS)}.")
    _convert_model(mapper)
    trl_data.convert_data(mapper)
    hf_trainer.convert_training_arguments(mapper, schedule="linear", beta2=0.999)
    hf_trainer.convert_sharding(mapper, script)

    per_pass = _convert_launcher(mapper, script) * mapper.count(hf_trainer.SIZE_FLAG, 8)
    if method in trl_rl.CONVERTERS:
        trl_rl.CONVERTERS[method](mapper, per_pass)
    else:
        hf_trainer.convert_row_batch(mapper, per_pass, default_accumulation=1)
        _convert_offline_loss(mapper, method)
    mapper.neutral(hf_trainer.NEUTRAL | {"load_in_8bit": False})
    mapper.not_needed(NOT_NEEDED | hf_trainer.NOT_NEEDED)
    return mapper


def _mapper_for(options: dict[str, Any], variables: Mapping[str, str], script: Path) -> FlagMapper:
    flags: dict[str, Any] = {}
    if "config" in options:
        flags = typed(read_config(required_file("config", str(options.pop("config")), script)))
    for name, value in options.items():
        if name.startswith("no_") and value is True:  # How a switch that is on by default is turned off.
            flags[name.removeprefix("no_")] = False
        else:
            flags[name] = value
    environment = flags.get("env")
    if isinstance(environment, dict):
        variables = dict(variables) | {name: str(value) for name, value in environment.items()}
    return FlagMapper(flags, variables)


def _convert_model(mapper: FlagMapper) -> None:
    mapper.copy_paths({"model_name_or_path": "model"})
    mapper.neutral({"model_revision": "main"})
    mapper.copy({"model_revision": "revisions"}, lambda revision: [f"{mapper.get('model_name_or_path')}@{revision}"])
    mapper.choose("load_in_4bit", {True: {"lora.base_bits": 4}, False: {}})
    if not mapper.get("use_peft"):
        mapper.not_needed({r"use_peft|use_rslora|lora_\w+": SWITCHED_OFF})
        return
    mapper.set("lora.rank", mapper.count("lora_r", 16), "use_peft", "lora_r")
    mapper.set("lora.alpha", mapper.number("lora_alpha", 32), "lora_alpha")
    targets = as_list(mapper.get("lora_target_modules", ["q_proj", "v_proj"]))
    mapper.set("lora.targets", targets, "lora_target_modules")
    if "lora_target_modules" not in mapper.given:
        mapper.warnings.append("lora.targets is PEFT's default for Llama and Qwen. Other families have their own.")
    mapper.copy({"lora_modules_to_save": "lora.modules_to_save"}, as_list)
    hf_trainer.convert_lora_options(mapper)


def _convert_launcher(mapper: FlagMapper, script: Path) -> int:
    """Maps accelerate's or torchrun's flags in an imported script to our settings, and returns the number of GPUs."""
    config_flag = mapper.first_given("config_file", "accelerate_config")
    name = str(mapper.get(config_flag, ""))
    file = find_beside(name, script)
    accelerate = {}
    if file:
        accelerate = read_config(file)
        zero = accelerate.get("deepspeed_config") or {}
        offloads = zero.get("offload_optimizer_device", "none") != "none"
        settings = hf_trainer.zero_settings(zero.get("zero_stage"), offloads)
        mapper.apply(
            config_flag, settings or hf_trainer.settings_in_name(str(accelerate.get("distributed_type")).lower())
        )
    elif named := hf_trainer.settings_in_name(name):
        mapper.apply(config_flag, named)
    mapper.not_needed({"num_machines": "`workers` counts the GPUs of all machines"})
    mapper.choose("mixed_precision", {"bf16": {"precision": "bf16"}, "no": {}})

    if "num_processes" in mapper.given:
        return mapper.workers("num_processes")
    count = accelerate.get("num_processes")
    if not file and re.fullmatch(r"(deepspeed_)?zero[123]|fsdp[12]|multi_gpu", Path(name).stem):
        count = 8  # As in the configs that come with TRL.
    if isinstance(count, int):
        mapper.set("workers", count, config_flag)
        return count
    if not isinstance(mapper.get("nproc_per_node", 1), int):  # Such as `gpu`.
        return mapper.workers()
    return mapper.workers("nproc_per_node", "num_gpus", "nnodes")


def _convert_offline_loss(mapper: FlagMapper, method: str) -> None:
    length_flag = mapper.first_given("max_length", "max_seq_length")
    if length_flag not in mapper.flags:
        mapper.settings["limits.tokens"] = 1024
    mapper.copy({length_flag: "limits.tokens", "beta": "loss.beta"})
    if method in ("dpo", "kto") or (method == "reward" and "template" in mapper.settings):
        mapper.settings["loss.tokens"] = "conversations"  # With the end token, and whatever the template adds.
    if method == "reward":
        mapper.differences.append("TRL leaves out a pair that is longer than max_length, and surefoot cuts it.")
    mapper.not_needed({"shuffle_dataset": "batches are shuffled in either case"})
    if method == "sft":
        mapper.choose_method("loss_type", {"nll": {}, "chunked_nll": {}}, "nll")
        tokens = "conversations"
        if mapper.get("assistant_only_loss"):
            tokens = "replies"
        elif mapper.get("completion_only_loss") is False:
            tokens = "all"
        mapper.set("loss.tokens", tokens, "assistant_only_loss", "completion_only_loss")
    elif method == "dpo":
        mapper.choose_method("loss_type", hf_trainer.DPO_LOSSES, "sigmoid")
        mapper.choose_method("loss_weights", {1: {}}, 1)
    elif method == "kto":
        hf_trainer.convert_kto(mapper)
