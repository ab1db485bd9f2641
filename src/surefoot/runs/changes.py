"""A change to a run's settings, code or held-out rows when it resumes, and which earlier numbers still compare."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from surefoot.config.parse import settings_matching
from surefoot.redaction import hide_secrets

LENGTH = ("steps", "epochs")
_OBJECTIVE = "rewards environment agent tools loss.* shaping.* rollout.temperature rollout.max_tokens"


@dataclass(frozen=True)
class Change:
    step: int
    """The first step that ran with the change."""
    name: str
    """What changed: a setting's name, or words such as "the code of the reward brief"."""
    old: Any
    new: Any
    affects_scores: bool
    """Whether evaluations before and after the change measure different things."""

    @property
    def text(self) -> str:
        if " " in self.name:
            return f"{self.name} has changed"
        return f"{self.name} was {_shown(self.old)}, and is now {_shown(self.new)}"

    @property
    def message(self) -> str:
        message = f"After step {self.step - 1}, from step {self.step} on: {self.text}."
        if self.affects_scores:
            message += " Earlier evaluation scores are not compared with later ones."
        return message


def _shown(value: Any) -> str:
    return json.dumps(hide_secrets(value), ensure_ascii=False).strip('"')


def first_step_of_objective(recorded: Sequence[Mapping[str, Any]]) -> int:
    """Returns the step at which the objective last changed. Earlier losses and rewards were on another scale."""
    first = 0
    for change in recorded:
        if " " in change["name"] or change["name"] in settings_matching(_OBJECTIVE):
            first = max(first, change["step"])
    return first


def differing_digests(old: Mapping[str, str], new: Mapping[str, str]) -> tuple[str, str] | None:
    """Returns the old and new hash of a run's code or data if they differ. Each is keyed by its hashing method."""
    for way, digest in new.items():
        if way in old:
            if old[way] == digest:
                return None
            return old[way], digest
    for old_way, old_digest in old.items():
        for way, digest in new.items():
            if old_way.split()[-1] == way.split()[-1]:  # In one Python version, a closure has replaced a file.
                return old_digest, digest
    return None
