"""What verl's PPO trainer optimises: the advantage, the policy loss, the KL term and the importance weights."""

import re

from surefoot.importers.flag_mapper import SWITCHED_OFF, Choices, FlagMapper, refuse

ACTOR = "actor_rollout_ref.actor"
CORRECTION = "algorithm.rollout_correction"
ESTIMATORS: Choices = {
    "gae": {"algorithm": "ppo"},
    "grpo": {"algorithm": "grpo"},
    "grpo_vectorized": {"algorithm": "grpo"},
    "rloo": {"algorithm": "rloo"},
    "rloo_vectorized": {"algorithm": "rloo"},
    "gdpo": {"algorithm": "gdpo", "advantage.whiten": True},
    "reinforce_plus_plus": {"algorithm": "reinforce_pp"},
    "reinforce_plus_plus_baseline": {"algorithm": "reinforce_pp", "advantage.baseline": "mean"},
}
LOSS_MODES = {
    "vanilla": {},
    "gspo": {"loss.ratio": "sequence"},
    "cispo": {"loss.surrogate": "cispo"},
    "dppo_tv": {"loss.surrogate": "dppo"},
}
PRESET_OF_LOSS_MODE = {"gspo": "gspo", "cispo": "cispo", "dppo_tv": "dppo"}
LOSS_AGG_MODES = {
    "token-mean": {"loss.average": "tokens"},
    "seq-mean-token-mean": {"loss.average": "sequence_means"},
    "seq-mean-token-sum": {"loss.average": "sequences"},
    "seq-mean-token-sum-norm": {"loss.average": "limit"},
}
KL_LOSSES: Choices = {"low_var_kl": {}, "k3": {}}
CRITIC_DEFAULTS = {"advantage.lam": 1.0, "critic.lr": 1e-5, "critic.clip": 0.5}
CRITIC_FLAGS = {
    "algorithm.lam": "advantage.lam",
    "critic.optim.lr": "critic.lr",
    "critic.cliprange_value": "critic.clip",
    "trainer.critic_warmup": "critic.warmup",
}
ENTROPY_FLAGS = {
    f"{ACTOR}.adaptive_entropy.target_entropy": "entropy.target",
    f"{ACTOR}.adaptive_entropy.max_ent_coef": "entropy.max_weight",
    f"{ACTOR}.adaptive_entropy.min_ent_coef": "entropy.min_weight",
    f"{ACTOR}.adaptive_entropy.delta_ent_coef": "entropy.delta",
}
DISTILLATION_LOSS = "distillation.distillation_loss"


def convert_objective(mapper: FlagMapper) -> None:
    _convert_advantage(mapper)
    _convert_policy_loss(mapper)
    _convert_kl(mapper)
    _convert_entropy(mapper)
    _convert_importance(mapper)
    if mapper.get("distillation.enabled"):
        _convert_distillation(mapper)
    else:
        mapper.not_needed({r"distillation\..*": SWITCHED_OFF})


def _convert_advantage(mapper: FlagMapper) -> None:
    mapper.choose_method("algorithm.adv_estimator", ESTIMATORS, "gae")
    algorithm = mapper.settings["algorithm"]
    mapper.choose("algorithm.norm_adv_by_std_in_grpo", {True: {}, False: {"advantage.scale": "none"}})
    mapper.unsupported("algorithm.gdpo_reward_keys", "GDPO normalises each item of `rewards`, so make each key one")
    if mapper.get("algorithm.adv_estimator", "gae") in ("gae", "reinforce_plus_plus"):
        mapper.copy({"algorithm.gamma": "advantage.gamma"})
    mapper.not_needed({r"algorithm\.gamma": "this estimator does not discount"})
    if algorithm == "ppo":
        mapper.settings |= CRITIC_DEFAULTS
    mapper.copy(CRITIC_FLAGS)
    if algorithm != "ppo":
        mapper.not_needed({r"critic\..*": "the run has no critic"})
        return
    if mapper.flags.get("critic.model.path") != mapper.flags.get("actor_rollout_ref.model.path"):
        mapper.unsupported("critic.model.path", "the critic starts from the first reward model, or else the policy")
    mapper.not_needed({r"critic\.(model\..*|ulysses_sequence_parallel_size)": "the critic follows the policy"})


def _convert_policy_loss(mapper: FlagMapper) -> None:
    mode_flag = f"{ACTOR}.policy_loss.loss_mode"
    mapper.choose_method(mode_flag, LOSS_MODES, "vanilla")
    mode = mapper.get(mode_flag, "vanilla")
    if mapper.settings["algorithm"] == "grpo":
        mapper.settings["algorithm"] = PRESET_OF_LOSS_MODE.get(mode, "grpo")
    mapper.choose_method(f"{ACTOR}.loss_agg_mode", LOSS_AGG_MODES, "token-mean")

    both_flag = f"{ACTOR}.clip_ratio"
    low_flag = mapper.first_given(f"{ACTOR}.clip_ratio_low", both_flag)
    high_flag = mapper.first_given(f"{ACTOR}.clip_ratio_high", both_flag)
    low = mapper.number(low_flag, 0.2)
    if mode != "cispo":
        mapper.set("loss.clip_low", min(1, low), low_flag)
    elif low < 1:
        mapper.unsupported(low_flag, "CISPO's weight is capped from above only")
    mapper.set("loss.clip_high", mapper.number(high_flag, 0.2), high_flag)
    mapper.not_needed({f"{both_flag}|{low_flag}": "it changes nothing"})
    if mode == "vanilla" and f"{ACTOR}.clip_ratio_c" not in mapper.given:
        mapper.differences.append("verl caps a token's loss at 3 times a negative advantage (clip_ratio_c).")
    mapper.unsupported(f"{ACTOR}.clip_ratio_c", "the ratio has no second cap")


