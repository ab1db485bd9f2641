"""A command's flags, and what became of each: mapped, not needed, or unsupported."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, get_args

from surefoot.config.schema import Logger
from surefoot.data.rows.messages import as_list
from surefoot.errors import InputError
from surefoot.importers.shell import as_written, is_known, unset_names
from surefoot.redaction import HIDDEN

Choices = Mapping[Any, Mapping[str, Any]]
"""For each value of a flag, the settings that it stands for."""

MICRO_BATCH_REASON = "micro-batches are derived from batch.tokens, and never change the result"
AUTOMATIC_REASON = "always on, or chosen by the probe"
SWITCHED_OFF = "it is switched off"
LOGGERS = get_args(Logger)
SCHEDULES = {
    "cosine": {"optim.schedule": "cosine"},
    "linear": {"optim.schedule": "linear"},
    "constant": {"optim.schedule": "constant"},
    "constant_with_warmup": {"optim.schedule": "constant"},
}
ZERO_STAGES = {
    0: {"parallel.shard": "none"},
    1: {"parallel.shard": "optimizer"},
    2: {"parallel.shard": "optimizer"},
    3: {"parallel.shard": "full"},
}
"""The settings for each of DeepSpeed's ZeRO stages."""
_DECIDES_TRAINING = re.compile(r"(optim|loss|advantage|entropy|critic|lora|distill)\.\w+|rollout\.(samples|temp\w+)")
_SECRET = re.compile(r"(^|[._])(hub_token|swanlab_token|hf_token|api_key|secret|password|webhook_url)$|^env$", re.I)


