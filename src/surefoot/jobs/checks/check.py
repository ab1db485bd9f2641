"""`surefoot check`: tries briefly all that a run will do, and says what is wrong and how to mend it."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

from surefoot.config import Config
from surefoot.data.on_demand import LARGE
from surefoot.errors import InputError, RunError
from surefoot.groups import Group, Score, filter_trajectories, trajectories_of
from surefoot.jobs.build import Components, build_components, build_training_loop
from surefoot.jobs.checks.findings import Finding
from surefoot.jobs.checks.held_out import check_metric
from surefoot.jobs.checks.quick import quick_checks
from surefoot.jobs.resuming.identity import identity_of
from surefoot.jobs.resuming.resume import find_branch_point
from surefoot.jobs.setup import JobSetup, prepare
from surefoot.parallel.exchange import replicate
from surefoot.parallel.world import World
from surefoot.rewards import AGENT
from surefoot.rollout.runner import RolloutRequest

PROMPTS = 8
NEW_TOKENS = 256
"""The most tokens per completion in the trial step."""
FORKS_SHOWN = 12


def check(config: Config, world: World, prints: bool = False) -> list[Finding]:
    """Returns what the check has found. With `prints`, the main worker also prints each line as soon as it is known."""
    findings = []
    for finding in _findings(config, world):
        findings.append(finding)
        if prints and world.is_main:
            print(finding.line, flush=True)
    return findings


def _findings(config: Config, world: World) -> Iterator[Finding]:
    if world.size > 1:
        yield Finding("collectives", "ok", f"known values arrive on {world.size} workers")
    stage = "data"
    with tempfile.TemporaryDirectory() as scratch:
        try:
            # Servers that we did not start read the weights from the run folder.
            with prepare(config, world, None if config.vllm.urls else scratch) as setup:
                check_metric(setup)
                find_branch_point(setup, identity_of(setup), Path(config.output or "").expanduser())
                yield from _data(setup)
                yield from quick_checks(setup, Path(config.output or ""))
                stage = "model"
                components = build_components(setup)
                obstacle = components.policy.backbone.capabilities.packing_obstacle
                if obstacle:
                    yield Finding("probe", "warning", f"general path, because {obstacle}")
                else:
                    yield Finding("probe", "ok", "fast path")
                if setup.agent:
                    stage = "agent"
                    yield _one_episode(setup, components)
                stage = "one step"
                yield from _one_step(setup, components)
        except (InputError, RunError) as error:
            yield Finding(stage, "failed", str(error), isinstance(error, InputError))


def _data(setup: JobSetup) -> Iterator[Finding]:
    inputs = setup.inputs
    sizes = [f"{data.name}: {len(data.groups)} rows" for data in inputs.train]
    sizes += [f"{data.name}: {len(data.groups)} held-out rows" for data in inputs.held_out]
    yield Finding("data", "ok", ", ".join(sizes))
    if setup.agent:
        yield Finding("template", "ok", inputs.encoder.template.describe())
        return
    usual = median(len(group.prompt) for data in inputs.train for group in data.groups[:LARGE])
    longest = max(data.longest_prompt for data in inputs.train)
    text = f"prompts have {usual:.0f} tokens, and at most {longest}; one pass must hold {inputs.longest}"
    yield Finding("lengths", "ok", text)
    decode = inputs.tokenizer.decode
    first = inputs.train[0].groups[0]
    text = f"the first prompt ends {decode(first.prompt[-24:].tolist())!r}"
    if first.trajectories and setup.config.algorithm != "reward":
        reply = first.trajectories[0]
        text += f", and its trained tokens end {decode(reply.tokens[reply.loss_mask][-16:].tolist())!r}"
    yield Finding("template", "ok", f"{inputs.encoder.template.describe()}; {text}")


def _one_episode(setup: JobSetup, components: Components) -> Finding:
    config = setup.config
    prompts = {(config.seed, "check"): setup.inputs.train[0].groups[0]}
    request = RolloutRequest(prompts, 1, config.rollout.max_tokens, stop=tuple(config.rollout.stop))
    (group,) = replicate(setup.world, components.rollouts.run(components.policy, request))
    (episode,) = group.trajectories
    score = episode.scores.get(AGENT, Score(None))
    forks = [turn["fork"] for turn in episode.turns if "fork" in turn]
    lines = [
        f"the episode of {group.example.where} got {len(episode.call_lengths)} replies with {episode.num_loss_tokens} "
        f"sampled tokens, in a tree of {len(group.prompt) + episode.num_tokens}; calls that fork: {len(forks)}",
        *forks[:FORKS_SHOWN],
    ]
    if score.status != "ok":
        return Finding("agent", "warning", "\n".join([*lines, f"The episode failed: {score.detail}"]))
    return Finding("agent", "ok", "\n".join(lines))


def _one_step(setup: JobSetup, components: Components) -> Iterator[Finding]:
    config = setup.config
    small = _with_small_steps(setup)
    loop = build_training_loop(replace(setup, config=small), components)
    started = time.perf_counter()
    metrics, groups = loop.step(config.critic.warmup + 1)
    if metrics.get("skipped") == "no_signal" and groups:
        sampled = filter_trajectories(replicate(setup.world, groups), lambda trajectory: trajectory.num_loss_tokens > 0)
        metrics |= loop.train_on(_with_varied_rewards(sampled), 1)
    seconds = (time.perf_counter() - started) * config.batch.prompts / small.batch.prompts
    if metrics.get("teacher_kl") is not None:
        yield Finding("teacher", "ok", f"the student diverges from it by {metrics['teacher_kl']:.3g} per token")
    if groups and (config.rewards or not config.teacher):
        yield _rewards(groups, metrics, small.rollout.max_tokens < config.rollout.max_tokens)
    if groups:
        yield Finding("sampler", "ok", f"its log-probs are within {metrics['logprob_gap'] or 0:.2g} of the trainer's")
    if metrics.get("skipped") == "nonfinite":
        yield Finding("backward pass", "failed", loop.health.overflow, wrong_input=False)
    else:
        yield Finding("backward pass", "ok", f"loss {metrics['loss']:.3g}, gradient norm {metrics['grad_norm']:.3g}")
    text = f"about {seconds:.0f} s a step, and {seconds * setup.steps / 60:.0f} min for {setup.steps} steps"
    longer = 1 + metrics.get("truncated", 0) * (config.longest_completion / small.rollout.max_tokens - 1)
    if longer >= 1.5:
        text += f"; up to {longer:.0f} times that if answers run to their limit"
    yield Finding("time", "ok", text)


def _with_small_steps(setup: JobSetup) -> Config:
    config = setup.config
    prompts = min(config.batch.prompts, max(PROMPTS, setup.world.size))
    max_tokens = min(config.rollout.max_tokens, NEW_TOKENS)
    rollout = config.rollout.updated({"stages": {}, "drop_constant": False, "refill": 0, "lag": 0, "carry": 0})
    config = config.updated({"rollout": rollout, "steps": setup.steps})
    return config.updated({"batch.prompts": prompts, "rollout.max_tokens": max_tokens})


def _with_varied_rewards(groups: Sequence[Group]) -> list[Group]:
    """Gives each group's trajectories alternating rewards of 0 and 1, so that a trial step has a backward pass."""
    varied = []
    for group in groups:
        trajectories = []
        for sibling, trajectory in enumerate(group.trajectories):
            trajectories.append(replace(trajectory, reward=float(sibling % 2), stop="end", failure=None))
        varied.append(group.with_trajectories(trajectories))
    return varied


