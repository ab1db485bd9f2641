"""Which settings do nothing under the others, and whether the result is then still the one that was asked for."""

from collections.abc import Iterator
from dataclasses import dataclass

from surefoot.config.parse import settings_matching, value_of
from surefoot.config.presets import PRESETS
from surefoot.config.schema import Config
from surefoot.config.source_code import mentioned_settings

_POLICY_LOSS = "loss.surrogate loss.ratio loss.clip_* loss.average loss.function loss.importance* loss.kl* loss.stop_kl"
_FUNCTIONS = ("loss.function", "advantage.function")


@dataclass(frozen=True)
class Rule:
    patterns: str
    """Space-separated patterns for the settings that have no effect."""
    reason: str
    fix: str | None = None
    """The advice to give the user, or None if the result is right without the settings."""
    switch: str | None = None
    """The setting that disables these. If the user set it explicitly, ignoring them is no error."""


def inert_settings(config: Config) -> dict[str, Rule]:
    """Returns the settings that can have no effect given the rest of the config, each with the rule that says so."""
    found: dict[str, Rule] = {}
    for rule in _rules(config):
        for name in settings_matching(rule.patterns):
            found.setdefault(name, rule)
    if config.algorithm_class:
        return _under_own_class(config.algorithm_class, found)
    return found


def ignored_settings(config: Config) -> dict[str, Rule]:
    """Returns the settings that have no effect but were changed from their defaults."""
    usual = Config.model_validate(PRESETS[config.algorithm])
    ignored = {}
    for name, rule in inert_settings(config).items():
        if value_of(config, name) != value_of(usual, name):
            ignored[name] = rule
    return ignored


def _under_own_class(reference: str, inert: dict[str, Rule]) -> dict[str, Rule]:
    """Adapts the list of ignored settings to a custom algorithm class, which may read any that its code mentions."""
    mentioned = mentioned_settings(reference, [*inert, *_FUNCTIONS])
    found = {}
    for name, rule in inert.items():
        if name not in mentioned:
            found[name] = Rule(name, rule.reason)
    for name in _FUNCTIONS:
        if name not in mentioned:
            fix = f"Remove it, or have the class load self.config.{name}"
            found[name] = Rule(name, "algorithm_class replaces the algorithm that would call it", fix)
    return found


def _rules(config: Config) -> Iterator[Rule]:
    """Yields the rules on which settings have no effect. If several name a setting, the first counts."""
    yield from _distillation_rules(config)
    if config.online:
        yield from _advantage_rules(config)
        yield from _policy_loss_rules(config)
        yield from _sampling_rules(config)
    else:
        yield from _offline_rules(config)
    yield from _pair_rules(config)
    yield from _common_rules(config)


def _distillation_rules(config: Config) -> Iterator[Rule]:
    if not config.teacher:
        yield Rule("distill.*", "there is no teacher", "Remove it, or add `teacher`")
    elif not config.online:
        yield Rule("distill.weight", "the divergence is the only loss")
    elif not config.has_rewards and config.advantage.baseline in ("mean", "others"):
        yield Rule("shaping.baseline shaping.clip", "there are no rewards")


def _offline_rules(config: Config) -> Iterator[Rule]:
    yield Rule(
        f"shaping.* advantage.* entropy.* critic.* {_POLICY_LOSS}",
        f"algorithm={config.algorithm} learns from supplied replies, not from rewards",
        "Remove it, or use algorithm=grpo or ppo",
    )
    yield Rule(
        "rollout.* vllm.* endpoint.* turns.* grading.* eval.samples eval.temperature eval.max_tokens patience",
        f"algorithm={config.algorithm} samples nothing",
    )


def _pair_rules(config: Config) -> Iterator[Rule]:
    if config.algorithm != "kto":
        yield Rule("loss.unwanted_weight", "only algorithm=kto has it", "Remove it, or use algorithm=kto")
    if config.algorithm == "kto":
        yield Rule("loss.preference", "only algorithm=dpo has it", "Remove it, or use algorithm=dpo")
    elif config.algorithm != "dpo":
        fix = "Remove it, or use algorithm=dpo"
        if config.online:
            fix = "Remove it. The weight of the KL term, which other tools call beta, is loss.kl"
        yield Rule("loss.preference loss.beta", "only algorithm=dpo has it", fix)
    if config.method.rows != "preferences":
        yield Rule("loss.margin", "no pairs are compared", "Remove it, or use algorithm=dpo or reward")
    elif config.algorithm == "dpo" and config.loss.preference == "ipo":
        yield Rule("loss.margin", "IPO's margin follows from loss.beta", "Remove it, and set loss.beta")
    elif config.algorithm == "dpo" and config.loss.preference == "orpo":
        yield Rule("loss.margin", "ORPO has no margin", "Remove it")


