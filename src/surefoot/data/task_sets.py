"""Loads a verifiers task set, as `verifiers:NAME?option=value` names it, without that library's hosted defaults."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qsl

from surefoot.config.parse import merge, read_settings
from surefoot.errors import InputError, import_extra
from surefoot.plugins import VERIFIERS

ENDLESS_TASKS = 1000
"""How many tasks are taken from a set that has no end."""


def import_verifiers() -> Any:
    # Any client that names no URL, such as a judge's, would call the maker's service.
    os.environ.setdefault("PRIME_INFERENCE_URL", "unset://give-this-client-a-base_url")
    return import_extra("verifiers.v1", "verifiers", f"environment={VERIFIERS}NAME")


def environment_settings(reference: str) -> dict[str, Any]:
    """Returns verifiers' settings of an environment. An option with no dot in its name is the task set's."""
    name, _, query = reference.removeprefix(VERIFIERS).partition("?")
    words = [f"{key if '.' in key else f'taskset.{key}'}={value}" for key, value in parse_qsl(query)]
    return merge(read_settings(words, takes_file=False), {"taskset.id": name})


def tasks_of(task_set: Any) -> dict[str, Any]:
    """Returns a task set's tasks by their keys."""
    tasks = task_set if task_set.bounded else task_set.take(ENDLESS_TASKS)
    return {task.key: task for task in tasks}


def task_rows(reference: str) -> Iterator[tuple[int, dict[str, Any]]]:
    verifiers = import_verifiers()
    with explained(reference):
        config = verifiers.resolve_env_config(environment_settings(reference))
        tasks = tasks_of(verifiers.load_taskset(config.taskset))
    for number, (key, task) in enumerate(tasks.items(), 1):
        shown = {"prompt": task.data.prompt} if isinstance(task.data.prompt, str) else {}
        yield number, {"task": key, **shown}


@contextmanager
def explained(reference: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split())[:600]
        raise InputError(f"{reference.partition('?')[0]} cannot be loaded: {reason}") from None