def _rewards(groups: Sequence[Group], metrics: dict[str, Any], shortened: bool) -> Finding:
    rewards = [trajectory.reward for trajectory in trajectories_of(groups) if trajectory.reward is not None]
    if not rewards or all(trajectory.failure for trajectory in trajectories_of(groups)):
        return Finding("rewards", "failed", "No sample got a reward. Try the rewards with `surefoot grade`.")
    text = f"mean {fmean(rewards):.3g} on {len(rewards)} samples, {metrics['truncated']:.0%} of them truncated"
    if metrics["failed"]:
        text += f" and {metrics['failed']} failed"
    if shortened:
        text += f" (at {NEW_TOKENS} tokens, for this check)"
    varied = 0
    for group in groups:
        varied += len({trajectory.reward for trajectory in group.trajectories} - {None}) > 1
    if varied:
        return Finding("rewards", "ok", f"{text}; they vary in {varied} of {len(groups)} groups")
    if len(groups[0].trajectories) == 1 and len(set(rewards)) > 1:
        return Finding("rewards", "ok", f"{text}; they vary")
    advice = "If that lasts, nothing is learned. Use easier rows, more rollout.samples or max_tokens, or SFT first."
    return Finding("rewards", "warning", f"{text}; they do not vary within any group. {advice}")
