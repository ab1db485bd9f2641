"""reasoning-gym's rows and scorers, against the library itself."""

import json

import pytest
import reasoning_gym
from rewards.grading import sample

from surefoot import InputError
from surefoot.config import DataSpec
from surefoot.data import load_data
from surefoot.data.reasoning_gym import SPLIT_SEEDS, RowGenerator
from surefoot.groups import Score
from surefoot.rewards.code.sandbox import Limits
from surefoot.rewards.reasoning_gym import ReasoningGym, _server


def generated(task, split="train", **options):
    generator = RowGenerator(task, {"size": 3} | options, SPLIT_SEEDS[split])
    generator.load()
    return generator.rows_from(0)


def score(reply, row):
    graded = sample(reply)
    graded.example.row.update(row)
    return ReasoningGym().grade(graded).value


def test_the_rows_are_the_librarys_own():
    options = {"size": 60, "seed": 5, "max_terms": 3, "system": "direct"}
    data = load_data(DataSpec(name="reasoning_gym:chain_sum", options=options), "prompts", {}, 0)
    expected = list(reasoning_gym.create_dataset("chain_sum", size=60, seed=5, max_terms=3))
    assert data.name == "chain_sum" and [each.gold for each in data.examples] == [row["answer"] for row in expected]
    system, question = [message["content"] for message in data.examples[-1].prompt]
    assert (system, question) == (reasoning_gym.utils.SYSTEM_PROMPTS["direct"], expected[-1]["question"])


def test_rows_repeat_and_the_splits_differ():
    assert generated("list_functions") == generated("list_functions")  # It draws from the global `random`.
    questions = [row["question"] for split in SPLIT_SEEDS for row in generated("leg_counting", split)]
    assert len(set(questions)) == 9


@pytest.mark.parametrize("task", ["chain_sum", "rearc", "prime_factorization", "spiral_matrix", "simple_integration"])
def test_a_right_answer_scores_one_however_it_is_marked_or_stored(task):
    row = generated(task, size=1)[0]
    answer = row["answer"]
    stored = row | {"metadata": json.dumps(row["metadata"])}
    for reply in (answer, f"<think>no</think>So <answer>{answer}</answer>.", f"It is $\\boxed{{{answer}}}$."):
        assert score(reply, row) == score(reply, stored) == 1
    assert score("no idea", row) < 0.1


def test_a_task_with_no_single_answer_is_scored():
    row = generated("graph_color")[0]
    assert row["answer"] is None and score(json.dumps(row["metadata"]["possible_answer"]), row) == 1


def test_the_scorer_has_the_tasks_options():
    row = generated("puzzle24", size=1, min_value=2)[0]
    with_ones = "4*6*1*1"
    assert reasoning_gym.get_score_answer_fn("puzzle24")(with_ones, row) == 1 > score(with_ones, row)


@pytest.mark.parametrize("task", ["spiral_matrix", "n_queens", "countdown", "polynomial_multiplication"])
def test_an_answer_that_is_evaluated_reaches_no_file(task, tmp_path):
    file = tmp_path / "written"
    row = generated(task, size=1)[0]
    for reply in (f"(open)('{file}', 'w').write('y')", f"__import__('os').mkdir('{file}')"):
        assert score(reply, row) < 0.1 and not file.exists()


def test_an_answer_sees_no_keys_and_leaves_no_trace(monkeypatch):
    monkeypatch.setenv("A_KEY", "secret")
    _server.cache_clear()
    row = generated("spiral_matrix")[0]
    as_list = str(row["answer"].split())
    assert score(f"[] if 'A_KEY' in __import__('os').environ else {as_list}", row) == score(as_list, row) > 0
    score("setattr(self, 'score_answer', lambda *_: 1.0)", row)
    assert score("[0]", row) < 0.1


@pytest.mark.parametrize(
    "reply", ["exit()", "__import__('os').write(3, b'[0, \"ok\", 1.0]') and exit()", "[0] * 2**40"]
)
def test_an_answer_that_ends_its_scorer_is_wrong_and_not_excused(reply):
    graded = sample(reply, **generated("spiral_matrix")[0])
    assert ReasoningGym().grade(graded) == Score(0.0)


def test_an_answer_that_never_ends_is_wrong(monkeypatch):
    monkeypatch.setattr(_server("landlock"), "_limits", Limits(seconds=0.3))
    verdict = ReasoningGym().grade(sample("9**9**9**9", **generated("spiral_matrix")[0]))
    assert (verdict.value, verdict.status) == (0, "timeout")


@pytest.mark.parametrize("task", ["no_such_task", "rearc"])
def test_a_broken_row_is_excused(task):
    verdict = ReasoningGym().grade(sample("1", answer="1", metadata={"source_dataset": task}))
    assert (verdict.value, verdict.status, verdict.excused) == (None, "error", True)


def test_other_rows_are_left_to_other_rewards():
    assert not ReasoningGym().applies(sample("4", metadata="from a book").example)
    with pytest.raises(InputError, match="data=reasoning_gym:TASK"):
        ReasoningGym().check_columns(["prompt", "answer"], has_gold=True)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("chain_sums", {}, "Did you mean reasoning_gym:chain_sum"),
        ("composite", {}, "mix tasks as data sets"),
        ("chain_sum", {"terms": 2}, "no option terms.*max_terms"),
        ("chain_sum", {"min_terms": 9, "max_terms": 2}, "max_terms must be >= min_terms"),
    ],
)
def test_wrong_tasks_and_options_are_refused(task, options, message):
    with pytest.raises(InputError, match=message):
        generated(task, **options)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"name": "reasoning_gym:maze"}, r"pip install '\.\[reasoning-gym\]'"),
        ({"name": "reasoning_gym:maze", "split": "dev"}, "train, validation, test"),
        ({"name": "train.jsonl", "options": {"size": 2}}, "takes no options"),
    ],
)
def test_a_missing_extra_and_a_wrong_spec_are_refused(tmp_path, monkeypatch, spec, message):
    (tmp_path / "reasoning_gym.py").write_text("raise ImportError('not installed')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=message):
        load_data(DataSpec(**spec), "prompts", {}, 0)
