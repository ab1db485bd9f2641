"""The methods of ms-swift that sample: GRPO, PPO and GKD."""

from typing import Any

from surefoot.data.rows.messages import as_list
from surefoot.importers import hf_grpo
from surefoot.importers.flag_mapper import FlagMapper

GRPO_FLAGS = {
    "beta": "loss.kl",
    "dynamic_sample": "rollout.drop_constant",
    "overlong_filter": "rollout.mask_truncated",
    "num_generations_eval": "eval.samples",
}
ESTIMATORS = {
    "grpo": {},
    "rloo": {"algorithm": "rloo", "loss.kl_in": "reward"},
    "reinforce_plus_plus": {"algorithm": "reinforce_pp", "advantage.baseline": "mean"},
}
PPO_DEFAULTS = {"loss.kl": 0.05, "batch.epochs": 4}
PPO_FLAGS = {
    "kl_coef": "loss.kl",
    "num_ppo_epochs": "batch.epochs",
    "num_mini_batches": "batch.updates",
    "cliprange": "loss.clip_low",
    "cliprange_value": "critic.clip",
    "gamma": "advantage.gamma",
    "lam": "advantage.lam",
    "missing_eos_penalty": "shaping.unfinished",
}
REWARDS = {"accuracy": "math", "math": "math", "format": "format", "cosine": "cosine", "repetition": "repetition"}
REWARD_OPTIONS = {
    "cosine": {
        "cosine_min_len_value_correct": "correct_short",
        "cosine_max_len_value_correct": "correct_long",
        "cosine_min_len_value_wrong": "wrong_short",
        "cosine_max_len_value_wrong": "wrong_long",
        "cosine_max_len": "max_tokens",
    },
    "repetition": {"repetition_n_grams": "ngram", "repetition_max_penalty": "max_penalty"},
}


def convert_grpo(mapper: FlagMapper, per_pass: int) -> None:
    _convert_sampling(mapper)
    mapper.settings["loss.kl"] = 0.04
    mapper.copy(GRPO_FLAGS)
    mapper.choose_method("advantage_estimator", ESTIMATORS, "grpo")
    mapper.choose_method("advantage_reweight", {None: {}}, None)
    mapper.choose("kl_in_reward", {True: {"loss.kl_in": "reward"}, False: {"loss.kl_in": "loss"}})
    if "scale_rewards" in mapper.given:
        mapper.choose_method("scale_rewards", hf_grpo.SCALES | {"gdpo": hf_grpo.GDPO}, None)
    hf_grpo.convert_loss(mapper, default_type="grpo")
    if mapper.get("dynamic_sample"):
        mapper.set("rollout.refill", mapper.count("max_resample_times", 3), "max_resample_times")
    if mapper.get("rollout_importance_sampling_mode"):
        threshold = mapper.number("rollout_importance_sampling_threshold", 2.0)
        hf_grpo.convert_importance(mapper, "rollout_importance_sampling_mode", "", 0, threshold)
        mapper.not_needed({"rollout_importance_sampling_threshold": "it is the weights' upper bound"})
    mapper.choose("async_generate", {True: {"rollout.lag": 1}, False: {}})
    if mapper.path("teacher_model"):
        mapper.settings["distill.by"] = "token"
        mapper.copy({"teacher_model": "teacher", "teacher_kl_coef": "distill.weight"})
    hf_grpo.convert_batch(mapper, per_pass, default_samples=8)
    _convert_rewards(mapper)


def convert_ppo(mapper: FlagMapper) -> None:
    _convert_sampling(mapper)
    mapper.settings |= PPO_DEFAULTS
    mapper.copy(PPO_FLAGS)
    mapper.settings["loss.clip_high"] = mapper.number("cliprange", 0.2)
    mapper.refuse_changed({"whiten_rewards": False})
    _convert_rewards(mapper)


def convert_gkd(mapper: FlagMapper) -> None:
    _convert_sampling(mapper)
    mapper.settings |= {"rollout.samples": 1, "distill.sampled": 0.5}
    mapper.copy_paths({"teacher_model": "teacher"})
    mapper.copy({"lmbda": "distill.sampled"})
    hf_grpo.convert_divergence(mapper, default_beta=0.5)
    mapper.choose_method("seq_kd", {False: {}}, False)
    mapper.refuse_changed({"sft_alpha": 0})


def _convert_sampling(mapper: FlagMapper) -> None:
    mapper.settings["rollout.temperature"] = 0.9
    hf_grpo.convert_sampling(mapper)
    mapper.copy({"max_new_tokens": "rollout.max_tokens", "response_length": "rollout.max_tokens"})
    mapper.copy({"max_length": "limits.prompt_tokens", "stop_words": "rollout.stop"})


def _convert_rewards(mapper: FlagMapper) -> None:
    plugin = as_list(mapper.path("external_plugins"))[0]
    rewards: list[dict[str, Any] | None] = []
    option_flags: list[str] = []
    for name in map(str, as_list(mapper.get("reward_funcs", []))):
        if name in REWARDS:
            given = {flag: option for flag, option in REWARD_OPTIONS.get(name, {}).items() if flag in mapper.given}
            options = {option: mapper.get(flag) for flag, option in given.items()}
            rewards.append({"name": REWARDS[name], "options": options})
            option_flags += given
        elif name == "soft_overlong":
            rewards.append(None)
            _convert_overlong_penalty(mapper)
        elif plugin:
            rewards.append({"name": f"{plugin}:{name}"})
        else:
            hf_grpo.refuse_reward(name, "add it to `rewards` as file.py:name")
    for name in as_list(mapper.path("reward_model") or []):
        rewards.append({"name": name})
    hf_grpo.set_rewards(mapper, rewards, "reward_model", "external_plugins", *option_flags)


def _convert_overlong_penalty(mapper: FlagMapper) -> None:
    limit = max(1, mapper.count("max_completion_length", 512))
    share = min(1, mapper.count("soft_cache_length", 0) / limit)
    mapper.set("shaping.overlong", share, "soft_cache_length", how="its share of the length limit")
    mapper.neutral({"soft_max_length": limit})
