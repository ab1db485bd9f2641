"""verl and Skywork-OR1. Their batch sizes count prompts over all GPUs, as ours do."""

from surefoot.importers.flag_mapper import AUTOMATIC_REASON, MICRO_BATCH_REASON, FlagMapper, ceil_div
from surefoot.importers.shell import Command

ROOT = "actor_rollout_ref"
ACTOR = "actor_rollout_ref.actor"
ROLLOUT = "actor_rollout_ref.rollout"
DIRECT_FLAGS = {
    "data.train_files": "data",
    "data.val_files": "eval.data",
    "data.train_batch_size": "batch.prompts",
    "data.max_prompt_length": "limits.prompt_tokens",
    "data.max_response_length": "rollout.max_tokens",
    "data.shuffle": "batch.shuffle",
    "data.prompt_key": "columns.prompt",
    "algorithm.gamma": "advantage.gamma",
    "algorithm.lam": "advantage.lam",
    "algorithm.filter_groups.enable": "rollout.drop_constant",
    f"{ROOT}.model.path": "model",
    f"{ROOT}.model.enable_gradient_checkpointing": "batch.recompute",
    f"{ROOT}.model.lora_rank": "lora.rank",
    f"{ROOT}.model.lora_alpha": "lora.alpha",
    f"{ROOT}.model.trust_remote_code": "remote_code",
    f"{ACTOR}.optim.lr": "optim.lr",
    f"{ACTOR}.optim.weight_decay": "optim.weight_decay",
    f"{ACTOR}.optim.lr_warmup_steps": "optim.warmup",
    f"{ACTOR}.grad_clip": "optim.clip",
    f"{ACTOR}.ppo_epochs": "batch.epochs",
    f"{ACTOR}.ppo_max_token_len_per_gpu": "batch.tokens",
    f"{ACTOR}.clip_ratio": "loss.clip_low",
    f"{ACTOR}.clip_ratio_low": "loss.clip_low",
    f"{ACTOR}.clip_ratio_high": "loss.clip_high",
    f"{ACTOR}.entropy_coeff": "entropy.weight",
    f"{ACTOR}.ulysses_sequence_parallel_size": "parallel.sequence",
    f"{ROLLOUT}.n": "rollout.samples",
    f"{ROLLOUT}.temperature": "rollout.temperature",
    f"{ROLLOUT}.top_p": "rollout.top_p",
    f"{ROLLOUT}.top_k": "rollout.top_k",
    f"{ROLLOUT}.n_val": "eval.samples",
    f"{ROLLOUT}.val_kwargs.n": "eval.samples",
    f"{ROLLOUT}.val_temperature": "eval.temperature",
    f"{ROLLOUT}.val_kwargs.temperature": "eval.temperature",
    "critic.optim.lr": "critic.lr",
    "critic.cliprange_value": "critic.clip",
    "trainer.critic_warmup": "critic.warmup",
    "trainer.rejection_sample": "rollout.drop_constant",
    "trainer.default_local_dir": "output",
    "trainer.total_epochs": "epochs",
    "trainer.total_training_steps": "steps",
}
ENTROPY_FLAGS = {
    f"{ACTOR}.adaptive_entropy.target_entropy": "entropy.target",
    f"{ACTOR}.adaptive_entropy.max_ent_coef": "entropy.max_weight",
    f"{ACTOR}.adaptive_entropy.min_ent_coef": "entropy.min_weight",
    f"{ACTOR}.adaptive_entropy.delta_ent_coef": "entropy.delta",
}
ESTIMATORS = {
    "grpo": {"algorithm": "grpo"},
    "gae": {"algorithm": "ppo"},
    "rloo": {"algorithm": "rloo"},
    "reinforce_plus_plus": {"algorithm": "reinforce_pp"},
}
LOSS_AGG_MODES = {
    "token-mean": {"loss.average": "tokens"},
    "seq-mean-token-mean": {"loss.average": "sequence_means"},
    "seq-mean-token-sum": {"loss.average": "sequences"},
    "seq-mean-token-sum-norm": {"loss.average": "limit"},
}
NOT_NEEDED = {
    r".*(micro_batch_size.*|log_prob_max_token_len_per_gpu|use_dynamic_bsz)|data\.val_batch_size": MICRO_BATCH_REASON,
    r".*\.(use_remove_padding|use_liger|use_fused_kernels|enable_chunked_prefill|free_cache_engine)": AUTOMATIC_REASON,
    r".*\.(ref|critic\.model)\.fsdp_config\..*|critic\.model\..*": "every model of a run follows the same settings",
    r"data\.(filter_overlong_prompts|truncation)": "prompts over limits.prompt_tokens are skipped, and counted",
    r"trainer\.(project_name|experiment_name)": "the run folder names the run",
    r"trainer\.stats_.*": "metrics.jsonl and samples/ are written at every step",
    r"trainer\.val_before_train": "a run is always evaluated before it trains",
    r"trainer\.resume_mode": "the same command resumes",
    r".*\.kl_loss_type": "the loss uses k3, which verl calls low_var_kl",
}


def recognises(command: Command) -> bool:
    return any(word.lstrip("+").startswith(f"{ROOT}.") for word in command.words)


