"""Checkpoints: tensors through torch.distributed.checkpoint, and a manifest with the rest. See docs/scaling.md."""

import json
import os
import shutil
import warnings
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from surefoot.errors import InputError, RunError, first_line, log
from surefoot.parallel.world import World
from surefoot.runs.checkpoint_index import SafeReader
from surefoot.runs.folder import carry_users_files, replace_folder
from surefoot.runs.stored import MANIFEST, checkpoints_in, run_folder_of

FORMAT = 1
_BEFORE_THEY_EXISTED: dict[str, Any] = {"add_tokens": [], "lora.modules_to_save": []}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    score: float | None
    identity: dict[str, Any]
    """What must be equal for a run to resume from it."""
    state: dict[str, Any]


@dataclass
class CheckpointManager:
    folder: Path
    world: World
    keep: int = 2

    def save(self, saved: Checkpoint, tensors: Mapping[str, Tensor], spared: Collection[int | None] = ()) -> None:
        """Saves a checkpoint atomically, and then deletes all but the newest `keep` and the `spared` steps."""
        staging = self.folder / ".partial"
        self.world.on_main(lambda: shutil.rmtree(staging, ignore_errors=True))
        try:
            with _without_single_process_warning():
                dcp.save(dict(tensors), checkpoint_id=staging, no_dist=self.world.size == 1)
            names = self.world.on_main(lambda: sorted(path.name for path in staging.iterdir()))
            files = self._checksums(staging, names)
            if len(files) < len(names):
                raise FileNotFoundError("a worker cannot see all of the checkpoint's files")
            self.world.on_main(lambda: self._publish(staging, saved, files))
            self.world.on_main(lambda: self._prune(staging, spared))
        except (OSError, dcp.CheckpointException) as error:
            cause: BaseException = error
            if isinstance(error, dcp.CheckpointException):
                cause, _ = next(iter(error.failures.values()))
            if not isinstance(cause, OSError | RuntimeError):
                raise
            self.world.on_main(lambda: shutil.rmtree(staging, ignore_errors=True))
            outlook = "There is no earlier checkpoint, so the same command starts again."
            if steps := self.steps():
                outlook = f"The checkpoint of step {steps[-1]} is intact, and the same command resumes from it."
            raise RunError(
                f"Could not save step {saved.step} in {self.folder} ({first_line(cause)}). Is the disk full? {outlook}"
            ) from None

    def copy(self, source: Path, saved: Checkpoint) -> None:
        """Copies another run's checkpoint tensors under a manifest of this run's. One worker calls this."""
        staging = self.folder / ".partial"
        shutil.rmtree(staging, ignore_errors=True)
        manifest = _read_manifest(source)
        assert manifest
        try:
            staging.mkdir(parents=True)
            for name in manifest["files"]:
                shutil.copyfile(source / name, staging / Path(name).name)
            self._publish(staging, saved, manifest["files"])
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, oldest first."""
        return self.world.on_main(lambda: list(checkpoints_in(self.folder)))

    def path_of(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"

    def _checksums(self, folder: Path, names: list[str]) -> dict[str, int]:
        """Returns the checksums of those files that exist. Each worker reads its share of them."""
        own = [name for name in names[self.world.rank :: self.world.size] if (folder / name).is_file()]
        checksums: dict[str, int] = {}
        for part in self.world.on_all(lambda: {name: _checksum(folder / name) for name in own}):
            checksums |= part
        return checksums

    def _publish(self, staging: Path, saved: Checkpoint, files: dict[str, int]) -> None:
        record = {
            "step": saved.step,
            "score": saved.score,
            "identity": saved.identity,
            "state": saved.state,
            "files": files,
        }
        with (staging / MANIFEST).open("w") as file:
            json.dump({"format": FORMAT, **record, "checksum": _record_checksum(record)}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        replace_folder(staging, saved.path)

    def _prune(self, trash: Path, spared: Collection[int | None]) -> None:
        for step, path in list(checkpoints_in(self.folder).items())[: -self.keep]:
            if step not in spared:
                carry_users_files(path, path.with_name(f"left-in-{path.name}"))
                # Renamed first, so that a kill leaves no half-deleted checkpoint.
                shutil.rmtree(path.rename(trash))

    def newest(self) -> Checkpoint | None:
        """Returns the newest checkpoint that is whole. Damaged ones that are newer are moved out of the way."""
        paths = [self.path_of(step) for step in reversed(self.steps())]
        for index, path in enumerate(paths):
            saved = self.verify(path)
            if saved:
                for damaged in paths[:index]:
                    self.world.on_main(partial(replace_folder, damaged, damaged.with_name(f"damaged-{damaged.name}")))
                return saved
        if paths:
            raise RunError(
                f"Every checkpoint in {self.folder} is damaged. Restore one, or start again in another folder."
            )
        return None

    def verify(self, path: Path) -> Checkpoint | None:
        manifest = self.world.on_main(lambda: _read_manifest(path))
        wrong = [MANIFEST]
        if manifest:
            found = self._checksums(path, sorted(manifest["files"]))
            wrong = [name for name, checksum in manifest["files"].items() if found.get(name) != checksum]
        if wrong or manifest is None:
            log.warning(f"The checkpoint {path} is damaged ({', '.join(wrong)}), and is not used.")
            return None
        return Checkpoint(path, manifest["step"], manifest["score"], manifest["identity"], manifest["state"])

    def load(self, saved: Checkpoint, tensors: Mapping[str, Tensor]) -> None:
        reader = SafeReader(saved.path)
        self.world.on_all(lambda: bool(reader.read_metadata()))
        with _without_single_process_warning():
            dcp.load(dict(tensors), storage_reader=reader, no_dist=self.world.size == 1)

    def read(self, saved: Checkpoint, prefix: str) -> dict[str, Tensor]:
        """Returns a checkpoint's tensors whose names begin with `prefix`, whole and on the host."""
        reader = SafeReader(saved.path)
        tensors = {}
        for name, stored in reader.read_metadata().state_dict_metadata.items():
            if name.startswith(prefix):
                tensors[name] = torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")
        if tensors:
            with _without_single_process_warning():
                dcp.load(tensors, storage_reader=reader, no_dist=True)
        return tensors


