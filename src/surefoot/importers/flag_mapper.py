"""A command's flags, and what became of each: mapped, not needed, or unsupported."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from surefoot.errors import InputError
from surefoot.importers.flags import read_flags
from surefoot.importers.shell import UNKNOWN, Command

MICRO_BATCH_REASON = "micro-batches are derived from batch.tokens, and never change the result"
AUTOMATIC_REASON = "always on, or chosen by the probe"
LOGGERS = ("tensorboard", "wandb", "mlflow", "swanlab")
SCHEDULES = {
    "cosine": {"optim.schedule": "cosine"},
    "linear": {"optim.schedule": "linear"},
    "constant": {"optim.schedule": "constant"},
}
ZERO_STAGES = {
    0: {"parallel.shard": "none"},
    1: {"parallel.shard": "optimizer"},
    2: {"parallel.shard": "optimizer"},
    3: {"parallel.shard": "full"},
}
"""The settings for each of DeepSpeed's ZeRO stages."""


class FlagMapper:
    """Collects the settings that a command's flags map to, and records what became of each flag."""

    def __init__(self, command: Command) -> None:
        self.command = command
        self.settings: dict[str, Any] = {}
        self.warnings: list[str] = []
        self.entries: dict[str, list[tuple[str, str]]] = {"Mapped": [], "Not needed": [], "Unsupported": []}
        """Under each heading, (flag with its value, note)."""
        self.flags = read_flags(command.words)
        """The flags that are not yet accounted for."""
        for flag, value in list(self.flags.items()):
            if UNKNOWN in str(value) or "\\ufdd1" in str(value):
                self.unsupported(flag, "only a shell could tell its value, so set it by hand")
        self.given = dict(self.flags)
        """All flags whose value is known."""

    def get(self, flag: str, default: Any = None) -> Any:
        value = self.given.get(flag)
        if value is None:
            return default
        return value

    def number(self, flag: str, default: int) -> int:
        value = self.get(flag, default)
        if not isinstance(value, int):
            raise InputError(f"The script gives {flag} as {value!r}, which is not a whole number.")
        return value

    def _record(self, heading: str, flag: str, note: str) -> None:
        if flag in self.flags:
            value = str(self.flags.pop(flag)).replace(UNKNOWN, "")
            self.entries[heading].append((f"{flag}={value}", note))

    def set(self, setting: str, value: Any, *flags: str, how: str = "") -> None:
        """`flags` are those that the value was worked out from."""
        self.settings[setting] = value
        for flag in flags:
            note = f"{setting}={value}"
            if how:
                note += f" ({how})"
            self._record("Mapped", flag, note)

    def copy(self, settings: Mapping[str, str], change: Callable[[Any], Any] = lambda value: value) -> None:
        """Copies each flag that is given to its setting. `settings` maps flags to settings."""
        for flag, setting in settings.items():
            if self.flags.get(flag) is not None:
                self.set(setting, change(self.flags[flag]), flag)

    def choose(self, flag: str, choices: Mapping[Any, Mapping[str, Any]], default: Any = None) -> None:
        """Applies the settings that `choices` gives for the flag's value."""
        value = self.get(flag, default)
        for choice, settings in choices.items():
            if choice != value:
                continue
            if settings:
                self.settings |= settings
                self._record("Mapped", flag, ", ".join(f"{name}={chosen}" for name, chosen in settings.items()))
            else:
                self._record("Not needed", flag, "that is the default")
            return
        self.unsupported(flag, f"the values that can be mapped are {', '.join(map(str, choices))}")

    def not_needed(self, reasons: Mapping[str, str]) -> None:
        """Marks flags as not needed. `reasons` maps a pattern of flags to the reason."""
        for pattern, why in reasons.items():
            for flag in list(self.flags):
                if re.fullmatch(pattern, flag):
                    self._record("Not needed", flag, why)

    def unsupported(self, flag: str, why: str) -> None:
        self._record("Unsupported", flag, why)

    def loggers(self, flag: str) -> None:
        named = [name for name in as_list(self.get(flag, [])) if name not in ("console", "none")]
        if named and set(named) <= set(LOGGERS):
            self.set("loggers", named, flag)
        elif not named:
            self.not_needed({flag: "progress is always shown"})

    def workers(self, *flags: str) -> int:
        """The product of those flags that are given, or else what the script's variables say."""
        count = 1
        for flag in flags:
            count *= self.number(flag, 1)
        if not any(flag in self.given for flag in flags):
            count = _gpu_count(self.command.variables)
        if count:
            self.set("workers", count, *flags)
        else:
            self.warnings.append("The script does not say how many GPUs it uses, so batch.prompts assumes one.")
        return count or 1

    def close(self) -> None:
        """Accounts for the flags that are left."""
        for flag, value in list(self.flags.items()):
            if value is None:
                self._record("Not needed", flag, "it is not set")
            if re.search(r"(^|[._])(top_[pk]|repetition_penalty)$", flag) and value in (1, -1, 0):
                self._record("Not needed", flag, "it changes nothing")
            self.unsupported(flag, "surefoot has no such setting")


def _gpu_count(variables: Mapping[str, str]) -> int:
    """How many GPUs the script's variables ask for, or 0 if they do not say."""
    per_node = variables.get("NPROC_PER_NODE", "")
    nodes = variables.get("NNODES", "")
    if per_node.isdigit():
        count = int(per_node)
        if nodes.isdigit():
            count *= int(nodes)
        if count:
            return count
    visible = variables.get("CUDA_VISIBLE_DEVICES", "")
    if visible:
        return visible.count(",") + 1
    return 0


def as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value]


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
