"""Runs the user's tools and environment, inside a worker process."""

import asyncio
import inspect
import json
import math
import pickle
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
from pydantic import TypeAdapter, ValidationError, validate_call

from surefoot.config.plugins import load_function
from surefoot.errors import InputError, first_line


class Outcome(NamedTuple):
    observation: str
    reward: float
    done: bool
    state: bytes


def python(code: str) -> str:
    """Runs a Python script, and returns what it printed."""
    from surefoot.rewards.code.sandbox import run_python

    result = run_python(code)
    if result.status == "ok":
        return result.stdout
    reason: str = result.status
    if result.status == "failed":
        reason = result.stderr.strip().rpartition("\n")[2]  # The traceback's last line.
    return f"{result.stdout}Error: {reason}"


def _load_tool(tool: Any) -> Callable[..., Any]:
    if tool == "python":
        return python
    if callable(tool):
        return tool
    return load_function(tool, "tools")


def find_tools(given: Sequence[Any]) -> dict[str, Callable[..., Any]]:
    tools = [_load_tool(tool) for tool in given]
    named = {getattr(tool, "__name__", type(tool).__name__): tool for tool in tools}
    if len(named) < len(tools) or "<lambda>" in named:
        raise InputError(
            f"tools: the model calls each by its name, so each needs its own. They are {', '.join(named)}."
        )
    return named


def schemas(given: Sequence[Any]) -> list[dict[str, Any]]:
    """The tools' JSON schemas, as chat templates take them."""
    described = []
    for name, tool in find_tools(given).items():
        try:
            schema = TypeAdapter(tool).json_schema()  # type: ignore[arg-type]
        except Exception as error:
            raise InputError(f"tools: the parameters of {name} cannot be put as JSON. {first_line(error)}") from None
        for parameter in schema["properties"].values():
            parameter.pop("title", None)
        parameters = {key: schema[key] for key in ("type", "properties", "required", "$defs") if key in schema}
        function = {"name": name, "description": inspect.getdoc(tool) or "", "parameters": parameters}
        described.append({"type": "function", "function": function})
    return described


class EnvironmentWorker:
    """An environment is pickled between turns, so that any process can take the next, and a kill loses only one."""

    def __init__(self, tools: Sequence[Any], environment: Any) -> None:
        self.tool_specs = tools
        self.environment_spec = environment

    def load(self) -> None:
        self.tools = {name: validate_call(tool) for name, tool in find_tools(self.tool_specs).items()}
        self.environment = self.environment_spec
        if isinstance(self.environment_spec, str):
            self.environment = load_function(self.environment_spec, "environment")
        if self.environment and not (hasattr(self.environment, "reset") and hasattr(self.environment, "step")):
            raise InputError("environment must be a class with the methods reset(row) and step(reply).")

    def use_tool(self, name: str, arguments: Mapping[str, Any], seed: int) -> str:
        if name not in self.tools:
            return f"Error: there is no tool {name!r}. The tools are {', '.join(self.tools)}."
        random.seed(seed)
        try:
            result = _awaited(self.tools[name](**arguments))
        except ValidationError as error:
            return f"Error: {_describe_invalid_arguments(error)}"
        except (Exception, SystemExit) as error:
            return f"Error: {first_line(error)}"
        if isinstance(result, str):
            return result
        return json.dumps(result, ensure_ascii=False, default=str)

    def reset(self, row: Mapping[str, Any], seed: int) -> Outcome:
        random.seed(seed)
        environment = self.environment()
        observation = _awaited(environment.reset(dict(row)))
        if isinstance(observation, tuple):
            if len(observation) != 2 or not isinstance(observation[1], Mapping | None):
                raise InputError(f"reset returned {observation!r:.80}, not an observation or (observation, info)")
            observation = observation[0]
        return Outcome(_as_text(observation), 0.0, False, cloudpickle.dumps(environment))

    def step(self, state: bytes, reply: str, seed: int) -> Outcome:
        random.seed(seed)
        environment = pickle.loads(state)
        result = _awaited(environment.step(reply))
        if not isinstance(result, tuple) or len(result) != 3 or not math.isfinite(result[1]):
            raise InputError(f"step returned {result!r:.80}, not (observation, a finite reward, done)")
        observation, reward, done = result
        return Outcome(_as_text(observation), float(reward), bool(done), cloudpickle.dumps(environment))


def _describe_invalid_arguments(error: ValidationError) -> str:
    problems = []
    for problem in error.errors():
        location = ".".join(map(str, problem["loc"]))
        problems.append(f"{location}: {problem['msg']}")
    return "; ".join(problems)


def _awaited(result: Any) -> Any:
    if inspect.iscoroutine(result):
        return asyncio.run(result)
    return result


def _as_text(observation: Any) -> str:
    """Text, a number, or plain data as JSON. The printed form of any other object would teach the model nothing."""
    if observation is None or isinstance(observation, str):
        return observation or ""
    try:
        return json.dumps(observation, ensure_ascii=False, default=lambda array: array.tolist())
    except (AttributeError, TypeError, ValueError):
        if type(observation).__str__ is object.__str__:
            raise InputError(f"the observation {observation!r:.80} is neither text nor plain data") from None
        return str(observation)