class FlagMapper:
    """Collects the settings that a command's flags map to, and records what became of each flag."""

    def __init__(self, flags: Mapping[str, Any], variables: Mapping[str, str]) -> None:
        self.variables = variables
        """The command's environment."""
        self.settings: dict[str, Any] = {}
        self.warnings: list[str] = []
        self.differences: list[str] = []
        """Notes on what the other tool does by default and surefoot does not."""
        self.entries: dict[str, list[tuple[str, str]]] = {"Mapped": [], "Not needed": [], "Unsupported": []}
        """The ledger's entries under each heading, as (flag with its value, note)."""
        self.flags = dict(flags)
        """The flags that are not yet accounted for."""
        self.unknown = {flag: _as_text(value) for flag, value in flags.items() if not _has_known_value(value)}
        self.given = {flag: value for flag, value in flags.items() if value is not None and flag not in self.unknown}
        """All flags that have a value that is known."""

    def get(self, flag: str, default: Any = None) -> Any:
        return self.given.get(flag, default)

    def first_given(self, *flags: str) -> str:
        """Returns the first of a command-line flag's aliases that the imported script sets, or else the first alias."""
        for flag in flags:
            if flag in self.given or flag in self.unknown:
                return flag
        return flags[0]

    def number(self, flag: str, default: float) -> float:
        if (
            re.search(r"batch_size$|accumulation|generation|beta\d$|clip|epsilon|warmup|lora_", flag)
            and "micro" not in flag
        ):
            self._require_known(flag, "what is learned")
        value = self.get(flag, default)
        if not isinstance(value, int | float):
            raise InputError(f"The script gives {flag} as {value!r}, which is not a number.")
        return value

    def count(self, flag: str, default: int) -> int:
        value = self.number(flag, default)
        if not isinstance(value, int):
            raise InputError(f"The script gives {flag} as {value!r}, which is not a whole number.")
        return value

    def path(self, flag: str) -> Any:
        """Returns the path in an imported script's flag. Parts that only a shell could expand stay as written."""
        if flag not in self.unknown:
            return self.get(flag)
        text = self.unknown.pop(flag)
        self.warnings.append(f"{flag}={as_written(text)} is kept as written: {_why_unknown(text)}")
        self.given[flag] = as_written(text)
        if text.startswith("[") or isinstance(self.flags[flag], list):
            self.given[flag] = [item.strip(" '\"") for item in as_written(text).strip("[]").split(",")]
        return self.given[flag]

    def _record(self, heading: str, flag: str, note: str) -> None:
        if flag not in self.flags:
            return
        value = as_written(_as_text(self.flags.pop(flag)))
        if _SECRET.search(flag):
            value = HIDDEN
        self.entries[heading].append((f"{flag}={value}", note))

    def set(self, setting: str, value: Any, *flags: str, how: str = "") -> None:
        """Sets a surefoot setting, and records the imported trainer's command-line `flags` as mapped to it."""
        self.settings[setting] = value
        note = f"{setting}={value}"
        if how:
            note += f" ({how})"
        for flag in flags:
            if flag in self.given:
                self._record("Mapped", flag, note)

    def copy(self, settings: Mapping[str, str], change: Callable[[Any], Any] = lambda value: value) -> None:
        """Copies the imported trainer's command-line flags to surefoot settings. `settings` maps flags to settings."""
        for flag, setting in settings.items():
            if flag in self.unknown and _DECIDES_TRAINING.fullmatch(setting):
                self._require_known(flag, setting)
            if flag in self.given and flag in self.flags:
                self.set(setting, change(self.given[flag]), flag)

    def copy_paths(self, settings: Mapping[str, str]) -> None:
        for flag in settings:
            self.path(flag)
        self.copy(settings)

    def copy_positive(self, settings: Mapping[str, str]) -> None:
        """Copies the imported trainer's positive flags to surefoot settings, and records -1 or 0 as switched off."""
        for flag, setting in settings.items():
            if self.number(flag, 0) > 0:
                self.copy({flag: setting})
            elif flag in self.given:
                self._record("Not needed", flag, SWITCHED_OFF)

    def choose(self, flag: str, choices: Choices, default: Any = None) -> None:
        """Applies the surefoot settings that `choices` gives for the value of an imported trainer's flag."""
        if not self._apply_choice(flag, choices, default) and flag in self.given:
            self.unsupported(flag, f"the values that can be mapped are {', '.join(map(str, choices))}")

    def choose_method(self, flag: str, choices: Choices, default: Any) -> None:
        """Applies the settings for the imported trainer's flag that picks the method, and refuses an unmapped value."""
        self._require_known(flag, "the method")
        if not self._apply_choice(flag, choices, default):
            refuse(f"{flag}={self.get(flag, default)}", f"It has {', '.join(map(str, choices))}.")

    def _require_known(self, flag: str, what: str) -> None:
        if flag in self.unknown:
            text = self.unknown[flag]
            raise InputError(f"{flag}={as_written(text)} decides {what}, and {_why_unknown(text)}")

    def refuse_changed(self, neutral: Mapping[str, Any]) -> None:
        """Refuses the imported trainer's flags that surefoot lacks, unless they have their no-op value in `neutral`."""
        for flag, value in neutral.items():
            self._require_known(flag, "what is learned")
            if flag in self.given and self.given[flag] != value:
                refuse(f"{flag}={self.given[flag]}", "To train without it, take it out.")
        self.neutral(neutral)

    def apply(self, flag: str, settings: Mapping[str, Any]) -> None:
        """Applies the surefoot `settings` that an imported trainer's flag stands for, and records the mapping."""
        self.settings |= settings
        if flag not in self.given:
            return
        if settings:
            self._record("Mapped", flag, ", ".join(f"{name}={value}" for name, value in settings.items()))
        else:
            self._record("Not needed", flag, "that is what surefoot does")

    def _apply_choice(self, flag: str, choices: Choices, default: Any) -> bool:
        value = self.get(flag, default)
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        for choice, settings in choices.items():
            if choice == value:
                self.apply(flag, settings)
                return True
        return False

    def not_needed(self, reasons: Mapping[str, str]) -> None:
        """Records the imported trainer's flags as not needed. `reasons` maps a regex of flags to the reason."""
        for pattern, why in reasons.items():
            for flag in list(self.flags):
                if re.fullmatch(pattern, flag):
                    self._record("Not needed", flag, why)

    def neutral(self, values: Mapping[str, Any]) -> None:
        """Records an imported trainer's command-line flags as not needed if they have the no-op value in `values`."""
        for flag, value in values.items():
            if flag in self.given and self.given[flag] == value:
                self._record("Not needed", flag, "it changes nothing")

    def unsupported(self, flag: str, why: str) -> None:
        self._record("Unsupported", flag, why)

    def loggers(self, flag: str) -> None:
        if flag not in self.given:
            return
        named = [name for name in as_list(self.get(flag)) if name not in ("console", "none")]
        known = [name for name in named if name in LOGGERS]
        if known:
            self.settings["loggers"] = known
        if named != known:
            self.unsupported(flag, f"only {', '.join(LOGGERS)} are kept")
        elif known:
            self.set("loggers", known, flag)
        else:
            self.not_needed({flag: "progress is always shown"})

    def workers(self, *flags: str) -> int:
        """Sets and returns an imported script's GPU count: the product of `flags`, or else from its env variables."""
        count = math.prod(self.count(flag, 1) for flag in flags)
        if not any(flag in self.given for flag in flags):
            count = _gpu_count(self.variables)
        if count:
            self.set("workers", count, *flags)
        else:
            self.warnings.append("The script does not say how many GPUs it uses, so batch.prompts assumes one.")
        return count or 1

    def close(self) -> None:
        """Records each of the imported trainer's flags that is still unmapped as unsupported or not needed."""
        for flag, value in list(self.flags.items()):
            if flag in self.unknown:
                self.unsupported(flag, _why_unknown(self.unknown[flag]))
            elif value is None:
                self._record("Not needed", flag, "it is not set")
            elif re.search(r"(^|[._])(top_[pk]|repetition_penalty)$", flag) and value in (1, -1, 0):
                self._record("Not needed", flag, "it changes nothing")
            else:
                self.unsupported(flag, "surefoot has no such setting")


def refuse(method: str, advice: str = "") -> NoReturn:
    raise InputError(f"{method} is a method that surefoot lacks, so no config is written. {advice}".strip())


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_text, value))}]"
    return str(value)


def _has_known_value(value: Any) -> bool:
    text = _as_text(value)
    return is_known(text) and not re.search(r"\$\{[\w.:,]+\}", text)  # The second is Hydra's interpolation.


def _why_unknown(text: str) -> str:
    names = unset_names(text)
    if names:
        return f"the script expects ${names[0]} from its environment. Import it with --env {names[0]}=VALUE."
    return "only running the script could tell its value, so write the value in its place."


def _gpu_count(variables: Mapping[str, str]) -> int:
    """Returns how many GPUs a launch script's environment variables ask for, or 0 if they do not say."""
    per_node = variables.get("NPROC_PER_NODE", "")
    nodes = variables.get("NNODES", "")
    if per_node.isdecimal():
        count = int(per_node)
        if nodes.isdecimal():
            count *= int(nodes)
        if count:
            return count
    visible = variables.get("CUDA_VISIBLE_DEVICES", "")
    if visible and is_known(visible):
        return visible.count(",") + 1
    return 0


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // max(1, denominator))
