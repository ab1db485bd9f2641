"""Drives the native engine's scheduler through one step's replies, whose lengths are known beforehand."""

from collections.abc import Sequence as SequenceOf
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from surefoot.sampling.base import SamplingParams
from surefoot.sampling.completion import Completion, StopRules
from surefoot.sampling.in_process import Request
from surefoot.sampling.native.drafter import Drafter
from surefoot.sampling.native.scheduler import Limits, Scheduler
from surefoot.sampling.native.sequence import Pass, PassResult, Sequence
from surefoot.simulation.h100 import HOST_SECONDS_PER_ROW, Formula

_END = 0
_RULES = StopRules(frozenset([_END]), str)


class Reply(NamedTuple):
    """What is left to draw of a reply when a step begins."""

    group: int
    drawn: int
    left: int
    limit: int
    """The most tokens that it may draw in this step."""


@dataclass
class Sampling:
    seconds: float = 0.0
    passes: int = 0
    most_rows: int = 0
    """The most replies that were decoded at once."""
    row_passes: int = 0

    @property
    def mean_rows(self) -> float:
        return self.row_passes / max(1, self.passes)


def simulate_sampling(formula: Formula, limits: Limits, prompt: int, replies: SequenceOf[Reply], gpus: int) -> Sampling:
    """Returns what one engine on `gpus` takes for these replies. All prompts have `prompt` tokens."""
    scheduler = Scheduler(limits, Drafter(0, 0))
    left = {}
    for number, reply in enumerate(replies, 1):
        # Siblings share their prompt and nothing else.
        tokens = np.repeat([reply.group + 1, number], [prompt, reply.drawn])
        completion = Completion(SamplingParams(number, reply.limit, group=reply.group), _RULES)
        future: Any = Future()
        sequence = Sequence(Request(tokens, (), completion, future), tokens)
        scheduler.add(sequence)
        left[sequence] = reply.left
    result = Sampling()
    while (scheduled := scheduler.schedule()).chunks:
        result.seconds += _seconds(formula, scheduled, prompt, gpus)
        result.passes += scheduled.steps
        result.row_passes += scheduled.steps * len(scheduled.draws)
        result.most_rows = max(result.most_rows, len(scheduled.draws))
        for draws in scheduled.draws:
            drawn = [draws.sequence.params.seed] * scheduled.steps
            if left[draws.sequence] <= scheduled.steps:
                drawn[left[draws.sequence] - 1] = _END
            left[draws.sequence] -= scheduled.steps
            scheduler.advance(draws, PassResult(drawn, [0.0] * scheduled.steps, []))
    return result


def _seconds(formula: Formula, scheduled: Pass, prompt: int, gpus: int) -> float:
    decoding = [chunk.sequence for chunk in scheduled.chunks if chunk.sequence.is_decoding]
    keys = prompt * len({sequence.params.group for sequence in decoding})
    keys += sum(len(sequence) - prompt + scheduled.steps // 2 for sequence in decoding)
    host = HOST_SECONDS_PER_ROW * len(scheduled.chunks)
    if not scheduled.has_prefill:
        return host + scheduled.steps * formula.decode(len(decoding), keys, gpus)
    prefills = [chunk for chunk in scheduled.chunks if not chunk.sequence.is_decoding]
    pairs = sum(chunk.length * (chunk.start + chunk.length / 2) for chunk in prefills)
    return host + formula.prefill(scheduled.num_tokens, len(scheduled.draws), pairs, keys, gpus)