def _advantage_rules(config: Config) -> Iterator[Rule]:
    advantage = config.advantage
    if advantage.baseline != "critic":
        fix = "Remove it, or use algorithm=ppo or advantage.baseline=critic"
        yield Rule("critic.* advantage.lam", "the run has no critic", fix)
    if not config.environment:
        yield Rule("advantage.turn_discount", "only an environment rewards single turns", "Remove it")
    if advantage.function:
        yield Rule("advantage.scale", "advantage.function replaces it")
        yield Rule("advantage.per_reward", "advantage.function replaces it", "Remove one of the two")
        if advantage.baseline == "others":
            yield Rule("advantage.baseline", "advantage.function replaces it", "Remove one of the two")
    elif advantage.baseline in ("critic", "none"):
        yield Rule(
            "advantage.scale advantage.per_reward",
            f"advantage.baseline={advantage.baseline} does not look at the group",
        )
    elif not config.shaping.clip:
        yield Rule("shaping.baseline", "it cancels when a reward is compared with its group's")


def _policy_loss_rules(config: Config) -> Iterator[Rule]:
    loss = config.loss
    if loss.function:
        yield Rule("loss.surrogate loss.clip_*", "loss.function replaces the surrogate", "Remove it")
    elif loss.surrogate == "cispo":
        yield Rule("loss.clip_low", "CISPO caps its weight from above only", "Remove it")
    if config.batch.updates * config.batch.epochs == 1:
        unmoved = "with one update a step, the model has not moved yet"
        yield Rule("loss.stop_kl critic.clip", unmoved)
        if loss.surrogate != "dppo" or not (config.is_off_policy or config.rollout.engine == "vllm"):
            yield Rule("loss.clip_*", unmoved)
    if not loss.kl:
        yield Rule("loss.kl_in loss.kl_horizon", "there is no KL term", "Remove it, or add loss.kl=0.02", "loss.kl")
    if not loss.kl or loss.kl_in == "reward":
        yield Rule("loss.kl_by_ratio", "the loss has no KL term")
    if not loss.kl_target:
        yield Rule("loss.kl_horizon", "the KL weight is fixed", "Remove it, or add loss.kl_target")
    if not config.entropy.target:
        fix = "Remove it, or add entropy.target"
        yield Rule("entropy.delta entropy.*_weight", "the entropy weight is fixed", fix)
    if config.importance == "none":
        yield Rule("loss.importance_cap", "there are no importance weights")
        yield Rule("loss.importance_band", "there are no importance weights", "Remove it, or loss.importance=none")
    elif loss.importance_band:
        yield Rule("loss.importance_cap", "loss.importance_band replaces it", "Remove one of the two")


def _sampling_rules(config: Config) -> Iterator[Rule]:
    if config.agent:
        fix = "Remove it. The length of a call is bounded by limits.tokens"
        yield Rule(
            "turns.observation_tokens turns.reply_tokens limits.prompt_tokens", "an agent writes its own prompts", fix
        )
        yield Rule("prompt system", "an agent writes its own prompts", "Remove it")
    elif not config.tools and not config.environment:
        yield Rule("turns.*", "there are no tools, no environment and no agent")
    if not config.agent:
        yield Rule("endpoint.*", "there is no agent", "Remove it")
    if config.rollout.engine in ("transformers", "vllm"):
        yield Rule("rollout.cache_gb rollout.speculate", "only the native sampler reads it")
        yield Rule("rollout.precision", "only the native sampler has 8 bits", "Remove it, or rollout.engine")
    if config.vllm.urls:
        yield Rule("vllm.python vllm.tensor_parallel vllm.memory vllm.options", "the servers are already running")


def _common_rules(config: Config) -> Iterator[Rule]:
    if not config.lora.rank:
        names = "lora.alpha lora.targets lora.modules_to_save lora.dropout"
        yield Rule(names, "all weights are trained", "Remove it, or add lora.rank=16", "lora.rank")
    if not config.method.scores_supplied_tokens and not (config.algorithm == "reward" and config.template):
        yield Rule("loss.tokens", "no supplied reply is trained", "Remove it, or use algorithm=sft")
    if not config.optim.weight_decay:
        yield Rule("optim.no_decay", "nothing decays")
    if config.optim.lr != "auto":
        yield Rule("optim.target_kl", "the learning rate is fixed", "Remove it, or set optim.lr=auto", "optim.lr")
    if not config.optim.warmup:
        yield Rule("optim.warmup_from_zero", "there is no warm-up")
    if not config.pretrain.data:
        yield Rule("pretrain.weight", "no text is mixed in", "Remove it, or add pretrain.data")
    if config.optim.name == "adafactor":
        yield Rule("optim.betas optim.eps", "Adafactor has no such rates", "Remove it, or set optim.name=adamw")
    if not config.eval.data and not config.eval.holdout:
        names = "eval.every eval.rows eval.samples eval.temperature eval.max_tokens"
        yield Rule(names, "there is no eval.data and no eval.holdout")
        yield Rule("eval.metric eval.patience", "nothing is evaluated", "Remove it, or add eval.holdout and eval.every")
    elif not config.eval.every:
        yield Rule("eval.patience", "nothing is evaluated during the run", "Remove it, or add eval.every")
    if config.steps:
        yield Rule("epochs", "`steps` sets the length")
    if config.template:
        yield Rule("chat_template_kwargs", "`template` replaces the chat template")
    yield Rule("eval.filter_to", "only `surefoot eval` writes it")
