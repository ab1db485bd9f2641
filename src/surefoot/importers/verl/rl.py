"""verl's PPO trainer: its batches, its rollouts and its machines."""

from surefoot.errors import InputError
from surefoot.importers.flag_mapper import AUTOMATIC_REASON, SWITCHED_OFF, FlagMapper, ceil_div
from surefoot.importers.verl import common
from surefoot.importers.verl.objective import ACTOR, convert_objective
from surefoot.importers.verl.rewards import convert_rewards

ROLLOUT = "actor_rollout_ref.rollout"
DEFAULTS = {"rollout.samples": 1, "rollout.max_tokens": 512, "limits.prompt_tokens": 512, "images.train_tower": True}
DIRECT_FLAGS = {
    "data.max_prompt_length": "limits.prompt_tokens",
    "data.max_response_length": "rollout.max_tokens",
    f"{ROLLOUT}.prompt_length": "limits.prompt_tokens",
    f"{ROLLOUT}.response_length": "rollout.max_tokens",
    f"{ROLLOUT}.n": "rollout.samples",
    f"{ROLLOUT}.temperature": "rollout.temperature",
    f"{ROLLOUT}.top_p": "rollout.top_p",
    f"{ROLLOUT}.top_k": "rollout.top_k",
    f"{ROLLOUT}.n_val": "eval.samples",
    f"{ROLLOUT}.val_kwargs.n": "eval.samples",
    f"{ROLLOUT}.val_temperature": "eval.temperature",
    f"{ROLLOUT}.val_kwargs.temperature": "eval.temperature",
    f"{ACTOR}.grad_clip": "optim.clip",
    f"{ACTOR}.ppo_epochs": "batch.epochs",
    "algorithm.filter_groups.enable": "rollout.drop_constant",
    "trainer.rejection_sample": "rollout.drop_constant",
}
NEUTRAL = {
    f"{ROLLOUT}.ignore_eos": False,
    f"{ROLLOUT}.do_sample": True,
    f"{ROLLOUT}.multi_turn.enable": False,
    f"{ROLLOUT}.enable_rollout_routing_replay": False,
    "trainer.rejection_sample_multiplier": 1,
    "trainer.val_only": False,
}
_ENGINE_TUNING = (
    r"mode|dtype|load_format|enforce_eager|enable_(chunked_prefill|prefix_caching)|free_cache_engine|max_num_\w+"
    r"|max_model_len|layered_summon|multi_stage_wake_up|skip_tokenizer_init|cudagraph_\w+|disable_log_stats"
    r"|(checkpoint_engine|engine_kwargs)\..*|update_weights_\w+|\w+_parallel_size|gpu_memory_utilization"
)
NOT_NEEDED = {
    rf"{ROLLOUT}\.({_ENGINE_TUNING})": "it tunes verl's own use of the engine",
    rf"{ROLLOUT}\.calculate_log_probs|{ACTOR}\.calculate_entropy|.*\.hybrid_engine": AUTOMATIC_REASON,
    r"actor_rollout_ref\.ref\.(?!model).*|trainer\.max_critic_ckpt_to_keep": "it follows the policy's settings",
}


def convert_rl(mapper: FlagMapper) -> None:
    convert_objective(mapper)
    mapper.settings |= DEFAULTS
    common.convert_model(mapper, "actor_rollout_ref.model")
    common.convert_data(mapper, default_batch=1024)
    common.convert_optimizer(mapper, f"{ACTOR}.optim", default_lr=1e-6)
    common.convert_trainer(mapper, default_epochs=30)
    common.convert_sharding(mapper, f"{ACTOR}.")
    mapper.copy(DIRECT_FLAGS)
    mapper.copy({f"{ACTOR}.freeze_vision_tower": "images.train_tower"}, lambda frozen: not frozen)
    _convert_batches(mapper)
    _convert_evaluation(mapper)
    _convert_machines(mapper)
    convert_rewards(mapper)
    if mapper.get("data.filter_overlong_prompts") or mapper.get("data.truncation", "error") == "error":
        reason = "prompts over limits.prompt_tokens are skipped, and counted"
        mapper.not_needed({r"data\.(filter_overlong_prompts|truncation)": reason})
    else:
        mapper.unsupported("data.truncation", "prompts over limits.prompt_tokens are skipped, and never cut")
        mapper.neutral({"data.filter_overlong_prompts": False})
    mapper.neutral(NEUTRAL)
    if mapper.get(f"{ROLLOUT}.multi_turn.enable"):
        raise InputError(
            "verl's tools cannot be imported, so no config is written. Take multi_turn.enable out of the script, and "
            "then give the config the tools as `tools`, or the loop as `agent`."
        )
    mapper.not_needed(NOT_NEEDED | common.NOT_NEEDED)


