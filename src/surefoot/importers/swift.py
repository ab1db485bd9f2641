"""ms-swift. Its batch size is per GPU and per pass, and for GRPO it counts completions."""

from itertools import pairwise

from surefoot.importers.flag_mapper import (
    AUTOMATIC_REASON,
    MICRO_BATCH_REASON,
    SCHEDULES,
    ZERO_STAGES,
    FlagMapper,
    as_list,
    ceil_div,
)
from surefoot.importers.shell import Command

DIRECT_FLAGS = {
    "model": "model",
    "dataset": "data",
    "val_dataset": "eval.data",
    "split_dataset_ratio": "eval.holdout",
    "output_dir": "output",
    "learning_rate": "optim.lr",
    "weight_decay": "optim.weight_decay",
    "max_grad_norm": "optim.clip",
    "warmup_steps": "optim.warmup",
    "num_train_epochs": "epochs",
    "max_steps": "steps",
    "seed": "seed",
    "save_steps": "checkpoint.every",
    "save_total_limit": "checkpoint.keep",
    "eval_steps": "eval.every",
    "gradient_checkpointing": "batch.recompute",
    "sequence_parallel_size": "parallel.sequence",
    "max_pixels": "images.resize_to",
    "quant_bits": "lora.base_bits",
}
RL_FLAGS = {
    "num_generations": "rollout.samples",
    "max_completion_length": "rollout.max_tokens",
    "temperature": "rollout.temperature",
    "top_p": "rollout.top_p",
    "top_k": "rollout.top_k",
    "beta": "loss.kl",
    "max_length": "limits.prompt_tokens",
    "epsilon": "loss.clip_low",
    "epsilon_high": "loss.clip_high",
    "num_iterations": "batch.epochs",
    "dynamic_sample": "rollout.drop_constant",
    "overlong_filter": "rollout.mask_truncated",
}
REWARDS = {"accuracy": "math", "format": "format", "cosine": "cosine", "repetition": "repetition"}
ALGORITHMS = {
    "grpo": {"algorithm": "grpo"},
    "dpo": {"algorithm": "dpo"},
    "rm": {"algorithm": "reward"},
    "ppo": {"algorithm": "ppo"},
    "simpo": {"algorithm": "dpo", "loss.preference": "simpo"},
}
SHARDING = {
    "zero0": ZERO_STAGES[0],
    "zero1": ZERO_STAGES[1],
    "zero2": ZERO_STAGES[2],
    "zero3": ZERO_STAGES[3],
    "zero2_offload": ZERO_STAGES[2] | {"parallel.offload": "true"},
    "zero3_offload": ZERO_STAGES[3] | {"parallel.offload": "true"},
}
LOSS_TYPES = {
    "grpo": {"loss.average": "sequence_means"},
    "bnpo": {"loss.average": "tokens"},
    "dapo": {"loss.average": "tokens"},
    "dr_grpo": {"loss.average": "limit"},
}
NOT_NEEDED = {
    "per_device_eval_batch_size": MICRO_BATCH_REASON,
    "attn_impl|packing|padding_free|use_liger_kernel|model_type|sleep_level|vllm_max_model_len": AUTOMATIC_REASON,
    "logging_steps|log_completions": "metrics.jsonl and samples/ are written at every step",
    "dataloader_num_workers|dataset_num_proc|load_from_cache_file": "rows are read once, before training",
    "use_hf": "models come from folders or the Hugging Face Hub",
    "target_modules|lora_rank|lora_alpha": "LoRA is off, or adapts every linear layer by default",
}


def recognises(command: Command) -> bool:
    words = command.words
    return any(first.endswith("swift") and second in ("rlhf", "sft", "pt") for first, second in pairwise(words))


