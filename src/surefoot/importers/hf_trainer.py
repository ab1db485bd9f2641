"""transformers' `TrainingArguments`, on which TRL and ms-swift build. Their batch size is per GPU and per pass."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from surefoot.importers.files import find_beside, read_config
from surefoot.importers.flag_mapper import (
    AUTOMATIC_REASON,
    MICRO_BATCH_REASON,
    SCHEDULES,
    SWITCHED_OFF,
    ZERO_STAGES,
    FlagMapper,
    ceil_div,
)

SIZE_FLAG = "per_device_train_batch_size"
ACCUMULATION_FLAG = "gradient_accumulation_steps"
UNTEMPLATED = "{prompt}{response}"
DEFAULTS = {"epochs": 3, "seed": 42, "batch.recompute": True}
DIRECT_FLAGS = {
    "output_dir": "output",
    "learning_rate": "optim.lr",
    "weight_decay": "optim.weight_decay",
    "num_train_epochs": "epochs",
    "seed": "seed",
    "gradient_checkpointing": "batch.recompute",
    "activation_checkpointing": "batch.recompute",
    "trust_remote_code": "remote_code",
    "router_aux_loss_coef": "loss.router",
}
OPTIMIZERS = {
    "adamw_torch": {},
    "adamw_torch_fused": {},
    "adamw_hf": {},
    "adafactor": {"optim.name": "adafactor"},
}
DPO_LOSSES = {"sigmoid": {}, "ipo": {"loss.preference": "ipo"}}
NEUTRAL = {
    "adam_epsilon": 1e-8,
    "fp16": False,
    "push_to_hub": False,
    "label_smoothing": 0,
    "lora_dropout": 0,
    "use_dora": False,
    "use_rslora": False,
    "sync_ref_model": False,
    "load_best_model_at_end": False,
    "packing": False,
    "use_cpu": False,
    "disable_dropout": True,
}
NOT_NEEDED = {
    "per_device_eval_batch_size|eval_accumulation_steps|pad_to_multiple_of": MICRO_BATCH_REASON,
    r"attn_impl\w*|padding_free|use_liger_kernel|torch_compile\w*|tf32|\w+_checkpointing_kwargs": AUTOMATIC_REASON,
    r"precompute_ref_\w+|activation_offloading|ds3_gather_for_generation|pad_token": AUTOMATIC_REASON,
    r"logging_\w+|log_\w+|disable_tqdm|num_completions_to_print": "every step is logged, with its samples",
    r"dataloader_(num_workers|pin_memory|\w+_workers)|dataset_num_proc|load_from_cache_file": "rows are read once",
    "remove_unused_columns|(dataset_)?streaming": "rows are read once, with all their columns",
    "run_name|overwrite_output_dir|add_version": "the run folder names the run",
    r"do_train|do_eval|eval_on_start": "a run trains, and is evaluated before and after on any held-out rows",
    r"ddp_\w+|master_\w+|main_process_\w+|\w+_rank|rdzv_\w+|standalone|multi_gpu": "surefoot starts its own workers",
    "save_only_model|save_safetensors": "a checkpoint holds all that a resume needs, and final/ holds the model",
    "hub_token": "the Hub's token comes from HF_TOKEN",
}


def convert_training_arguments(mapper: FlagMapper, schedule: str, beta2: float) -> None:
    """`schedule` and `beta2` are the tool's defaults. The tool's other defaults are set by then."""
    mapper.settings = DEFAULTS | mapper.settings
    mapper.copy(DIRECT_FLAGS)
    mapper.copy({"max_grad_norm": "optim.clip"}, lambda norm: norm or None)
    mapper.copy_positive({"max_steps": "steps", "save_total_limit": "checkpoint.keep"})
    mapper.copy_positive({"warmup_ratio": "optim.warmup", "warmup_steps": "optim.warmup"})
    if str(mapper.get("lr_scheduler_type")).startswith("cosine_"):
        mapper.settings["optim.schedule"] = "cosine"
        mapper.unsupported("lr_scheduler_type", "it becomes a plain cosine, which falls to 0")
    mapper.choose("lr_scheduler_type", SCHEDULES, schedule)
    if mapper.get("lr_scheduler_type") == "constant":  # Unlike constant_with_warmup.
        mapper.settings.pop("optim.warmup", None)
    mapper.choose("optim", OPTIMIZERS)
    betas = [mapper.number("adam_beta1", 0.9), mapper.number("adam_beta2", beta2)]
    if betas != [0.9, 0.999]:
        mapper.set("optim.betas", betas, "adam_beta1", "adam_beta2")
    mapper.neutral({"adam_beta1": 0.9, "adam_beta2": 0.999})
    if not mapper.get("fp16"):
        mapper.choose("bf16", {True: {"precision": "bf16"}, False: {"precision": "fp32"}})
    mapper.choose("use_cpu", {True: {"device": "cpu"}, False: {}})
    _convert_interval(mapper, "save_strategy", "save_steps", "checkpoint.every")
    _convert_interval(mapper, mapper.first_given("eval_strategy", "evaluation_strategy"), "eval_steps", "eval.every")
    mapper.loggers("report_to")
    if mapper.get("packing"):
        mapper.unsupported("packing", "passes are always packed, but batch.prompts counts rows: raise it to match")


def _convert_interval(mapper: FlagMapper, strategy_flag: str, steps_flag: str, setting: str) -> None:
    strategy = mapper.get(strategy_flag, "steps")
    if strategy == "steps":
        mapper.not_needed({strategy_flag: f"{setting} counts steps"})
        if 0 < mapper.number(steps_flag, 0) < 1:
            mapper.unsupported(steps_flag, f"{setting} counts steps, and takes no share")
        mapper.copy({steps_flag: setting}, lambda _: max(0, int(mapper.number(steps_flag, 0))))
        return
    mapper.not_needed({steps_flag: SWITCHED_OFF})
    if strategy in ("no", False):  # YAML reads a bare `no` as False.
        mapper.set(setting, 0, strategy_flag)
    mapper.unsupported(strategy_flag, f"{setting} counts steps")


def convert_lora_dropout(mapper: FlagMapper, tool: str) -> None:
    """Only for SFT. The other methods compare log-probs, which dropout would disturb."""
    if "lora_dropout" not in mapper.given:
        mapper.differences.append(f"{tool}'s LoRA has a dropout of 0.05, and lora.dropout is 0 unless you set it.")
    elif mapper.settings["algorithm"] == "sft":
        mapper.copy_positive({"lora_dropout": "lora.dropout"})
    elif mapper.get("lora_dropout"):
        mapper.unsupported("lora_dropout", "it is carried over only for SFT")


def convert_row_batch(mapper: FlagMapper, rows_per_pass: int, default_accumulation: int) -> None:
    prompts = rows_per_pass * mapper.count(ACCUMULATION_FLAG, default_accumulation)
    mapper.set("batch.prompts", prompts, SIZE_FLAG, ACCUMULATION_FLAG, how="GPUs x rows x accumulation")


def count_steps_as_rollouts(mapper: FlagMapper) -> None:
    """Their steps are optimizer updates, and one of ours may hold several."""
    settings = mapper.settings
    updates = settings.get("batch.updates", 1) * settings.get("batch.epochs", 1)
    for name in ("steps", "optim.warmup", "checkpoint.every", "eval.every"):
        if updates > 1 and isinstance(settings.get(name), int) and settings[name]:
            mapper.warnings.append(f"{name} is {settings[name]} updates, divided by the {updates} of one step.")
            settings[name] = ceil_div(settings[name], updates)


def convert_kto_weights(mapper: FlagMapper) -> None:
    ratio = mapper.number("undesirable_weight", 1) / (mapper.number("desirable_weight", 1) or 1)
    mapper.set("loss.unwanted_weight", ratio, "undesirable_weight", "desirable_weight", how="their ratio")


def convert_simpo(mapper: FlagMapper, default_gamma: float) -> None:
    mapper.set("loss.margin", mapper.number("simpo_gamma", default_gamma), "simpo_gamma")
    mapper.neutral({"cpo_alpha": 0})
    if "cpo_alpha" not in mapper.given:
        mapper.warnings.append("cpo_alpha is 1 by default, and adds an SFT loss to SimPO's. surefoot has no such term.")


def convert_sharding(mapper: FlagMapper, script: Path) -> None:
    if mapper.get("fsdp"):
        mapper.set("parallel.shard", "full", "fsdp", "fsdp_config")
    value = mapper.get("deepspeed")
    file = find_beside(str(value), script)
    if isinstance(value, str) and file:
        value = read_config(file)
    if isinstance(value, Mapping):
        zero = value.get("zero_optimization") or {}
        offloads = (zero.get("offload_optimizer") or {}).get("device", "none") != "none"
        mapper.apply("deepspeed", zero_settings(zero.get("stage", 0), offloads))
    elif named := settings_in_name(str(value)):
        mapper.apply("deepspeed", named)
    mapper.unsupported("deepspeed", "its file is not here, so set parallel.shard")


def zero_settings(stage: Any, offloads: bool) -> dict[str, Any]:
    settings: dict[str, Any] = dict(ZERO_STAGES.get(stage, {}))
    if offloads and stage:
        settings["parallel.offload"] = True
    return settings


def settings_in_name(name: str) -> dict[str, Any]:
    """For the configs that come with the tools, such as zero3_offload and fsdp2."""
    stage = re.search(r"(?:zero|ds_z)_?([0-3])", Path(name).name)
    if stage:
        return zero_settings(int(stage[1]), "offload" in name)
    if "fsdp" in Path(name).name:
        return {"parallel.shard": "full"}
    return {}
