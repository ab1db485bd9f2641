"""`surefoot import`."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from surefoot.api import training_config
from surefoot.config.request import Request
from surefoot.errors import InputError, log
from surefoot.importers import import_script


def run_import(file: Path, assignments: Sequence[str], arguments: Sequence[str], method: str | None) -> None:
    environment = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals or not name.isidentifier():
            raise InputError(f"Cannot read --env {assignment}. Write it as NAME=VALUE.")
        environment[name] = value
    config, warnings = import_script(file, environment, arguments, method)
    print(config, end="")
    for warning in warnings:
        log.warning(warning)
    try:
        training_config(Request(yaml.safe_load(config)))
    except InputError as error:
        log.warning(f"The config cannot be trained as it is. {error}")