def convert(mapper: FlagMapper) -> None:
    mapper.choose("algorithm.adv_estimator", ESTIMATORS, "gae")
    mapper.settings |= {"batch.prompts": 1024, "rollout": {"samples": 1, "max_tokens": 512}, "epochs": 30}
    mapper.settings |= {"optim.weight_decay": 0.01, "loss.clip_high": mapper.get(f"{ACTOR}.clip_ratio", 0.2)}
    mapper.copy(DIRECT_FLAGS)
    mapper.copy(
        {"trainer.save_freq": "checkpoint.every", "trainer.test_freq": "eval.every"}, lambda steps: max(0, int(steps))
    )
    mini_batch_flag = f"{ACTOR}.ppo_mini_batch_size"
    prompts_per_step = mapper.number("data.train_batch_size", 1024)
    prompts_per_update = max(1, mapper.number(mini_batch_flag, 256))
    updates = ceil_div(prompts_per_step, prompts_per_update)
    mapper.set("batch.updates", updates, mini_batch_flag, how="prompts per step over prompts per update")
    mapper.workers("trainer.n_gpus_per_node", "trainer.nnodes")
    if mapper.get("trainer.nnodes", 1) > 1:
        mapper.set("cluster", "auto")
    offloads = [f"{ACTOR}.fsdp_config.{part}_offload" for part in ("param", "grad", "optimizer")]
    mapper.set("parallel.shard", "full")
    mapper.set("parallel.offload", any(map(mapper.get, offloads)), *offloads)
    _convert_loss(mapper)
    _convert_sampling(mapper)
    _convert_rewards(mapper)
    mapper.loggers("trainer.logger")
    mapper.choose("trainer.rejection_sample_multiplier", {1: {}})
    mapper.choose("trainer.default_hdfs_dir", {None: {}})
    mapper.not_needed(NOT_NEEDED)


def _convert_loss(mapper: FlagMapper) -> None:
    mapper.choose(f"{ACTOR}.loss_agg_mode", LOSS_AGG_MODES, "token-mean")
    mapper.choose("algorithm.norm_adv_by_std_in_grpo", {True: {}, False: {"advantage.scale": "none"}})
    loss_switch = f"{ACTOR}.use_kl_loss"
    reward_switch = "algorithm.use_kl_in_reward"
    mapper.set("loss.kl", 0.0)
    _convert_kl(mapper, "reward", reward_switch, "algorithm.kl_ctrl.kl_coef")
    _convert_kl(mapper, "loss", loss_switch, f"{ACTOR}.kl_loss_coef")
    if mapper.get(loss_switch) and mapper.get(reward_switch):
        mapper.warnings.append("The script has a KL term in both the loss and the reward. Only the first is kept.")
    if mapper.get(f"{ACTOR}.adaptive_entropy.enabled"):
        mapper.copy(ENTROPY_FLAGS)
        mapper.set("entropy.target", mapper.settings.get("entropy.target", 0.2), f"{ACTOR}.adaptive_entropy.enabled")
    mapper.not_needed({r".*\.adaptive_entropy\..*": "it is switched off"})
    if mapper.get("algorithm.filter_groups.enable"):
        flag = "algorithm.filter_groups.max_num_gen_batches"
        mapper.set("rollout.refill", max(0, (mapper.number(flag, 0) or 10) - 1), flag)


def _convert_kl(mapper: FlagMapper, kl_in: str, switch_flag: str, weight_flag: str) -> None:
    if mapper.get(switch_flag):
        mapper.set("loss.kl", mapper.get(weight_flag, 0.001), weight_flag)
        mapper.set("loss.kl_in", kl_in, switch_flag)
    mapper.not_needed({f"{switch_flag}|{weight_flag}": "it is switched off"})


def _convert_sampling(mapper: FlagMapper) -> None:
    mapper.choose(f"{ROLLOUT}.name", {"vllm": {"rollout.engine": "vllm"}, "hf": {}})
    if mapper.settings.get("rollout.engine") == "vllm":
        mapper.copy(
            {
                f"{ROLLOUT}.tensor_model_parallel_size": "vllm.tensor_parallel",
                f"{ROLLOUT}.gpu_memory_utilization": "vllm.memory",
            }
        )
    needed = mapper.number("data.max_prompt_length", 512) + mapper.number("data.max_response_length", 512)
    tokens_per_gpu = mapper.number(f"{ACTOR}.ppo_max_token_len_per_gpu", needed)
    capacity = tokens_per_gpu * mapper.number(f"{ACTOR}.ulysses_sequence_parallel_size", 1)
    if capacity < needed:
        mapper.warnings.append(f"A sequence may have {needed} tokens, and batch.tokens holds {capacity}.")


def _convert_rewards(mapper: FlagMapper) -> None:
    path = "custom_reward_function.path"
    name = "custom_reward_function.name"
    if mapper.get(path):
        mapper.set("rewards", f"{mapper.get(path)}:{mapper.get(name, 'compute_score')}", path, name)
    elif mapper.get("reward_model.enable"):
        mapper.set("rewards", mapper.get("reward_model.model.path"), "reward_model.enable", "reward_model.model.path")
    else:
        mapper.set(
            "rewards", ["math", "code"], "reward_model.reward_manager", how="each row goes to the one that fits it"
        )
    mapper.not_needed({r"reward_model\.(reward_manager|enable)": "`rewards` says what grades"})
