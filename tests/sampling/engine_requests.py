"""Sends requests to an engine, without a trainer around it."""

import asyncio

import numpy as np
from tiny import ALONE, END, make_tokenizer, trainer_for

from surefoot.ops.draw import derive_seed
from surefoot.sampling.base import SamplingParams, run_to_completion
from surefoot.sampling.completion import StopRules

RULES = StopRules(frozenset({END, 20, 21, 22}), make_tokenizer().decode)


def policy_of(folder, world=ALONE, **changes):
    with trainer_for(folder, "sft", world, **changes) as trainer:
        return trainer.policy


def siblings(prompt, count, **params):
    """As (prompt, params)."""
    prompt = np.array(prompt)
    return [(prompt, SamplingParams(derive_seed(prompt.tolist(), sibling), **params)) for sibling in range(count)]


def generate(engine, model, requests, delays=None):
    """Each request arrives after its delay, in turns of the event loop."""

    async def after(delay, request):
        for _ in range(delay):
            await asyncio.sleep(0)
        return await engine.generate(*request)

    async def together():
        return await asyncio.gather(*map(after, delays or [0] * len(requests), requests))

    with engine.serving(model):
        return run_to_completion(together())


def assert_same_samples(got, expected):
    assert [each.tokens.tolist() for each in got] == [each.tokens.tolist() for each in expected]
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.finish_reason == theirs.finish_reason
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)
        np.testing.assert_array_equal(ours.num_kept, theirs.num_kept)
