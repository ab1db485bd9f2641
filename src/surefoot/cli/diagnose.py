"""`surefoot check` and `surefoot replay`."""

import tempfile
from pathlib import Path
from typing import Any

from surefoot.api import training_config
from surefoot.cli.demo import demo_settings
from surefoot.config import load_config
from surefoot.errors import InputError, RunError
from surefoot.jobs.requests.request import Request
from surefoot.launch.job import Job
from surefoot.launch.launcher import launch
from surefoot.runs.folder import DIAGNOSIS
from surefoot.runs.stored import read_run_config


def run_check(request: Request, devices: int | None, gigabytes: float | None, should_print: bool) -> None:
    """Runs `surefoot check`, and raises its first failure. With neither a model nor data, it checks the demo."""
    settings = request.settings
    if gigabytes is not None:
        from surefoot.jobs.checks.fit import check_fit
        from surefoot.models.weights import silence_transformers

        silence_transformers()
        config = load_config(settings)
        findings = check_fit(config, devices or config.workers or 1, gigabytes)
    elif devices:
        raise InputError("--devices needs their size too, as in --gb 24. To try the job here, set `workers`.")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            if not {"model", "data"} & set(settings):
                request = Request.of(None, demo_settings(settings, Path(scratch)))
            config = training_config(request)
            findings = launch(Job("check", config, {"prints": not config.cluster}))
            should_print &= bool(config.cluster)  # Ray would put its own prefix before a worker's lines.
    if should_print:
        for finding in findings:
            print(finding.line)
    for finding in findings:
        if finding.verdict != "failed":
            continue
        if finding.wrong_input:
            raise InputError(finding.text)
        raise RunError(finding.text)


def run_replay(run: Path, changes: dict[str, Any]) -> dict[str, Any]:
    if not (run / DIAGNOSIS).is_file():
        raise InputError(f"{run} has no {DIAGNOSIS}: no step of it ended in a diagnosis, or it has been resumed since.")
    stored = read_run_config(run / "config.yaml")
    settings = stored.settings | {"date": stored.date}
    request = Request(changes | {"output": run.absolute()}, run / "config.yaml", settings)
    return launch(Job("replay", training_config(request)))
