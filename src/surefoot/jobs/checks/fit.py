"""`surefoot check --devices N --gb G`: whether a run fits, from the model's config alone."""

import math

from surefoot.config import Config
from surefoot.jobs.checkpoint_models import model_folder
from surefoot.jobs.checks.findings import Finding, describe_memory
from surefoot.jobs.loading import policy_spec
from surefoot.jobs.resolve import check_four_bit_base, with_precision_and_sharding
from surefoot.memory import ModelSizes, Workload, advice, estimate
from surefoot.memory.traffic import bytes_sent
from surefoot.models.spec import resolve_model
from surefoot.rewards.names import is_function
from surefoot.simulation.step import Lengths, simulate_step


def check_fit(config: Config, devices: int, gigabytes: float) -> list[Finding]:
    """Estimates whether a run fits in the devices' memory, without reading weights or data."""
    config, sizes, workload = planned(config, devices, gigabytes)
    text = f"{sizes.weights / 1e9:.2f} billion weights; taking sequences of up to {workload.longest} tokens"
    findings = [Finding("model", "ok", text)]
    if problem := _beyond_the_context(config):
        findings = [Finding("model", "failed", problem)]
    if workload.workers > 1:
        text = f"Each worker sends about {describe_memory(bytes_sent(config, sizes, workload))} in a training pass"
        findings.append(Finding("traffic", "ok", text))
    needed = estimate(config, sizes, workload)
    text = f"about {describe_memory(needed)} on each of {devices} devices with {gigabytes:g} GB"
    if sum(needed.values()) <= workload.device_bytes:
        return [*findings, *_step_time(config, sizes, workload), Finding("memory", "ok", f"It fits: {text}")]
    return [*findings, Finding("memory", "failed", f"It does not fit: {text}. {advice(config, sizes, workload)}")]


def _step_time(config: Config, sizes: ModelSizes, workload: Workload) -> list[Finding]:
    """Simulates a step, if the run samples on GPUs of its own."""
    if not (config.online and workload.on_gpu) or config.vllm.urls:
        return []
    lengths = Lengths(max(1, workload.prompt // 4), config.longest_completion / 2)
    step = simulate_step(config, sizes, workload, lengths, is_quick=True)
    text = (
        f"Simulated on H100s, with replies of {lengths.mean_reply:.0f} tokens on average, a step takes about "
        f"{step.seconds:.0f} s, of which sampling is {step.sampling.seconds:.0f} s. An engine decodes up to "
        f"{step.sampling.most_rows} replies at once, and {step.sampling.mean_rows:.0f} on average."
    )
    return [Finding("time", "ok", text)]


def planned(config: Config, devices: int, gigabytes: float) -> tuple[Config, ModelSizes, Workload]:
    """Returns the resolved config, the model's sizes and the workload, from which memory is estimated."""
    spec = policy_spec(config, model_folder(config.model), weights=False)
    check_four_bit_base(config, None, spec)
    sizes = ModelSizes.of(spec)
    workers = max(1, devices // (1 + config.vllm.gpus_per_worker))
    workload = _workload(config, sizes, workers, gigabytes * 1e9)
    return with_precision_and_sharding(config, workload.on_gpu, has_bf16=True, workers=workers), sizes, workload


def _beyond_the_context(config: Config) -> str | None:
    """Says why the lengths that the settings ask for do not fit the model's context, or returns None."""
    context = policy_spec(config, model_folder(config.model), weights=False).context
    asked = config.limits.tokens or 0
    if config.online and not asked:
        asked = (config.limits.prompt_tokens or 1) + config.longest_completion
    if not context or asked <= context:
        return None
    factor = math.ceil(asked / context)
    return (
        f"Sequences of {asked} tokens would be cut at the model's context of {context}. Shorten them, or lengthen "
        f"that with model_config, as in 'model_config.rope_scaling={{rope_type: yarn, factor: {factor}}}'."
    )


def _longest_prompt(config: Config) -> int:
    return config.limits.prompt_tokens or 1024


def _longest_sequence(config: Config) -> int:
    """Returns the tokens in the longest sequence, or in the longest pair where both must be in one pass."""
    if config.online:
        return config.limits.tokens or _longest_prompt(config) + config.longest_completion
    longest = config.limits.tokens or 2048
    if config.method.rows == "preferences":
        return 2 * longest
    return longest


def _workload(config: Config, sizes: ModelSizes, workers: int, device_bytes: float) -> Workload:
    """Returns one worker's workload for a memory estimate, with the shortest passes that the settings allow."""
    device = "cuda"
    if config.device == "cpu":
        device = "cpu"
    longest = _longest_sequence(config)
    scorer_weights = []
    if not config.lora.rank and not all(map(is_function, config.rewards)):
        scorer_weights = [sizes.weights]  # Assumes one reward model, as large as the policy.
    if config.teacher and config.teacher != "self" and not config.is_teacher_served:
        folder = model_folder(config.teacher)
        teacher = resolve_model(folder, "teacher", config.remote_code, revisions=config.revisions, weights=False)
        scorer_weights.append(ModelSizes.of(teacher).weights)
    return Workload(
        device=device,
        device_bytes=device_bytes,
        workers=workers,
        tokens=config.batch.tokens or math.ceil(longest / config.parallel.sequence),
        longest=longest,
        prompt=_longest_prompt(config),
        sampled_rows=math.ceil(config.batch.prompts * config.rollout.samples / workers),
        scorer_weights=scorer_weights,
    )