def _convert_batches(mapper: FlagMapper) -> None:
    settings = mapper.settings
    mini_batch_flag = f"{ACTOR}.ppo_mini_batch_size"
    updates = ceil_div(mapper.count("data.train_batch_size", 1024), mapper.count(mini_batch_flag, 256))
    mapper.set("batch.updates", updates, mini_batch_flag, how="prompts per step over prompts per update")

    budget_flag = f"{ACTOR}.ppo_max_token_len_per_gpu"
    longest = mapper.count("data.max_prompt_length", 512) + mapper.count("data.max_response_length", 512)
    if mapper.count(budget_flag, 0) * settings.get("parallel.sequence", 1) >= longest:
        mapper.copy({budget_flag: "batch.tokens"})
    else:
        mapper.not_needed({budget_flag: f"it would not hold a sequence of {longest} tokens, so memory decides"})

    if mapper.get("algorithm.filter_groups.enable"):
        rounds_flag = "algorithm.filter_groups.max_num_gen_batches"
        rounds = mapper.count(rounds_flag, 0)
        if rounds <= 0:  # No limit.
            rounds = 10
        mapper.set("rollout.refill", rounds - 1, rounds_flag)
    else:
        mapper.not_needed({r"algorithm\.filter_groups\..*": SWITCHED_OFF})


def _convert_evaluation(mapper: FlagMapper) -> None:
    """Maps verl's validation sampling, which is greedy unless it is given a temperature, even with several samples."""
    flag = f"{ROLLOUT}.val_kwargs.do_sample"
    if mapper.get(flag) is False or f"{ROLLOUT}.val_kwargs.n" in mapper.given:
        mapper.settings.setdefault("eval.temperature", 0)
    if mapper.get(flag) is False:
        mapper.set("eval.temperature", 0, flag)
    mapper.not_needed({flag: "eval.temperature decides"})
    for name, neutral in (("top_p", 1), ("top_k", -1)):
        own_flag = f"{ROLLOUT}.val_kwargs.{name}"
        if not mapper.settings.get("eval.temperature"):
            mapper.not_needed({own_flag: "evaluation is greedy"})
        mapper.neutral({own_flag: mapper.get(f"{ROLLOUT}.{name}", neutral)})
        mapper.unsupported(own_flag, f"evaluation samples with rollout.{name}")


def _convert_machines(mapper: FlagMapper) -> None:
    per_node = mapper.count("trainer.n_gpus_per_node", 8)
    nodes = mapper.count("trainer.nnodes", 1)
    if "trainer.n_gpus_per_node" in mapper.given or nodes > 1:
        mapper.set("workers", per_node * nodes, "trainer.n_gpus_per_node", "trainer.nnodes")
    if nodes > 1:
        mapper.set("cluster", "auto")
    mapper.neutral({"trainer.nnodes": 1})

    # vLLM stands in for the other servers, as a model may be too large for one GPU.
    on_vllm = {"rollout.engine": "vllm"}
    mapper.choose(f"{ROLLOUT}.name", {"vllm": on_vllm, "sglang": on_vllm, "trtllm": on_vllm, "hf": {}})
    if mapper.settings.get("rollout.engine") != "vllm":
        return
    mapper.copy({f"{ROLLOUT}.gpu_memory_utilization": "vllm.memory"})
    size_flag = f"{ROLLOUT}.tensor_model_parallel_size"
    if mapper.count(size_flag, 1) > per_node:
        mapper.settings["vllm.tensor_parallel"] = per_node
        mapper.unsupported(size_flag, f"a server stays on one machine, so it gets {per_node} GPUs")
    mapper.copy({size_flag: "vllm.tensor_parallel"})
