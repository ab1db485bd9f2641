"""All that is decided and checked before a weight is loaded, in the order that finds wrong input soonest."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

import torch

from surefoot.algorithms import Algorithm, choose_algorithm
from surefoot.config import Config
from surefoot.config.stored import StoredRun, stored_run
from surefoot.errors import log
from surefoot.models.classifier import is_decoder
from surefoot.models.load import quieten_transformers
from surefoot.ops import host
from surefoot.parallel.world import World
from surefoot.rewards import Graders, is_function, reward_names
from surefoot.training.decided import check_four_bit_base, check_lora_targets, with_date, with_router_weight
from surefoot.training.episodes import Surroundings
from surefoot.training.inputs import Inputs, read_inputs, stream_of
from surefoot.training.judging import find_reward_model
from surefoot.training.memory import Load, Sizes, budget_for

CPU_TOKENS = {"bf16": 1792, "fp32": 1280}
"""Longer passes are little faster, and their activations are most of the memory."""


@dataclass(frozen=True)
class Prepared:
    """Checked input, with no weights loaded yet."""

    config: Config
    """With `precision`, `parallel.shard`, `date` and `loss.router` decided."""
    world: World
    algorithm: Algorithm
    graders: Graders
    inputs: Inputs
    reward_folders: dict[str, Any]
    surroundings: Surroundings | None
    resources: ExitStack
    """Closed when the job ends."""
    given: Config
    """Before anything was decided."""
    stored: StoredRun | None
    """The run in `output`, if this resumes one."""

    @cached_property
    def steps(self) -> int:
        config = self.config
        return config.steps or math.ceil(config.epochs * stream_of(self.inputs.train, config).steps_per_epoch)

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes.of(self.inputs.folder)

    @cached_property
    def budget(self) -> int:
        """Tokens in one forward pass. All workers ask together, while their devices' memory is still free."""
        config, world, usual = self.config, self.world, CPU_TOKENS[self.config.precision]
        if world.device.type == "cuda" and not config.batch.tokens:
            room = min(world.gather(torch.cuda.mem_get_info(world.device)[0]))
            usual = budget_for(config, self.sizes, self._whole_step, room)
        return config.batch.tokens or max(usual, -(-self.inputs.longest // world.team.smallest))

    @property
    def load(self) -> Load:
        return replace(self._whole_step, tokens=min(self._whole_step.tokens, self.budget))

    @cached_property
    def _whole_step(self) -> Load:
        """A worker's load if it made each update in one pass."""
        config, inputs, world = self.config, self.inputs, self.world
        groups = [group for data in inputs.train or inputs.held_out for group in data.groups[:1000]]
        sampled = config.rollout.samples * config.longest_completion if config.online else 0
        row = sampled + fmean(len(group.prompt) + sum(len(c.tokens) for c in group.completions) for group in groups)
        tokens = max(inputs.longest, round(row * config.batch.prompts / config.batch.updates / world.size))
        own = [each for each in self.reward_folders.values() if not (config.lora.rank and each.adapter)]
        judges = [Sizes.of(each).weights for each in own if is_decoder(each)]
        return Load(world.device.type, world.size, tokens, max(len(group.prompt) for group in groups), judges)


@contextmanager
def prepare(config: Config, world: World, scratch: str | None = None) -> Iterator[Prepared]:
    """With `scratch`, whatever is written goes there in place of `output`."""
    quieten_transformers()
    given = config
    stored = world.on_leader(lambda: stored_run(given.output))
    config = with_date(config, stored, world)
    if scratch:
        config = config.model_copy(update={"output": scratch})
    if world.device.type == "cpu":
        host.keep_freed_memory()
    on_gpu = world.device.type == "cuda"
    has_bf16 = all(world.gather(torch.cuda.is_bf16_supported(False) if on_gpu else host.has_fast_bf16()))
    config = decide(config, on_gpu, has_bf16, world.size)
    if config.parallel.sequence > world.size:
        log.warning(f"parallel.sequence={config.parallel.sequence} is more than the {world.size} workers there are.")
    rewards = dict(zip(reward_names(config.rewards), config.rewards, strict=True))
    functions = {name: spec for name, spec in rewards.items() if is_function(spec)}
    processes = config.grading.workers or max(1, min(16, torch.get_num_threads(), os.cpu_count() or 1))
    with Graders(functions, config.grading, processes) as graders, ExitStack() as resources:
        inputs = read_inputs(config, choose_algorithm(config).encoding, graders, world.team.smallest)
        judges = {name: spec for name, spec in rewards.items() if name not in functions}
        folders = {name: find_reward_model(spec, config.remote_code) for name, spec in judges.items()}
        config = with_router_weight(config, stored, inputs.folder)
        check_lora_targets(config, stored, inputs.folder)
        check_four_bit_base(config, stored, inputs.folder)
        surroundings = None
        if config.online and (config.tools or config.environment):
            surroundings = Surroundings(config, inputs.encoder, processes)
            resources.callback(surroundings.pool.close)
        algorithm = choose_algorithm(config)
        yield Prepared(config, world, algorithm, graders, inputs, folders, surroundings, resources, given, stored)


def decide(config: Config, on_gpu: bool, has_bf16: bool, workers: int) -> Config:
    precision = ("bf16" if has_bf16 else "fp32") if config.precision == "auto" else config.precision
    shard = config.parallel.shard
    if shard == "auto":
        shard = "full" if config.parallel.offload or (on_gpu and workers > 1 and not config.lora.base_bits) else "none"
    parallel = config.parallel.model_copy(update={"shard": shard})
    return config.model_copy(update={"precision": precision, "parallel": parallel})
