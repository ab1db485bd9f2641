"""All that is decided and checked before a weight is loaded, in the order that finds wrong input soonest."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import fmean
from typing import Any, Self

import torch

from surefoot import device
from surefoot.algorithms import Algorithm, choose_algorithm
from surefoot.collector import gc_paused
from surefoot.config import Config
from surefoot.errors import log
from surefoot.groups import trajectories_of
from surefoot.jobs.checkpoint_models import model_folder
from surefoot.jobs.inputs import Inputs, read_inputs, stream_of
from surefoot.jobs.model_sources import MODEL, KeptModels
from surefoot.jobs.requests.refusals import refuse_hidden
from surefoot.jobs.resolve import (
    check_four_bit_base,
    check_lora_targets,
    check_sampler_precision,
    check_vllm_can_load,
    decided_router_weight,
    with_date,
    with_episode_limits,
    with_precision_and_sharding,
    with_stored_rate,
)
from surefoot.jobs.revisions import with_revisions
from surefoot.jobs.teacher import resolve_teacher
from surefoot.memory import MemoryPlan, ModelSizes, Workload, plan_memory
from surefoot.models.classifier import is_decoder
from surefoot.models.saving.residual import as_plain_adapter
from surefoot.models.spec import ModelSpec, adapter_changes_base, resolve_model
from surefoot.models.weights import silence_transformers
from surefoot.ops import host
from surefoot.packing.tree import shared_prompt_len
from surefoot.parallel.world import World
from surefoot.rewards.graders import Graders
from surefoot.rewards.names import is_function, rewards_by_name
from surefoot.rollout.agents.runner import AgentPool
from surefoot.rollout.environment_pool import EnvironmentPool
from surefoot.rollout.reward_model import resolve_reward_model
from surefoot.runs.lineage import Lineage
from surefoot.runs.stored import StoredRun, continued_run
from surefoot.sampling.vllm.teacher import ServedTeacher

UNKNOWN_PROMPT_TOKENS = 1024
"""The prompt length that memory is planned for, where prompts come from an agent, clients or the user's loop."""


@dataclass(frozen=True)
class JobSetup:
    """Checked input, with no weights loaded yet."""

    config: Config
    """The config, with `precision`, `parallel.shard`, `date` and `loss.router` resolved."""
    world: World
    algorithm: Algorithm
    graders: Graders
    inputs: Inputs
    reward_models: dict[str, ModelSpec]
    environments: EnvironmentPool | None
    resources: ExitStack
    """The resources to close when the job ends."""
    given: Config
    """The config as the user gave it, before anything was resolved."""
    stored: StoredRun | None
    """The run in `output`, if this resumes one, or else the one in `resume_from`."""
    trains: bool = True
    """False if the job only evaluates, and so needs no memory for an optimizer."""
    agent: AgentPool | None = None
    teacher: ModelSpec | ServedTeacher | None = None
    steps_before_data: int = 0
    """The steps that a branch had done when it changed its data. `epochs` count from there."""

    @cached_property
    def steps(self) -> int:
        config = self.config
        on_this_data = math.ceil(config.epochs * stream_of(self.inputs.train, config).steps_per_epoch)
        return config.steps or self.steps_before_data + on_this_data

    def with_length_from(self, state: Mapping[str, Any]) -> Self:
        """Returns the job's setup with `epochs` counted from the step at which a checkpoint's data began."""
        return replace(self, steps_before_data=state.get("steps_before_data", 0))

    @cached_property
    def sizes(self) -> ModelSizes:
        return ModelSizes.of(self.inputs.spec)

    @cached_property
    def memory_plan(self) -> MemoryPlan:
        """The plan for each device's memory. All workers first read it together, while that memory is still free."""
        world = self.world
        if device.is_gpu(world.device):
            free = min(world.all_gather_object(device.free_memory(world.device)))
        else:
            free = int(self._whole_update.device_bytes) // world.size  # They may all be on one machine.
        config = self.config.updated({"parallel.sequence": world.cp_size})
        return plan_memory(config, self.sizes, self._whole_update, free)

    @property
    def budget(self) -> int:
        return self.memory_plan.token_budget

    @property
    def workload(self) -> Workload:
        return self._whole_update.in_passes_of(self.budget)

    @cached_property
    def _whole_update(self) -> Workload:
        """One worker's workload for the memory plan, if it made each optimizer update in a single pass."""
        world = self.world
        inputs = self.inputs
        longest_prompt = max((data.longest_prompt for data in (*inputs.train, *inputs.held_out)), default=0)
        return Workload(
            device=world.device.type,
            device_bytes=min(world.all_gather_object(device.total_memory(world.device))),
            workers=world.size,
            tokens=self._update_tokens(),
            longest=inputs.longest,
            prompt=longest_prompt or UNKNOWN_PROMPT_TOKENS,
            sampled_rows=math.ceil(self._sampled_rows() / world.size),
            scorer_weights=self._scorer_weights(),
            trains=self.trains,
        )

    def _update_tokens(self) -> int:
        """Estimates one worker's tokens in an update, counting the prompts' shared prefix once."""
        config = self.config
        inputs = self.inputs
        groups = [group for data in inputs.train or inputs.held_out for group in data.groups[:1000]]
        shared_prefix = shared_prompt_len(groups)
        row_tokens: float = UNKNOWN_PROMPT_TOKENS
        if groups and not config.agent:
            row_tokens = fmean(len(group.prompt) for group in groups) - shared_prefix
            row_tokens += sum(trajectory.num_tokens for trajectory in trajectories_of(groups)) / len(groups)
        if config.online:
            row_tokens += config.rollout.samples * config.longest_completion
        rows = config.batch.prompts / config.batch.updates / self.world.dp_size
        return math.ceil(max(inputs.longest, shared_prefix + row_tokens * rows) / self.world.cp_size)

    def _sampled_rows(self) -> int:
        config = self.config
        rows = [len(data.groups) * config.eval.samples for data in self.inputs.held_out]
        if self.trains:
            rows.append(config.batch.prompts * config.rollout.samples)
        return max(rows, default=device.tuning_for(self.world.device).max_decode_rows)

    def _scorer_weights(self) -> list[int]:
        weights = []
        for spec in self.reward_models.values():
            shares_base = self.config.lora.rank and spec.adapter
            if is_decoder(spec) and not shares_base:
                weights.append(ModelSizes.of(spec).weights)
        if isinstance(self.teacher, ModelSpec):
            has_same_base = self.config.lora.rank and self.teacher.has_base_of(self.inputs.spec)
            if self.config.teacher != "self" and not has_same_base:
                weights.append(ModelSizes.of(self.teacher).weights)
        return weights


