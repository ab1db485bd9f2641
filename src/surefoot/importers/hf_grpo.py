"""The flags of TRL's GRPO trainer, which ms-swift shares. Their batch size counts completions."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from surefoot.data.rows.messages import as_list
from surefoot.errors import InputError
from surefoot.importers.flag_mapper import SWITCHED_OFF, FlagMapper, ceil_div, refuse
from surefoot.importers.hf_trainer import ACCUMULATION_FLAG, SIZE_FLAG, count_steps_as_rollouts

SAMPLING_FLAGS = {
    "max_completion_length": "rollout.max_tokens",
    "temperature": "rollout.temperature",
    "top_p": "rollout.top_p",
    "top_k": "rollout.top_k",
}
LOSS_TYPES = {
    "grpo": {"loss.average": "sequence_means"},
    "bnpo": {"loss.average": "tokens"},
    "dapo": {"loss.average": "tokens"},
    "dr_grpo": {"loss.average": "limit"},
    "cispo": {"loss.average": "tokens", "loss.surrogate": "cispo"},
}
SCALES: dict[Any, dict[str, Any]] = {
    "group": {},
    True: {},
    "none": {"advantage.scale": "none"},
    False: {"advantage.scale": "none"},
    "batch": {"advantage.scale": "none", "advantage.step_std": "rewards"},
}
RATIOS = {"token": {}, "sequence": {"loss.ratio": "sequence"}, "sequence_token": {"loss.ratio": "sequence"}}
GDPO = {"advantage.per_reward": True, "advantage.step_std": "advantages"}


def convert_sampling(mapper: FlagMapper) -> None:
    mapper.settings.setdefault("rollout.max_tokens", 512)
    mapper.copy(SAMPLING_FLAGS)
    mapper.choose("use_vllm", {True: {"rollout.engine": "vllm"}, False: {}})
    if not mapper.get("use_vllm"):
        mapper.not_needed({r"vllm_\w+": SWITCHED_OFF})
        return
    mapper.settings["loss.importance"] = "none"
    mapper.copy({"vllm_tensor_parallel_size": "vllm.tensor_parallel", "vllm_gpu_memory_utilization": "vllm.memory"})
    mapper.choose("vllm_mode", {"colocate": {}, "server": {"vllm.gpus_per_worker": 1}})
    tuning = r"vllm_(server_\w+|group_port|max_\w+|enable_\w+|enforce_eager)|sleep_level|offload_(model|optimizer)"
    mapper.not_needed({tuning: "surefoot starts and tunes its own servers"})


def convert_batch(mapper: FlagMapper, per_pass: int, default_samples: int) -> None:
    """Maps TRL's GRPO batch flags to prompts, samples and updates. `per_pass` is a pass's completions on all GPUs."""
    accumulation = mapper.count(ACCUMULATION_FLAG, 1)
    per_update = per_pass * accumulation
    per_rollout = mapper.count("generation_batch_size", per_pass * mapper.count("steps_per_generation", accumulation))
    samples = max(1, mapper.count("num_generations", default_samples))
    mapper.set("rollout.samples", samples, "num_generations")
    prompts = max(1, max(per_update, per_rollout) // samples)
    how = "GPUs x completions per GPU x accumulation / num_generations"
    mapper.set("batch.prompts", prompts, SIZE_FLAG, ACCUMULATION_FLAG, how=how)
    mapper.set("batch.updates", ceil_div(per_rollout, per_update), "generation_batch_size", "steps_per_generation")
    mapper.set("batch.epochs", mapper.count("num_iterations", 1), "num_iterations")
    count_steps_as_rollouts(mapper)


def convert_loss(mapper: FlagMapper, default_type: str) -> None:
    mapper.choose_method("loss_type", LOSS_TYPES, default_type)
    mapper.choose_method("importance_sampling_level", RATIOS, "token")
    convert_clipping(mapper)
    if mapper.settings.get("loss.surrogate") == "cispo":  # There epsilon_high is the cap itself.
        del mapper.settings["loss.clip_low"]
        if mapper.settings["loss.clip_high"] < 1:
            refuse(
                "CISPO with a cap below 1", "There epsilon_high is the cap itself, so give it as in --epsilon_high 5."
            )
        mapper.settings["loss.clip_high"] -= 1
    if mapper.get("loss_type") == "bnpo":
        mapper.differences.append("bnpo averages over the tokens of each micro-batch, and surefoot over the update's.")


def convert_clipping(mapper: FlagMapper) -> None:
    low = mapper.number("epsilon", 0.2)
    mapper.set("loss.clip_low", low, "epsilon")
    mapper.set("loss.clip_high", mapper.number("epsilon_high", low), "epsilon_high")


def convert_importance(mapper: FlagMapper, mode_flag: str, default: str, low: float, high: float) -> None:
    """Maps TRL's importance sampling mode, such as `sequence_mask`, to our settings: a level, and a cap or a band."""
    level, _, action = str(mapper.get(mode_flag, default)).partition("_")
    settings: dict[str, Any] = {"loss.importance": level, "loss.importance_cap": high}
    if action == "mask":
        settings = {"loss.importance": level, "loss.importance_band": [low, high]}
    mapper.apply(mode_flag, settings)


def set_rewards(mapper: FlagMapper, rewards: Sequence[Mapping[str, Any] | None], *flags: str) -> None:
    """Sets `rewards` from an imported script, with its `reward_weights`. None holds the place of an omitted reward."""
    weights = as_list(mapper.get("reward_weights", [])) + [1] * len(rewards)
    items: list[Any] = []
    for reward, weight in zip(rewards, weights, strict=False):
        if reward is None:
            continue
        if reward.get("options"):
            items.append({**reward, "weight": weight})
        elif weight == 1:
            items.append(reward["name"])
        else:
            items.append(f"{reward['name']}@{weight}")
    mapper.set("rewards", items, "reward_funcs", "reward_weights", *flags)


def refuse_reward(name: str, advice: str) -> NoReturn:
    raise InputError(
        f"The reward {name} cannot be found, so no config is written. Take it and its weight out of the script, and "
        f"then {advice} in the config."
    )


def convert_divergence(mapper: FlagMapper, default_beta: float) -> None:
    """Maps GKD's beta to a divergence: the forward KL at 0, Jensen-Shannon at 0.5 and the reverse KL at 1."""
    divergences = {0: "forward", 0.5: "js", 1: "reverse"}
    choices = {beta: {"distill.divergence": name} for beta, name in divergences.items()}
    mapper.choose_method("beta", choices, default_beta)
