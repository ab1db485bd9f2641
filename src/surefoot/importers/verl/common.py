"""The parts of verl's config that RL and SFT share: the model, the optimizer, the data and the trainer."""

import re

from surefoot.data.rows.messages import as_list
from surefoot.importers.files import adapter_rank
from surefoot.importers.flag_mapper import (
    AUTOMATIC_REASON,
    MICRO_BATCH_REASON,
    SCHEDULES,
    SWITCHED_OFF,
    FlagMapper,
)

_ENGINE = r"(.*\.)?(fsdp_config|fsdp|megatron|veomni|torchtitan|mindspeed|engine)"
NOT_NEEDED = {
    r".*(micro_batch_size.*|max_token_len_per_gpu|use_dynamic_bsz|balance_batch|val_batch_size)": MICRO_BATCH_REASON,
    r"(.*\.)?(use_(remove_padding|liger|fused_kernels|torch_compile|prefix_grouper)|pad_mode)": AUTOMATIC_REASON,
    r".*\.(entropy_checkpointing|entropy_from_logits_\w+|tiled_mlp\..*|fused_kernel_options\..*)": AUTOMATIC_REASON,
    r".*profiler\..*": "it belongs to verl's profiler",
    r"ray_kwargs\..*|ray_init\..*|.*\.nccl_timeout|trainer\.device": "surefoot starts and runs its own workers",
    rf"(.*\.)?(model_engine|strategy|engine)|optim|{_ENGINE}\.(?!.*(router_replay|_coeff|bias_update|fp8|qat)).*"
    r"|.*\.override_optimizer_config\..*": "FSDP2 shards the weights, and no layout changes the result",
    r".*(use_shm|num_workers|prompts_workers|return_raw_chat)|data\.trust_remote_code": "rows are read once",
    r"trainer\.(project_name|experiment_name)": "the run folder names the run",
    r"trainer\.(stats_.*|log_val_generations|\w+_data_dir)": "metrics.jsonl and samples/ are written at every step",
    r"trainer\.val_before_train": "a run is always evaluated before it trains",
    r"trainer\.resume_mode": "the same command resumes",
    r"(.*\.)?checkpoint\..*": "a checkpoint holds all that a resume needs, and final/ holds the model",
    r".*\._target_": "it names one of verl's classes",
}


def convert_model(mapper: FlagMapper, model: str) -> None:
    """Maps verl's model and LoRA flags, which have the prefix `model`."""
    mapper.settings |= {"batch.recompute": True}
    mapper.copy_paths({f"{model}.partial_pretrain": "model", f"{model}.path": "model"})
    mapper.copy(
        {f"{model}.enable_gradient_checkpointing": "batch.recompute", f"{model}.trust_remote_code": "remote_code"}
    )
    adapter_flag = mapper.first_given(f"{model}.lora_adapter_path", f"{model}.lora.adapter_path")
    if mapper.path(adapter_flag):
        mapper.set("model", mapper.get(adapter_flag), adapter_flag, how="an adapter names its own base")
    if mapper.count(f"{model}.lora.rank", 0):
        mapper.choose_method(f"{model}.lora.type", {"lora": {}, "vlm_lora": {}}, "lora")
        _convert_lora(mapper, f"{model}.lora.", f"{model}.lora.", 32)
    elif mapper.count(f"{model}.lora_rank", 0):
        _convert_lora(mapper, f"{model}.lora_", f"{model}.", 16)
    elif mapper.get(adapter_flag) and (rank := adapter_rank(str(mapper.get(adapter_flag)))):
        mapper.set("lora.rank", rank)
    elif mapper.get(adapter_flag):
        mapper.warnings.append("Set lora.rank to the adapter's own, or it is merged and all weights are trained.")
    mapper.neutral({f"{model}.lora.dropout": 0, f"{model}.mtp.enable": False})
    mapper.not_needed({rf"{model}\.lora\.merge": "the engine gets the adapter itself"})
    if not mapper.settings.get("lora.rank"):
        mapper.not_needed({rf"{model}\.(lora[._].*|target_modules|exclude_modules)": SWITCHED_OFF})


def _convert_lora(mapper: FlagMapper, sizes: str, modules: str, default_alpha: int) -> None:
    """Maps verl's LoRA rank and alpha flags (prefix `sizes`) and targets (prefix `modules`) to our settings."""
    mapper.settings["lora.alpha"] = default_alpha
    mapper.copy({f"{sizes}rank": "lora.rank", f"{sizes}alpha": "lora.alpha"})
    targets = as_list(mapper.get(f"{modules}target_modules", "all-linear"))
    mapper.neutral({f"{modules}target_modules": "all-linear"})
    if not any(str(target).startswith(("linear_", "all-linear")) for target in targets):  # Megatron's names.
        mapper.copy({f"{modules}target_modules": "lora.targets"})
    if re.search("visual|vision", str(mapper.get(f"{modules}exclude_modules", ""))):
        mapper.set("images.train_tower", False, f"{modules}exclude_modules")


