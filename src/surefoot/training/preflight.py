"""`surefoot check`: tries briefly all that a run will do, and says what is wrong and how to mend it."""

import math
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any, Literal, NamedTuple

import psutil
import torch

from surefoot.config import Config
from surefoot.config.ignored import ignored_settings
from surefoot.config.parse import setting_names, value_of
from surefoot.errors import InputError, RunError
from surefoot.groups import Group, completions_of
from surefoot.models.folders import find
from surefoot.parallel.world import World
from surefoot.rewards import Sample
from surefoot.rewards.code import is_tests
from surefoot.rewards.golds import unwrap
from surefoot.training.decided import check_four_bit_base
from surefoot.training.held_out import grading_gaps
from surefoot.training.loop import Trainer
from surefoot.training.memory import Load, Sizes, estimate, remedies
from surefoot.training.preparation import Prepared, decide, prepare
from surefoot.training.session import Session

PROMPTS, NEW_TOKENS, GOLDS = 8, 256, 20
"""How much is tried."""


class Finding(NamedTuple):
    name: str
    verdict: Literal["ok", "warning", "failed"]
    text: str
    wrong_input: bool = True


def check(config: Config, world: World) -> list[Finding]:
    findings, trying = (
        [Finding("collectives", "ok", f"known values arrive on {world.size} workers")] * (world.size > 1),
        "data",
    )
    with tempfile.TemporaryDirectory() as scratch:
        try:
            # Servers that we did not start read the weights from the run folder.
            with prepare(config, world, None if config.vllm.urls else scratch) as prepared:
                findings += [*_data(prepared), *quick_checks(prepared, Path(config.output or ""))]
                trying = "model"
                session = Session(prepared)
                reason = session.policy.network.obstacle
                findings.append(
                    Finding(
                        "probe",
                        "warning" if reason else "ok",
                        f"general path, because {reason}" if reason else "fast path",
                    )
                )
                trying = "one step"
                findings += _one_step(session)
        except (InputError, RunError) as error:
            findings.append(Finding(trying, "failed", str(error), isinstance(error, InputError)))
    return findings


def quick_checks(prepared: Prepared, output: Path) -> Iterator[Finding]:
    """Those that need no weights. `train` runs them too."""
    config, inputs, sizes = prepared.config, prepared.inputs, prepared.sizes
    template = inputs.encoder.template
    if template.end:
        yield Finding("special tokens", "ok", f"a turn ends with {template.end}")
    elif config.algorithm != "reward":
        yield Finding(
            "special tokens", "warning", "The tokenizer has no end token, so no answer can stop. Give it an eos_token."
        )
    yield from _ignored(prepared)
    yield from _golds(prepared)
    for gap in grading_gaps(prepared):
        if gap.scores_nothing:
            yield Finding("evaluation", "failed", gap.text)
        else:
            yield Finding("evaluation", "warning", gap.text)
    parts = estimate(config, sizes, prepared.load)
    device, needed = prepared.world.device, sum(parts.values())
    room = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    advice = f". The device has {room / 1e9:.0f} GB: see `surefoot check --devices N --gb G`" * (needed > room)
    yield Finding("memory", "warning" if advice else "ok", f"about {_itemised(parts)} per worker{advice}")
    trained = config.lora.rank * sizes.layers * sizes.linear_widths or sizes.weights
    copies = (1 + 2 * (config.optim.name == "adamw")) * (
        1 + ("value" in prepared.algorithm.columns)
    ) + config.rollout.lag
    needed = 4 * trained * (copies * (config.checkpoint.keep + 1 + bool(inputs.held_out)) + 1)
    free = shutil.disk_usage(
        next(each for each in (output.expanduser().absolute() / "x").parents if each.exists())
    ).free
    text = f"checkpoints and the result take up to {needed / 1e9:.1f} GB, and {free / 1e9:.0f} GB are free"
    yield (
        Finding("disk", "ok", text)
        if needed < free
        else Finding("disk", "warning", f"{text}. Lower checkpoint.keep, or move `output`.")
    )


