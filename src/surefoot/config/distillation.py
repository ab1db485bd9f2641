"""Refuses settings of distillation that contradict each other."""

from surefoot.config.schema import Config
from surefoot.errors import InputError


def check_distillation(config: Config) -> None:
    settings = config.distill
    if not config.teacher:
        if config.algorithm == "distill":
            raise InputError("algorithm=distill needs a `teacher`: a model, a run's folder or a vLLM server's URL.")
        return
    if config.algorithm != "distill" and not config.online:
        raise InputError(
            f"algorithm={config.algorithm} would ignore `teacher`. To distil on the replies in the data, set "
            "algorithm=distill distill.sampled=0."
        )
    if config.teacher == "self" and not settings.hint:
        raise InputError("With teacher=self, the teacher knows no more than the student. Add distill.hint=COLUMN.")
    if (config.agent or config.environment) and (settings.hint or settings.sampled < 1):
        raise InputError(
            "An agent or an environment makes its own prompts, to which no hint or given reply belongs. Remove "
            "distill.hint and distill.sampled."
        )
    sampled_rows = round(settings.sampled * config.batch.prompts)
    if config.online and settings.sampled < 1 and not 0 < sampled_rows < config.batch.prompts:
        raise InputError(
            f"distill.sampled={settings.sampled:g} would sample {sampled_rows} of a step's "
            f"{config.batch.prompts} rows, which is no mix. Change it or batch.prompts."
        )
    if config.rollout.drop_constant and not config.has_rewards:
        raise InputError("Without rewards, rollout.drop_constant would drop every group. Remove it.")
    if config.distill_by == "token":
        _check_by_token(config)
    elif config.is_teacher_served:
        raise InputError("A server gives the log-probs of single tokens. Set distill.by=token, or give the model.")


def _check_by_token(config: Config) -> None:
    fix = "Remove it, or set distill.by=distribution."
    if config.is_teacher_served:
        fix = "Remove it, or give the teacher as a model."
    if config.distill.sampled < 1:
        raise InputError(f"distill.sampled below 1 needs the teacher's whole distribution. {fix}")
    if config.distill.divergence != "reverse":
        raise InputError(f"distill.divergence={config.distill.divergence} needs the whole distribution. {fix}")
    if config.is_teacher_served and config.rollout.temperature != 1:
        raise InputError(f"A server scores at temperature 1, whatever rollout.temperature is. {fix}")
