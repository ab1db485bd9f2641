"""All that a run's result depends on and that may change when it resumes: settings, code and held-out rows."""

import hashlib
import inspect
import json
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from surefoot.config import Config
from surefoot.config.object_code import object_digest
from surefoot.config.parse import setting_names, settings_matching, shown_settings, value_of
from surefoot.config.paths import CODE_SETTINGS
from surefoot.config.source_code import source_digest
from surefoot.data.encoded import EncodedDataset
from surefoot.data.files import data_name
from surefoot.data.rows.digests import plain
from surefoot.jobs.setup import JobSetup
from surefoot.plugins import COMMAND, MCP, OPENENV, is_mcp_server, name_of
from surefoot.redaction import hide_secrets
from surefoot.rewards.names import BUILT_IN, rewards_by_name
from surefoot.sampling.vllm.teacher import ServedTeacher

LEAVE_THE_RESULT = (
    "output device workers cluster loggers remote_code patience limits.skipped batch.tokens batch.recompute "
    "rollout.cache_gb rollout.speculate vllm.* parallel.* checkpoint.* grading.workers turns.concurrency "
    "eval.filter_to resume_from endpoint.*"
)
"""The settings that do not affect a run's result. Any other counts, also one that is added later."""
KNOWN_BY_CONTENT = "model teacher data pretrain.data revisions"
"""The settings that are compared by content and not by name, since their files may move."""
HELD_OUT = "the held-out data"
_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb")


@dataclass(frozen=True)
class Definition:
    settings: dict[str, Any]
    """The settings by dotted name, as JSON values without paths."""
    contents: dict[str, dict[str, str]] = field(default_factory=dict)
    """Digests of code, weights and rows, each by the way in which it was taken. Empty where they are not known."""


def definition_of(setup: JobSetup) -> Definition:
    config = setup.config
    contents = {}
    for name, spec in rewards_by_name(config.rewards).items():
        if name in setup.reward_models:
            contents[f"the reward model {name}"] = {"weights": setup.reward_models[name].fingerprint()}
        elif spec.name not in BUILT_IN:
            contents[f"the code of the reward {name}"] = _code_digests(spec.function or spec.name)
    contents["the teacher"] = {"weights": _teacher_name(setup)}
    for tool in config.tools:
        if tool != "python" and not is_mcp_server(tool):
            contents[f"the code of the tool {_code_name(tool)}"] = _code_digests(tool)
    for schema in setup.inputs.tools.schemas:
        name = schema["function"]["name"]
        if name in setup.inputs.tools.servers:  # Its code is out of sight, so what the model is told stands for it.
            digest = hashlib.blake2b(json.dumps(schema).encode(), digest_size=6)
            contents[f"the schema of the tool {name}"] = {"schema": digest.hexdigest()}
    for setting in CODE_SETTINGS:
        if code := value_of(config, setting):
            contents[f"the code of {setting}"] = _code_digests(code)
    contents[HELD_OUT] = {"rows": _rows_digest(setup.inputs.held_out, config)}
    if config.online:
        # Rewards and environments read columns that are not part of the run's identity.
        contents["the data's columns"] = _columns_digests(setup.inputs.train, config)
    return Definition(settings_of(config), contents)


def _teacher_name(setup: JobSetup) -> str:
    if isinstance(setup.teacher, ServedTeacher):
        return setup.teacher.name
    if setup.teacher and setup.config.teacher != "self":
        return setup.teacher.fingerprint()
    return setup.config.teacher or "none"


def settings_of(config: Config) -> dict[str, Any]:
    dumped = shown_settings(config)
    settings = {}
    for name in setting_names():
        if name not in settings_matching(f"{LEAVE_THE_RESULT} {KNOWN_BY_CONTENT}"):
            section, _, key = name.rpartition(".")
            settings[name] = dumped.get(section, dumped)[key]
    for name in CODE_SETTINGS:
        if settings[name]:
            settings[name] = _code_name(settings[name])
    settings["tools"] = [_code_name(tool) for tool in config.tools]
    settings["eval.data"] = [data_name(spec) for spec in config.eval.data]
    for reward, name in zip(settings["rewards"], rewards_by_name(config.rewards), strict=True):
        reward["name"] = name
        if not reward["per_group"]:  # As runs were stored before it existed.
            del reward["per_group"]
    return settings


def _code_name(code: Any) -> str:
    if is_mcp_server(code):
        return MCP  # Its port or path may move.
    if isinstance(code, str) and code.startswith(OPENENV):
        return OPENENV  # So may this one's.
    if isinstance(code, str):
        return hide_secrets(code).rpartition(":")[2]
    return name_of(code)


def _code_digests(code: Any) -> dict[str, str]:
    """Returns digests of the user's code, keyed by method and Python version, since they differ between versions."""
    if isinstance(code, str) and code.startswith(COMMAND):
        scripts = [Path(word) for word in shlex.split(code.removeprefix(COMMAND)) if word.endswith(_SCRIPTS)]
        content = b"".join(script.read_bytes() for script in scripts if os.path.isfile(script))
        return {"scripts": hashlib.blake2b(content, digest_size=6).hexdigest()}
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    digests = {}
    reference = code
    if not isinstance(code, str):
        digests[f"object {version}"] = object_digest(code)
        # So that it can still be compared if it is next given by its name.
        module = inspect.getmodule(code)
        name = _code_name(code)
        reference = None
        if module and getattr(module, name, None) is code and module.__name__ != "__main__":
            reference = f"{getattr(module, '__file__', '')}:{name}"
    if reference and (digest := source_digest(reference)):
        digests[f"source {version}"] = digest
    return digests


def _rows_digest(sets: Sequence[EncodedDataset], config: Config) -> str:
    """Hashes the rows' content and not their tokens, so that the digest outlasts a change in their encoding."""
    digest = hashlib.blake2b(digest_size=6)
    for data in sets:
        for example in data.examples:
            replies = [(reply.content, reply.score) for reply in example.replies]
            parts = [example.prompt, example.gold, replies, example.template_variables]
            if config.online and not example.images:  # An image's column may be a path, or the image itself.
                parts.append(example.row)
            digest.update(json.dumps(plain(parts), sort_keys=True).encode())
        digest.update(b"\n")
    return digest.hexdigest()


def _columns_digests(sets: Sequence[EncodedDataset], config: Config) -> dict[str, str]:
    if not any(data.deferred for data in sets):
        return {"rows": _rows_digest(sets, config)}
    digest = hashlib.blake2b(digest_size=6)
    encode = json.JSONEncoder(default=plain, skipkeys=True).encode  # Many times as quick.
    for data in sets:
        for example in data.examples:
            if not example.images:
                digest.update(encode(example.row).encode())
    return {"json": digest.hexdigest()}
