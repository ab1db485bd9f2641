"""ms-swift. Its batch size is per GPU and per pass, and for GRPO it counts completions."""

from itertools import pairwise

from surefoot.importers.ledger import BUILT_IN, DERIVED, Ledger, as_list
from surefoot.importers.shell import Command

SAME = {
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
SAMPLED = {
    "num_generations": "rollout.samples",
    "max_completion_length": "rollout.max_tokens",
    "temperature": "rollout.temperature",
    "beta": "loss.kl",
    "max_length": "limits.prompt_tokens",
    "epsilon": "loss.clip_low",
    "epsilon_high": "loss.clip_high",
    "num_iterations": "batch.epochs",
    "dynamic_sample": "rollout.drop_constant",
    "overlong_filter": "rollout.mask_truncated",
}
REWARDS = {"accuracy": "math", "format": "format", "cosine": "cosine", "repetition": "repetition"}
SHARDING = {
    f"zero{stage}": {"parallel.shard": name} for stage, name in enumerate(("none", "optimizer", "optimizer", "full"))
}
SHARDING |= {f"{name}_offload": SHARDING[name] | {"parallel.offload": "true"} for name in ("zero2", "zero3")}
SPARE = {
    "per_device_eval_batch_size": DERIVED,
    "attn_impl|packing|padding_free|use_liger_kernel|model_type|sleep_level|vllm_max_model_len": BUILT_IN,
    "logging_steps|log_completions": "metrics.jsonl and samples/ are written at every step",
    "dataloader_num_workers|dataset_num_proc|load_from_cache_file": "rows are read once, before training",
    "use_hf": "models come from folders or the Hugging Face Hub",
}


def recognises(command: Command) -> bool:
    words = command.words
    return any(first.endswith("swift") and second in ("rlhf", "sft", "pt") for first, second in pairwise(words))


def convert(ledger: Ledger) -> None:
    kinds = {"grpo": "grpo", "dpo": "dpo", "rm": "reward", "ppo": "ppo"}
    choices = {flag: {"algorithm": name} for flag, name in kinds.items()}
    ledger.set("algorithm", "sft")
    if "rlhf" in ledger.command.words:
        ledger.choose("rlhf_type", choices | {"simpo": {"algorithm": "dpo", "loss.preference": "simpo"}}, "dpo")
    ledger.settings |= {"epochs": 3, "optim.weight_decay": 0.1, "optim.betas": [0.9, 0.95], "batch.recompute": True}
    ledger.choose(
        "lr_scheduler_type", {name: {"optim.schedule": name} for name in ("cosine", "linear", "constant")}, "cosine"
    )
    tuner = "train_type" if "train_type" in ledger.given else "tuner_type"
    ledger.choose(tuner, {"lora": {"lora.rank": 8, "lora.alpha": 32}, "full": {"lora.rank": 0}}, "lora")
    if ledger.settings.get("lora.rank"):
        ledger.copy({"lora_rank": "lora.rank", "lora_alpha": "lora.alpha"})
        if ledger.get("target_modules") != "all-linear":
            ledger.copy({"target_modules": "lora.targets"})
    ledger.settings["optim.lr"] = 1e-4 if ledger.settings.get("lora.rank") else 1e-5
    ledger.copy(SAME)
    ledger.copy({"freeze_vit": "images.train_tower"}, lambda frozen: not frozen)
    ledger.choose("torch_dtype", {"bfloat16": {"precision": "bf16"}, "float32": {"precision": "fp32"}})
    ledger.choose("deepspeed", SHARDING)
    ledger.loggers("report_to")
    sizes = "per_device_train_batch_size", "gradient_accumulation_steps"
    rows = ledger.workers() * ledger.number(sizes[0], 1)
    if ledger.settings["algorithm"] in ("grpo", "ppo"):
        samples = _sampled(ledger)
        how = "GPUs x completions per GPU x accumulation / num_generations"
        ledger.set("batch.prompts", max(1, rows * ledger.number(sizes[1], 1) // samples), *sizes, how=how)
    else:
        ledger.copy({"beta": "loss.beta", "max_length": "limits.tokens"})
        ledger.set(
            "batch.prompts", rows * ledger.number(sizes[1], -(-16 // rows)), *sizes, how="GPUs x rows x accumulation"
        )
    ledger.spare(
        SPARE | {"target_modules|lora_rank|lora_alpha": "LoRA is off, or adapts every linear layer by default"}
    )


def _sampled(ledger: Ledger) -> int:
    if ledger.settings["algorithm"] == "grpo":
        ledger.settings |= {
            "rollout.samples": 8,
            "rollout.temperature": 0.9,
            "rollout.max_tokens": 512,
            "loss.kl": 0.04,
        }
        averages = {"grpo": "sequence_means", "bnpo": "tokens", "dapo": "tokens", "dr_grpo": "limit"}
        ledger.choose("loss_type", {flag: {"loss.average": name} for flag, name in averages.items()}, "grpo")
        ledger.settings["loss.clip_high"] = ledger.get("epsilon", 0.2)
    ledger.copy(SAMPLED)
    ledger.choose("importance_sampling_level", {"token": {}, "sequence": {"loss.ratio": "sequence"}})
    ledger.choose("use_vllm", {True: {"rollout.engine": "vllm"}, False: {}})
    if ledger.get("use_vllm"):
        ledger.copy({"vllm_tensor_parallel_size": "vllm.tensor_parallel", "vllm_gpu_memory_utilization": "vllm.memory"})
        ledger.choose("vllm_mode", {"colocate": {}, "server": {"vllm.gpus_per_worker": 1}})
    plugin, names = as_list(ledger.get("external_plugins"))[0], as_list(ledger.get("reward_funcs", []))
    found = [REWARDS.get(name) or (plugin and f"{plugin}:{name}") for name in names] + as_list(
        ledger.get("reward_model", [])
    )
    weights = as_list(ledger.get("reward_weights", [])) + [1] * len(found)
    rewards = [
        name if weight == 1 else f"{name}@{weight}" for name, weight in zip(found, weights, strict=False) if name
    ]
    ledger.set("rewards", rewards, "reward_funcs", "reward_weights", "reward_model", "external_plugins")
    for name in (name for name, known in zip(names, found, strict=False) if not known):
        advice = "Set shaping.overlong." if name == "soft_overlong" else "Add it as file.py:name."
        ledger.warnings.append(f"The reward {name} is left out. {advice}")
    return max(1, ledger.number("num_generations", ledger.settings.get("rollout.samples", 1)))
