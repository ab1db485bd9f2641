"""The one place that turns a `Config` into objects: models, learner, engine, rollouts and the training loop."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch

from surefoot.algorithms.distill import ENDING_STUDENT, DistillSamples
from surefoot.config import Config
from surefoot.device import tuning_for
from surefoot.errors import InputError, log
from surefoot.groups import trajectories_of
from surefoot.jobs.inputs import stream_of
from surefoot.jobs.loading import compute_dtype, load_options
from surefoot.jobs.setup import JobSetup
from surefoot.jobs.teacher import check_teacher_context, longest_hint
from surefoot.jobs.written_tokens import written_token_ids
from surefoot.learner.learner import Learner
from surefoot.learner.microbatches import MicrobatchRunner
from surefoot.learner.optimizer import Optimizer
from surefoot.models.classifier import Classifier, is_decoder
from surefoot.models.loader import ModelLoader, banned_token_ids
from surefoot.models.lora.own_weights import base_rows
from surefoot.models.model import Model
from surefoot.models.probing.router import check_expert_parallelism, replays_experts, router_weight
from surefoot.models.spec import ModelSpec
from surefoot.parallel.shard import Placement
from surefoot.parallel.world import World
from surefoot.reporting.sources import file_labels
from surefoot.rewards import AGENT
from surefoot.rewards.names import rewards_by_name
from surefoot.rollout.carry import CarryingRunner
from surefoot.rollout.reward_model import RewardModel
from surefoot.rollout.runner import RolloutRunner
from surefoot.sampling.base import Engine
from surefoot.sampling.completion import StopRules
from surefoot.sampling.native.engine import NativeEngine, limits_for
from surefoot.sampling.native.probe import probe_engine
from surefoot.sampling.transformers_engine import TransformersEngine
from surefoot.sampling.vllm.engine import VllmEngine
from surefoot.sampling.vllm.teacher import ServedTeacher
from surefoot.training.divergence import DivergenceDetector
from surefoot.training.evaluation import Evaluator
from surefoot.training.health import HealthMonitor
from surefoot.training.lagged_source import LaggedRolloutSource
from surefoot.training.loop import TrainingLoop
from surefoot.training.sources import DatasetSource, RolloutSource, StepSource
from surefoot.training.step_size import FIRST_GUESS, StepSize

RESET_TOKENS = 4096
"""The most tokens that an environment's `reset` is assumed to add to a prompt, without `limits.prompt_tokens`."""


@dataclass(frozen=True)
class Components:
    """The objects that hold weights. Training and evaluation both need them."""

    learner: Learner
    rollouts: RolloutRunner

    @property
    def policy(self) -> Model:
        return self.learner.models["policy"]


def build_components(setup: JobSetup) -> Components:
    config = setup.config
    world = setup.world
    budget = setup.budget  # While the device's memory is still free.
    placement = _placement(config, world)
    models, reward_models = _load_models(setup, placement)
    runner = MicrobatchRunner(world, budget, setup.inputs.longest, placement.shard != "none" or world.cp_size > 1)
    learner = Learner(models, runner, {})
    if setup.trains:
        optimizers = _build_optimizers(config, models, world)
        learner = Learner(models, runner, optimizers, config.optim.ema, setup.memory_plan.sync_every_pass)
    if isinstance(setup.algorithm, DistillSamples):
        setup.algorithm.ends_differ = ENDING_STUDENT in models
    if isinstance(setup.teacher, ServedTeacher):
        learner.served["teacher"] = setup.teacher
    elif setup.teacher is setup.inputs.spec and not config.distill.hint:
        learner.starting_roles.append("teacher")
    return Components(learner, _build_rollouts(setup, models["policy"], reward_models, runner))


def build_training_loop(setup: JobSetup, components: Components) -> TrainingLoop:
    config = setup.config
    inputs = setup.inputs
    pretrain_source = None
    if inputs.pretrain:
        pretrain_source = DatasetSource(stream_of(inputs.pretrain, config))
    reply_lengths = []
    for data in inputs.train:
        reply_lengths += [trajectory.num_loss_tokens for trajectory in trajectories_of(data.groups[:1000])]
    divergence = DivergenceDetector(config, len(inputs.tokenizer), fmean(reply_lengths or [1]))
    has_answers = any(data.groups[0].example.gold is not None for data in setup.inputs.train)
    return TrainingLoop(
        config,
        setup.steps,
        _build_source(setup, components),
        pretrain_source,
        setup.algorithm,
        components.learner,
        StepSize(config, setup.steps, components.learner),
        build_evaluator(setup, components),
        HealthMonitor(config, divergence, has_answers),
    )


def build_evaluator(setup: JobSetup, components: Components) -> Evaluator:
    inputs = setup.inputs
    return Evaluator(
        setup.config,
        setup.algorithm,
        components.learner,
        components.rollouts,
        inputs.held_out,
        inputs.rows_trained_on(),
    )


