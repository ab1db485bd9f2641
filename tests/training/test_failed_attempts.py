"""Every attempt counts: in the score, in the update and wherever a score is shown."""

import json
import math
import random
from statistics import stdev

import numpy as np
import pytest
from tiny import FULL_GRID, rows_for, settings_for, trainer_for
from toy_failures import AGENT_WAYS, fate

import surefoot
from surefoot.algorithms import choose_algorithm
from surefoot.config import load_config
from surefoot.groups import Example, Group, Score, Trajectory
from surefoot.reporting.comparison import compare_runs
from surefoot.reporting.metrics import evaluation_metrics
from surefoot.rewards import with_rewards
from surefoot.runs.folder import read_lines
from surefoot.runs.ranking import Ranking

CRASH = Score(None, "error")
OUTAGE = Score(None, "error", excused=True)


def worth_of_rewards(sample, salt):
    """(reward, whether it is solved), or None for a failure."""
    ways = [fate(sample["completion"], f"{name} {salt}") for name in ("reward", "environment")]
    if set(ways) <= {"right", "wrong"}:
        return ways.count("right"), ways[0] == "right"


def worth_of_episode(sample, salt):
    way = fate(sample["turns"][1]["content"], salt, AGENT_WAYS)
    return {"right": (1, True), "wrong": (0, False)}.get(way)


KINDS = {
    "rewards": (
        {"rewards": "toy_failures:fragile", "environment": "toy_failures:Fragile", "turns.timeout": 1},
        worth_of_rewards,
    ),
    "agent": ({"rewards": "exact", "agent": "toy_failures:fragile_agent", "turns.most": 3}, worth_of_episode),
}


@pytest.mark.parametrize(
    ("kind", "workers"), [("rewards", 1), ("rewards", 2), ("agent", 1), pytest.param("agent", 2, marks=FULL_GRID)]
)
def test_the_score_is_that_with_failures_as_unsolved(llama, tmp_path, kind, workers):
    own, worth_of = KINDS[kind]
    rng = random.Random(workers)
    rows = [row | {"salt": rng.random(), "answer": "1"} for row in rows_for("grpo", 12, seed=workers)]
    settings = settings_for(llama, data=rows, workers=workers, output=tmp_path, **own)
    result = surefoot.evaluate(**settings, grading={"timeout": 1, "workers": 2})
    samples = read_lines(tmp_path / "samples" / "eval-data.jsonl")
    worths = [worth_of(sample, rows[sample["group"]]["salt"]) for sample in samples]
    rewards, solved = np.array([worth or (0, False) for worth in worths]).reshape(12, 4, 2).transpose(2, 0, 1)
    assert 8 < worths.count(None) == result["failed"] and solved.any()
    assert result["score"] == pytest.approx(rewards.mean())
    assert result["score_stderr"] == pytest.approx(stdev(rewards.mean(1)) / math.sqrt(12))
    assert (result["pass@1"], result["pass@4"]) == pytest.approx((solved.mean(), solved.any(1).mean()))
    assert sum(result["rewards"].values()) == pytest.approx(rewards.mean())
    by_row = [row["figures"]["score"][0] for row in read_lines(tmp_path / "scores" / "eval-data.jsonl")]
    assert by_row == pytest.approx(rewards.mean(1))


def attempts(*scores, length=2, stop="end"):
    trajectories = [Trajectory(np.ones(length, int), np.ones(length, bool), stop, scores=own) for own in scores]
    return Group(Example("q"), np.ones(1, int), tuple(trajectories))


def rewards_of(groups):
    return [[each.reward for each in group.trajectories] for group in groups]


def test_what_a_failure_is_worth():
    weights = {"a": 1.0, "watched": 0.0}
    first = attempts(
        {"a": Score(2)}, {"a": CRASH}, {"a": OUTAGE}, {"a": Score(None)}, {"a": Score(3), "watched": CRASH}
    )
    assert rewards_of(with_rewards([first], weights)) == [[2, 0, None, None, 3]]
    groups = [first, attempts({"a": Score(-4)}), attempts({}, stop="nonfinite"), attempts({"a": CRASH}, length=0)]
    assert rewards_of(with_rewards(groups, weights)) == [[2, -4, None, None, 3], [-4], [None], [None]]
    assert rewards_of(with_rewards(groups, weights, counts_all=True)) == [[2, -4, -4, None, 3], [-4], [-4], [-4]]


def test_a_right_answer_that_crashes_another_reward_is_solved_in_no_figure():
    group = attempts({"a": Score(1), "b": CRASH}, {"a": Score(1), "b": Score(1)})
    metrics = evaluation_metrics(with_rewards([group], {"a": 1.0, "b": 1.0}, counts_all=True))
    assert (metrics["score"], metrics["pass@1"], metrics["rewards"]) == (1, 0.5, {"a": 0.5, "b": 0.5})


@pytest.mark.parametrize("algorithm", ["grpo", "dapo", "gdpo", "rloo", "reinforce_pp"])
@pytest.mark.parametrize("seed", range(5))
def test_a_failure_ranks_last_under_any_weights_and_shaping(algorithm, seed):
    rng = random.Random(seed)
    weights = {"exact": 1.0, "format": rng.choice([-2.0, 0.5])}
    rewards = [{"name": name, "weight": weight} for name, weight in weights.items()]
    config = load_config({"algorithm": algorithm, "rewards": rewards, "shaping.unfinished": 9, "loss.kl": 0})
    graded = [{name: Score(rng.uniform(-1, 1)) for name in weights} for _ in range(4)]
    group = attempts({"exact": CRASH, "format": Score(rng.uniform(-1, 1))}, *graded)
    group = group.with_trajectories([*group.trajectories, *attempts(graded[0], stop="length").trajectories])
    (group,), _ = choose_algorithm(config).advantages(with_rewards([group], weights), 1)
    advantages = [each.columns["advantage"][0] for each in group.trajectories]
    assert advantages[0] == pytest.approx(min(advantages)) and advantages[0] < max(advantages)


