"""How a `Config` has its model, template and task loaded. A run and the export of its checkpoints must agree on it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from surefoot.config import Config
from surefoot.config.revisions import by_repository
from surefoot.data.encode import Encoder
from surefoot.data.rows.task import NO_TASK, TASK_FILE, Task
from surefoot.data.template import Template
from surefoot.errors import log
from surefoot.models.base_files import find_file
from surefoot.models.loader import LoadOptions
from surefoot.models.new_tokens import rows_needed
from surefoot.models.patches.processors import load_image_processor
from surefoot.models.spec import ModelSpec, is_hub_model, resolve_model
from surefoot.runs.stored import continued_run, final_or_itself

WRITTEN_TOKENS = "lora.written_tokens"
"""The key of `LoadOptions.written_tokens` in a run's identity. A checkpoint without it has none."""


def load_options(config: Config, trainable: bool, longest: int = 0, written_tokens: Sequence[int] = ()) -> LoadOptions:
    scalar_head = config.algorithm == "reward"
    recompute = config.batch.recompute
    return LoadOptions(trainable, scalar_head, config.lora, config.images, recompute, longest, tuple(written_tokens))


def compute_dtype(config: Config) -> torch.dtype:
    return torch.bfloat16 if config.precision == "bf16" else torch.float32


def policy_spec(config: Config, folder: str, weights: bool = True) -> ModelSpec:
    """Returns the spec of the policy in `folder`, which `config.model` resolved to, with the run's own changes."""
    spec = resolve_model(folder, remote_code=config.remote_code, revisions=config.revisions, weights=weights)
    return replace(spec.with_overrides(config.overrides), add_tokens=tuple(config.add_tokens))


def encoder_for(config: Config, spec: ModelSpec, dialogue: bool) -> Encoder:
    tokenizer = spec.load_tokenizer()
    image_processor = load_image_processor(spec, tokenizer, config.images)
    if config.algorithm == "reward" and tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token  # transformers' classifiers need one to take a batch.
    if not config.template and not tokenizer.chat_template:
        joined = "as `User:` and `Assistant:` turns" if dialogue else "with nothing between them"
        log.warning(f"{spec.given} has no chat template, so prompts and replies are joined {joined}. See `template`.")
    template = Template(
        tokenizer,
        config.template,
        dialogue,
        closes=config.algorithm != "reward" or config.loss.tokens != "replies",
        image_processor=image_processor,
        variables=config.chat_template_kwargs,
        date=config.date,
        model_stops=spec.stop_ids(),
    )
    limit = min(filter(None, (config.limits.tokens, spec.context)), default=None)
    vocabulary = spec.config.get_text_config().vocab_size
    vocabulary = max(vocabulary, rows_needed(spec))
    trained = "replies"
    if config.method.scores_supplied_tokens:
        trained = config.loss.tokens
    has_begun = continued_run(config) is not None
    return Encoder(template, vocabulary, limit, config.limits.prompt_tokens, trained, has_begun=has_begun)


def task_for(config: Config, model: str) -> Task:
    """Returns a job's prompt format and system message: those in the settings, or else those saved with `model`."""
    if config.agent:
        return NO_TASK
    task = NO_TASK
    if is_hub_model(model):
        if file := find_file(model, TASK_FILE, by_repository(config.revisions).get(model)):
            task = Task.saved_in(file.parent)
    elif model:
        task = Task.saved_in(final_or_itself(Path(model).expanduser()))
    if config.prompt is not None:
        task = replace(task, prompt=config.prompt, is_prompt_saved=False)
    elif task.prompt:
        log.info(f"Using the model's prompt={task.prompt!r} where rows have those columns.")
    if config.system is not None:
        task = replace(task, system=config.system)
    elif task.system:
        log.info(f"Using the model's system={task.system!r:.200}")
    return task
