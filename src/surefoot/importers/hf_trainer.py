"""transformers' `TrainingArguments`, on which TRL and ms-swift build. Their batch size is per GPU and per pass."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from surefoot.errors import InputError
from surefoot.importers.files import find_beside, read_config
from surefoot.importers.flag_mapper import (
    AUTOMATIC_REASON,
    MICRO_BATCH_REASON,
    SCHEDULES,
    SWITCHED_OFF,
    ZERO_STAGES,
    FlagMapper,
    ceil_div,
    refuse,
)

SIZE_FLAG = "per_device_train_batch_size"
ACCUMULATION_FLAG = "gradient_accumulation_steps"
UNTEMPLATED = "{prompt}{response}"
DEFAULTS = {"epochs": 3, "seed": 42, "batch.recompute": True}
DIRECT_FLAGS = {
    "output_dir": "output",
    "learning_rate": "optim.lr",
    "adam_epsilon": "optim.eps",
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
    "adamw_apex_fused": {},
    # These only store AdamW's state in another way.
    "paged_adamw_32bit": {},
    "paged_adamw_8bit": {},
    "adamw_8bit": {},
    "adamw_bnb_8bit": {},
    "adafactor": {"optim.name": "adafactor"},
}
DPO_LOSSES = {"sigmoid": {}, "ipo": {"loss.preference": "ipo"}}
NO_DECAY = ["bias", "layernorm", "rmsnorm", r"[._]norm(\.|$)", "LayerNorm"]
"""The tensors that transformers' `Trainer` keeps from weight decay."""
NEUTRAL = {
    "packing": False,
    "fp16": False,
    "push_to_hub": False,
    "lora_dropout": 0,
    "use_cpu": False,
    "disable_dropout": True,
}
NO_COUNTERPART = {
    "label_smoothing": 0,
    "label_smoothing_factor": 0,
    "neftune_noise_alpha": 0,
    "lr_scheduler_kwargs": {},
    "optim_args": "",
    "use_dora": False,
    "lora_target_parameters": [],
    "sync_ref_model": False,
    "load_best_model_at_end": False,
    "resume_from_checkpoint": False,
    "truncation_mode": "keep_start",
    "f_divergence_type": "reverse_kl",
    "use_weighting": False,
    "ld_alpha": 1,
    "rpo_alpha": 0,
    "center_rewards_coefficient": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "generation_kwargs": {},
    "top_entropy_quantile": 1,
    "delta": None,
    "off_policy_mask_threshold": None,
    "reward_clip_range": None,
    "vllm_structured_outputs_regex": None,
    "chat_template_path": None,
    "eos_token": None,
}
"""The flags that change what is learned in a way that surefoot cannot, each with the value that changes nothing."""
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
    """Maps transformers' `TrainingArguments` flags to our settings. `schedule` and `beta2` are their defaults."""
    mapper.settings = DEFAULTS | mapper.settings
    if mapper.get("packing"):
        raise InputError(
            "With packing, a batch counts full sequences, and batch.prompts counts rows. Take packing out, as passes "
            "are always packed here, and raise the batch size to the rows that a step should hold."
        )
    mapper.refuse_changed(NO_COUNTERPART)
    mapper.copy(DIRECT_FLAGS)
    if mapper.settings.get("optim.weight_decay"):
        mapper.settings["optim.no_decay"] = list(NO_DECAY)
    mapper.copy({"max_grad_norm": "optim.clip"}, lambda norm: norm or None)
    mapper.copy_positive({"max_steps": "steps", "save_total_limit": "checkpoint.keep"})
    mapper.copy_positive({"warmup_ratio": "optim.warmup", "warmup_steps": "optim.warmup"})
    mapper.choose_method("lr_scheduler_type", SCHEDULES, schedule)
    if mapper.get("lr_scheduler_type") == "constant":  # Unlike constant_with_warmup.
        mapper.settings.pop("optim.warmup", None)
    mapper.choose_method("optim", OPTIMIZERS, "adamw_torch")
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
    mapper.choose("train_sampling_strategy", {"random": {}, "sequential": {"batch.shuffle": False}})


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


