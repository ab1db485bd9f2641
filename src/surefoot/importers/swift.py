"""ms-swift's `sft`, `pt` and `rlhf`, with flags or a YAML file, as of ms-swift 4.6."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from surefoot.data.rows.messages import as_list
from surefoot.importers import hf_trainer, swift_rl
from surefoot.importers.files import CONFIG_SUFFIXES, read_config, read_text
from surefoot.importers.flag_mapper import AUTOMATIC_REASON, FlagMapper, ceil_div
from surefoot.importers.flags import read_options, required_file, typed
from surefoot.importers.shell import Command

DEFAULTS = {"optim.weight_decay": 0.1}
DIRECT_FLAGS = {
    "split_dataset_ratio": "eval.holdout",
    "sequence_parallel_size": "parallel.sequence",
    "max_pixels": "images.resize_to",
    "enable_thinking": "chat_template_kwargs.enable_thinking",
    "train_dataloader_shuffle": "batch.shuffle",
}
RLHF_TYPES: dict[str, dict[str, Any]] = {
    "grpo": {"algorithm": "grpo"},
    "dpo": {"algorithm": "dpo"},
    "kto": {"algorithm": "kto"},
    "rm": {"algorithm": "reward"},
    "ppo": {"algorithm": "ppo"},
    "gkd": {"algorithm": "distill"},
    "orpo": {"algorithm": "dpo", "loss.preference": "orpo"},
    "simpo": {"algorithm": "dpo", "loss.preference": "simpo", "loss.beta": 2.0},
}
TUNERS = {"lora": {"lora.rank": 8, "lora.alpha": 32, "optim.lr": 1e-4}, "full": {"lora.rank": 0, "optim.lr": 1e-5}}
COLUMN_ROLES = {"query": "prompt", "response": "completion", "solution": "answer", "rejected_response": "rejected"}
NOT_NEEDED = {
    "model_type|lazy_tokenize": AUTOMATIC_REASON,
    "template": "the model's own chat template is used",
    "use_hf": "models come from folders or the Hugging Face Hub",
    "target_modules|lora_(rank|alpha)": "LoRA is off, or adapts every linear layer by default",
    r"bnb_4bit_\w+|quant_method": "a 4-bit base is always NF4",
}


def recognises(command: Command) -> bool:
    return _subcommand_position(command.words) is not None


def subcommand_for(settings: Mapping[str, Any]) -> str:
    """Returns the ms-swift subcommand that takes a YAML file with these settings."""
    if settings.keys() & {"rlhf_type", "reward_funcs", "beta", "ref_model", "rpo_alpha"}:
        return "rlhf"
    return "sft"


def _subcommand_position(words: list[str]) -> int | None:
    for position, word in enumerate(words):
        if re.search(r"swift[./]cli[./](rlhf|sft|pt)(\.py)?$", word):
            return position
        if word in ("rlhf", "sft", "pt") and position and words[position - 1].endswith("swift"):
            return position
    return None


def convert(command: Command, script: Path) -> FlagMapper:
    position = _subcommand_position(command.words) or 0
    mapper = _mapper_for(command.words[position + 1 :], command.variables, script)
    mapper.settings |= {"algorithm": "sft"}
    subcommand = re.split("[./]", command.words[position].removesuffix(".py"))[-1]
    if subcommand == "pt":
        mapper.settings |= {"loss.tokens": "all", "template": hf_trainer.UNTEMPLATED}
    if subcommand == "rlhf":
        if mapper.get("rlhf_type") == "cpo" and mapper.get("loss_type") == "simpo":
            mapper.apply("rlhf_type", RLHF_TYPES["simpo"] | {"loss.beta": 0.1})
        else:
            mapper.choose_method("rlhf_type", RLHF_TYPES, "dpo")
    else:
        mapper.choose_method("task_type", {"causal_lm": {}}, "causal_lm")
    algorithm = mapper.settings["algorithm"]
    _convert_model(mapper)
    _convert_data(mapper, script)
    mapper.settings |= DEFAULTS
    if algorithm in ("sft", "dpo", "kto"):
        mapper.settings["loss.router"] = 0.0
    hf_trainer.convert_training_arguments(mapper, schedule="cosine", beta2=0.95)
    hf_trainer.convert_sharding(mapper, script)
    mapper.copy(DIRECT_FLAGS)

    per_pass = mapper.workers() * mapper.count(hf_trainer.SIZE_FLAG, 1)
    if algorithm == "grpo":
        swift_rl.convert_grpo(mapper, per_pass)
    else:
        hf_trainer.convert_row_batch(mapper, per_pass, default_accumulation=ceil_div(16, per_pass))
        if algorithm == "ppo":
            swift_rl.convert_ppo(mapper)
        elif algorithm == "distill":
            swift_rl.convert_gkd(mapper)
        else:
            _convert_offline_loss(mapper)
    mapper.neutral(hf_trainer.NEUTRAL | {"dataset_shuffle": True, "ref_model": mapper.get("model")})
    mapper.not_needed(NOT_NEEDED | hf_trainer.NOT_NEEDED)
    return mapper


def _mapper_for(arguments: list[str], variables: Mapping[str, str], script: Path) -> FlagMapper:
    flags = read_options(arguments)
    name = flags.pop("config", None)  # As ms-swift 3 took it.
    if arguments and arguments[0].lower().endswith(CONFIG_SUFFIXES):
        name = arguments[0]
    if name is None:
        return FlagMapper(flags, variables)
    settings = read_config(required_file("config", str(name), script))
    environment = {name: str(value) for name, value in dict(settings.pop("ENV", None) or {}).items()}
    return FlagMapper(typed(settings) | flags, environment | dict(variables))


def _convert_model(mapper: FlagMapper) -> None:
    mapper.copy_paths({mapper.first_given("model", "model_id_or_path"): "model"})
    if len(as_list(mapper.get("adapters", []))) == 1:
        mapper.copy({"adapters": "model"}, lambda adapters: as_list(adapters)[0])
    mapper.choose_method(mapper.first_given("tuner_type", "train_type", "sft_type"), TUNERS, "lora")
    if mapper.settings["lora.rank"]:
        mapper.copy({"lora_rank": "lora.rank", "lora_alpha": "lora.alpha"})
        if as_list(mapper.get("target_modules")) != ["all-linear"]:
            mapper.copy({"target_modules": "lora.targets"})
        mapper.copy({"modules_to_save": "lora.modules_to_save"}, as_list)
        hf_trainer.convert_lora_options(mapper)
    mapper.choose("quant_bits", {4: {"lora.base_bits": 4}})
    mapper.copy({"freeze_vit": "images.train_tower"}, lambda frozen: not frozen)
    mapper.neutral({"freeze_aligner": mapper.get("freeze_vit", True), "freeze_llm": False})
    mapper.choose("torch_dtype", {"bfloat16": {"precision": "bf16"}, "float32": {"precision": "fp32"}})


def _convert_data(mapper: FlagMapper, script: Path) -> None:
    for flag, setting in {"dataset": "data", "val_dataset": "eval.data"}.items():
        specs = []
        for item in as_list(mapper.path(flag) or []):
            specs += _data_specs(str(item))
        if len(specs) == 1:
            mapper.set(setting, specs[0], flag)
        elif specs:
            mapper.set(setting, specs, flag)
    if not mapper.get("use_hf") and mapper.variables.get("USE_HF") != "1":
        mapper.differences.append("ms-swift looks names up on ModelScope, and surefoot on the Hugging Face Hub.")
    mapper.copy({"system": "system"}, lambda value: _text_of(value, script))
    if "new_special_tokens" in mapper.given:
        texts = [_text_of(value, script) for value in as_list(mapper.get("new_special_tokens"))]
        mapper.set("add_tokens", " ".join(texts).split(), "new_special_tokens")
    columns = mapper.get("columns")
    if isinstance(columns, dict):
        roles = {f"columns.{COLUMN_ROLES.get(role, role)}": column for column, role in columns.items()}
        mapper.apply("columns", roles)


def _text_of(value: Any, script: Path) -> str:
    """Returns an ms-swift flag's value as text, or the content of the `.txt` file that it names."""
    if not str(value).endswith(".txt"):
        return str(value)
    return read_text(required_file("file", str(value), script))


