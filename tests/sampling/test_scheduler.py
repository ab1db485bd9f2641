"""When the scheduler looks at its sequences, and when it lets more join. No model is needed for that."""

from concurrent.futures import Future

import numpy as np
from engine_requests import RULES

from surefoot.sampling.base import SamplingParams
from surefoot.sampling.completion import Completion
from surefoot.sampling.in_process import Request
from surefoot.sampling.native.drafter import Drafter
from surefoot.sampling.native.scheduler import Limits, Scheduler
from surefoot.sampling.native.sequence import PassResult, Sequence


def add(scheduler, max_tokens):
    prompt = np.array([30, 31])
    request = Request(prompt, (), Completion(SamplingParams(0, max_tokens), RULES), Future())
    scheduler.add(Sequence(request, prompt))


def run_pass(scheduler, token_at=lambda position: 100 + position):
    scheduled = scheduler.schedule()
    for draws in scheduled.draws:
        count = len(draws.rows) * scheduled.steps
        tokens = [token_at(len(draws.sequence) + index) for index in range(count)]
        scheduler.advance(draws, PassResult(tokens, [-1.0] * count, [1] * count))
    return scheduled


def prefills_of_a_queue(admission_steps):
    """As one sequence ends in each step, another is waiting for its row."""
    scheduler = Scheduler(Limits(10**5, 64, 999, admission_steps=admission_steps), Drafter(0, 128))
    for index in range(128):
        add(scheduler, min(2 + index, 70))
    prefills = 0
    while scheduler.waiting:
        prefills += run_pass(scheduler).has_prefill
    return prefills


def test_waiting_sequences_join_in_batches():
    assert prefills_of_a_queue(admission_steps=0) > 60
    assert prefills_of_a_queue(admission_steps=64) <= 10


def test_a_lone_arrival_waits_only_if_the_last_prefill_was_recent():
    scheduler = Scheduler(Limits(10**5, 64, 999, decode_steps=4, admission_steps=8), Drafter(0, 128))
    for _ in range(32):
        add(scheduler, 100)
    run_pass(scheduler)
    add(scheduler, 100)
    assert [run_pass(scheduler).has_prefill for _ in range(5)] == [False, False, True, False, False]
    add(scheduler, 100)
    assert run_pass(scheduler).has_prefill


def test_looks_grow_rare_while_nothing_is_drafted():
    scheduler = Scheduler(Limits(999, 8, 64, decode_steps=8), Drafter(4, 128))
    add(scheduler, 200)
    run_pass(scheduler)
    assert [run_pass(scheduler).steps for _ in range(9)] == [1, 1, 2, 3, 4, 6, 8, 8, 8]
    run_pass(scheduler, lambda position: 99)
    drafting = run_pass(scheduler)  # Its draft is wrong, and leaves nothing to draft from.
    assert drafting.draws[0].draft and drafting.steps == 1
    assert run_pass(scheduler).steps == 1
