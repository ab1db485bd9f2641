"""LLM-Tuning's PPO. Its `batch_size` counts the prompts of a step, and its layers are spread over the GPUs."""

from pathlib import Path

from surefoot.importers.files import adapter_rank
from surefoot.importers.flag_mapper import AUTOMATIC_REASON, SWITCHED_OFF, FlagMapper, ceil_div
from surefoot.importers.flags import read_options
from surefoot.importers.shell import Command

DIRECT_FLAGS = {
    "reward_model_lora_path": "rewards",
    "output_dir": "output",
    "learning_rate": "optim.lr",
    "output_max_length": "rollout.max_tokens",
    "ppo_epochs": "batch.epochs",
    "save_freq": "checkpoint.every",
    "seed": "seed",
    "steps": "steps",
    "init_kl_coef": "loss.kl",
    "reward_baseline": "shaping.baseline",
}


def recognises(command: Command) -> bool:
    return any(word.startswith(("--reward_model_lora_path", "--sft_model_lora_path")) for word in command.words)


def convert(command: Command, script: Path) -> FlagMapper:
    mapper = FlagMapper(read_options(command.words), command.variables)
    mapper.settings |= {"algorithm": "ppo", "loss.kl": 0.2, "batch.epochs": 4, "rollout.max_tokens": 128}
    mapper.settings["optim.lr"] = 1.41e-5
    adapter = mapper.get("sft_model_lora_path")
    merged = mapper.get("merged_sft_model_path")
    if adapter:
        mapper.set("model", adapter, "sft_model_lora_path")
    else:
        mapper.set("model", merged, "merged_sft_model_path")
    rank = adapter_rank(str(adapter or merged))
    mapper.set("lora.rank", rank or 8)
    if not rank:
        mapper.warnings.append("lora.rank is a guess, as the adapter is not here. It must be the adapter's own.")
    if merged and (merged == adapter or adapter_rank(str(merged))):
        mapper.warnings.append(
            f"merged_sft_model_path={merged} is a LoRA adapter's folder, not a merged model. Nothing needs merging "
            "here: the reference is the adapter as the run begins."
        )
    mapper.copy(DIRECT_FLAGS)
    mapper.workers()
    prompts = mapper.count("batch_size", 32)
    mapper.set("batch.prompts", prompts, "batch_size")
    size_flag = "mini_batch_size"
    accumulation_flag = "gradient_accumulation_steps"
    per_update = mapper.count(size_flag, 1) * mapper.count(accumulation_flag, 4)
    updates = ceil_div(prompts, per_update)
    mapper.set("batch.updates", updates, size_flag, accumulation_flag, how="prompts over mini-batch x accumulation")
    mapper.choose("adafactor", {True: {"optim.name": "adafactor"}, False: {}})
    mapper.choose("adap_kl_ctrl", {True: {"loss.kl_target": 6.0}, False: {}}, True)
    if mapper.get("early_stopping"):
        stop_kl = round(1.5 * mapper.get("target_kl", 0.1), 6)
        mapper.set("loss.stop_kl", stop_kl, "early_stopping", "target_kl", how="1.5 x the target")
    mapper.loggers("log_with")
    mapper.warnings.append("LLM-Tuning names its prompts in its code. Give them as `data`.")
    mapper.not_needed(
        {
            "base_model_name": "an adapter names its own base",
            "merged_sft_model_path": "the reference is the policy as the run begins",
            "batched_gen": AUTOMATIC_REASON,
            "early_stopping|target_kl": SWITCHED_OFF,
        }
    )
    return mapper
