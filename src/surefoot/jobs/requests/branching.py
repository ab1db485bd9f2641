"""The settings of a run that begins with `resume_from`."""

from pathlib import Path

from surefoot.config.parse import load_config
from surefoot.errors import InputError
from surefoot.jobs.requests.request import Request, in_its_own_folder
from surefoot.runs.stored import is_run_config, read_run_config, run_folder_of, stored_run


def with_inherited_settings(request: Request) -> Request:
    """Fills in the settings of the run that `resume_from` names, unless a `model` is given."""
    given = request.settings
    if not given.get("resume_from"):
        return request
    config = load_config({name: given[name] for name in ("resume_from", "output", "algorithm") if name in given})
    old = run_folder_of(config.resume_from or "")
    source = Path(config.output or "").expanduser().resolve()
    has_begun = stored_run(source) is not None and source != old
    if not (has_begun and ("output" in given or given.get("model"))):
        source = old
    file = source / "config.yaml"
    if not is_run_config(file):
        raise InputError(
            f"resume_from={config.resume_from} is no run's folder, and no checkpoint inside one. To start from a "
            "model's weights alone, give it as model=."
        )
    if given.get("model"):
        return request
    stored = read_run_config(file)
    inherited = {name: value for name, value in in_its_own_folder(file, stored.settings).items() if name != "output"}
    inherited["date"] = stored.date
    if "epochs" in given:
        inherited["steps"] = None
    return Request(given, file, inherited)
