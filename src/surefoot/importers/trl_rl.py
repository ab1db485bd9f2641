"""The methods of TRL that sample: GRPO, RLOO and distillation."""

from pathlib import Path
from typing import Any

from surefoot.importers import hf_grpo, hf_trainer
from surefoot.importers.flag_mapper import SWITCHED_OFF, FlagMapper, as_list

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
    mapper.choose_method("scale_rewards", hf_grpo.SCALES, "group")
    hf_grpo.convert_loss(mapper, default_type="dapo")
    mapper.copy({"entropy_coef": "entropy.weight"})
    if mapper.get("use_adaptive_entropy"):
        for flag, (setting, default) in ADAPTIVE_ENTROPY.items():
            mapper.set(setting, mapper.get(flag, default), flag, "use_adaptive_entropy")
    if mapper.get("use_vllm") and mapper.get("vllm_importance_sampling_correction", True):
        high_flag = mapper.first_given("vllm_importance_sampling_clip_max", "vllm_importance_sampling_cap")
        low = mapper.number("vllm_importance_sampling_clip_min", 0)
        high = mapper.number(high_flag, 3.0)
        hf_grpo.convert_importance(mapper, "vllm_importance_sampling_mode", "sequence_mask", low, high)
    mapper.not_needed({r"vllm_importance_sampling_\w+": "loss.importance says it", r"\w*entropy\w*": SWITCHED_OFF})
    mapper.neutral({"use_bias_correction_kl": False})
    if mapper.get("beta") and "use_bias_correction_kl" not in mapper.given:
        mapper.differences.append("TRL multiplies the KL term by the ratio (use_bias_correction_kl), and surefoot not.")


def convert_rloo(mapper: FlagMapper, per_pass: int) -> None:
    mapper.settings |= {"loss.kl": 0.05, "loss.kl_in": "reward"}
    _convert_shared(mapper, per_pass, default_samples=2)
    hf_grpo.convert_clipping(mapper)
    mapper.choose("normalize_advantages", {True: {"advantage.whiten": True}, False: {}})
    mapper.differences.append("TRL's RLOO has one ratio and one KL penalty per completion, and surefoot's per token.")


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
        else:
            rewards.append(None)
            advice = "Add it as file.py:name."
            if "overlong" in name:
                advice = "Set shaping.overlong."
            mapper.warnings.append(f"The reward {name} is left out. {advice}")
    hf_grpo.set_rewards(mapper, rewards, "reward_model_name_or_path")
