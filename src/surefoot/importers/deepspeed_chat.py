"""DeepSpeed-Chat's PPO stage and its descendants. An update takes GPUs x rows per GPU x accumulation."""

from pathlib import Path, PurePosixPath

from surefoot.importers.flag_mapper import MICRO_BATCH_REASON, SCHEDULES, ZERO_STAGES, FlagMapper, ceil_div, refuse
from surefoot.importers.flags import read_options
from surefoot.importers.shell import Command

DIRECT_FLAGS = {
    "actor_model_path": "model",
    "actor_model_name_or_path": "model",
    "critic_model_path": "rewards",
    "critic_model_name_or_path": "rewards",
    "data_path": "data",
    "output_dir": "output",
    "num_epochs": "epochs",
    "num_train_epochs": "epochs",
    "ppo_epochs": "batch.epochs",
    "max_length": "limits.tokens",
    "max_prompt_seq_len": "limits.prompt_tokens",
    "max_gen_length": "rollout.max_tokens",
    "max_answer_seq_len": "rollout.max_tokens",
    "temperature": "rollout.temperature",
    "actor_learning_rate": "optim.lr",
    "critic_learning_rate": "critic.lr",
    "actor_weight_decay": "optim.weight_decay",
    "num_warmup_steps": "optim.warmup",
    "warmup_steps": "optim.warmup",
    "actor_gradient_checkpointing": "batch.recompute",
    "actor_lora_dim": "lora.rank",
    "actor_lora_rank": "lora.rank",
    "unsup_coef": "pretrain.weight",
    "pretrain_coef": "pretrain.weight",
    "kl_coefficient": "loss.kl",
    "gamma": "advantage.gamma",
    "lambda_": "advantage.lam",
    "save_steps": "checkpoint.every",
    "seed": "seed",
}
ORIGINAL_DEFAULTS = {
    "optim.lr": 9.65e-6,
    "critic.lr": 5e-6,
    "optim.warmup": 100,
    "optim.betas": [0.9, 0.95],
    "loss.kl": 0.1,
    "limits.prompt_tokens": 256,
}
"""The defaults of DeepSpeed-Chat itself, whose flags for the models differ from its descendants'."""
NO_DECAY = ["bias", r"norm\.weight", r"ln_f\.weight"]
FILES = {"train_filename": "data", "eval_filename": "eval.data", "pretrain_filename": "pretrain.data"}
NOT_NEEDED = {
    "do_train|deepspeed|master_port|enable_hybrid_engine": "surefoot starts and runs its own workers",
    "tokenizer_path|num_padding_at_beginning": "each model reads text with its own tokenizer, and nothing is padded",
    "data_dir": "it is joined to each file's name",
    "critic_(zero_stage|gradient_checkpointing|weight_decay|lora_.*)": "the critic follows the policy's settings",
    "offload_reference_model": "frozen models are sharded with the rest, and have no batch size of their own",
    "eval_batch_size|per_device_eval_batch_size": MICRO_BATCH_REASON,
    "disable_(actor|critic)_dropout|(actor|critic)_dropout": "dropout is always off",
}


def recognises(command: Command) -> bool:
    return any(word.startswith("--actor_model_") for word in command.words)


def convert(command: Command, script: Path) -> FlagMapper:
    mapper = FlagMapper(read_options(command.words), command.variables)
    mapper.settings |= {"algorithm": "ppo", "shaping.clip": 5, "advantage.whiten": False}
    schedule = "linear"
    if "actor_model_name_or_path" in mapper.flags:
        mapper.settings |= ORIGINAL_DEFAULTS
        schedule = "cosine"
    mapper.copy(DIRECT_FLAGS)
    if mapper.get("actor_lora_dim"):
        mapper.set("optim.lr", mapper.number("actor_lora_learning_rate", 5e-4), "actor_lora_learning_rate")
    decay = mapper.settings.get("optim.weight_decay", 0)
    if decay:
        mapper.settings["optim.no_decay"] = list(NO_DECAY)
    if mapper.number("critic_weight_decay", decay) != decay:
        refuse("A critic with a weight decay of its own", "Give critic_weight_decay the value of actor_weight_decay.")
    mapper.copy(FILES, lambda name: str(PurePosixPath(str(mapper.get("data_dir", ".")), str(name))))
    workers = mapper.workers("num_gpus", "num_nodes")
    rollout_flag = mapper.first_given("train_batch_size", "per_device_generation_batch_size")
    train_flag = mapper.first_given("ppo_train_batch_size", "per_device_training_batch_size")
    accumulation_flag = "gradient_accumulation_steps"
    rollout_size = mapper.count(rollout_flag, 4)
    rows_per_update = workers * mapper.count(train_flag, rollout_size) * mapper.count(accumulation_flag, 1)
    prompts = max(rows_per_update, workers * rollout_size)
    mapper.set("batch.prompts", prompts, rollout_flag, accumulation_flag, how="GPUs x rows per GPU x accumulation")
    mapper.set("batch.updates", ceil_div(prompts, rows_per_update), train_flag)
    mapper.choose_method("lr_scheduler_type", SCHEDULES, schedule)
    if mapper.get("lr_scheduler_type") == "constant":  # Unlike constant_with_warmup.
        mapper.settings.pop("optim.warmup", None)
    mapper.choose("enable_ema", {True: {"optim.ema": 0.992}})
    mapper.choose("actor_zero_stage", ZERO_STAGES)
    mapper.choose("offload", {True: {"parallel.shard": "full", "parallel.offload": True}})
    mapper.choose("enable_tensorboard", {True: {"loggers": ["tensorboard"]}})
    mapper.not_needed(NOT_NEEDED)
    return mapper
