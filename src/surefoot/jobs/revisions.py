"""Pins each of a run's Hub models and data sets to the commit that it has when the run begins."""

from dataclasses import dataclass, field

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
    return config.model_copy(update={"revisions": world.on_main(lambda: _commits(config, stored))})


def _commits(config: Config, stored: StoredRun | None) -> list[str]:
    kept = []
    if stored:
        kept = stored.settings.get("revisions", [])
    pins = _Pins(by_repository(config.revisions), by_repository(kept))
    models = [config.model, *(reward.name for reward in config.rewards if not is_function(reward))]
    if config.teacher and config.teacher != "self" and not config.is_teacher_served:
        models.append(config.teacher)
    for name in dict.fromkeys(models):
        if is_hub_model(name):
            pins.add(name)
        base = hub_base_of(name, pins.commits.get(name))
        if base:
            pins.add(base.name, base.commit)
    for spec in (*config.data, *config.eval.data, *config.pretrain.data):
        if spec.rows is None and is_hub_name(spec.name):
            pins.add(DATASETS + spec.name)
    for repository in pins.asked.keys() - pins.named - pins.kept.keys():
        log.warning(f"revisions names {repository}, which is none of the Hub models and data sets that are used.")
    return [f"{repository}@{commit}" for repository, commit in pins.commits.items()]


@dataclass
class _Pins:
    asked: dict[str, str]
    kept: dict[str, str]
    """The commits that the resumed run was pinned to."""
    commits: dict[str, str] = field(default_factory=dict)
    named: set[str] = field(default_factory=set)

    def add(self, repository: str, default: str | None = None) -> None:
        self.named.add(repository)
        asked = self.asked.get(repository)
        kept = self.kept.get(repository)
        if kept and asked and _commit_of(repository, asked) != kept:
            log.warning(f"{repository}@{asked} is not the commit that the run began with, so it goes on with {kept}.")
        commit = kept or _commit_of(repository, asked or default) or asked
        if commit:
            self.commits[repository] = commit


def _commit_of(repository: str, revision: str | None) -> str | None:
    """Resolves a revision to a commit, from the cache if offline. None if that fails: loading will say why."""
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
