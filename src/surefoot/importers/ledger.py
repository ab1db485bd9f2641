"""A command's flags, and what became of each: mapped, not needed, or unsupported."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import yaml

from surefoot.errors import InputError
from surefoot.importers.shell import UNKNOWN, Command

DERIVED = "micro-batches are derived from batch.tokens, and never change the result"
BUILT_IN = "always on, or chosen by the probe"
LOGGERS = ("tensorboard", "wandb", "mlflow", "swanlab")


class Ledger:
    def __init__(self, command: Command) -> None:
        self.command = command
        self.settings: dict[str, Any] = {}
        self.warnings: list[str] = []
        self.entries: dict[str, list[tuple[str, str]]] = {"Mapped": [], "Not needed": [], "Unsupported": []}
        self.flags = read_flags(command.words)
        for flag, value in list(self.flags.items()):
            if UNKNOWN in str(value) or "\\ufdd1" in str(value):
                self.unsupported(flag, "only a shell could tell its value, so set it by hand")
        self.given = dict(self.flags)

    def get(self, flag: str, default: Any = None) -> Any:
        return default if self.given.get(flag) is None else self.given[flag]

    def number(self, flag: str, default: int) -> int:
        value = self.get(flag, default)
        if not isinstance(value, int):
            raise InputError(f"The script gives {flag} as {value!r}, which is not a whole number.")
        return value

    def _enter(self, heading: str, flag: str, note: str) -> None:
        if flag in self.flags:
            self.entries[heading].append((f"{flag}={str(self.flags.pop(flag)).replace(UNKNOWN, '')}", note))

    def set(self, setting: str, value: Any, *flags: str, how: str = "") -> None:
        """`flags` are those that the value was worked out from."""
        self.settings[setting] = value
        for flag in flags:
            self._enter("Mapped", flag, f"{setting}={value}" + (f" ({how})" if how else ""))

    def copy(self, settings: Mapping[str, str], change: Callable[[Any], Any] = lambda value: value) -> None:
        """From flag to setting, for those flags that are given."""
        for flag, setting in settings.items():
            if self.flags.get(flag) is not None:
                self.set(setting, change(self.flags[flag]), flag)

    def choose(self, flag: str, choices: Mapping[Any, Mapping[str, Any]], default: Any = None) -> None:
        """Each of the flag's values stands for some settings."""
        value = self.get(flag, default)
        if chosen := next((settings for choice, settings in choices.items() if choice == value), None):
            self.settings |= chosen
            self._enter("Mapped", flag, ", ".join(f"{name}={each}" for name, each in chosen.items()))
        elif chosen is not None:
            self._enter("Not needed", flag, "that is the default")
        else:
            self.unsupported(flag, f"the values that can be mapped are {', '.join(map(str, choices))}")

    def spare(self, reasons: Mapping[str, str]) -> None:
        """Flags that are not needed, by pattern."""
        for pattern, why in reasons.items():
            for flag in [flag for flag in self.flags if re.fullmatch(pattern, flag)]:
                self._enter("Not needed", flag, why)

    def unsupported(self, flag: str, why: str) -> None:
        self._enter("Unsupported", flag, why)

    def loggers(self, flag: str) -> None:
        named = [name for name in as_list(self.get(flag, [])) if name not in ("console", "none")]
        if named and set(named) <= set(LOGGERS):
            self.set("loggers", named, flag)
        elif not named:
            self.spare({flag: "progress is always shown"})

    def workers(self, *flags: str) -> int:
        """The product of those flags that are given, or else what the script's variables say."""
        visible = self.command.variables.get("CUDA_VISIBLE_DEVICES", "")
        count = 1
        for flag in flags:
            count *= self.number(flag, 1)
        if not any(flag in self.given for flag in flags):
            stated = [self.command.variables.get(name, "") for name in ("NPROC_PER_NODE", "NNODES")]
            count = int(stated[0]) * int(stated[1] if stated[1].isdigit() else 1) if stated[0].isdigit() else 0
            count = count or (visible.count(",") + 1 if visible else 0)
        if count:
            self.set("workers", count, *flags)
        else:
            self.warnings.append("The script does not say how many GPUs it uses, so batch.prompts assumes one.")
        return count or 1

    def close(self) -> None:
        for flag, value in list(self.flags.items()):
            if value is None:
                self._enter("Not needed", flag, "it is not set")
            if re.search(r"(^|[._])(top_[pk]|repetition_penalty)$", flag):
                changes_nothing = value in (1, -1, 0)
                self._enter("Not needed" if changes_nothing else "Unsupported", flag, "the whole softmax is sampled")
            self.unsupported(flag, "surefoot has no such setting")


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def read_flags(words: list[str]) -> dict[str, Any]:
    """`--name value ...`, `--name=value`, a bare `--name`, and Hydra's `section.name=value`."""
    written: dict[str, list[str]] = {}
    current = None
    for word in words:
        if flag := re.fullmatch(r"--([\w-]+)(?:=(.*))?|\+*(\w+(?:\.\w+)+)=(.*)", word, re.DOTALL):
            name, value = (flag[1].replace("-", "_"), flag[2]) if flag[1] else (flag[3], flag[4])
            written[name], current = [] if value is None else [value], name if value is None else None
        elif word.endswith(".py") and current != "external_plugins":  # The program, after its launcher's own flags.
            current = None
        elif current and word and word != "-m":
            written[current].append(word)
    values = {name: list(map(_value, each)) for name, each in written.items()}
    return {name: each if len(each) > 1 else each[0] if each else True for name, each in values.items()}


def _value(text: str) -> Any:
    if re.fullmatch(r"-?\d{1,18}", text):
        return int(text)
    if re.fullmatch(r"-?(\d+\.?\d*|\.\d+)(e-?\d+)?", text, re.IGNORECASE):
        return float(text)
    if text.startswith("[") and UNKNOWN not in text:
        try:
            return yaml.load(text, yaml.BaseLoader)
        except yaml.YAMLError:
            return text
    return {"true": True, "false": False, "null": None}.get(text.lower(), text.strip("'\""))
