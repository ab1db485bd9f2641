"""Decides which special tokens a LoRA run must be able to write. Those that the head cannot tell apart are trained."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np

from surefoot.groups import trajectories_of
from surefoot.jobs.loading import WRITTEN_TOKENS
from surefoot.jobs.setup import JobSetup
from surefoot.runs.stored import MANIFEST, checkpoints_in


def written_token_ids(setup: JobSetup) -> list[int]:
    """Returns the special tokens that a LoRA policy must learn to emit. A resumed run keeps its original list."""
    config = setup.config
    inputs = setup.inputs
    if not (setup.trains and config.lora.rank) or config.algorithm == "reward":
        return []
    if setup.stored and inputs.train:
        return _stored_ids(setup.stored.folder)
    if config.online and config.rollout.engine == "vllm":  # It loads plain LoRA matrices only.
        return []
    template = inputs.encoder.template
    tokenizer = template.tokenizer
    written = set()
    for data in (*inputs.train, *inputs.pretrain):
        for trajectory in trajectories_of(data.known_groups):
            written.update(np.unique(trajectory.tokens[trajectory.loss_mask]).tolist())
    # A model that only learns from its own samples can end them with its end-of-text token, if that is another.
    if not inputs.train or template.end == tokenizer.eos_token:
        written.update(template.stop_ids(None))
    return sorted(written.intersection(tokenizer.convert_tokens_to_ids(template.specials)))


def _stored_ids(run: Path) -> list[int]:
    for checkpoint in checkpoints_in(run / "checkpoints").values():
        with suppress(OSError, ValueError, LookupError, TypeError):  # Opening the run reports a damaged one.
            return json.loads((checkpoint / MANIFEST).read_bytes())["identity"].get(WRITTEN_TOKENS, [])
    return []
