"""A run's own objects on a fake GPU, for a model of any size, of which only the config is needed."""

import asyncio
import copy
import gc
import tempfile
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import transformers
from tiny import make_tokenizer
from torch import nn

from fake_cuda.gpu import DEVICE, fake_gpu
from surefoot.config import load_config
from surefoot.config.parse import merge
from surefoot.groups import Trajectory
from surefoot.jobs.build import build_components, build_training_loop
from surefoot.jobs.setup import prepare
from surefoot.memory import sampler
from surefoot.memory.estimator import SLACK, phases, total
from surefoot.models import loader
from surefoot.models.backbone import Capabilities
from surefoot.models.probing import probe
from surefoot.models.weights import auto_class
from surefoot.parallel.shard import Placement
from surefoot.parallel.world import World
from surefoot.sampling.base import SamplingParams, run_to_completion
from surefoot.sampling.native import probe as engine_probe


class Step(NamedTuple):
    metrics: dict
    capabilities: Capabilities
    gradients: set[tuple[str, str, torch.dtype]]
    """Their roles, device types and precisions, as the optimizer found them."""
    graph_replays: int
    captured_every_graph: bool


class Memory(NamedTuple):
    """In bytes. A trace sees tensors alone, so the estimate is without the libraries. It has its tenth for gaps."""

    traced: int
    estimated: float

    @property
    def ratio(self):
        return self.estimated / self.traced


class Update(NamedTuple):
    tokens: int
    peak: Memory


class Sampling(NamedTuple):
    peak: Memory
    beside_cache: Memory
    """What the engine adds at the peak, without its keys and values."""
    asleep: Memory
    """What it still holds during an update."""
    garbage: int
    """Bytes that only the garbage collector would free, once the models are loaded and probed."""


def _rows(algorithm, lengths):
    rng = np.random.default_rng(0)

    def text(tokens):
        return "".join(rng.choice(list("cdefghijklmnopqrstuvw"), tokens))

    prefix = text(lengths.shared_prefix)
    rows = []
    for _ in range(lengths.rows):
        row = {"prompt": prefix + text(lengths.prompt)}
        if algorithm == "sft":
            row["completion"] = text(lengths.reply)
        if algorithm in ("dpo", "reward"):
            row |= {"chosen": text(lengths.reply), "rejected": text(lengths.reply)}
        rows.append(row)
    return rows


def _load_shapes(spec, *, classifier, **options):
    classifier = classifier and not spec.needs_own_head
    with torch.device("meta"):
        return auto_class(spec, classifier).from_config(copy.deepcopy(spec.config), dtype=torch.bfloat16)


def _place(placement, model, *arguments, place=Placement.place):
    """Placing sets each weight's `data`, which can only be a fake tensor if the weight already is one."""
    moved = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight not in moved:
                moved[weight] = nn.Parameter(weight.detach().to(DEVICE), weight.requires_grad)
            setattr(module, name, moved[weight])
    place(placement, model, *arguments)


@contextmanager
def _passing_probes(runs_them):
    """Probes compare values, which fake tensors lack, so each passes. If it is run, an error in it is raised."""

    def is_usable(form, equals_plain_form):
        if runs_them:
            equals_plain_form()
        return True

    def passing(check):
        return lambda *given, **options: is_usable("", lambda: check(*given, **options))

    def packing_obstacle(backbone, obstacle=probe._packing_obstacle):
        if runs_them:
            return obstacle(backbone)
        return None

    with (
        patch.object(probe, "_differs", lambda *compared: False),
        patch.object(probe, "_has_plain_head", probe._has_plain_head if runs_them else lambda backbone: True),
        patch.object(probe, "_packing_obstacle", packing_obstacle),
        patch.object(probe, "is_usable", is_usable),
        patch.object(engine_probe, "is_usable", is_usable),
        patch.object(engine_probe, "linear_agrees", passing(engine_probe.linear_agrees)),
        patch.object(engine_probe, "kernels_agree", passing(engine_probe.kernels_agree)),
    ):
        yield


