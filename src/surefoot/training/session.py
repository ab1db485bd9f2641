"""What training and evaluation both need, put together in the order that finds wrong input soonest."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch

from surefoot.algorithms import Algorithm, choose_algorithm
from surefoot.config import Config
from surefoot.errors import InputError, log
from surefoot.groups import Group, completions_of
from surefoot.models.classifier import is_decoder
from surefoot.models.load import quieten_transformers
from surefoot.models.model import Model
from surefoot.models.probe import passes
from surefoot.models.roles import load_roles
from surefoot.ops import host
from surefoot.parallel.shard import Placement
from surefoot.parallel.world import World
from surefoot.reporting.metrics import evaluation_metrics
from surefoot.rewards import Graders, is_function, reward_names
from surefoot.sampling.base import Sampler
from surefoot.sampling.native import NativeSampler, graphs_agree
from surefoot.sampling.stock import TransformersSampler
from surefoot.sampling.vllm.engine import VllmSampler
from surefoot.training.episodes import Surroundings
from surefoot.training.inputs import Encoded, Inputs, read_inputs
from surefoot.training.judging import RewardModel, find_reward_model
from surefoot.training.learner import measure
from surefoot.training.memory import Load, Sizes, budget_for
from surefoot.training.passes import Passes
from surefoot.training.rollouts import Order, Rollouts

CPU_TOKENS = 1536


@dataclass(frozen=True)
class Prepared:
    """Checked input, with no weights loaded yet."""

    config: Config
    """With `precision` and `parallel.shard` decided."""
    world: World
    algorithm: Algorithm
    graders: Graders
    inputs: Inputs
    reward_folders: dict[str, Any]
    surroundings: Surroundings | None
    resources: ExitStack
    """Closed when the job ends."""


@contextmanager
def prepare(config: Config, world: World) -> Iterator[Prepared]:
    quieten_transformers()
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
        config = _with_router_weight(config, inputs.folder.config.get_text_config())
        surroundings = None
        if config.online and (config.tools or config.environment):
            surroundings = Surroundings(config, inputs.encoder, processes)
            resources.callback(surroundings.pool.close)
        yield Prepared(config, world, choose_algorithm(config), graders, inputs, folders, surroundings, resources)


def decide(config: Config, on_gpu: bool, has_bf16: bool, workers: int) -> Config:
    precision = ("bf16" if has_bf16 else "fp32") if config.precision == "auto" else config.precision
    shard = config.parallel.shard
    if shard == "auto":
        shard = "full" if config.parallel.offload or (on_gpu and workers > 1 and not config.lora.base_bits) else "none"
    parallel = config.parallel.model_copy(update={"shard": shard})
    return config.model_copy(update={"precision": precision, "parallel": parallel})


def load_of(prepared: Prepared) -> Load:
    """What each worker will be given, with the token budget in `tokens` unless a step has fewer."""
    config, inputs, world = prepared.config, prepared.inputs, prepared.world
    groups = [group for data in inputs.train or inputs.held_out for group in data.groups[:1000]]
    sampled = config.rollout.samples * config.longest_completion if config.online else 0
    row = fmean(len(group.prompt) + sampled + sum(len(each.tokens) for each in group.completions) for group in groups)
    step = max(inputs.longest, round(row * config.batch.prompts / config.batch.updates / world.size))
    own = [each for each in prepared.reward_folders.values() if not (config.lora.rank and each.adapter)]
    judges = [Sizes.of(each).weights for each in own if is_decoder(each)]
    load = Load(world.device.type, world.size, 0, max(len(group.prompt) for group in groups), judges)
    return replace(load, tokens=min(step, token_budget(prepared, load)))


def token_budget(prepared: Prepared, load: Load) -> int:
    config, world, usual = prepared.config, prepared.world, CPU_TOKENS
    if world.device.type == "cuda" and not config.batch.tokens:
        room = min(world.gather(torch.cuda.mem_get_info(world.device)[0]))
        usual = budget_for(config, Sizes.of(prepared.inputs.folder), load, room)
    return config.batch.tokens or max(usual, -(-prepared.inputs.longest // world.team.smallest))


def _with_router_weight(config: Config, model: Any) -> Config:
    usual = getattr(model, "router_aux_loss_coef", None)
    weight = 0.0 if usual is None or config.algorithm == "reward" else config.loss.router
    return config.model_copy(
        update={"loss": config.loss.model_copy(update={"router": usual if weight is None else weight})}
    )


class Session:
    def __init__(self, prepared: Prepared, trains: bool = True) -> None:
        self.config = config = prepared.config
        self.world, self.algorithm, self.inputs = world, algorithm, inputs = (
            prepared.world,
            prepared.algorithm,
            prepared.inputs,
        )
        dtype = torch.bfloat16 if config.precision == "bf16" else torch.float32
        shard = config.parallel.shard if world.size > 1 or config.parallel.offload else "none"
        placement = Placement(world, dtype, shard, config.parallel.offload)
        budget = token_budget(prepared, load_of(prepared))  # While the device's memory is still free.
        needs = {*algorithm.columns.values()} if trains else None
        roles = load_roles(
            config, inputs.folder, inputs.encoder.template, placement, needs, prepared.reward_folders, inputs.longest
        )
        self.policy = roles.models["policy"]
        # Supplied text is scored as it is, whatever temperature the rollouts have.
        self.models: dict[str, Model] = roles.models | {
            "untempered": replace(self.policy, temperature=1.0, banned=None, router=0.0)
        }
        self.passes = Passes(world, budget, inputs.longest, lockstep=shard != "none" or world.team.size > 1)
        specs = dict(zip(reward_names(config.rewards), config.rewards, strict=True))
        judges = {
            name: RewardModel(specs[name], prepared.reward_folders[name], model, self.passes)
            for name, model in roles.rewards.items()
        }
        weights = {name: spec.weight for name, spec in specs.items()}
        weights |= {"environment": 1.0} if config.environment else {}
        sampler = self._sampler()
        prepared.resources.callback(sampler.close)
        self.rollouts = Rollouts(
            world,
            sampler,
            inputs.tokenizer,
            inputs.encoder.limit,
            prepared.graders,
            judges,
            weights,
            prepared.surroundings,
        )

    def _sampler(self) -> Sampler:
        settings, network = self.config.rollout, self.policy.network
        configured = getattr(getattr(network.lm, "generation_config", None), "eos_token_id", None)
        stop_ids = self.inputs.encoder.template.stop_ids(configured)
        if settings.engine == "vllm" and self.config.online:
            return VllmSampler(self.config, self.world, stop_ids, self.inputs.folder.base, self._longest_sampled())
        if settings.engine == "native" and not network.packed:
            raise InputError("rollout.engine=native needs the fast path, which this model cannot take. Use `auto`.")
        if settings.engine == "transformers" or not network.packed:
            return TransformersSampler(stop_ids)
        if self.config.online and network.device.type == "cuda":
            with self.policy.unsharded() as whole:
                network.use_graphs = passes("Decoding from a CUDA graph", lambda: graphs_agree(whole))
        return NativeSampler(stop_ids, self.passes.budget, settings.cache_gb and settings.cache_gb * 2**30)

    def _longest_sampled(self) -> int:
        config, inputs = self.config, self.inputs
        prompt = max(len(group.prompt) for data in (*inputs.train, *inputs.held_out) for group in data.groups)
        opening = config.limits.prompt_tokens or 4096 if config.environment else 0
        longest = prompt + opening + max(config.longest_completion, config.eval.max_tokens or 0)
        return min(longest, inputs.encoder.limit or longest)

    def add_columns(self, groups: list[Group]) -> list[Group]:
        """The frozen columns that the algorithm needs."""
        return self.passes.add_columns(
            groups, {name: self.models[role] for name, role in self.algorithm.columns.items()}
        )

    def evaluate(self, data: Encoded) -> tuple[dict[str, Any], list[Group]]:
        """The metrics, with `score`, and the groups if they were sampled. Every evaluation uses the same keys."""
        config, settings = self.config, self.config.eval
        if not config.online:
            if any(name not in data.groups[0].completions[0].columns for name in self.algorithm.columns):
                data.groups = self.add_columns(data.groups)
            terms = [replace(term, weight=0.0) for term in self.algorithm.evaluation_terms(data.groups)]
            metrics = measure(terms, self.models, self.passes).metrics
            sizes = {"prompts": len(data.groups), "tokens": sum(each.actions for each in completions_of(data.groups))}
            return {"score": metrics["accuracy"], "loss": metrics["loss"]} | sizes, []
        temperature = settings.temperature
        if temperature is None:
            temperature = config.rollout.temperature if settings.samples > 1 else 0.0
        prompts = {(config.seed, "eval", index): group for index, group in enumerate(data.groups)}
        model, limit = (
            replace(self.policy, temperature=temperature or 1.0),
            settings.max_tokens or config.longest_completion,
        )
        groups = self.rollouts.run(model, Order(prompts, settings.samples, limit, greedy=not temperature))
        return evaluation_metrics(groups), groups