def _data_specs(item: str) -> list[Any]:
    """Parses ms-swift's `[hf::]name[:subset/subset][#rows]` into data specs."""
    parts = re.fullmatch(r"(?i)(?:(?:hf|ms)::)?(.+?)(?::([\w/. -]+))?(?:#(\d+))?", item)
    if Path(item).exists() or not parts or parts[1] == item:
        return [item]
    name, subsets, count = parts.groups()
    specs: list[dict[str, Any]] = [{"name": name}]
    if subsets:
        specs = [{"name": name, "subset": subset.strip()} for subset in subsets.split("/")]
    if count:
        for spec in specs:
            spec["sample"] = ceil_div(int(count), len(specs))
    return specs


def _convert_offline_loss(mapper: FlagMapper) -> None:
    algorithm = mapper.settings["algorithm"]
    preference = mapper.settings.get("loss.preference")
    mapper.copy({"beta": "loss.beta", "max_length": "limits.tokens"})
    if algorithm == "sft":
        scales = {None: {}, "default": {"loss.tokens": "replies"}, "all": {"loss.tokens": "all"}}
        mapper.choose_method("loss_scale", scales, None)
        mapper.choose_method("enable_dft_loss", {False: {}}, False)
    elif algorithm == "kto":
        hf_trainer.convert_kto(mapper)
    elif preference == "simpo":
        mapper.choose_method("loss_type", {"simpo": {}}, "simpo")
        hf_trainer.convert_simpo(mapper, default_gamma=1.0)
    elif algorithm == "dpo" and not preference:
        mapper.choose_method("loss_type", hf_trainer.DPO_LOSSES, "sigmoid")
