"""How a `Config` has its model, template and task loaded. A run and the export of its checkpoints must agree on it."""

from dataclasses import replace
from pathlib import Path

from surefoot.config import Config
from surefoot.data.encode import Encoder
from surefoot.data.task import NO_TASK, Task
from surefoot.data.template import Template
from surefoot.errors import log
from surefoot.models.loader import LoadOptions
from surefoot.models.new_tokens import rows_needed
from surefoot.models.processors import load_image_processor
from surefoot.models.spec import ModelSpec


def load_options(config: Config, trainable: bool, longest: int = 0) -> LoadOptions:
    scalar_head = config.algorithm == "reward"
    return LoadOptions(trainable, scalar_head, config.lora, config.images, config.batch.recompute, longest)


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
        closes=config.algorithm != "reward",
        image_processor=image_processor,
        variables=config.chat_template_kwargs,
        date=config.date,
    )
    limit = min(filter(None, (config.limits.tokens, spec.context)), default=None)
    vocabulary = spec.config.get_text_config().vocab_size
    vocabulary = max(vocabulary, rows_needed(spec))
    trained = "replies"
    if config.algorithm == "sft":
        trained = config.loss.tokens
    return Encoder(template, vocabulary, limit, config.limits.prompt_tokens, trained)


def task_for(config: Config, model: str) -> Task:
    """What the settings leave open is taken from the folder `model`."""
    if config.agent:
        return NO_TASK
    folder = Path(model).expanduser()
    if (folder / "final").is_dir():
        folder = folder / "final"
    task = NO_TASK
    if model:
        task = Task.saved_in(folder)
    if config.prompt is not None:
        task = replace(task, prompt=config.prompt, is_prompt_saved=False)
    elif task.prompt:
        log.info(f"Using the model's prompt={task.prompt!r} where rows have those columns.")
    if config.system is not None:
        task = replace(task, system=config.system)
    elif task.system:
        log.info(f"Using the model's system={task.system!r:.200}")
    return task
