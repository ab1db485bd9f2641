"""The checks that need no weights. `train` runs them as well as `check`."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from surefoot.config import Config
from surefoot.config.ignored import ignored_settings
from surefoot.config.parse import setting_names, value_of
from surefoot.jobs.checks.findings import Finding, describe_memory
from surefoot.jobs.checks.held_out import grading_gaps
from surefoot.jobs.setup import JobSetup
from surefoot.memory import advice
from surefoot.memory.sizes import trained_weights
from surefoot.rewards import Sample
from surefoot.rewards.code import is_tests
from surefoot.rewards.golds import unwrap

GOLDS = 20
"""The number of rows in each data set whose gold answers are tried."""


def quick_checks(setup: JobSetup, output: Path) -> Iterator[Finding]:
    end_token = setup.inputs.encoder.template.end
    if end_token:
        yield Finding("special tokens", "ok", f"a turn ends with {end_token}")
    elif setup.config.algorithm != "reward":
        text = "The tokenizer has no end token, so no answer can stop. Give it an eos_token."
        yield Finding("special tokens", "warning", text)
    yield from _ignored_settings(setup)
    for reward in setup.config.rewards:
        if reward.name in ("math", "exact"):
            yield from _gold_answers(setup, reward.name)
    yield from grading_gaps(setup)
    yield _memory(setup)
    yield _disk(setup, output)


def _ignored_settings(setup: JobSetup) -> Iterator[Finding]:
    """Warns of settings that have no effect but were not refused, being harmless or inherited from the run's start."""
    config = setup.config
    by_reason: dict[str, list[str]] = {}
    for name, rule in ignored_settings(config).items():
        by_reason.setdefault(rule.reason, []).append(name)
    if not setup.inputs.spec.has_tower:
        for name in setting_names():
            if name.startswith("images.") and value_of(config, name) != value_of(Config(), name):
                by_reason.setdefault("the model takes no images", []).append(name)
    if by_reason:
        parts = [f"{', '.join(names)} ({reason})" for reason, names in by_reason.items()]
        yield Finding("settings", "warning", f"These are ignored: {'; '.join(parts)}.")


def _gold_answers(setup: JobSetup, reward: str) -> Iterator[Finding]:
    """Checks that a built-in grader accepts the gold answers as replies. A user's function may want more."""
    graded = []
    for data in setup.inputs.train:
        for group in data.groups[:GOLDS]:
            example = group.example
            if not is_tests(example.gold):
                for gold in unwrap(example.gold)[:1]:
                    graded.append((example, setup.graders.submit(Sample(example, str(gold)), only=reward)))
    refused = [example for example, future in graded if future.result()[reward].value == 0]
    if refused:
        text = f"{reward} refuses {len(refused)} of {len(graded)} gold answers as replies, such as {refused[0].where}."
        yield Finding("gold answers", "warning", f"{text} Check which column is the answer with `surefoot inspect`.")
    elif graded:
        yield Finding("gold answers", "ok", f"{reward} accepts {len(graded)} of them")


def _memory(setup: JobSetup) -> Finding:
    peak = setup.memory_plan.peak
    workload = setup.workload
    text = f"about {describe_memory(peak)} per worker, with {setup.budget} tokens in a pass"
    if sum(peak.values()) <= workload.device_bytes:
        return Finding("memory", "ok", text)
    text = f"It may not fit: {text}, and the device has {workload.device_bytes / 1e9:.0f} GB"
    return Finding("memory", "warning", f"{text}. {advice(setup.config, setup.sizes, workload)}")


def _disk(setup: JobSetup, output: Path) -> Finding:
    config = setup.config
    weights = setup.sizes.weights
    if config.lora.rank:
        weights = trained_weights(config, setup.sizes)
    copies = 1
    if config.optim.name == "adamw":
        copies += 2  # Its two moments.
    if "value" in setup.algorithm.columns:
        copies *= 2
    averages = int(bool(config.optim.ema))
    copies += config.rollout.lag + averages
    checkpoints = config.checkpoint.keep + 1
    if setup.inputs.held_out:
        checkpoints += 1  # The best is kept too.
    needed = 4 * weights * (copies * checkpoints + 1 + averages)
    folder = output.expanduser().absolute()
    while not folder.exists():
        folder = folder.parent
    free = shutil.disk_usage(folder).free
    text = f"checkpoints and the result take up to {needed / 1e9:.1f} GB, and {free / 1e9:.0f} GB are free"
    if needed < free:
        return Finding("disk", "ok", text)
    return Finding("disk", "warning", f"{text}. Lower checkpoint.keep, or move `output`.")
