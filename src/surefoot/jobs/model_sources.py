"""Finds the folders of the models that a run names, although other runs may have moved, replaced or pruned them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from surefoot.models.saving.kept import KEPT
from surefoot.models.spec import sampled_checksum
from surefoot.runs.stored import StoredRun, final_or_itself

MODEL = "model"


@dataclass(frozen=True)
class KeptModels:
    """The models that a stored run has begun with."""

    run: Path
    settings: dict[str, Any]

    @classmethod
    def of(cls, stored: StoredRun | None) -> Self:
        if stored is None:
            return cls(Path(), {})
        return cls(stored.folder, stored.settings)

    def find(self, role: str, name: str) -> str:
        """Returns the run's own copy of the model that it knows by `name`, or where that has moved, or else `name`.

        A teacher or a reward model may be changed in place, so only one that is gone is taken from the copy.
        """
        exists = Path(name).expanduser().exists()
        if exists and role != MODEL:
            return name
        for stored in self._names(role):
            moved = os.path.normpath(self.run / os.path.relpath(stored, self.settings["output"]))
            if os.path.abspath(os.path.expanduser(name)) not in (os.path.abspath(stored), moved):
                continue
            if (self.run / KEPT / role).is_dir():
                return str(self.run / KEPT / role)
            if not exists and os.path.isabs(stored) and os.path.exists(moved):
                return moved
        return name

    def has_changed(self, name: str) -> bool:
        """Tells whether the model folder `name` now holds other weights than those that the run began with."""
        folder = final_or_itself(Path(name).expanduser())
        kept = Path(self.find(MODEL, name))
        return kept.parent.name == KEPT and sampled_checksum(folder) not in (0, sampled_checksum(kept))

    def _names(self, role: str) -> list[str]:
        names = [reward["name"] for reward in self.settings.get("rewards", ())]
        if role in (MODEL, "teacher"):
            names = [self.settings.get(role)]
        return list(filter(None, names))
