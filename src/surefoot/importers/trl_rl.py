"""The methods of TRL that sample: GRPO, RLOO and distillation."""

from pathlib import Path
from typing import Any

from surefoot.data.rows.messages import as_list
from surefoot.importers import hf_grpo, hf_trainer
from surefoot.importers.flag_mapper import SWITCHED_OFF, FlagMapper, refuse

DIRECT_FLAGS = {
    "beta": "loss.kl",
    "max_prompt_length": "limits.prompt_tokens",
    "shuffle_dataset": "batch.shuffle",
    "mask_truncated_completions": "rollout.mask_truncated",
}
ADAPTIVE_ENTROPY = {
    "entropy_target": ("entropy.target", 0.2),
    "entropy_coef_delta": ("entropy.delta", 0.005),
    "entropy_coef_min": ("entropy.min_weight", 0.0),
    "entropy_coef_max": ("entropy.max_weight", 1.0),
}
REWARDS: dict[str, dict[str, Any]] = {
    "accuracy_reward": {"name": "math"},
    "reasoning_accuracy_reward": {"name": "math"},
    "think_format_reward": {"name": "format", "options": {"pattern": "<think>(?!.*<think>).*?</think>.*"}},
    # Open-R1's names.
    "accuracy": {"name": "math"},
    "format": {"name": "format"},
    "cosine": {"name": "cosine"},
    "repetition_penalty": {"name": "repetition"},
}


def convert_grpo(mapper: FlagMapper, per_pass: int) -> None:
    _convert_shared(mapper, per_pass, default_samples=8)
    aggregations = {"sum_then_normalize": {}, "normalize_then_sum": hf_grpo.GDPO}
    mapper.choose_method("multi_objective_aggregation", aggregations, "sum_then_normalize")
    if mapper.settings.get("advantage.per_reward"):
        mapper.not_needed({"scale_rewards": "TRL does not read it with normalize_then_sum"})
    else:
        mapper.choose_method("scale_rewards", hf_grpo.SCALES, "group")
    hf_grpo.convert_loss(mapper, default_type="dapo")
    if mapper.get("mask_truncated_completions") and mapper.settings["loss.average"] != "tokens":
        mapper.settings["rollout.mask_truncated"] = "counted"
    mapper.copy({"entropy_coef": "entropy.weight"})
    has_bonus = mapper.get("entropy_coef") or mapper.get("use_adaptive_entropy")
    if has_bonus and mapper.settings["loss.average"] != "tokens":
        refuse(
            f"An entropy bonus that is averaged over tokens, under loss_type={mapper.get('loss_type')},", "Use dapo."
        )
    if mapper.get("use_adaptive_entropy"):
        for flag, (setting, default) in ADAPTIVE_ENTROPY.items():
            mapper.set(setting, mapper.get(flag, default), flag, "use_adaptive_entropy")
    if mapper.get("use_vllm") and mapper.get("vllm_importance_sampling_correction", True):
        high_flag = mapper.first_given("vllm_importance_sampling_clip_max", "vllm_importance_sampling_cap")
        low = mapper.number("vllm_importance_sampling_clip_min", 0)
        high = mapper.number(high_flag, 3.0)
        hf_grpo.convert_importance(mapper, "vllm_importance_sampling_mode", "sequence_mask", low, high)
    mapper.not_needed({r"vllm_importance_sampling_\w+": "loss.importance says it", r"\w*entropy\w*": SWITCHED_OFF})
    if mapper.get("beta"):
        mapper.set("loss.kl_by_ratio", mapper.get("use_bias_correction_kl", True), "use_bias_correction_kl")
    mapper.not_needed({"use_bias_correction_kl": "there is no KL term"})


def convert_rloo(mapper: FlagMapper, per_pass: int) -> None:
    mapper.settings |= {"loss.kl": 0.05, "loss.kl_in": "reward"}
    _convert_shared(mapper, per_pass, default_samples=2)
    hf_grpo.convert_clipping(mapper)
    if mapper.get("mask_truncated_completions"):
        mapper.settings["rollout.mask_truncated"] = "counted"
    mapper.choose("normalize_advantages", {True: {"advantage.step_std": "advantages"}, False: {}})
    if mapper.settings["batch.updates"] * mapper.settings["batch.epochs"] > 1:
        refuse("RLOO that clips one ratio for a whole completion", "Take out num_iterations and steps_per_generation.")
    if mapper.settings["loss.kl"]:
        mapper.differences.append("TRL estimates the KL penalty's gradient by completion, and surefoot by token.")


def convert_distillation(mapper: FlagMapper, per_pass: int) -> None:
    hf_grpo.convert_sampling(mapper)
    mapper.settings["rollout.samples"] = 1
    mapper.copy_paths({"teacher_model_name_or_path": "teacher"})
    hf_grpo.convert_divergence(mapper, default_beta=1)
    hf_trainer.convert_row_batch(mapper, per_pass, default_accumulation=1)


CONVERTERS = {"grpo": convert_grpo, "rloo": convert_rloo, "distillation": convert_distillation}


def _convert_shared(mapper: FlagMapper, per_pass: int, default_samples: int) -> None:
    hf_grpo.convert_sampling(mapper)
    mapper.copy(DIRECT_FLAGS)
    hf_grpo.convert_batch(mapper, per_pass, default_samples)
    if mapper.settings.get("eval.data") or mapper.settings.get("eval.holdout"):
        samples = mapper.get("num_generations_eval", mapper.settings["rollout.samples"])
        mapper.set("eval.samples", samples, "num_generations_eval")
    _convert_rewards(mapper)


def _convert_rewards(mapper: FlagMapper) -> None:
    rewards: list[dict[str, Any] | None] = []
    if mapper.path("reward_model_name_or_path"):
        rewards.append({"name": mapper.get("reward_model_name_or_path")})
    for name in map(str, as_list(mapper.get("reward_funcs", []))):
        module, _, function = name.rpartition(".")
        file = Path(module.replace(".", "/") + ".py")
        if function in REWARDS and module in ("", "trl.rewards"):
            rewards.append(REWARDS[function])
        elif module and file.is_file():  # TRL imports from the working folder, and we do not.
            rewards.append({"name": f"{file}:{function}"})
        elif module:
            rewards.append({"name": f"{module}:{function}"})
        elif "overlong" in name:
            hf_grpo.refuse_reward(name, "set shaping.overlong")
        else:
            hf_grpo.refuse_reward(name, "add it to `rewards` as file.py:name")
    hf_grpo.set_rewards(mapper, rewards, "reward_model_name_or_path")
