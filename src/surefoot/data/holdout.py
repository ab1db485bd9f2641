"""Chooses held-out rows by a hash of their prompts, so that no seed, file or order of the rows changes the choice."""

import hashlib
import json
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Self

import numpy as np

from surefoot.data.dataset import DataSet
from surefoot.data.readers.text import column_key
from surefoot.data.rows.digests import plain
from surefoot.data.rows.messages import as_prompt_text, is_conversation
from surefoot.data.rows.task import Task
from surefoot.errors import InputError, log
from surefoot.groups import Example

NO_KEYS = np.empty(0, np.uint64)
IMAGE_BYTES = 2**15
"""How many bytes from each end of an image are hashed, along with its size."""
ROWS_PER_PROMPT = 10
"""From this many rows per prompt, if the task lies outside the prompt, whole rows are hashed."""


@dataclass(frozen=True)
class PromptKeys:
    """Hashes rows so that those with the same prompt get the same key, whatever their shape or system message."""

    columns: tuple[str, ...] = ()
    """The columns that the setting `prompt` names. Only they are hashed, so a later stage may reword the rest."""
    by_row: bool = False

    @classmethod
    def fitting(cls, sets: Sequence[DataSet], task: Task, is_interactive: bool) -> Self:
        """Chooses what identifies a row for the held-out split: its prompt, or all of it if the task lies elsewhere."""
        keys = cls(tuple(sorted(map(column_key, task.columns))))
        examples = [example for data in sets for example in data.examples]
        if not is_interactive and len(set(map(_system_message, examples))) < 2:
            return keys
        prompts = len(np.unique(keys.of(examples)))
        if not is_interactive:
            examples = list({_system_message(example): example for example in examples}.values())
        by_row = prompts == 1 or ROWS_PER_PROMPT * prompts <= len(examples)
        return cls(keys.columns, by_row)

    def of(self, examples: Sequence[Example]) -> np.ndarray:
        """Returns each example's 64-bit hash for the held-out split. Stored runs hold these, so it must not change."""
        return np.frombuffer(b"".join(map(self._digest, examples)), "<u8")  # [rows]

    def _digest(self, example: Example) -> bytes:
        text = " ".join(self._text(example).split())
        digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=8)
        for image in example.images:
            digest.update(_image_sample(image))
        return digest.digest()

    def _text(self, example: Example) -> str:
        prompt = example.prompt
        if self.by_row or not (prompt or example.replies):
            return json.dumps(plain(example.row), sort_keys=True)
        if self.columns:
            by_name = {column_key(name): cell for name, cell in example.row.items()}
            cells = [by_name[name] for name in self.columns if name in by_name]
            if cells and not any(map(is_conversation, cells)):
                return " ".join(map(as_prompt_text, cells))
        content = prompt or example.replies[0].content
        if isinstance(content, str):
            return content
        return " ".join(turn["content"] for turn in content if turn["role"] != "system")


def _system_message(example: Example) -> str:
    if isinstance(example.prompt, list) and example.prompt and example.prompt[0]["role"] == "system":
        return example.prompt[0]["content"]
    return ""


def _image_sample(image: Any) -> bytes:
    if hasattr(image, "tobytes"):
        return image.tobytes()
    if isinstance(image, bytes):
        return b"%d" % len(image) + image[:IMAGE_BYTES] + image[-IMAGE_BYTES:]
    if not isinstance(image, str) or not os.access(image, os.R_OK) or not os.path.isfile(image):
        return ascii(image).encode()
    size = os.path.getsize(image)
    with open(image, "rb") as file:
        head = file.read(IMAGE_BYTES)
        file.seek(max(0, size - IMAGE_BYTES))
        return b"%d" % size + head + file.read()


def choose_held_out(
    sets: Sequence[DataSet], keys: Sequence[np.ndarray], amount: float, trained: np.ndarray
) -> np.ndarray:
    """Picks each data set's held-out rows: the lowest prompt hashes not in `trained`. `amount` is a count or share."""
    chosen = []
    for data, own in zip(sets, keys, strict=True):
        distinct = np.unique(own)
        count = _count(data, amount, len(distinct))
        untrained = np.setdiff1d(distinct, trained, assume_unique=True)
        if len(untrained) < count and len(untrained):
            log.info(f"{data.name}: only {len(untrained)} prompts are held out, as the model has trained on the rest.")
        chosen.append(untrained[:count])
    if not any(map(len, chosen)):
        raise InputError(
            f"eval.holdout={amount:g} finds no row to hold out: an earlier run has trained this model on every prompt "
            "in `data`. Give other rows as eval.data, or give the earlier run the same eval.holdout."
        )
    return np.concatenate(chosen)


def _count(data: DataSet, amount: float, distinct: int) -> int:
    count = int(amount)
    if amount < 1:
        count = max(1, round(amount * distinct))
    if count >= distinct:
        raise InputError(
            f"eval.holdout={amount:g} leaves nothing to train on: {data.name} has {distinct} distinct prompts. "
            "Lower it, or give eval.data."
        )
    return count


def held_out_by_seed(data: DataSet, amount: float, seed: int) -> np.ndarray:
    """Tells for each row whether a run that was stored before version 0.2.0 has held it out."""
    keys = []
    for index, example in enumerate(data.examples):
        if example.prompt:
            keys.append(ascii((example.prompt, example.images)))
        else:
            keys.append(str(index))
    distinct = list(dict.fromkeys(keys))
    chosen = set(random.Random(seed).sample(distinct, _count(data, amount, len(distinct))))
    return np.array([key in chosen for key in keys])


def split(data: DataSet, is_held: np.ndarray) -> tuple[DataSet, DataSet]:
    """Returns the rows to train on, and the held-out rows."""
    train = list(compress(data.examples, ~is_held))
    if not train:
        raise InputError(f"eval.holdout leaves nothing of {data.name} to train on. Lower it, or give eval.data.")
    held = list(compress(data.examples, is_held))
    return DataSet(data.name, data.weight, train, data.skipped.copy(), data.rows_read), DataSet(data.name, 1.0, held)
