"""Runs the user's tools and environment, inside one episode's process."""

import inspect
import json
import math
import pickle
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
from pydantic import ValidationError, validate_call

from surefoot.errors import InputError, first_line
from surefoot.plugins import GYMNASIUM, OPENENV, load_function
from surefoot.processes.seeding import find_generators, seed_generators, seed_global_generators
from surefoot.processes.worker import resolved
from surefoot.rollout import gymnasium_env
from surefoot.rollout.mcp_tools import McpConnections
from surefoot.rollout.tools import find_functions


class Start(NamedTuple):
    """A prompt's reset, from which each of its episodes begins."""

    observation: str
    seed: int
    copy: bytes | None
    """The pickled environment after the reset, or None if it cannot be pickled."""
    has_close: bool


class Outcome(NamedTuple):
    observation: str
    reward: float
    done: bool
    truncated: bool = False


@dataclass
class EnvironmentWorker:
    tool_specs: Sequence[Any]
    servers: Mapping[str, str]
    environment_spec: Any
    variables: Sequence[str]
    environment: Any = None
    connections: McpConnections | None = None

    def load(self) -> None:
        functions = find_functions(self.tool_specs)
        self.tools = {name: validate_call(function) for name, function in functions.items()}
        if self.servers:
            self.connections = McpConnections(self.variables)
        self.make_environment = _load_environment(self.environment_spec)
        # Every fork has the same copy of these, and would draw the same numbers from it.
        self.generators = find_generators(_values_around([*functions.values(), self.make_environment]))

    def close(self) -> None:
        if self.connections:
            resolved(self.connections.close())
        self._close_environment()

    def _close_environment(self) -> None:
        environment = self.environment
        self.environment = None
        if _has_close(environment):
            resolved(environment.close())

    def _seed(self, seed: int) -> None:
        seed_global_generators(seed)
        if self.generators:
            seed_generators(self.generators)

    async def connect(self, name: str) -> None:
        """Connects to the MCP server that has this tool."""
        assert self.connections
        await self.connections.connect(self.servers[name])

    def use_tool(self, name: str, arguments: Mapping[str, Any], seed: int) -> str:
        if self.connections and name in self.servers:
            return resolved(self.connections.call(self.servers[name], name, arguments))
        if name not in self.tools:
            return f"Error: there is no tool {name!r}. The tools are {', '.join([*self.tools, *self.servers])}."
        self._seed(seed)
        try:
            result = resolved(self.tools[name](**arguments))
        except ValidationError as error:
            return f"Error: {_describe_invalid_arguments(error)}"
        except (Exception, SystemExit) as error:
            return f"Error: {first_line(error)}"
        if isinstance(result, str):
            return result
        return json.dumps(result, ensure_ascii=False, default=str)

    def reset(self, row: Mapping[str, Any], seed: int) -> Start:
        observation = self._reset(row, seed)
        copy = None
        with suppress(Exception):  # It holds a connection, a lock or the like.
            copy = cloudpickle.dumps(self.environment)
        return Start(observation, seed, copy, _has_close(self.environment))

    def begin(self, row: Mapping[str, Any], start: Start) -> None:
        """Restores an episode's environment from the copy made at reset. One with `close` is reset anew instead."""
        if start.copy is None or start.has_close:
            observation = self._reset(row, start.seed)
            if observation == start.observation:
                return
            if start.copy is None:
                raise InputError(
                    f"reset returned {start.observation!r:.60} for the prompt and then {observation!r:.60} for the "
                    "same row. An environment that cannot be pickled is reset for each episode, so it must draw only "
                    "from `random` or from the seed that it is given."
                )
            self._close_environment()
        self.environment = pickle.loads(start.copy)

    def _reset(self, row: Mapping[str, Any], seed: int) -> str:
        self._seed(seed)
        self.environment = self.make_environment()
        if gymnasium_env.follows_gymnasium(self.environment):
            result = self.environment.reset(seed=seed % 2**32, options=dict(row))
        else:
            result = self.environment.reset(dict(row))
        observation = resolved(result)
        if isinstance(observation, tuple):
            if len(observation) != 2 or not isinstance(observation[1], Mapping | None):
                raise InputError(f"reset returned {observation!r:.80}, not an observation or (observation, info)")
            observation = observation[0]
        return _as_text(observation)

    def step(self, reply: str, seed: int) -> Outcome:
        self._seed(seed)
        action: Any = reply
        notice = ""
        if actions := gymnasium_env.numbered_actions(self.environment):
            action = gymnasium_env.last_number(reply)
            if action not in actions:
                # Where each step has a cost, a reply that took no step would be the best of all.
                action = random.choice(actions)
                notice = f"Error: reply with a number from {actions[0]} to {actions[-1]}. {action} was taken.\n"
        result = resolved(self.environment.step(action))
        if not isinstance(result, tuple) or len(result) not in (3, 5) or not math.isfinite(result[1]):
            raise InputError(
                f"step returned {result!r:.80}, not (observation, a finite reward, done) "
                "or (observation, a finite reward, terminated, truncated, info)"
            )
        observation, reward, done = result[:3]
        truncated = len(result) == 5 and bool(result[3]) and not done
        return Outcome(notice + _as_text(observation), float(reward), bool(done) or truncated, truncated)


def _load_environment(spec: Any) -> Any:
    if spec is None:
        return None
    environment = spec
    if isinstance(spec, str):
        if spec.startswith(GYMNASIUM):
            return gymnasium_env.RegisteredEnvironment(spec.removeprefix(GYMNASIUM))
        if spec.startswith(OPENENV):
            from surefoot.rollout.openenv_env import OpenEnvServer

            return OpenEnvServer(spec.removeprefix(OPENENV))
        environment = load_function(spec, "environment")
    if not (hasattr(environment, "reset") and hasattr(environment, "step")):
        raise InputError("environment must be a class with the methods reset(row) and step(reply).")
    return environment


def _has_close(environment: Any) -> bool:
    return callable(getattr(environment, "close", None))


def _values_around(definitions: Sequence[Any]) -> Iterator[Any]:
    """Yields the globals that these functions and classes see, and the classes' attributes."""
    for definition in definitions:
        for function in (definition, getattr(definition, "reset", None), getattr(definition, "step", None)):
            yield from getattr(inspect.unwrap(function), "__globals__", {}).values()  # type: ignore[arg-type]
        yield from getattr(definition, "__dict__", {}).values()


def _describe_invalid_arguments(error: ValidationError) -> str:
    problems = []
    for problem in error.errors():
        location = ".".join(map(str, problem["loc"]))
        problems.append(f"{location}: {problem['msg']}")
    return "; ".join(problems)


def _as_text(observation: Any) -> str:
    """Converts an observation to text, with plain data as JSON. Refuses an object that has no readable form."""
    if observation is None or isinstance(observation, str):
        return observation or ""
    try:
        return json.dumps(observation, ensure_ascii=False, default=lambda array: array.tolist())
    except (AttributeError, TypeError, ValueError):
        if type(observation).__str__ is object.__str__:
            raise InputError(f"the observation {observation!r:.80} is neither text nor plain data") from None
        return str(observation)