def test_it_learns_not_to_fail_and_each_line_says_how_many_did(llama, tmp_path, capsys):
    changes = {"rewards": "toy_failures:needs_an_a", "steps": 8, "optim.lr": 0.02, "eval.data": rows_for("grpo", 5, 1)}
    run = surefoot.train(**settings_for(llama, output=tmp_path, eval={"max_tokens": 2}, **changes))
    said = capsys.readouterr().err
    first, last = run.metrics[0], run.metrics[-1]
    assert first["failed"] > 8 > 3 > last["failed"] and first["reward"] == (28 - first["failed"]) / 28
    before, after = run.evaluations
    assert (before["failed"], before["score"], after["failed"], after["score"]) == (5, 0, 0, 1)
    assert f"failed {first['failed']} of 28" in said and "(5 of 5 failed)" in said and "step 0 [5 of 5 failed]" in said


def test_an_outage_is_left_out_of_the_update_and_ranks_no_checkpoint(llama, tmp_path, capsys):
    judge = {"url": "http://127.0.0.1:1", "model": "m", "retries": 0, "concurrency": 1}
    rewards = ["toy_rewards:scrambled", {"name": "judge", "options": judge, "sources": ["judged"]}]
    rows = [{"prompt": "c", "data_source": "judged"}, {"prompt": "d"}]
    changes = {"rewards": rewards, "data": rows, "eval.data": rows, "steps": 1, "rollout.samples": 3}
    run = surefoot.train(**settings_for(llama, output=tmp_path, **changes))
    assert (run.metrics[0]["failed"], run.metrics[0]["excused"], run.metrics[0]["completions"]) == (3, 3, 3)
    assert run.best is None and "No checkpoint is ranked" in capsys.readouterr().err
    compared = compare_runs([tmp_path, tmp_path]).as_text()
    assert "none, as some attempts were not graded" in compared and "1 of 2 failed" in compared


def test_neither_only_failures_nor_a_score_that_left_them_out_is_the_best():
    def line(step, score, **rest):
        return {"step": step, "data": "a", "score": score, "prompts": 2, "samples": 1, **rest}

    sound = line(2, -0.5, failed=0, excused=0)
    assert Ranking.of([line(1, 0.0, failed=2, excused=0), sound], [], "score").best() == 2
    assert Ranking.of([line(1, 1.0, ungraded=1), sound], [], "score").best() == 2


def test_a_run_that_only_gets_worse_says_so(llama, tmp_path, capsys):
    swapped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows_for("dpo", 7)]
    changes = {"eval": {"data": swapped, "every": 1, "metric": "loss"}, "steps": 3}
    surefoot.train(**settings_for(llama, "dpo", output=tmp_path, **changes))
    said = capsys.readouterr().err
    assert "No step beat step 0 by loss" in said and "--best" not in said and "The best checkpoint" not in said
    assert "No step beat step 0" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("result", "reward"), [(7, 1), (np.int64(7), 1), (1000, 0), (True, 0), ("7", 1), ({"score": 0.25}, 0.25)]
)
def test_with_rewards_an_agents_result_is_graded(llama, result, reward):
    def agent(base_url, api_key):
        from toy_agents import chat, user

        chat(base_url, api_key, [user("c")])
        return result

    with trainer_for(llama, agent=agent, rewards="exact", data=[{"answer": "7"}], rollout={"samples": 2}) as trainer:
        assert trainer.step(1)[0]["reward"] == reward


@pytest.mark.parametrize("algorithm", ["sft", "dpo"])
def test_rows_on_one_line_have_the_error_of_rows_on_many(llama, tmp_path, algorithm):
    rows = rows_for(algorithm, 40)
    (tmp_path / "one.json").write_text(json.dumps(rows))
    results = []
    for data in (rows, tmp_path / "one.json"):
        results.append(surefoot.evaluate(**settings_for(llama, algorithm, data=data, output=tmp_path / "eval")))
    assert results[0] == results[1] and results[0].get("loss_stderr", results[0]["score_stderr"]) > 0


@pytest.mark.parametrize("job", [surefoot.train, surefoot.evaluate])
def test_compare_gives_no_difference_across_an_edit_of_the_reward(llama, tmp_path, job):
    for name, bonus in (("a", 0), ("same", 0), ("edited", 0.25)):
        (tmp_path / "mine.py").write_text(f"def own(completion):\n    return len(completion) / 20 + {bonus}\n")
        changes = {"rewards": [f"{tmp_path}/mine.py:own", "toy_rewards:scrambled"], "steps": 1, "eval.holdout": 3}
        job(**settings_for(llama, output=tmp_path / name, **changes))
    same, edited = (compare_runs([tmp_path / "a", tmp_path / name]).as_text() for name in ("same", "edited"))
    assert "the code of" not in same and "+0.000 ± 0.000 vs a" in same
    lines = edited.splitlines()
    differences = {lines[at - 1].split()[1]: line for at, line in enumerate(lines) if line.startswith("  difference")}
    assert "none, as the code of the reward own has changed" in differences["score"]
    assert "none, as" in differences["reward/own"] and "vs a" in differences["reward/scrambled"]