def _ignored(prepared: Prepared) -> Iterator[Finding]:
    """Those that were not refused: they are harmless, or the run has had them since it began."""
    config = prepared.config
    by_reason: dict[str, list[str]] = {}
    for name, rule in ignored_settings(config).items():
        by_reason.setdefault(rule.reason, []).append(name)
    if not prepared.inputs.folder.has_tower:
        for name in setting_names():
            if name.startswith("images.") and value_of(config, name) != value_of(Config(), name):
                by_reason.setdefault("the model takes no images", []).append(name)
    if by_reason:
        parts = [f"{', '.join(names)} ({reason})" for reason, names in by_reason.items()]
        yield Finding("settings", "warning", f"These are ignored: {'; '.join(parts)}.")


def _itemised(parts: dict[str, float]) -> str:
    items = ", ".join(f"{name} {count / 1e9:.1f}" for name, count in parts.items() if count >= 5e7)
    return f"{sum(parts.values()) / 1e9:.2f} GB ({items})"


def _data(prepared: Prepared) -> Iterator[Finding]:
    inputs = prepared.inputs
    yield Finding(
        "data", "ok", ", ".join(f"{data.name}: {len(data.groups)} rows" for data in (*inputs.train, *inputs.held_out))
    )
    groups = [group for data in inputs.train for group in data.groups]
    prompts = [len(group.prompt) for group in groups]
    text = f"prompts have {median(prompts):.0f} tokens, and at most {max(prompts)}; one pass must hold {inputs.longest}"
    yield Finding("lengths", "ok", text)
    decode, first = inputs.tokenizer.decode, groups[0]
    text = f"the first prompt ends {decode(first.prompt[-24:].tolist())!r}"
    for each in first.completions[: prepared.config.algorithm != "reward"]:
        text += f", and its trained tokens end {decode(each.tokens[each.trained][-16:].tolist())!r}"
    yield Finding("template", "ok", f"{inputs.encoder.template.describe()}; {text}")


def _golds(prepared: Prepared) -> Iterator[Finding]:
    """A built-in grader must accept the gold answer itself. A user's function may want more, such as a format."""
    examples = [group.example for data in prepared.inputs.train for group in data.groups[:GOLDS]]
    names = [spec.name for spec in prepared.config.rewards if spec.name in ("math", "exact")]
    for name in names:
        golds = [(each, gold) for each in examples if not is_tests(each.gold) for gold in unwrap(each.gold)[:1]]
        jobs = [prepared.graders.submit(Sample(each, str(gold)), only=name) for each, gold in golds]
        refused = [each for (each, _), job in zip(golds, jobs, strict=True) if job.result()[name].value == 0]
        if refused:
            text = f"{name} refuses {len(refused)} of {len(golds)} gold answers as replies, such as {refused[0].where}."
            yield Finding(
                "gold answers", "warning", f"{text} Check which column is the answer with `surefoot inspect`."
            )
        elif golds:
            yield Finding("gold answers", "ok", f"{name} accepts {len(golds)} of them")


def _one_step(session: Session) -> Iterator[Finding]:
    real, steps = session.config, session.steps
    prompts, limit = min(real.batch.prompts, max(PROMPTS, session.world.size)), min(real.rollout.max_tokens, NEW_TOKENS)
    rollout = real.rollout.model_copy(
        update={"max_tokens": limit, "stages": {}, "drop_constant": False, "refill": 0, "lag": 0}
    )
    session.config = real.model_copy(
        update={"batch": real.batch.model_copy(update={"prompts": prompts}), "rollout": rollout}
    )
    trainer, began = Trainer(session), time.perf_counter()
    metrics, groups = trainer.step(real.critic.warmup + 1)
    if metrics.get("skipped") == "no_signal" and groups:
        metrics |= trainer.update(
            trainer.algorithm.advantages(session.add_columns(_with_varied_rewards(groups)), 1)[0], 1
        )
    seconds = (time.perf_counter() - began) * real.batch.prompts / prompts
    if groups:
        yield _rewards(groups, metrics, limit < real.rollout.max_tokens)
        yield Finding("sampler", "ok", f"its log-probs are within {metrics['logprob_gap'] or 0:.2g} of the trainer's")
    if metrics.get("skipped") == "nonfinite":
        yield Finding("backward pass", "failed", trainer.watch.overflow, wrong_input=False)
    else:
        yield Finding("backward pass", "ok", f"loss {metrics['loss']:.3g}, gradient norm {metrics['grad_norm']:.3g}")
    longer = 1 + metrics.get("truncated", 0) * (real.longest_completion / limit - 1)
    text = f"about {seconds:.0f} s a step, and {seconds * steps / 60:.0f} min for {steps} steps"
    yield Finding(
        "time", "ok", text + f"; up to {longer:.0f} times that if answers run to their limit" * (longer >= 1.5)
    )