def _placement(config: Config, world: World) -> Placement:
    dtype = compute_dtype(config)
    if world.size == 1 and not config.parallel.offload:
        return Placement(world, dtype)
    parallel = config.parallel
    expert_mesh = world.expert_mesh(parallel.experts, parallel.timeout)
    return Placement(world, dtype, parallel.shard, parallel.offload, expert_mesh)


def _load_models(setup: JobSetup, placement: Placement) -> tuple[dict[str, Model], dict[str, Model | Classifier]]:
    """Loads a job's models, and returns them by role, such as policy or reference, and the reward models by name."""
    config = setup.config
    inputs = setup.inputs
    trains = setup.trains
    roles: Collection[str] = ()
    if trains:
        roles = setup.algorithm.columns.values()
    torch.manual_seed(config.seed)
    hint = longest_hint(inputs)
    if setup.teacher:
        check_teacher_context(setup.teacher, _longest_sequence(setup), hint)
    options = load_options(config, trains, _longest_sequence(setup) + hint, written_token_ids(setup))
    if config.lora.base_bits:
        options = replace(options, four_bit_base=inputs.kept_spec)
    if not trains and inputs.held_out and config.rollout.engine != "vllm":
        options = replace(options, as_trained=config.precision == "bf16" or config.lora.rank > 0)
    loader = ModelLoader(inputs.spec, placement, options, inputs.encoder.template.image_processor)
    models = {"policy": loader.policy(inputs.tokenizer.pad_token_id)}
    if "reference" in roles:
        models["reference"] = loader.reference()
    if "critic" in roles:
        models["critic"] = loader.critic(_critic_start(setup.reward_models, inputs.tokenizer) or inputs.spec)
    if config.teacher == "self":
        models["teacher"] = models["policy"]
    elif isinstance(setup.teacher, ModelSpec):
        models["teacher"] = loader.teacher(setup.teacher)
    reward_models = {}
    for number, (name, spec) in enumerate(setup.reward_models.items()):
        reward_models[name] = loader.reward(f"reward{number}", spec)
    loader.place()

    # Supplied text is scored as it is, whatever temperature the rollouts have.
    untempered = replace(models["policy"], as_sampled=config.online)
    untempered_roles = {"untempered": untempered}
    if "reference" in models:
        untempered_roles["untempered_reference"] = replace(models["reference"], as_sampled=config.online)
    backbone = untempered.backbone
    if trains:
        weight = router_weight(backbone, config.loss.router or 0.0, inputs.spec.given)
        models["policy"] = replace(models["policy"], router_weight=weight)
    check_expert_parallelism(backbone, config.parallel.experts, inputs.spec.given)
    if config.online:
        if trains:
            models["policy"] = replace(models["policy"], replays_experts=replays_experts(backbone, config))
        banned = banned_token_ids(backbone, len(inputs.tokenizer))
        rollout = config.rollout
        for role, model in models.items():
            model = replace(model, temperature=rollout.temperature, top_k=rollout.top_k, top_p=rollout.top_p)
            models[role] = replace(model, banned=banned, as_sampled=True, sampled_in=rollout.precision)
    if "teacher" in models:
        models |= _teacher_and_student(models["teacher"], models["policy"], config, len(inputs.tokenizer))
    if inputs.encoder.template.teacher_stops:
        models |= _with_one_ending(models, inputs.encoder.template.answer_stop_ids(), backbone.device)
    return models | untempered_roles, reward_models


def _teacher_and_student(teacher: Model, policy: Model, config: Config, tokenizer_size: int) -> dict[str, Model]:
    """Returns the teacher and student roles, with undecodable ids banned. The teacher has no top-k or top-p."""
    teacher = replace(teacher, top_k=0, top_p=1.0, banned=banned_token_ids(teacher.backbone, tokenizer_size))
    banned = banned_token_ids(policy.backbone, tokenizer_size)
    # For the divergence, the teacher's logits are cut or padded to the student's width.
    compared = replace(teacher, banned=banned)
    student = replace(policy, banned=banned, teacher=compared, divergence=config.distill.divergence)
    return {"teacher": teacher, "student": student}


def _with_one_ending(models: Mapping[str, Model], end_ids: Collection[int], device: torch.device) -> dict[str, Model]:
    """Returns copies of distillation's student and teacher whose softmax counts all end-of-turn tokens as one."""
    ends = torch.tensor(sorted(end_ids), device=device)
    changed = {ENDING_STUDENT: replace(models["policy"], ends=ends)}
    if "teacher" in models:
        student = models["student"]
        assert student.teacher
        changed["teacher"] = replace(models["teacher"], ends=ends)
        changed["student"] = replace(student, teacher=replace(student.teacher, ends=ends))
    return changed