@contextmanager
def fake_job(shape, lengths, runs_probes=False, world=lambda: World(DEVICE), **changes):
    """Yields the fake GPU and a `JobSetup` for it."""
    algorithm = changes.setdefault("algorithm", "grpo")
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(loader, "load_weights", _load_shapes),
        patch.object(loader, "tokens_with_twins", lambda head, token_ids: []),  # Fake weights have no values.
        patch.object(Placement, "place", _place),
        _passing_probes(runs_probes),
        fake_gpu() as gpu,
    ):
        transformers.AutoConfig.for_model(**shape, max_position_embeddings=2**16).save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
        settings = {"model": folder, "data": _rows(algorithm, lengths), "batch.prompts": lengths.rows}
        if algorithm not in ("sft", "dpo", "reward"):
            settings |= {"rewards": "toy_rewards:scrambled", "rollout.max_tokens": lengths.reply}
        with prepare(load_config(merge(merge({}, settings), changes)), world()) as setup:
            yield gpu, setup


def _with_replies(group, samples, length):
    """As if an engine had sampled them, each to its limit."""
    replies = []
    for sibling in range(samples):
        tokens = np.full(length, 8 + sibling % 50)
        tokens[1] = 8 + sibling // 50
        columns = {"sampler": np.zeros(length, np.float32)}
        replies.append(Trajectory(tokens, np.ones(length, bool), reward=float(sibling % 2), columns=columns))
    return group.with_trajectories(replies)


def run_step(shape, lengths, **changes):
    """A whole step, from sampling to the optimizer."""
    gradients = set()
    with fake_job(shape, lengths, **changes) as (gpu, setup):
        components = build_components(setup)
        loop = build_training_loop(setup, components)
        optim_step = loop.learner.optim_step

        def look_and_step(lr_scale):
            for role, optimizer in loop.learner.optimizers.items():
                gradients.update((role, each.grad.device.type, each.grad.dtype) for each in optimizer.weights.values())
            return optim_step(lr_scale)

        gpu.replays = 0
        with patch.object(loop.learner, "optim_step", look_and_step):
            metrics, _ = loop.step(setup.config.critic.warmup + 1)
        graphs = setup.config.online and components.rollouts.engine.runner.graphs
        captured_every_graph = bool(graphs and graphs.can_capture)
        return Step(metrics, components.policy.backbone.capabilities, gradients, gpu.replays, captured_every_graph)


def trace_update(shape, lengths, **changes):
    """All of a step but its sampling: the frozen columns, the forward and backward passes, and the optimizer."""
    if changes.get("algorithm") not in ("sft", "dpo", "reward"):
        changes = {"rollout.engine": "transformers"} | changes  # It holds nothing during an update.
    changes = {"batch.tokens": 2**15} | changes
    with fake_job(shape, lengths, **changes) as (gpu, setup):
        config = setup.config
        loop = build_training_loop(setup, build_components(setup))
        groups = setup.inputs.train[0].groups
        if config.online:
            groups = [_with_replies(group, config.rollout.samples, lengths.reply) for group in groups]
        gpu.peak = gpu.allocated
        metrics = loop.train_on(list(groups), config.critic.warmup + 1)
        assert metrics["updates"], metrics
        resident, training, _ = phases(config, setup.sizes, setup.workload)
        estimated = total(resident) - resident["process"] + total(training)
        return Update(metrics["tokens_computed"], Memory(gpu.peak, estimated))


def trace_sampling(shape, lengths, **changes):
    """The native engine under the memory plan. It takes its whole cache at once, so a few tokens a row suffice."""
    with fake_job(shape, lengths, **changes) as (gpu, setup):
        config = setup.config
        components = build_components(setup)
        engine = components.rollouts.engine
        prompts = [group.prompt for group in setup.inputs.train[0].groups] * config.rollout.samples
        params = SamplingParams(seed=0, max_tokens=3, top_p=config.rollout.top_p)

        async def generate_all():
            await asyncio.gather(*(engine.generate(prompt, params) for prompt in prompts))

        with_garbage = gpu.allocated
        gc.collect()
        without_engine = gpu.allocated
        gpu.peak = gpu.allocated
        for _ in range(2):  # The second prefill runs beside the graphs' pool.
            with engine.serving(components.policy):
                run_to_completion(generate_all())

        resident, _, sampling = phases(config, setup.sizes, setup.workload)
        cache = setup.memory_plan.cache_bytes
        asleep = SLACK * total(sampler.resident_bytes(config, setup.sizes, setup.workload))
        return Sampling(
            peak=Memory(gpu.peak, total(resident) - resident["process"] + total(sampling) + cache),
            beside_cache=Memory(gpu.peak - without_engine - cache, asleep + total(sampling)),
            asleep=Memory(gpu.allocated - without_engine, asleep),
            garbage=with_garbage - without_engine,
        )
