import pytest
from rewards.grading import grade, graders, sample

from surefoot.errors import RunError
from surefoot.groups import Score
from surefoot.rewards import FailureLog, status, total

OK, SKIP, ERROR, TIMEOUT = Score(1.0), Score(None), Score(None, "error", "KeyError: 1"), Score(None, "timeout")


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (OK, OK, (1.5, "ok")),
        (OK, SKIP, (2, "ok")),
        (SKIP, SKIP, (None, "ok")),
        (Score(0.0, "timeout"), OK, (-0.5, "timeout")),
        (OK, TIMEOUT, (None, "timeout")),
        (TIMEOUT, ERROR, (None, "error")),
        (OK, ERROR, (None, "error")),
    ],
)
def test_total_and_status(first, second, expected):
    scores = {"a": first, "b": second}
    assert (total(scores, {"a": 2, "b": -0.5}), status(scores)) == expected


def test_a_reward_that_always_raises_stops_the_run_and_shows_its_error_once(caplog):
    def broken(completion):
        return int(completion) + 1

    with graders(broken) as pool, pytest.raises(RunError) as stop:
        FailureLog().record(grade(pool, map(sample, "abcd")))
    assert (str(stop.value) + caplog.text).count("ValueError: invalid literal") == 1
    assert f"{__file__}:{broken.__code__.co_firstlineno + 1}: return int(completion) + 1" in str(stop.value)


def test_each_kind_of_failure_is_shown_once_and_all_are_counted(caplog):
    failures = FailureLog()
    for step in range(10):
        scores = [OK, SKIP, Score(None, "error", f"KeyError: {step}"), Score(None, "error", "OSError: x"), TIMEOUT]
        failures.record({"r": score} for score in scores)
    assert len(caplog.records) == 3 and caplog.text.count("KeyError") == 1
    failures.summary()
    assert caplog.messages[-1] == "The reward r had 20 errors and 10 timeouts in 40 samples."


@pytest.mark.parametrize(
    "steps",
    [
        [[ERROR] * 4 + [SKIP] * 4],
        [[ERROR]] * 4,
        [[TIMEOUT] * 64] * 3,
        [[TIMEOUT]] * 8,
        [[OK], [ERROR] * 8, [ERROR] * 8, [OK], [ERROR] * 8, [SKIP], [ERROR] * 8, [ERROR] * 8],
    ],
)
def test_the_run_stops_at_exactly_the_last_step(steps):
    failures = FailureLog()
    for step in steps[:-1]:
        failures.record({"r": score, "slow answers": Score(0.0, "timeout")} for score in step)
    with pytest.raises(RunError, match="The reward r failed"):
        failures.record({"r": score} for score in steps[-1])
