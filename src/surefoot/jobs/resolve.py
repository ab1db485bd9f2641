"""Settings that are decided when a run begins, unless they are given. A resumed run keeps what it began with."""

import datetime
import json
from pathlib import Path

import torch

from surefoot.config import Config, load_config
from surefoot.device import has_fp8, is_gpu
from surefoot.errors import InputError, log
from surefoot.models.lora.adapters import ALL_LINEAR, EXPERTS
from surefoot.models.quantized import unquantized_experts
from surefoot.models.spec import ModelSpec
from surefoot.models.weights import skeleton_of
from surefoot.parallel.world import World
from surefoot.runs.stored import StoredRun

MARKUP_TOKENS = 32
"""The room that is left for what a chat template writes around an observation."""


def with_date(config: Config, stored: StoredRun | None, world: World) -> Config:
    if config.date:
        return config
    if stored:
        return config.updated({"date": stored.date})
    # Machines may be on either side of midnight.
    return config.updated({"date": world.on_main(datetime.date.today)})


def with_episode_limits(config: Config, stored: StoredRun | None) -> Config:
    """Sizes `rollout.max_tokens` for all of an episode's turns, unless it is given. Its default bounds each turn."""
    turns = config.turns
    is_given = "max_tokens" in config.rollout.model_fields_set or config.rollout.stages
    if is_given or not (config.online and (config.tools or config.environment)):
        return config
    if stored and stored.settings.get("rollout", {}).get("max_tokens") == config.rollout.max_tokens:
        return config  # It began with that limit on the whole episode.
    reply_tokens = turns.reply_tokens or config.rollout.max_tokens
    max_tokens = turns.most * reply_tokens + (turns.most - 1) * (turns.observation_tokens + MARKUP_TOKENS)
    return config.updated({"rollout.max_tokens": max_tokens, "turns.reply_tokens": reply_tokens})


def with_stored_rate(config: Config, stored: StoredRun | None) -> Config:
    """Keeps the learning rate of a resumed run that began with a number, unless `optim.lr` is given."""
    if stored is None or "lr" in config.optim.model_fields_set or config.optim.target_kl:
        return config
    return config.updated({"optim.lr": load_config(stored.settings).optim.lr})


def with_precision_and_sharding(config: Config, on_gpu: bool, has_bf16: bool, workers: int) -> Config:
    precision = config.precision
    if precision == "auto":
        precision = "bf16" if has_bf16 else "fp32"
    shard = config.parallel.shard
    if shard == "auto":
        shard = "none"
        needs_shards = config.parallel.offload or config.parallel.experts > 1
        if needs_shards or (on_gpu and workers > 1 and not config.lora.base_bits):
            shard = "full"
    return config.updated({"precision": precision, "parallel.shard": shard})


def check_sampler_precision(config: Config, on: torch.device) -> None:
    """Refuses a `rollout.precision` that this device or the trainer's precision has no kernels for."""
    asked = config.rollout.precision
    if not asked or not config.online:
        return
    if asked == "int8" and is_gpu(on):
        raise InputError("rollout.precision=int8 is for a CPU. On a GPU, set rollout.precision=fp8.")
    if asked == "fp8" and not is_gpu(on):
        raise InputError("rollout.precision=fp8 is for a GPU. On a CPU, set rollout.precision=int8.")
    if asked == "fp8" and not (has_fp8(on) and config.precision == "bf16"):
        raise InputError("rollout.precision=fp8 needs precision=bf16, and a GPU from Ada or Hopper on. Remove it.")


def decided_router_weight(config: Config, stored: StoredRun | None, spec: ModelSpec) -> float:
    given = config.loss.router
    coefficient = getattr(spec.config.get_text_config(), "router_aux_loss_coef", None)
    if given and config.algorithm == "reward":
        reason = "a reward model is trained at one token of each text, which says nothing of the experts' loads"
        # The model's own coefficient is what the config.yaml of an SFT run holds.
        if not stored and given != coefficient:
            raise InputError(f"loss.router={given} would be ignored: {reason}. Remove it.")
        log.warning(f"loss.router={given} is ignored: {reason}.")
        return 0.0
    if stored and stored.settings.get("algorithm") == config.algorithm:
        kept = stored.settings.get("loss", {}).get("router")
        if given and not kept and coefficient is None and stored.is_from_first_release:
            log.warning(f"loss.router={given} is ignored, as it has been for this model since the run began.")
            return 0.0
        if given is None and kept is not None:
            return float(kept)
    if given is not None:
        return given
    if config.method.scores_supplied_tokens:
        return coefficient or 0.0
    return 0.0


def check_lora_targets(config: Config, stored: StoredRun | None, spec: ModelSpec) -> None:
    """Refuses `lora.targets` that differ from those of the adapter being continued. A resumed run only warns."""
    file = Path(spec.adapter or "", "adapter_config.json")
    if not (spec.adapter and config.lora.rank and config.lora.targets and file.is_file()):
        return
    adapter = json.loads(file.read_bytes())
    saved = adapter.get("target_modules")
    if not isinstance(saved, list) or ALL_LINEAR in config.lora.targets:
        return
    if EXPERTS in config.lora.targets and adapter.get("target_parameters"):
        saved.append(EXPERTS)
    adapted = sorted({name.rpartition(".")[2] for name in saved})
    if adapted == sorted({name.rpartition(".")[2] for name in config.lora.targets}):
        return
    problem = f"lora.targets={config.lora.targets} is ignored: {spec.given} is an adapter of {', '.join(adapted)}."
    if not stored:
        raise InputError(f"{problem} Remove the setting, or merge the adapter first with `surefoot export --merge`.")
    log.warning(problem)


def check_vllm_can_load(config: Config, spec: ModelSpec) -> None:
    """Refuses added tokens and whole modules under vLLM, which syncs only plain LoRA or same-shaped weights."""
    if config.rollout.engine != "vllm" or not config.online:
        return
    if spec.may_grow or (config.lora.rank and config.lora.modules_to_save):
        raise InputError(
            "rollout.engine=vllm cannot load add_tokens or lora.modules_to_save, nor an adapter that has them. Set "
            "rollout.engine=native, or train those first and go on from `surefoot export --merge`."
        )


def check_four_bit_base(config: Config, stored: StoredRun | None, spec: ModelSpec) -> None:
    """Refuses a 4-bit base whose fused experts would stay unquantised. A resumed run only warns."""
    if not config.lora.base_bits:
        return
    problem = unquantized_experts(skeleton_of(spec), 4 if config.precision == "fp32" else 2, spec.given)
    if problem and not stored:
        raise InputError(problem)
    if problem:
        log.warning(problem)