def _with_varied_rewards(groups: Sequence[Group]) -> list[Group]:
    """So that there is a backward pass to try."""
    return [
        group.with_completions(
            replace(each, reward=float(at % 2), stop="end") for at, each in enumerate(group.completions)
        )
        for group in groups
    ]


def _rewards(groups: Sequence[Group], metrics: dict[str, Any], shortened: bool) -> Finding:
    rewards = [each.reward for each in completions_of(groups) if each.reward is not None]
    if not rewards:
        return Finding("rewards", "failed", "No sample got a reward. Try the rewards with `surefoot grade`.")
    varied = sum(len({each.reward for each in group.completions} - {None}) > 1 for group in groups)
    text = f"mean {fmean(rewards):.3g} on {len(rewards)} samples, {metrics['truncated']:.0%} of them truncated"
    text += f" (at {NEW_TOKENS} tokens, for this check)" * shortened
    if varied or (len(groups[0].completions) == 1 and len(set(rewards)) > 1):
        return Finding("rewards", "ok", f"{text}; they vary" + f" in {varied} of {len(groups)} groups" * bool(varied))
    advice = "If that lasts, nothing is learned. Use easier rows, more rollout.samples or max_tokens, or SFT first."
    return Finding("rewards", "warning", f"{text}; they do not vary within any group. {advice}")


def check_fit(config: Config, devices: int, gigabytes: float) -> list[Finding]:
    """From the model's config alone. It reads no weights and no data."""
    folder = find(config.model, remote_code=config.remote_code, weights=False)
    check_four_bit_base(config, None, folder)
    sizes, prompt = Sizes.of(folder), config.limits.prompt_tokens or 1024
    longest = config.limits.tokens or (prompt + config.longest_completion if config.online else 2048)
    longest *= 2 if config.algorithm in ("dpo", "reward") else 1
    workers = max(1, devices // (1 + config.vllm.gpus_per_worker))
    is_model = any(spec.function is None and ":" not in spec.name and "/" in spec.name for spec in config.rewards)

    def needs(changed: Config) -> dict[str, float]:
        decided = decide(changed, on_gpu=config.device != "cpu", has_bf16=True, workers=workers)
        tokens = changed.batch.tokens or math.ceil(longest / changed.parallel.sequence)
        judges = [sizes.weights] * (is_model and not changed.lora.rank)
        return estimate(
            decided, sizes, Load("cpu" if config.device == "cpu" else "cuda", workers, tokens, prompt, judges)
        )

    model = Finding(
        "model", "ok", f"{sizes.weights / 1e9:.2f} billion weights; taking sequences of up to {longest} tokens"
    )
    text = f"about {_itemised(needs(config))} on each of {devices} devices with {gigabytes:g} GB"
    if sum(needs(config).values()) <= gigabytes * 1e9:
        return [model, Finding("memory", "ok", f"It fits: {text}")]
    for changes, changed in remedies(config, workers, longest):
        if (needed := sum(needs(changed).values())) <= gigabytes * 1e9:
            words = " ".join(f"{name}={str(value).lower()}" for name, value in changes.items())
            return [
                model,
                Finding(
                    "memory", "failed", f"It does not fit: {text}. It would take {needed / 1e9:.1f} GB with {words}"
                ),
            ]
    return [
        model,
        Finding("memory", "failed", f"It does not fit: {text}, and no setting mends that. Use larger devices."),
    ]