def _convert_kl(mapper: FlagMapper) -> None:
    in_loss = mapper.get(f"{ACTOR}.use_kl_loss")
    in_reward = mapper.get("algorithm.use_kl_in_reward")
    mapper.set("loss.kl", 0.0)
    if in_loss:
        mapper.set("loss.kl", 0.001)
        mapper.copy({f"{ACTOR}.kl_loss_coef": "loss.kl"})
        mapper.set("loss.kl_in", "loss", f"{ACTOR}.use_kl_loss")
        mapper.choose_method(f"{ACTOR}.kl_loss_type", KL_LOSSES, "low_var_kl")
    if in_loss and in_reward:
        refuse("A KL term in both the loss and the reward", "Switch one of them off.")
    elif in_reward:
        mapper.set("loss.kl", 0.001)
        mapper.copy({"algorithm.kl_ctrl.kl_coef": "loss.kl"})
        mapper.set("loss.kl_in", "reward", "algorithm.use_kl_in_reward")
        mapper.choose_method("algorithm.kl_penalty", {"kl": {}, "k1": {}}, "kl")
        mapper.choose_method("algorithm.kl_ctrl.type", {"fixed": {}}, "fixed")
    unused = rf"{ACTOR}\.(use_kl_loss|kl_loss_\w+)|algorithm\.(use_kl_in_reward|kl_penalty|kl_ctrl\..*)"
    known = [re.escape(flag) for flag in mapper.given if re.fullmatch(unused, flag)]
    mapper.not_needed({"|".join(known): SWITCHED_OFF})


def _convert_entropy(mapper: FlagMapper) -> None:
    mapper.copy({f"{ACTOR}.entropy_coeff": "entropy.weight"})
    if mapper.get(f"{ACTOR}.adaptive_entropy.enabled"):
        mapper.copy(ENTROPY_FLAGS)
        mapper.set("entropy.target", mapper.settings.get("entropy.target", 0.2), f"{ACTOR}.adaptive_entropy.enabled")
    mapper.not_needed({r".*\.adaptive_entropy\..*": SWITCHED_OFF})


def _convert_importance(mapper: FlagMapper) -> None:
    if mapper.get(f"{CORRECTION}.bypass_mode"):
        mapper.choose_method(f"{CORRECTION}.loss_type", {"ppo_clip": {}}, "ppo_clip")
    mapper.settings["loss.importance"] = "none"
    levels = {level: {"loss.importance": level} for level in ("token", "sequence")}
    mapper.choose(f"{CORRECTION}.rollout_is", levels)
    if mapper.number(f"{ACTOR}.tis_imp_ratio_cap", -1) > 0:  # The flag's earlier name.
        mapper.settings["loss.importance"] = "token"
    mapper.copy_positive({f"{ACTOR}.tis_imp_ratio_cap": "loss.importance_cap"})

    threshold_flag = f"{CORRECTION}.rollout_is_threshold"
    if mapper.settings["loss.importance"] == "none":
        mapper.not_needed({threshold_flag: SWITCHED_OFF})
    elif "_" in str(mapper.get(threshold_flag)):
        mapper.copy({threshold_flag: "loss.importance_band"}, lambda band: band.split("_"))
    mapper.copy({threshold_flag: "loss.importance_cap"})
    mapper.neutral({f"{CORRECTION}.{name}": False for name in ("bypass_mode", "rollout_is_batch_normalize")})
    mapper.neutral({f"{CORRECTION}.loss_type": "ppo_clip"})


def _convert_distillation(mapper: FlagMapper) -> None:
    flags = [flag for flag in mapper.flags if re.fullmatch(r"distillation\.teacher_model.*\.model_path", flag)]
    if len({str(mapper.path(flag)) for flag in flags}) > 1:
        refuse("Distillation from a teacher for each data source", "It has one `teacher` a run.")
    mapper.copy(dict.fromkeys(flags, "teacher"))

    gradient_flag = f"{DISTILLATION_LOSS}.use_policy_gradient"
    mode_flag = f"{DISTILLATION_LOSS}.loss_mode"
    by_token = {"distill.by": "token"}
    if mapper.get(gradient_flag):
        mapper.choose_method(mode_flag, {"k1": by_token, "kl": by_token}, "k3")
    else:
        forward = {"distill.by": "distribution", "distill.divergence": "forward"}
        mapper.choose_method(mode_flag, {"forward_kl_topk": forward}, "k3")
        mapper.unsupported(f"{DISTILLATION_LOSS}.topk", "the divergence is over the whole vocabulary")
    if mapper.get(f"{DISTILLATION_LOSS}.use_task_rewards", True):
        mapper.copy({f"{DISTILLATION_LOSS}.distillation_loss_coef": "distill.weight"})
    else:
        mapper.set("algorithm", "distill", f"{DISTILLATION_LOSS}.use_task_rewards")
    mapper.not_needed(
        {
            rf"distillation\.enabled|{DISTILLATION_LOSS}\.(use_\w+|topk)": "the distill settings say it",
            r"distillation\.(n_gpus_per_node|nnodes|teacher_\w+.*)": "the teacher runs on the training GPUs",
        }
    )