def convert_lora_options(mapper: FlagMapper) -> None:
    """Maps an imported script's rsLoRA and LoRA dropout flags to our settings. Only SFT keeps the dropout."""
    settings = mapper.settings
    if mapper.get("use_rslora"):
        alpha = settings["lora.alpha"] * math.sqrt(settings["lora.rank"])
        mapper.set("lora.alpha", alpha, "use_rslora", how="alpha x the square root of the rank")
    mapper.neutral({"use_rslora": False})
    dropout = mapper.number("lora_dropout", 0.05)
    if not dropout:
        return
    if settings["algorithm"] == "sft":
        mapper.set("lora.dropout", dropout, "lora_dropout")
    elif mapper.get("disable_dropout", settings["algorithm"] in ("dpo", "kto", "reward")):
        mapper.not_needed({"lora_dropout": "the trainer switches dropout off"})
    else:
        mapper.differences.append(f"LoRA has a dropout of {dropout} there, and none here.")
        mapper.unsupported("lora_dropout", "it is carried over only for SFT")


def convert_row_batch(mapper: FlagMapper, rows_per_pass: int, default_accumulation: int) -> None:
    prompts = rows_per_pass * mapper.count(ACCUMULATION_FLAG, default_accumulation)
    mapper.set("batch.prompts", prompts, SIZE_FLAG, ACCUMULATION_FLAG, how="GPUs x rows x accumulation")


def count_steps_as_rollouts(mapper: FlagMapper) -> None:
    """Converts an imported script's step counts from optimizer updates to rollouts, each of which may hold several."""
    settings = mapper.settings
    updates = settings.get("batch.updates", 1) * settings.get("batch.epochs", 1)
    for name in ("steps", "optim.warmup", "checkpoint.every", "eval.every"):
        if updates > 1 and isinstance(settings.get(name), int) and settings[name]:
            mapper.warnings.append(f"{name} is {settings[name]} updates, divided by the {updates} of one step.")
            settings[name] = ceil_div(settings[name], updates)
    if updates > 1 and (settings["optim.schedule"] != "constant" or settings.get("optim.warmup")):
        mapper.differences.append("The learning rate moves with each update there, and with each step here.")


def convert_kto(mapper: FlagMapper) -> None:
    mapper.choose_method("loss_type", {"kto": {}}, "kto")
    wanted = mapper.number("desirable_weight", 1)
    if wanted <= 0:
        refuse(f"desirable_weight={wanted}", "Give it a value above 0.")
    ratio = mapper.number("undesirable_weight", 1) / wanted
    mapper.set("loss.unwanted_weight", ratio, "undesirable_weight", "desirable_weight", how="their ratio")
    if wanted == 1:
        return
    # The loss is divided by the wanted weight, which changes no update once these two are divided as well.
    for setting, default in {"optim.clip": 1.0, "optim.eps": 1e-8}.items():
        if value := mapper.settings.get(setting, default):
            mapper.settings[setting] = value / wanted


def convert_simpo(mapper: FlagMapper, default_gamma: float) -> None:
    mapper.set("loss.margin", mapper.number("simpo_gamma", default_gamma), "simpo_gamma")
    if mapper.get("cpo_alpha", 1):
        refuse("SimPO with an SFT term (cpo_alpha, which is 1 by default)", "For SimPO alone, add --cpo_alpha 0.")
    mapper.neutral({"cpo_alpha": 0})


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
    """Infers sharding settings from the name of a stock config, such as zero3_offload or fsdp2."""
    stage = re.search(r"(?:zero|ds_z)_?([0-3])", Path(name).name)
    if stage:
        return zero_settings(int(stage[1]), "offload" in name)
    if "fsdp" in Path(name).name:
        return {"parallel.shard": "full"}
    return {}
