"""`surefoot import`: turns another tool's launch script into a config, and prints it without secrets."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from surefoot.api import training_config
from surefoot.config.parse import dump_settings
from surefoot.errors import InputError, log
from surefoot.importers import import_script
from surefoot.importers.ledger import IMPORTED
from surefoot.jobs.requests.refusals import refuse_hidden
from surefoot.jobs.requests.request import Request
from surefoot.redaction import hide_in_message, hide_secrets


def run_import(file: Path, assignments: Sequence[str], arguments: Sequence[str], method: str | None) -> None:
    environment = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals or not name.isidentifier():
            raise InputError(f"Cannot read --env {assignment}. Write it as NAME=VALUE.")
        environment[name] = value
    config, warnings = import_script(file, environment, arguments, method)
    hide_secrets([environment, arguments, file.read_text(errors="replace")])  # So that the comments lose them too.
    settings = hide_secrets(yaml.safe_load(config))
    comments = config[config.rindex(f"\n# {IMPORTED}") :]
    print(dump_settings(settings) + hide_in_message(comments), end="")
    for warning in warnings:
        log.warning(warning)
    try:
        refuse_hidden(training_config(Request(settings)))
    except InputError as error:
        log.warning(f"The config cannot be trained as it is. {error}")