@contextmanager
def prepare(config: Config, world: World, scratch: str | None = None, trains: bool = True) -> Iterator[JobSetup]:
    """Checks all input and yields the job's setup. With `scratch`, files are written there in place of `output`."""
    silence_transformers()
    refuse_hidden(config)
    given = config
    stored = world.on_main(lambda: continued_run(given))
    lineage = world.on_main(lambda: Lineage.of(given))
    config = _resolved(given, stored, world)
    if scratch:
        config = config.updated({"output": scratch})
    if not device.is_gpu(world.device):
        host.keep_freed_memory()
    # A run from before version 0.2.0 has trained such an adapter on the unchanged base, and goes on so.
    has_plain_adapters = config.lora.rank > 0 and not (stored and lineage.has_no_record)
    folder_of = partial(_folder_of, config, KeptModels.of(stored), has_plain_adapters)
    functions = {name: spec for name, spec in rewards_by_name(config.rewards).items() if is_function(spec)}
    processes = config.grading.workers or max(1, min(16, torch.get_num_threads(), os.cpu_count() or 1))
    with Graders(functions, config.grading, processes) as graders, ExitStack() as resources:
        with gc_paused():
            model = folder_of(MODEL, config.model)
            inputs = read_inputs(config, model, choose_algorithm(config).encoding, graders, lineage, world.cp_size)
        reward_models = _reward_models(config, folder_of)
        teacher = resolve_teacher(config, inputs, world, partial(folder_of, "teacher"))
        config = config.updated({"loss.router": decided_router_weight(config, stored, inputs.spec)})
        check_lora_targets(config, stored, inputs.spec)
        check_four_bit_base(config, stored, inputs.spec)
        check_vllm_can_load(config, inputs.spec)
        environments = None
        if config.online and (config.tools or config.environment):
            environments = EnvironmentPool(config, inputs.encoder, inputs.tools, processes, world.size)
            resources.callback(environments.pool.close)
        agent = None
        if config.agent:
            agent = AgentPool(config, inputs.encoder, processes)
            resources.callback(agent.sessions.close)
            agent.check_columns([example for data in (*inputs.train, *inputs.held_out) for example in data.examples])
        algorithm = choose_algorithm(config)
        algorithm.context = inputs.encoder.limit
        yield JobSetup(
            config,
            world,
            algorithm,
            graders,
            inputs,
            reward_models,
            environments,
            resources,
            given,
            stored,
            trains,
            agent,
            teacher,
        )


def _resolved(config: Config, stored: StoredRun | None, world: World) -> Config:
    """Returns the config with the settings decided that depend on no model and no data."""
    config = with_date(config, stored, world)
    config = with_episode_limits(config, stored)
    config = with_stored_rate(config, stored)
    config = with_revisions(config, stored, world)
    has_bf16 = all(world.all_gather_object(device.has_fast_bf16(world.device)))
    config = with_precision_and_sharding(config, device.is_gpu(world.device), has_bf16, world.size)
    check_sampler_precision(config, world.device)
    _report_sequence_parallelism(config.parallel.sequence, world)
    return config


def _reward_models(config: Config, folder_of: Callable[[str, str], str]) -> dict[str, ModelSpec]:
    specs = {}
    for name, reward in rewards_by_name(config.rewards).items():
        if not is_function(reward):
            reward = reward.updated({"name": folder_of(f"reward-{name}", reward.name)})
            specs[name] = resolve_reward_model(reward, config.remote_code, config.revisions)
    return specs


def _folder_of(config: Config, kept: KeptModels, has_plain_adapters: bool, role: str, name: str) -> str:
    if role == MODEL and kept.has_changed(name):
        log.warning(f"{name} has changed since {kept.run} began with it. The run's own copy of it is used.")
    folder = model_folder(kept.find(role, name))
    if has_plain_adapters and adapter_changes_base(folder, config.revisions):
        return as_plain_adapter(resolve_model(folder, role, config.remote_code, revisions=config.revisions))
    return folder


def _report_sequence_parallelism(asked: int, world: World) -> None:
    if asked > world.size:
        log.warning(f"parallel.sequence={asked} is more than the {world.size} workers there are.")
    elif asked != world.cp_size:
        log.info(f"parallel.sequence={asked} does not divide {world.size} workers, so {world.cp_size} share each pass.")