def _critic_start(reward_models: Mapping[str, ModelSpec], tokenizer: Any) -> ModelSpec | None:
    """Returns the first reward model with the policy's vocabulary, to initialise the critic from."""
    for spec in reward_models.values():
        if is_decoder(spec) and spec.load_tokenizer().get_vocab() == tokenizer.get_vocab():
            log.info(f"The critic starts from {spec.given}.")
            return spec
    return None


def _longest_sequence(setup: JobSetup) -> int:
    if setup.config.online:
        return max(setup.inputs.longest, _longest_sampled(setup))
    return setup.inputs.longest


def _longest_sampled(setup: JobSetup) -> int:
    """Returns the most tokens in a sampled sequence, counting evaluation and what an environment adds to a prompt."""
    config = setup.config
    inputs = setup.inputs
    if config.agent or not (inputs.train or inputs.held_out):
        assert inputs.encoder.limit
        return inputs.encoder.limit
    longest = max(data.longest_prompt for data in (*inputs.train, *inputs.held_out))
    longest += max(config.longest_completion, config.eval.max_tokens or 0)
    if config.environment:
        longest += config.limits.prompt_tokens or RESET_TOKENS
    return min(longest, inputs.encoder.limit or longest)


def _build_optimizers(config: Config, models: Mapping[str, Model], world: World) -> dict[str, Optimizer]:
    policy_lr = config.for_lora(FIRST_GUESS) if config.optim.lr == "auto" else config.optim.lr
    learning_rates = {"policy": policy_lr, "critic": config.critic.lr or policy_lr}
    optimizers = {}
    for role, lr in learning_rates.items():
        if role in models:
            optimizers[role] = Optimizer(models[role].trained_weights(), config.optim, lr, world, models[role].backbone)
    return optimizers


def _build_rollouts(
    setup: JobSetup, policy: Model, reward_models: Mapping[str, Model | Classifier], runner: MicrobatchRunner
) -> RolloutRunner:
    config = setup.config
    encoder = setup.inputs.encoder
    scorers = {}
    weights = {}
    for name, reward in rewards_by_name(config.rewards).items():
        weights[name] = reward.weight
        if name in reward_models:
            scorers[name] = RewardModel(
                reward, setup.reward_models[name], reward_models[name], runner, config.date, encoder.template
            )
    if config.environment:
        weights["environment"] = 1.0
    if config.agent:
        weights[AGENT] = 1.0
    engine = _build_engine(setup, policy)
    setup.resources.callback(engine.close)
    return RolloutRunner(
        setup.world,
        engine,
        encoder.template,
        encoder.limit,
        setup.graders,
        scorers,
        weights,
        setup.environments,
        setup.agent,
    )


def _build_engine(setup: JobSetup, policy: Model) -> Engine:
    config = setup.config
    settings = config.rollout
    backbone = policy.backbone
    configured_eos = getattr(getattr(backbone.lm, "generation_config", None), "eos_token_id", None)
    template = setup.inputs.encoder.template
    stop_rules = StopRules(template.stop_ids(configured_eos), template.decode)
    if settings.engine == "vllm" and config.online:
        if base_rows(backbone.lm):
            raise InputError(
                "This run trains the rows of some tokens, which vLLM cannot load. Go on with rollout.engine=native."
            )
        share = setup.memory_plan.vllm_share
        return VllmEngine(config, policy, stop_rules, setup.inputs.spec, _longest_sampled(setup), share)
    if settings.engine == "native" and not policy.is_packed:
        raise InputError("rollout.engine=native needs the fast path, which this model cannot take. Use `auto`.")
    if policy.sampled_in and not policy.is_packed:
        raise InputError("rollout.precision needs the fast path, which this model cannot take. Remove it.")
    if settings.engine == "transformers" or not policy.is_packed:
        return TransformersEngine(stop_rules)
    if config.online:
        probe_engine(policy)
    speculate = settings.speculate
    if speculate is None:
        speculate = tuning_for(backbone.device).speculate.get(config.precision, 0)
    limits = limits_for(backbone, setup.memory_plan.cache_bytes, setup.budget, _longest_sequence(setup))
    return NativeEngine(stop_rules, limits, speculate)


def _build_source(setup: JobSetup, components: Components) -> StepSource:
    config = setup.config
    stream = stream_of(setup.inputs.train, config)
    if not config.online:
        return DatasetSource(stream)
    labels = file_labels(example for data in setup.inputs.train for example in data.examples)
    rollouts = components.rollouts
    if config.rollout.carry:
        rollouts = CarryingRunner(**vars(rollouts), carry=config.rollout.carry)
        setup.resources.callback(rollouts.close)
    if config.rollout.lag:
        runner = components.learner.runner
        return LaggedRolloutSource(stream, config, rollouts, components.policy, labels, runner, setup.steps)
    return RolloutSource(stream, config, rollouts, components.policy, labels)
