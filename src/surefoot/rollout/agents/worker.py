"""Loads and runs the user's agent inside an episode's process."""

import json
import math
import os
import reprlib
import shlex
import shutil
import subprocess
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from numbers import Number, Real
from typing import Any, NamedTuple

from surefoot.binding import ByName
from surefoot.errors import InputError
from surefoot.groups import Example
from surefoot.plugins import COMMAND, load_function
from surefoot.processes.calls import Failure
from surefoot.processes.plain_environment import plain_environment
from surefoot.processes.seeding import seed_global_generators
from surefoot.processes.worker import resolved


class Endpoint(NamedTuple):
    base_url: str
    api_key: str
    model: str


class AgentWorker:
    def __init__(self, agent: Any, has_rewards: bool, variables: Sequence[str]) -> None:
        self.agent = agent
        self.has_rewards = has_rewards
        self.variables = variables
        self.command: list[str] = []

    def load(self) -> None:
        # A proxy could not reach this machine's own address.
        for name in ("no_proxy", "NO_PROXY"):
            others = os.environ.get(name) or os.environ.get(name.swapcase())
            if others != "*":
                os.environ[name] = ",".join(filter(None, [others, "127.0.0.1"]))
        if isinstance(self.agent, str) and self.agent.startswith(COMMAND):
            self.command = _command(self.agent.removeprefix(COMMAND))
            return
        if isinstance(self.agent, str):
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
        if self.command:
            return self._run_command(example, endpoint)
        offered = columns_of(example) | {"row": dict(example.row)} | endpoint._asdict()
        return self._checked(resolved(self.function(offered)))

    def _run_command(self, example: Example, endpoint: Endpoint) -> str | float | Failure:
        variables = plain_environment(self.variables)
        variables |= {f"OPENAI_{name.upper()}": value for name, value in endpoint._asdict().items()}
        line = json.dumps(dict(example.row), default=str) + "\n"
        done = subprocess.run(
            self.command, input=line, env=variables, capture_output=True, encoding="utf-8", errors="replace"
        )
        if done.returncode:
            return Failure(f"The command ended with status {done.returncode}: {_last_line(done.stderr)[:500]}")
        result = _last_line(done.stdout)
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


def _last_line(output: str) -> str:
    return output.rstrip().rpartition("\n")[2]
