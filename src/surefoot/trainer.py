"""`surefoot.Trainer`: the parts of `train`, for a loop of your own."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from surefoot.algorithms.weighted import as_token_weights, weighted_likelihood_terms
from surefoot.config import Config, DataSpec, load_config
from surefoot.config.parse import merge
from surefoot.errors import InputError, RunError, log
from surefoot.groups import Group, loss_tokens_of, trajectories_of
from surefoot.jobs.build import build_components
from surefoot.jobs.inputs import encode_rows
from surefoot.jobs.requests.refusals import refuse_others
from surefoot.jobs.resuming.saved_trainer import load_trainer, save_trainer
from surefoot.jobs.setup import prepare
from surefoot.launch.worker import own_world
from surefoot.learner.learner import all_finite
from surefoot.learner.optimizer import lr_scale_at
from surefoot.parallel.exchange import replicate
from surefoot.plugins import FROM_PYTHON
from surefoot.reporting.console import messages_to_stderr
from surefoot.rollout.runner import RolloutRequest
from surefoot.training.health import NONFINITE_PATIENCE, HealthMonitor

Rows = Iterable[Mapping[str, Any] | str]
LogProbs = list[list[Tensor]]
"""Log-probs by group and trajectory, with one value for each trained token."""

DEFAULT_LR = 1e-6
_SETTINGS = (
    "model columns template chat_template_kwargs date rewards tools environment agent steps seed device precision "
    "workers remote_code limits.tokens limits.prompt_tokens images.* batch.prompts batch.tokens batch.recompute "
    "rollout.samples rollout.max_tokens rollout.temperature rollout.top_* rollout.stop rollout.speculate "
    "rollout.engine rollout.cache_gb vllm.* turns.* optim.name optim.lr optim.betas optim.weight_decay optim.clip "
    "optim.warmup optim.schedule lora.rank lora.alpha lora.targets lora.modules_to_save lora.base_bits "
    "parallel.shard parallel.offload parallel.sequence parallel.timeout grading.* prompt system add_tokens "
    "model_config output revisions parallel.experts rollout.replay_experts optim.eps optim.no_decay "
    "optim.warmup_from_zero endpoint.*"
)


class Trainer:
    """Samples, scores and updates a model, in a loop that you write. Use it in a `with` block.

    Under torchrun, every process makes the same calls with the same rows, and gets the same results.

    Args:
        reference: Whether to keep the model as it began, for `log_probs`.
        **settings: Those settings of `train` that do not describe a loop.
    """

    def __init__(self, *, reference: bool = False, **settings: Any) -> None:
        config = _trainer_config(merge({}, settings), reference)
        with ExitStack() as resources:
            world = own_world(config)
            resources.enter_context(messages_to_stderr(enabled=world.is_main))
            self._setup = resources.enter_context(prepare(config, world))
            components = build_components(self._setup)
            self._resources = resources.pop_all()
        self._learner = components.learner
        self._rollouts = components.rollouts
        self._health = HealthMonitor(self.config)
        self.step = 0
        """How often `optim_step` has been called."""
        self._times_sampled = 0
        self._nonfinite_steps = 0
        self._has_gradients = False
        self._fresh_samples: dict[int, Any] = {}
        """The sampler's log-probs since the weights last changed, by their identity."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the processes that the trainer has started."""
        self._resources.close()

    @property
    def config(self) -> Config:
        """The settings, with their defaults filled in."""
        return self._setup.config

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer, from transformers."""
        return self._setup.inputs.tokenizer

    @property
    def is_main(self) -> bool:
        """Whether this is the main process, which is the one that should print."""
        return self._setup.world.is_main

    def encode(self, rows: Rows) -> list[Group]:
        """Tokenises data rows that include their replies. Each gives a group, whose best reply comes first."""
        return self._encoded(rows, "replies")

    def sample(
        self, rows: Rows, samples: int | None = None, max_tokens: int | None = None, greedy: bool = False
    ) -> list[Group]:
        """Samples a group of completions for each row. Each has a `reward` if the trainer was given `rewards`."""
        settings = self.config.rollout
        if samples is None:
            samples = 1 if greedy else settings.samples
        if max_tokens is None:
            max_tokens = settings.max_tokens
        if samples < 1 or max_tokens < 1:
            raise InputError(f"samples={samples} and max_tokens={max_tokens} must both be at least 1.")
        groups = self._encoded(rows, "task" if self.config.agent else "prompt")
        if not greedy:  # So an evaluation changes no later sample.
            self._times_sampled += 1
        prompts = {(self.config.seed, "trainer", self._times_sampled, at): group for at, group in enumerate(groups)}
        request = RolloutRequest(prompts, samples, max_tokens, greedy, tuple(settings.stop))
        groups = replicate(self._setup.world, self._rollouts.run(self._learner.models["policy"], request))
        for trajectory in trajectories_of(groups):
            if not greedy and "sampler" in trajectory.columns:
                self._fresh_samples[id(trajectory.columns["sampler"])] = trajectory.columns["sampler"]
        return groups

    def log_probs(self, groups: Sequence[Group], reference: bool = False) -> LogProbs:
        """Returns the trained tokens' log-probs, as a tensor for each group and trajectory, without a gradient.

        A sampled token is scored under the distribution that it was drawn from.
        """
        if reference and "reference" not in self._learner.models:
            raise InputError("This trainer has no reference. Make it with Trainer(..., reference=True).")
        found: LogProbs = [[torch.zeros(0) for _ in group.trajectories] for group in groups]
        for term, keys in weighted_likelihood_terms(groups, None, 1):
            role = term.role
            if reference:
                role = {"policy": "reference", "untempered": "untempered_reference"}[role]
            scored = self._learner.forward(term.groups, {"log_probs": role})
            for (index, sibling), trajectory in zip(keys, trajectories_of(scored), strict=True):
                found[index][sibling] = torch.from_numpy(trajectory.columns["log_probs"])
        return found

    def forward_backward(
        self,
        groups: Sequence[Group],
        advantages: Sequence[Sequence[Any]] | None = None,
        loss: Callable[[LogProbs], Tensor] | None = None,
    ) -> dict[str, float]:
        """Runs a forward and backward pass over the groups, adds to the gradients, and returns metrics.

        With `advantages`, a number or one per token for each trajectory, the loss is the mean of -advantage x log-prob
        over this call's trained tokens. Or `loss` is any function of what `log_probs` returns.
        """
        if (advantages is None) == (loss is None):
            raise InputError("forward_backward takes either advantages or loss.")
        count = loss_tokens_of(groups)
        metrics = {"loss": 0.0, "trained_tokens": count}
        own_loss = {}
        if loss:
            own_loss["loss"], advantages = self._differentiated(loss, groups)
            count = 1
        assert advantages is not None
        terms = [term for term, _ in weighted_likelihood_terms(groups, as_token_weights(groups, advantages), count)]
        if not terms:
            return metrics | own_loss
        try:
            result = self._learner.forward_backward(terms, accumulate=self._has_gradients)
            self._has_gradients = True
            if not all_finite(result.metrics):
                log.warning(self._learner.explain_nonfinite(result))
            elif self._are_fresh(groups):
                self._health.check_logprob_gap(self.step + 1, result.metrics.get("logprob_gap", 0.0))
        except BaseException:
            self._drop_gradients()
            log.warning("forward_backward did not finish, so all gradients since the last optim_step are dropped.")
            raise
        counts = {"tokens_computed": result.tokens_computed, "tokens_flat": result.tokens_flat}
        return metrics | result.metrics | counts | own_loss

    def optim_step(self, lr: float | None = None) -> dict[str, float]:
        """Applies the gradients and clears them. If they are not finite, no weight changes.

        `lr` replaces `optim.lr` and its schedule for this step.
        """
        settings = self.config.optim
        if lr is not None and not 0 <= lr < math.inf:
            raise InputError(f"lr={lr} must be a finite number that is not negative.")
        self.step += 1
        full_lr = self._learner.optimizers["policy"].lr
        if lr is None:
            steps = max(self.config.steps or 0, self.step, int(settings.warmup) + 1)
            lr = full_lr * lr_scale_at(settings, self.step, steps)
        try:
            norm = self._learner.optim_step(lr / full_lr).get("policy", 0.0)
        finally:
            self._drop_gradients()
            self._fresh_samples.clear()
        if math.isfinite(norm):
            self._nonfinite_steps = 0
        else:
            self._nonfinite_steps += 1
            log.warning(f"Step {self.step}: the gradient is not finite, so the weights are untouched.")
        if self._nonfinite_steps >= NONFINITE_PATIENCE:
            raise RunError(
                f"{self._nonfinite_steps} steps in a row were not finite. Lower optim.lr, or check the loss."
            )
        return {"grad_norm": norm, "lr": lr}

    def save(self, folder: str | PathLike[str]) -> None:
        """Saves the model, as transformers or PEFT reads it, with the optimizer state and all else needed to resume."""
        if self._has_gradients:
            raise InputError("There are gradients that would be lost. Call optim_step before save.")
        state = {"times_sampled": self._times_sampled}
        save_trainer(self._setup, self._learner, Path(folder).expanduser(), self.step, state)

    def load(self, folder: str | PathLike[str]) -> None:
        """Restores a saved trainer, on any number of workers. `model` must be the one that it began with."""
        saved = load_trainer(self._setup, self._learner, Path(folder).expanduser())
        self.step = saved.step
        self._times_sampled = saved.state["times_sampled"]
        if self._has_gradients:
            log.warning("The gradients from before `load` are dropped.")
        self._drop_gradients()
        self._fresh_samples.clear()

    def _drop_gradients(self) -> None:
        self._learner.free_gradients()
        self._has_gradients = False

    def _encoded(self, rows: Rows, kind: str) -> list[Group]:
        if isinstance(rows, str | Mapping):
            raise InputError("Give a list of rows, and not a single one.")
        records = [{"prompt": row} if isinstance(row, str) else row for row in rows]
        return encode_rows(self.config, self._setup.inputs, DataSpec(name=FROM_PYTHON, weight=1.0, rows=records), kind)

    def _differentiated(self, loss: Callable[[LogProbs], Tensor], groups: Sequence[Group]) -> tuple[float, LogProbs]:
        """Returns a custom loss over all groups at once, and per-token advantages that give the same gradient."""
        log_probs = [[each.requires_grad_() for each in siblings] for siblings in self.log_probs(groups)]
        with torch.enable_grad():
            value = loss(log_probs)
        if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
            raise InputError("loss must return one number, as a tensor that is computed from the log-probs.")
        value.backward()
        advantages = []
        for siblings in log_probs:
            advantages.append([torch.zeros_like(each) if each.grad is None else -each.grad for each in siblings])
        return value.item(), advantages

    def _are_fresh(self, groups: Sequence[Group]) -> bool:
        sampled = [each.columns["sampler"] for each in trajectories_of(groups) if "sampler" in each.columns]
        return all(id(column) in self._fresh_samples for column in sampled)


def _trainer_config(settings: dict[str, Any], reference: bool) -> Config:
    config = load_config(settings)
    if not config.model:
        raise InputError("The setting model is missing. Give it, as in model='HuggingFaceTB/SmolLM2-135M-Instruct'.")
    refuse_others(config, {"agent": config.agent}, _SETTINGS, "a Trainer, where your loop decides it")
    if config.optim.lr == "auto":
        if "lr" in config.optim.model_fields_set:
            raise InputError("optim.lr=auto needs the loop of `train`. Give a number, here or to optim_step.")
        config = config.updated({"optim.lr": config.for_lora(DEFAULT_LR)})
    if config.optim.schedule != "constant" and not config.steps:
        raise InputError(f"optim.schedule={config.optim.schedule} needs the run's length. Give steps too.")
    if 0 < config.optim.warmup < 1 and not config.steps:
        raise InputError(f"optim.warmup={config.optim.warmup} is a share of the run's length. Give steps too.")
    if config.rollout.engine != "vllm":  # Only vLLM needs the folder, to sync weights through.
        config = config.updated({"output": None})
    if reference:  # A reference model is built only for a KL term.
        config = config.updated({"loss.kl": 1.0})
    return config
