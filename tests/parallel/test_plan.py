from collections import Counter
from itertools import combinations
from types import SimpleNamespace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import ALONE, group_of

from surefoot.parallel.pack import pack, shape_of
from surefoot.parallel.plan import Shape, plan
from surefoot.training.passes import Passes

shapes = st.lists(st.builds(Shape, st.integers(0, 40), st.lists(st.integers(1, 40), max_size=9)), max_size=12)
quick = settings(max_examples=200, derandomize=True, deadline=None)


def pieces_of(plans):
    return [piece for own in plans for batch in own for piece in batch]


@quick
@given(shapes, st.integers(1, 9), st.integers(1, 200), st.booleans())
def test_every_completion_is_planned_once_within_the_budget(shapes, workers, budget, packed):
    plans = plan(shapes, workers, budget, packed=packed)
    assert len(plans) == workers and len({len(own) for own in plans}) == 1
    planned = Counter((piece.group, sibling) for piece in pieces_of(plans) for sibling in piece.siblings)
    assert planned == Counter((at, own) for at, shape in enumerate(shapes) for own in range(len(shape.completions)))
    for batch in (batch for own in plans for batch in own):
        tokens = sum(shapes[p.group].prompt + sum(shapes[p.group].completions[s] for s in p.siblings) for p in batch)
        assert (packed and tokens <= budget) or sum(len(piece.siblings) for piece in batch) <= 1


@quick
@given(shapes, st.integers(1, 5), st.integers(1, 200))
def test_each_two_siblings_meet_once_when_paired(shapes, workers, budget):
    pieces = pieces_of(plan(shapes, workers, budget, paired=True))
    met = Counter((piece.group, pair) for piece in pieces for pair in combinations(piece.siblings, 2))
    everyone = [
        (at, pair) for at, shape in enumerate(shapes) for pair in combinations(range(len(shape.completions)), 2)
    ]
    assert met == Counter(everyone)


@quick
@given(shapes, st.integers(2, 9), st.integers(1, 200))
def test_workers_differ_by_at_most_one_piece(shapes, workers, budget):
    plans = plan(shapes, workers, budget)
    loads = [sum(piece.tokens for piece in pieces_of([own])) for own in plans]
    assert max(loads) - min(loads) <= max((piece.tokens for piece in pieces_of(plans)), default=0)


def test_five_rows_of_six_tokens_under_a_budget_of_ten():
    (own,) = plan([Shape(2, [4])] * 5, 1, 10)
    assert [sum(piece.tokens for piece in batch) for batch in own] == [6] * 5


@quick
@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=5), min_size=1, max_size=8), st.integers(30, 90))
def test_a_common_opening_is_fed_once_and_counts_towards_the_budget(endings, budget):
    groups = [group_of([7] * 20 + ending, [3, 4], [5, 6, 2]) for ending in endings]
    batches = list(
        Passes(ALONE, budget, 30, False).batches(groups, SimpleNamespace(network=SimpleNamespace(packed=True)))
    )
    assert all(len(batch.tokens) <= budget and (batch.tokens == 7).sum() == 20 for batch in batches)
    assert len(batches) <= -(-len(groups) // ((budget - 20) // 10))


def test_the_last_prompt_token_predicts_each_siblings_first():
    group = group_of([10, 11], [20, 21, 22], [30], [40, 41])
    batch = pack([group], plan([shape_of(group)], 1, 99)[0][0], torch.device("cpu"))
    assert batch.tokens.tolist() == [10, 11, 20, 21, 40]
    assert batch.positions.tolist() == [0, 1, 2, 3, 2]
    assert batch.tokens[batch.sources].tolist() == [11, 20, 21, 11, 11, 40]
    assert batch.targets.tolist() == [20, 21, 22, 30, 40, 41]
