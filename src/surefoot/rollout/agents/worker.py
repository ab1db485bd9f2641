"""Loads and runs the user's agent inside an episode's process."""

import json
import math
import os
import reprlib
import shlex
import shutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from numbers import Number, Real
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from surefoot.binding import ByName
from surefoot.errors import InputError
from surefoot.groups import Example
from surefoot.plugins import COMMAND, VERIFIERS, load_function
from surefoot.processes.calls import Failure
from surefoot.processes.plain_environment import plain_environment
from surefoot.processes.seeding import seed_global_generators
from surefoot.processes.worker import resolved
from surefoot.rollout.agents.command import run_command


class Endpoint(NamedTuple):
    base_url: str
    api_key: str
    model: str


class AgentWorker:
    def __init__(self, agent: Any, has_rewards: bool, variables: Sequence[str], max_calls: int) -> None:
        self.agent = agent
        self.has_rewards = has_rewards
        self.variables = variables
        self.max_calls = max_calls
        self.command: list[str] = []

    def load(self) -> None:
        _bypass_proxies("127.0.0.1")
        if isinstance(self.agent, str) and self.agent.startswith(COMMAND):
            self.command = _command(self.agent.removeprefix(COMMAND))
            return
        if isinstance(self.agent, str) and self.agent.startswith(VERIFIERS):
            from surefoot.rollout.agents.task_set import TaskSetAgent

            self.agent = TaskSetAgent(self.agent, self.max_calls).play
        elif isinstance(self.agent, str):
            self.agent = load_function(self.agent, "agent")
        self.function = ByName(self.agent)
        if not (self.function.takes("base_url") and self.function.takes("api_key")):
            raise InputError("agent: it must take the parameters base_url and api_key, and give them to its client.")

    def check_columns(self, columns: Collection[str]) -> str | None:
        """Returns an error message if the agent has a required parameter that no column can fill, or else None."""
        if self.command:
            return None
        for name in self.function.required:
            if name not in (*columns, *Endpoint._fields, "row"):
                return (
                    f"no row can fill its parameter {name!r}. It may take: {', '.join([*columns, 'row'])}, "
                    f"{', '.join(Endpoint._fields)}. Rename the parameter, or give it a default."
                )
        return None

    def play(self, example: Example, endpoint: Endpoint, seed: int) -> str | float | Failure:
        """Runs the agent on one row, and returns the text for the rewards to grade, the reward itself, or a failure."""
        seed_global_generators(seed)
        _bypass_proxies(urlsplit(endpoint.base_url).hostname or "")
        if self.command:
            return self._run_command(example, endpoint)
        offered = columns_of(example) | {"row": dict(example.row)} | endpoint._asdict()
        return self._checked(resolved(self.function(offered)))

    def _run_command(self, example: Example, endpoint: Endpoint) -> str | float | Failure:
        variables = plain_environment(self.variables)
        for maker in ("OPENAI", "ANTHROPIC"):
            variables |= {f"{maker}_{name.upper()}": value for name, value in endpoint._asdict().items()}
        variables["ANTHROPIC_BASE_URL"] = endpoint.base_url.removesuffix("/v1")
        line = json.dumps(dict(example.row), default=str) + "\n"
        status, result, error = run_command(self.command, line, variables)
        if status:
            return Failure(f"The command ended with status {status}: {error[:500]}")
        if self.has_rewards:  # Even {"score": 1} may be the model's own words.
            return result
        for parse in (float, json.loads):
            with suppress(ValueError, RecursionError):
                return self._checked(parse(result))
        return self._checked(result)

    def _checked(self, result: Any) -> str | float | Failure:
        """Validates an agent's result as a score or, with `rewards`, as text to grade unless it is `{"score": x}`."""
        is_score = isinstance(result, Mapping) and "score" in result
        if is_score:
            result = result["score"]
        if hasattr(result, "tolist"):
            result = result.tolist()
        if is_score or not self.has_rewards:
            if isinstance(result, Real) and math.isfinite(result):
                return float(result)
            return Failure(
                f"Its score, or with no `rewards` its result, must be a finite number: it gave {reprlib.repr(result)}"
            )
        if result is None:
            return ""
        if isinstance(result, str | Number):
            return str(result).encode(errors="replace").decode()
        return Failure(f'Its result must be text, a number or {{"score": number}}: it gave {reprlib.repr(result)}')


def columns_of(example: Example) -> dict[str, Any]:
    """Returns an example's columns by name, with its prompt and answer, as a reward function gets them."""
    columns = {**example.row, "prompt": example.prompt, "answer": example.gold}
    return {name: value for name, value in columns.items() if isinstance(name, str) and value is not None}


def _command(line: str) -> list[str]:
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise InputError(f"agent: its command cannot be read ({error}).") from None
    if not words or not shutil.which(words[0]):
        raise InputError(f"agent: there is no program {' '.join(words[:1])!r}. Write it as in 'cmd:python agent.py'.")
    return words


def _bypass_proxies(host: str) -> None:
    """Keeps requests to the endpoint from a proxy, which could not reach it."""
    for name in ("no_proxy", "NO_PROXY"):
        hosts = (os.environ.get(name) or os.environ.get(name.swapcase()) or "").split(",")
        if hosts != ["*"]:
            os.environ[name] = ",".join(dict.fromkeys(filter(None, [*hosts, host])))