def convert(mapper: FlagMapper) -> None:
    mapper.set("algorithm", "sft")
    if "rlhf" in mapper.command.words:
        mapper.choose("rlhf_type", ALGORITHMS, "dpo")
    mapper.settings |= {"epochs": 3, "optim.weight_decay": 0.1, "optim.betas": [0.9, 0.95], "batch.recompute": True}
    mapper.choose("lr_scheduler_type", SCHEDULES, "cosine")
    tuner = "train_type" if "train_type" in mapper.given else "tuner_type"
    mapper.choose(tuner, {"lora": {"lora.rank": 8, "lora.alpha": 32}, "full": {"lora.rank": 0}}, "lora")
    if mapper.settings.get("lora.rank"):
        mapper.copy({"lora_rank": "lora.rank", "lora_alpha": "lora.alpha"})
        if mapper.get("target_modules") != "all-linear":
            mapper.copy({"target_modules": "lora.targets"})
    mapper.settings["optim.lr"] = 1e-4 if mapper.settings.get("lora.rank") else 1e-5
    mapper.copy(DIRECT_FLAGS)
    mapper.copy({"freeze_vit": "images.train_tower"}, lambda frozen: not frozen)
    mapper.choose("torch_dtype", {"bfloat16": {"precision": "bf16"}, "float32": {"precision": "fp32"}})
    mapper.choose("deepspeed", SHARDING)
    mapper.loggers("report_to")
    size_flag = "per_device_train_batch_size"
    accumulation_flag = "gradient_accumulation_steps"
    rows_per_pass = mapper.workers() * mapper.number(size_flag, 1)
    if mapper.settings["algorithm"] in ("grpo", "ppo"):
        _convert_rl(mapper)
        _convert_rewards(mapper)
        group_size = max(1, mapper.number("num_generations", mapper.settings.get("rollout.samples", 1)))
        prompts = max(1, rows_per_pass * mapper.number(accumulation_flag, 1) // group_size)
        how = "GPUs x completions per GPU x accumulation / num_generations"
    else:
        mapper.copy({"beta": "loss.beta", "max_length": "limits.tokens"})
        prompts = rows_per_pass * mapper.number(accumulation_flag, ceil_div(16, rows_per_pass))
        how = "GPUs x rows x accumulation"
    mapper.set("batch.prompts", prompts, size_flag, accumulation_flag, how=how)
    mapper.not_needed(NOT_NEEDED)


def _convert_rl(mapper: FlagMapper) -> None:
    if mapper.settings["algorithm"] == "grpo":
        mapper.settings |= {
            "rollout.samples": 8,
            "rollout.temperature": 0.9,
            "rollout.max_tokens": 512,
            "loss.kl": 0.04,
        }
        mapper.choose("loss_type", LOSS_TYPES, "grpo")
        mapper.settings["loss.clip_high"] = mapper.get("epsilon", 0.2)
    mapper.copy(RL_FLAGS)
    mapper.choose("importance_sampling_level", {"token": {}, "sequence": {"loss.ratio": "sequence"}})
    mapper.choose("use_vllm", {True: {"rollout.engine": "vllm"}, False: {}})
    if mapper.get("use_vllm"):
        mapper.copy({"vllm_tensor_parallel_size": "vllm.tensor_parallel", "vllm_gpu_memory_utilization": "vllm.memory"})
        mapper.choose("vllm_mode", {"colocate": {}, "server": {"vllm.gpus_per_worker": 1}})


def _convert_rewards(mapper: FlagMapper) -> None:
    plugin = as_list(mapper.get("external_plugins"))[0]
    references: list[str | None] = []  # None for a reward that is left out, so that the weights still line up.
    for name in as_list(mapper.get("reward_funcs", [])):
        if name in REWARDS:
            references.append(REWARDS[name])
        elif plugin:
            references.append(f"{plugin}:{name}")
        else:
            references.append(None)
            advice = "Set shaping.overlong." if name == "soft_overlong" else "Add it as file.py:name."
            mapper.warnings.append(f"The reward {name} is left out. {advice}")
    references += as_list(mapper.get("reward_model", []))

    weights = as_list(mapper.get("reward_weights", [])) + [1] * len(references)
    rewards = []
    for reference, weight in zip(references, weights, strict=False):
        if not reference:
            continue
        if weight == 1:
            rewards.append(reference)
        else:
            rewards.append(f"{reference}@{weight}")
    mapper.set("rewards", rewards, "reward_funcs", "reward_weights", "reward_model", "external_plugins")
