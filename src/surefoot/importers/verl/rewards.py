"""verl's rewards. Its flags have moved from `custom_reward_function` and `reward_model` to `reward`."""

import re
from typing import Any

from surefoot.importers.flag_mapper import SWITCHED_OFF, FlagMapper

_KNOWN_MANAGERS = ("naive", "prime", "batch", "dapo", "gdpo", "yr", "remote", "rate_limited")


def convert_rewards(mapper: FlagMapper) -> None:
    function = "custom_reward_function"
    if mapper.first_given(f"{function}.path", f"reward.{function}.path").startswith("reward."):
        function = f"reward.{function}"
    switch_flag = mapper.first_given("reward.reward_model.enable", "reward_model.enable")
    model_flag = mapper.first_given("reward.reward_model.model_path", "reward_model.model.path")
    if mapper.path(f"{function}.path"):
        _convert_function(mapper, function)
    elif mapper.get(switch_flag) and mapper.path(model_flag):
        mapper.set("rewards", mapper.get(model_flag), switch_flag, model_flag)
    elif mapper.settings["algorithm"] == "distill":
        mapper.settings["rewards"] = ["math@0", "code@0"]
    else:
        mapper.settings["rewards"] = ["math", "code"]
        mapper.differences.append(
            "verl picks a grader by each row's data_source, and some give -1 or a part for the format. Here `math` "
            "or `code` gives 1 or 0, whichever fits the row."
        )
    _convert_overlong_penalty(mapper)

    for flag in ("reward.reward_manager.name", "reward_manager.name", "reward_model.reward_manager"):
        if mapper.get(flag) in _KNOWN_MANAGERS:
            mapper.not_needed({flag: "`rewards` says what grades"})
    mapper.neutral({switch_flag: False})
    placement = r"(reward\.)?reward_model\.(rollout\..*|\w+_pool|n_gpus_per_node|nnodes)"
    mapper.not_needed({placement: "the reward model runs on the training GPUs"})


def _convert_function(mapper: FlagMapper, prefix: str) -> None:
    reference = f"{mapper.get(f'{prefix}.path')}:{mapper.get(f'{prefix}.name', 'compute_score')}"
    option_flags = [flag for flag in mapper.given if flag.startswith(f"{prefix}.reward_kwargs.")]
    reward: Any = reference
    if option_flags:
        options = {flag.removeprefix(f"{prefix}.reward_kwargs."): mapper.get(flag) for flag in option_flags}
        reward = [{"name": reference, "options": options}]
    mapper.set("rewards", reward, f"{prefix}.path", f"{prefix}.name", *option_flags)


def _convert_overlong_penalty(mapper: FlagMapper) -> None:
    for flag in list(mapper.given):
        switch = re.fullmatch(r"(.*\.overlong_buffer(_cfg)?)\.enable", flag)
        if not switch or not mapper.get(flag):
            continue
        length_flag = f"{switch[1]}.len"
        share = min(1, mapper.number(length_flag, 0) / max(1, mapper.count("data.max_response_length", 512)))
        mapper.set("shaping.overlong", share, flag, length_flag, how="the buffer's share of the length limit")
        mapper.refuse_changed({f"{switch[1]}.penalty_factor": 1})
    mapper.not_needed(
        {r".*\.overlong_buffer(_cfg)?\..*": SWITCHED_OFF, r".*\.max_resp_len": "it is rollout.max_tokens"}
    )
