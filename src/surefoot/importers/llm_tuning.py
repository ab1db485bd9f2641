"""LLM-Tuning's PPO. Its `batch_size` counts the prompts of a step, and its layers are spread over the GPUs."""

import json
from pathlib import Path

from surefoot.importers.ledger import BUILT_IN, Ledger
from surefoot.importers.shell import Command

SAME = {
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


def convert(ledger: Ledger) -> None:
    ledger.settings |= {"algorithm": "ppo", "loss.kl": 0.2, "batch.epochs": 4, "rollout.max_tokens": 128}
    adapter, merged = ledger.get("sft_model_lora_path"), ledger.get("merged_sft_model_path")
    ledger.set("model", adapter or merged, "sft_model_lora_path" if adapter else "merged_sft_model_path")
    ledger.set("lora.rank", _rank(str(adapter or merged)) or 8)
    if not _rank(str(adapter or merged)):
        ledger.warnings.append("lora.rank is a guess, as the adapter is not here. It must be the adapter's own.")
    if merged and (merged == adapter or _rank(str(merged))):
        ledger.warnings.append(
            f"merged_sft_model_path={merged} is a LoRA adapter's folder, not a merged model. Nothing needs merging "
            "here: the reference is the adapter as the run begins."
        )
    ledger.copy(SAME)
    ledger.workers()
    prompts, sizes = ledger.number("batch_size", 32), ("mini_batch_size", "gradient_accumulation_steps")
    ledger.set("batch.prompts", prompts, "batch_size")
    per_update = max(1, ledger.number(sizes[0], 1) * ledger.number(sizes[1], 4))
    ledger.set("batch.updates", -(-prompts // per_update), *sizes, how="prompts over mini-batch x accumulation")
    ledger.choose("adafactor", {True: {"optim.name": "adafactor"}, False: {}})
    ledger.choose("adap_kl_ctrl", {True: {"loss.kl_target": 6.0}, False: {}}, True)
    if ledger.get("early_stopping"):
        ledger.set(
            "loss.stop_kl",
            round(1.5 * ledger.get("target_kl", 0.1), 6),
            "early_stopping",
            "target_kl",
            how="1.5 x the target",
        )
    ledger.loggers("log_with")
    ledger.warnings.append("LLM-Tuning names its prompts in its code. Give them as `data`.")
    ledger.spare(
        {
            "base_model_name": "an adapter names its own base",
            "merged_sft_model_path": "the reference is the policy as the run begins",
            "batched_gen": BUILT_IN,
            "early_stopping|target_kl": "it is switched off",
        }
    )


def _rank(folder: str) -> int | None:
    try:
        return json.loads(Path(folder, "adapter_config.json").read_bytes())["r"]
    except (OSError, ValueError, KeyError):
        return None