def open_checkpoint(path: Path, world: World) -> Checkpoint:
    """Returns the checkpoint at `path`, or the newest whole one of the run there, without changing the run."""
    path = path.resolve()
    run = run_folder_of(path)
    checkpoints = CheckpointManager(run / "checkpoints", world)
    candidates = [checkpoints.path_of(step) for step in reversed(checkpoints.steps())]
    if not candidates or not (run / "config.yaml").is_file():
        raise InputError(f"{path} is no run with a checkpoint, and no checkpoint beside its run's config.yaml.")
    if path.parent == checkpoints.folder:
        if path not in candidates:
            raise InputError(
                f"There is no checkpoint {path}. The run has {', '.join(each.name for each in reversed(candidates))}."
            )
        candidates = [path]
    for candidate in candidates:
        if saved := checkpoints.verify(candidate):
            return saved
    raise RunError(f"{path} is damaged. Take another checkpoint.")


def differences(saved: Checkpoint, identity: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Returns the old and new value of each fact that must not change on resume, but differs from the checkpoint's."""
    found = {}
    for key, old in (_BEFORE_THEY_EXISTED | saved.identity).items():
        new = identity.get(key, old)
        if new != old:
            found[key] = (old, new)
    return found


def check_same_run(saved: Checkpoint, identity: Mapping[str, Any]) -> None:
    changes = []
    for key, (old, new) in differences(saved, identity).items():
        changes.append(f"{key} was {old}, and is now {new}")
    if changes:
        raise InputError(
            f"output={saved.path.parent.parent} holds another run, at step {saved.step}: {'; '.join(changes)}. "
            "Undo that to resume it, or choose another output folder. There, resume_from can go on from this one."
        )


def _read_manifest(path: Path) -> dict[str, Any] | None:
    """Returns a checkpoint's manifest, or None if it is missing or damaged."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version = manifest.pop("format")
        if version <= FORMAT:
            stored_checksum = manifest.pop("checksum")
            if stored_checksum != _record_checksum(manifest):
                return None
            return manifest
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    raise InputError(f"{path} has format {version}, and this surefoot reads formats up to {FORMAT}. Upgrade surefoot.")


def _record_checksum(record: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum


@contextmanager
def _without_single_process_warning() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield
