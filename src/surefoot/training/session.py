"""The models, the sampler and the graders, which training and evaluation both need."""

from dataclasses import replace
from typing import Any

import torch

from surefoot.errors import InputError
from surefoot.groups import Group, completions_of
from surefoot.models.model import Model
from surefoot.models.probe import passes
from surefoot.models.roles import load_roles
from surefoot.parallel.shard import Placement
from surefoot.reporting.metrics import evaluation_metrics
from surefoot.rewards import reward_names
from surefoot.sampling.base import Sampler
from surefoot.sampling.native import NativeSampler, graphs_agree
from surefoot.sampling.stock import TransformersSampler
from surefoot.sampling.vllm.engine import VllmSampler
from surefoot.training.held_out import evaluation_temperature
from surefoot.training.inputs import Encoded
from surefoot.training.judging import RewardModel
from surefoot.training.learner import measure
from surefoot.training.passes import Passes
from surefoot.training.preparation import Prepared
from surefoot.training.rollouts import Order, Rollouts


class Session:
    def __init__(self, prepared: Prepared, trains: bool = True) -> None:
        self.config = config = prepared.config
        world, algorithm, inputs = prepared.world, prepared.algorithm, prepared.inputs
        self.world, self.algorithm, self.inputs = world, algorithm, inputs
        self.steps = 0
        if trains:
            self.steps = prepared.steps
        dtype = torch.bfloat16 if config.precision == "bf16" else torch.float32
        shard = config.parallel.shard if world.size > 1 or config.parallel.offload else "none"
        placement = Placement(world, dtype, shard, config.parallel.offload)
        budget = prepared.budget  # While the device's memory is still free.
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
            name: RewardModel(specs[name], prepared.reward_folders[name], model, self.passes, config.date)
            for name, model in roles.rewards.items()
        }
        weights = {name: spec.weight for name, spec in specs.items()}
        weights |= {"environment": 1.0} if config.environment else {}
        sampler = self._sampler()
        prepared.resources.callback(sampler.close)
        self.rollouts = Rollouts(
            world,
            sampler,
            inputs.encoder.template,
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
        opening = (config.limits.prompt_tokens or 4096) if config.environment else 0  # What `reset` may add.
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
            # A class of the user's need not measure either.
            return {"score": metrics.get("accuracy"), "loss": metrics.get("loss")} | sizes, []
        temperature = evaluation_temperature(config)
        prompts = {(config.seed, "eval", index): group for index, group in enumerate(data.groups)}
        model = replace(self.policy, temperature=temperature or 1.0)
        limit = settings.max_tokens or config.longest_completion
        groups = self.rollouts.run(model, Order(prompts, settings.samples, limit, greedy=not temperature))
        return evaluation_metrics(groups), groups
