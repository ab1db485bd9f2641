"""Pins each of a run's Hub models and data sets to the commit that it has when the run begins."""

from surefoot.config import Config
from surefoot.config.revisions import DATASETS, by_repository
from surefoot.data.files import is_hub_name
from surefoot.errors import InputError, log
from surefoot.models.spec import hub_base_of, is_hub_model
from surefoot.parallel.world import World
from surefoot.rewards.names import is_function
from surefoot.runs.stored import StoredRun


def with_revisions(config: Config, stored: StoredRun | None, world: World) -> Config:
    # The Hub may change between two workers' requests.
    return config.updated({"revisions": world.on_main(lambda: _commits(config, stored))})


def _commits(config: Config, stored: StoredRun | None) -> list[str]:
    asked = by_repository(config.revisions)
    kept = {}
    if stored:
        kept = by_repository(stored.settings.get("revisions", []))
    commits: dict[str, str | None] = {}

    def pin(repository: str, default: str | None = None) -> None:
        revision = asked.get(repository)
        old = kept.get(repository)
        if old and revision and _commit_of(repository, revision) != old:
            log.warning(f"{repository}@{revision} is not the commit that the run began with, so it goes on with {old}.")
        commits[repository] = old or _commit_of(repository, revision or default) or revision or commits.get(repository)

    models = [config.model, *(reward.name for reward in config.rewards if not is_function(reward))]
    if config.teacher and config.teacher != "self" and not config.is_teacher_served:
        models.append(config.teacher)
    for name in dict.fromkeys(models):
        if is_hub_model(name):
            pin(name)
        base = hub_base_of(name, commits.get(name))
        if base:
            pin(base.name, base.commit)
    for spec in (*config.data, *config.eval.data, *config.pretrain.data):
        if spec.rows is None and is_hub_name(spec.name):
            pin(DATASETS + spec.name)
    for repository in asked.keys() - commits.keys() - kept.keys():
        log.warning(f"revisions names {repository}, which is none of the Hub models and data sets that are used.")
    return [f"{repository}@{commit}" for repository, commit in commits.items() if commit]


def _commit_of(repository: str, revision: str | None) -> str | None:
    """Resolves a Hugging Face Hub revision to a commit, from the cache if offline, or returns None if that fails."""
    from huggingface_hub import HfApi, errors, is_offline_mode

    kind = "model"
    if repository.startswith(DATASETS) and repository.count("/") == 2:
        kind = "dataset"
    name = "/".join(repository.split("/")[-2:])
    try:
        found = HfApi().resolve_revision(name, repo_type=kind, revision=revision, local_files_only=is_offline_mode())
        return found.resolved
    except errors.RevisionNotFoundError:
        raise InputError(f"revisions: {repository} has no branch, tag or commit {revision!r} on the Hub.") from None
    except Exception:  # The Hub's errors, and those of its HTTP client, have no common base.
        return None
