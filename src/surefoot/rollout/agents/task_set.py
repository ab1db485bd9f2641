"""The agent that plays a verifiers task set: that library runs and scores each episode, and calls our endpoint."""

import os
import sys
from copy import deepcopy
from statistics import fmean
from typing import Any

from surefoot.config.parse import merge
from surefoot.data.task_sets import environment_settings, explained, import_verifiers, tasks_of
from surefoot.errors import InputError

_HARNESS = "surefoot_chat"
_KEY_VARIABLE = "SUREFOOT_EPISODE_API_KEY"


class TaskSetAgent:
    def __init__(self, reference: str, max_turns: int) -> None:
        self.verifiers = import_verifiers()
        from surefoot.rollout.agents import task_set_harness

        sys.modules[_HARNESS] = task_set_harness  # verifiers finds a harness by a module's top-level name.
        with explained(reference):
            given = environment_settings(reference)
            config = self.verifiers.resolve_env_config(deepcopy(given))
            settings = deepcopy(given)
            for role in config.agent_harnesses():
                settings = merge({role: _local_defaults(config, role, max_turns)}, settings)
            self.environment = self.verifiers.load_environment(self.verifiers.resolve_env_config(settings))
            self.tasks = tasks_of(self.environment.taskset)
        self._refuse_open_shells(given)

    def _refuse_open_shells(self, given: dict[str, Any]) -> None:
        config = self.environment.config
        for role, harness in config.agent_harnesses().items():
            runs_here = getattr(config, role).runtime.type == "subprocess" and "runtime" not in given.get(role, {})
            if runs_here and self.verifiers.load_harness(harness).EXECUTES_CODE:
                raise InputError(
                    f"The harness {harness.id} would run the model's commands on this machine, with no sandbox. Add "
                    f"the option {role}.runtime.type=docker, or {role}.runtime.type=subprocess to allow that."
                )

    async def play(self, task: str, base_url: str, api_key: str, model: str) -> dict[str, float]:
        if task not in self.tasks:
            raise InputError("The task set has no such task. It must give the same tasks each time that it is loaded.")
        os.environ[_KEY_VARIABLE] = api_key
        client = self.verifiers.EvalClientConfig(base_url=base_url, api_key_var=_KEY_VARIABLE)
        async with self.environment.serving():
            episode = await self.environment.run_episode(self.tasks[task], self.verifiers.ModelContext(model, client))
        if not episode.ok:
            errors = [error for each in (*episode.traces, episode) for error in each.errors]
            raise InputError("; ".join(f"{error.type}: {error.message}" for error in errors[:2]))
        config = self.environment.config
        own = [trace for trace in episode.traces if getattr(config, trace.agent.name).client is None]
        for trace in own:
            if not trace.agent.trainable:  # Every call of our endpoint is trained.
                role = trace.agent.name
                raise InputError(f"The role {role} must not be trained. Give {role}.model and {role}.client.base_url.")
        return {"score": fmean(trace.reward for trace in own)}


def _local_defaults(config: Any, role: str, max_turns: int) -> dict[str, Any]:
    """Returns what replaces a role's hosted runtime, and its shell that needs the network to install itself."""
    agent = getattr(config, role)
    defaults: dict[str, Any] = {"max_turns": agent.max_turns or max_turns}
    if agent.runtime.type in ("prime", "modal", "e2b"):
        defaults["runtime"] = {"type": "subprocess"}
    harness = config.agent_harnesses()[role].id
    if harness == "null" or (harness == "bash" and agent.harness is None):
        defaults["harness"] = {"id": _HARNESS}
    return defaults