def convert_optimizer(mapper: FlagMapper, optim: str, default_lr: float) -> None:
    """Maps verl's optimizer and schedule flags, which have the prefix `optim`."""
    mapper.settings |= {"optim.lr": default_lr, "optim.weight_decay": 0.01}
    mapper.copy({f"{optim}.{name}": f"optim.{name}" for name in ("lr", "weight_decay", "betas", "eps")})
    if _runs_on_megatron(mapper):  # FSDP decays every tensor.
        mapper.settings["optim.no_decay"] = ["bias$", "norm", "LayerNorm"]
    mapper.copy({f"{optim}.clip_grad": "optim.clip"})
    ratio_flag = mapper.first_given(f"{optim}.lr_warmup_steps_ratio", f"{optim}.warmup_steps_ratio")
    mapper.copy_positive({ratio_flag: "optim.warmup", f"{optim}.lr_warmup_steps": "optim.warmup"})
    schedule_flags = ("lr_scheduler_type", "warmup_style", "lr_decay_style", "lr_scheduler")
    for name in schedule_flags:
        mapper.choose_method(f"{optim}.{name}", SCHEDULES | {None: {}}, None)
    mapper.choose_method(f"{optim}.optimizer", {"AdamW": {}, "adamw": {}, "adam": {}}, "AdamW")
    mapper.neutral({f"{optim}.min_lr": 0, f"{optim}.min_lr_ratio": 0})
    if mapper.settings.get("optim.schedule", "constant") == "constant":
        mapper.not_needed({rf"{optim}\.min_lr(_ratio)?": "the learning rate does not fall"})


def _runs_on_megatron(mapper: FlagMapper) -> bool:
    for flag, value in mapper.given.items():
        if re.search(r"(^|\.)(strategy|model_engine|engine)$", flag) and not flag.startswith(("critic", "reward")):
            return value in ("megatron", "mindspeed")
    return any(".megatron." in flag for flag in mapper.given)


def convert_data(mapper: FlagMapper, default_batch: int) -> None:
    mapper.settings["batch.prompts"] = default_batch
    mapper.copy_paths({"data.train_files": "data", "data.val_files": "eval.data"})
    mapper.copy({"data.train_batch_size": "batch.prompts", "data.shuffle": "batch.shuffle"})
    mapper.copy({"data.seed": "seed", "trainer.seed": "seed"})
    mapper.copy_positive({"data.val_max_samples": "eval.rows"})
    mapper.neutral({"data.train_max_samples": -1, "data.image_key": "images", "data.prompt_key": "prompt"})
    mapper.copy({"data.prompt_key": "columns.prompt", "data.image_key": "columns.images"})
    files = as_list(mapper.settings.get("data"))
    if "data.train_max_samples" in mapper.flags and len(files) == 1 and files[0]:
        mapper.copy({"data.train_max_samples": "data"}, lambda count: {"name": files[0], "sample": count})
    for flag in list(mapper.given):
        if flag.startswith("data.apply_chat_template_kwargs."):
            mapper.copy({flag: flag.removeprefix("data.apply_")})


def convert_trainer(mapper: FlagMapper, default_epochs: int) -> None:
    mapper.settings["epochs"] = default_epochs
    mapper.copy({"trainer.total_epochs": "epochs", "trainer.default_local_dir": "output"})
    keep_flag = mapper.first_given("trainer.max_actor_ckpt_to_keep", "trainer.max_ckpt_to_keep")
    mapper.copy_positive({"trainer.total_training_steps": "steps", keep_flag: "checkpoint.keep"})
    for flag, setting in {"trainer.save_freq": "checkpoint.every", "trainer.test_freq": "eval.every"}.items():
        if isinstance(mapper.get(flag), int):
            mapper.copy({flag: setting}, lambda steps: max(0, steps))
        else:
            mapper.unsupported(flag, f"set {setting} to a number of steps")
    mapper.loggers("trainer.logger")
    if mapper.get("trainer.resume_mode") != "resume_path":
        mapper.not_needed({r"trainer\.resume_from_path": "verl reads it only with resume_mode=resume_path"})


def convert_sharding(mapper: FlagMapper, owner: str) -> None:
    """Maps verl's offloading and parallelism flags. `owner` is the trained model's prefix, with its dot."""
    own = [flag for flag in mapper.given if flag.startswith(owner)]
    offloads = [flag for flag in own if re.search(r"\.((param|grad|optimizer|cpu)_offload|offload_policy)$", flag)]
    mapper.set("parallel.shard", "full")
    mapper.set("parallel.offload", any(map(mapper.get, offloads)), *offloads)
    sequence_flags = [flag for flag in own if re.search(r"(ulysses(_sequence)?|context)_parallel_size$", flag)]
    if sequence_flags:
        mapper.set("parallel.sequence", max(mapper.count(flag, 1) for flag in sequence_flags), *sequence_flags)
    for flag in own:
        if flag.endswith(".moe_aux_loss_coeff"):
            mapper.copy({flag: "loss.router"})
        elif flag.endswith(".dtype") and mapper.get(flag) in ("float16", "fp16"):
            mapper.unsupported(flag, "surefoot computes in bf16 or fp32")
