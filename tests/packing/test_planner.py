from collections import Counter
from itertools import combinations

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_trees import random_groups
from tiny import ALONE, group_of

from surefoot.groups import Leaf
from surefoot.learner.microbatches import MicrobatchRunner
from surefoot.packing.pack import pack
from surefoot.packing.planner import GroupShape, plan_micro_batches

replies = st.lists(st.integers(1, 40).map(lambda length: [Leaf(length)]), max_size=9)
shapes = st.lists(st.builds(GroupShape, st.integers(0, 40), replies), max_size=12)
quick = settings(max_examples=200, derandomize=True, deadline=None)


def items_of(plan):
    return [item for own in plan for batch in own for item in batch]


@quick
@given(shapes, st.integers(1, 9), st.integers(1, 200), st.booleans())
def test_every_trajectory_is_planned_once_within_the_budget(shapes, workers, budget, packed):
    plan = plan_micro_batches(shapes, workers, budget, packed=packed)
    assert len(plan) == workers
    planned = Counter((item.group, sibling) for item in items_of(plan) for sibling in item.siblings)
    assert planned == Counter((at, own) for at, shape in enumerate(shapes) for own in range(len(shape.trajectories)))
    for batch in (batch for own in plan for batch in own):
        tokens = 0
        for item in batch:
            shape = shapes[item.group]
            tokens += shape.prompt_len + sum(shape.trajectories[sibling][0].length for sibling in item.siblings)
        assert (packed and tokens <= budget) or sum(len(item.siblings) for item in batch) <= 1


@quick
@given(st.integers(0, 999), st.integers(1, 120), st.booleans())
def test_a_pass_over_a_tree_is_within_the_budget_or_one_sequence(seed, budget, paired):
    groups = random_groups(seed)[0]
    for batch in MicrobatchRunner(ALONE, budget, 1, False).schedule(groups, True, paired).batches():
        assert all(len(given.tokens) <= budget or len(given.sequences) == 1 for given in batch.inputs)
        predicted = torch.cat([given.batch_indices for given in batch.inputs])
        assert sorted(predicted.tolist()) == list(range(len(batch.targets)))


@quick
@given(shapes, st.integers(1, 5), st.integers(1, 200))
def test_each_two_siblings_meet_once_when_paired(shapes, workers, budget):
    items = items_of(plan_micro_batches(shapes, workers, budget, paired=True))
    met = Counter((item.group, pair) for item in items for pair in combinations(item.siblings, 2))
    everyone = [
        (at, pair) for at, shape in enumerate(shapes) for pair in combinations(range(len(shape.trajectories)), 2)
    ]
    assert met == Counter(everyone)


@quick
@given(shapes, st.integers(2, 9), st.integers(1, 200))
def test_workers_differ_by_at_most_one_item(shapes, workers, budget):
    plan = plan_micro_batches(shapes, workers, budget)
    loads = [sum(item.num_tokens for item in items_of([own])) for own in plan]
    assert max(loads) - min(loads) <= max((item.num_tokens for item in items_of(plan)), default=0)


def test_five_rows_of_six_tokens_under_a_budget_of_ten():
    (own,) = plan_micro_batches([GroupShape(2, [[Leaf(4)]])] * 5, 1, 10)
    assert [sum(item.num_tokens for item in batch) for batch in own] == [6] * 5


@quick
@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=5), min_size=1, max_size=8), st.integers(30, 90))
def test_a_common_prefix_is_fed_once_and_counts_towards_the_budget(endings, budget):
    groups = [group_of([7] * 20 + ending, [3, 4], [5, 6, 2]) for ending in endings]
    schedule = MicrobatchRunner(ALONE, budget, 30, False).schedule(groups, packed=True)
    inputs = [given for batch in schedule.batches() for given in batch.inputs]
    assert all(len(given.tokens) <= budget and (given.tokens == 7).sum() == 20 for given in inputs)
    assert len(inputs) <= -(-len(groups) // ((budget - 20) // 10))


def test_the_last_prompt_token_predicts_each_siblings_first():
    group = group_of([10, 11], [20, 21, 22], [30], [40, 41])
    (given,) = pack([group], plan_micro_batches([GroupShape.of(group)], 1, 99)[0][0], torch.device("cpu")).inputs
    assert given.tokens.tolist() == [10, 11, 20, 21, 40]
    assert given.positions.tolist() == [0, 1, 2, 3, 2]
    assert given.layout.subtree_end.tolist() == [5, 5, 4, 4, 5]
    assert given.tokens[given.logit_indices].tolist() == [11, 20, 21, 11, 11, 40]
    assert given.targets.tolist() == [20, 21, 22, 30, 40, 41]
