import json

import pytest
from rewards.grading import grade, graders, sample, values

from surefoot.errors import InputError
from surefoot.groups import Score
from surefoot.rewards.builtin import Exact, Format, Math

TESTS = {"inputs": ["2\n"], "outputs": ["4\n"]}


@pytest.fixture(scope="module")
def pool():
    with graders(["math", "cosine", "exact", "format", "repetition"], timeout=10) as pool:
        yield pool


@pytest.mark.parametrize(
    ("name", "completion", "gold", "value"),
    [
        ("exact", " New  York\n", "New York", 1),
        ("exact", "new york", "New York", 0),
        ("exact", "<think>b</think> <answer> a </answer>", ["c", "a"], 1),
        ("exact", "a or b", "a", 0),
        ("exact", "b", '["a", "b"]', 1),
        ("exact", "2", "[2, 7]", 0),
        ("exact", "0", 0, 1),
        ("math", r"\boxed{0}", 0, 1),
        ("math", r"\boxed{1}", 0, 0),
        ("format", "<think>a\nb</think>\n<answer>c</answer>\n", "1", 1),
        ("format", "<think>a</think><answer>c</answer><answer>d</answer>", "1", 0),
        ("format", "<answer>c</answer>", "1", 0),
        ("repetition", "a b c A B C a", "1", -0.4),
        ("repetition", "a a", "1", 0),
    ],
)
def test_values(pool, name, completion, gold, value):
    assert grade(pool, [sample(completion, gold)])[0][name].value == pytest.approx(value)


def test_cosine_follows_its_formula(pool):
    samples = [sample(rf"\boxed{{{x}}}", 4, tokens=(1,) * n, max_tokens=6) for x in (4, 5) for n in (2, 3, 6, 9)]
    expected = [0.875, 0.75, 0.5, 0.5, -0.375, -0.25, 0, 0]
    assert [scores["cosine"].value for scores in grade(pool, samples)] == pytest.approx(expected)


def test_a_200_kb_reply_is_graded(pool):
    reply = "<think>" + "</think><answer>1 + " * 10_000 + r"</think> So it is \boxed{4}"
    scores = grade(pool, [sample(reply, "4")])[0]
    assert (scores["math"].value, scores["math"].status, scores["format"]) == (1, "ok", Score(0.0))


def test_a_power_tower_does_not_hold_up_the_others():
    answers = [r"9^{9^{9^{9}}}", *map(str, range(15))]
    with graders("math", timeout=1) as pool:
        scores = [one["math"] for one in grade(pool, [sample(rf"\boxed{{{answer}}}", "7") for answer in answers])]
    assert [score.value for score in scores] == [answer == "7" for answer in answers]
    assert {score.status for score in scores[1:]} == {"ok"}


def test_maths_that_has_to_be_killed_counts_as_wrong():
    def jam_the_grader():
        import time

        from surefoot.rewards import maths

        maths.grade = lambda completion, gold: time.sleep(60)

    with graders([jam_the_grader, "math"], timeout=0.3) as pool:
        score = grade(pool, [sample("4", "4")])[0]["math"]
    assert (score.value, score.status) == (0, "timeout")


def test_unreadable_golds_are_reported_before_training(pool):
    examples = [sample("", gold).example for gold in [0, "", "1/2", None, "", TESTS] * 50]
    reported = pool.check(examples)
    assert [example.gold for example, _ in reported] == ["", None, ""] * 50
    assert all(reason for _, reason in reported)
    with pytest.raises(InputError, match=r"math needs a gold answer, and no row has one\. The columns are: result"):
        pool.check([sample("", result="4").example])
    with pytest.raises(InputError, match="applies to no row"):
        pool.check([sample("", TESTS).example])


def test_mixed_rows_go_to_their_own_grader():
    program = "```python\nprint(int(input()) * 2)\n```"
    samples = [sample("4", "4"), sample(program, TESTS), sample(program, "no tests", ability="code")]
    with graders(["exact", "code"]) as pool:
        assert [example for example, _ in pool.check([one.example for one in samples])] == [samples[2].example]
        assert pool.check([samples[0].example]) == []
        assert list(map(values, grade(pool, samples))) == [
            {"exact": 1, "code": None},
            {"exact": None, "code": 1},
            {"exact": None, "code": None},
        ]


@pytest.mark.parametrize(
    "gold",
    [
        {"target": ["Oslo", "7"]},
        {"answers": {"text": ["7"], "answer_start": [3]}},
        json.dumps({"target": ["Oslo", "7"]}),
        [["Oslo"], ["7"]],
        [{"role": "assistant", "content": "7", "reasoning_content": "Not 3."}],
        "<think>Not 3.</think>7",
    ],
)
def test_a_gold_answer_in_a_container(gold):
    for reward in (Exact(), Math()):
        assert [reward.grade(sample(reply, gold)).value for reply in ("7", "3")] == [1, 0]


@pytest.mark.parametrize("gold", [{"city": "Oslo"}, [{"city": "Oslo"}], b"Oslo"])
def test_a_gold_answer_that_cannot_be_read_is_an_error(gold):
    for reward in (Exact(), Math()):
        assert reward.check_gold(gold) and reward.grade(sample("Oslo", gold)).status == "error"


@pytest.mark.parametrize(
    "response",
    [
        "Not 3.</think><answer>7</answer>",
        "<|channel|>analysis<|message|>Not 3.<|end|><|start|>assistant<|channel|>final<|message|><answer>7</answer>",
    ],
)
def test_a_saved_response_is_read_without_its_prompt(response):
    assert [reward.grade(sample(response, "7")).value for reward in (Exact(), Math(), Format())] == [1, 1, 1]
