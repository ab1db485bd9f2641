import copy
from collections import Counter
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
import torch
from tiny import (
    assert_same_metrics,
    assert_same_tensors,
    favour,
    load_plain,
    make_tokenizer,
    plain_gradients,
    plain_logprobs,
    rows_for,
    save_model,
    settings_for,
    take_step,
    tokens_of,
    trainer_for,
    without_times,
)
from tiny_families import save_family
from tiny_vlm import rows_with_images, save_vlm

import surefoot
from surefoot.groups import trajectories_of
from surefoot.rollout import carry
from surefoot.runs.folder import read_lines
from surefoot.training.stops import StopGuard

pytestmark = pytest.mark.usefixtures("shared_graders")

STILL = {"optim.lr": 1e-30}
TASKS = [{"kind": kind, "prompt": "c"} for kind in ("converses", "summarises", "delegates", "drops_reasoning")]
AGENT = {"agent": "toy_agents:any_kind", "data": TASKS, "rollout.samples": 2, "batch.prompts": 2}
NAGGING = {"environment": "toy_rewards:Nagging", "rollout.max_tokens": 50, "rollout.stop": list("abcdefghij")}


@pytest.fixture(autouse=True)
def quick_agents(request, monkeypatch):
    """Only an agent that calls side by side needs the wait."""
    if "side by side" not in request.node.name:
        monkeypatch.setattr(carry, "AGENTS_QUIET_SECONDS", 0.0)


def steps_of(model, steps, algorithm="grpo", **changes):
    with trainer_for(model, algorithm, steps=steps, **changes) as trainer:
        results = [trainer.step(step) for step in range(1, steps + 1)]
        trainer.source.close()
    return results


def drawn(results):
    """Each trained group's prompt and tokens."""
    groups = [group for _, groups in results for group in groups]
    return Counter(str((group.prompt.tolist(), tokens_of([group]))) for group in groups)


def completions(run):
    return {file.name: [line["completion"] for line in read_lines(file)] for file in run.path.glob("samples/*.jsonl")}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"rollout.engine": "transformers"},
        {"rollout": {"stop": ["ab", "c d", "e"], "top_k": 9}},
        {"rollout.lag": 1},
        NAGGING,
        AGENT | {"rollout.max_tokens": 4, "data": TASKS[1:3]},
    ],
    ids=["native", "transformers", "stop strings", "lag", "environment", "agent side by side"],
)
def test_weights_that_stand_still_give_each_prompt_once_with_the_same_replies(llama, changes):
    changes = {"batch.prompts": 2, "rows": 30} | STILL | changes
    carried = steps_of(llama, 6, **changes, **{"rollout.carry": 5})
    plain = steps_of(llama, 6, **changes)
    assert drawn(plain[:2]) <= drawn(carried) <= drawn(plain)
    assert drawn(carried).total() + carried[-1][0]["unfinished"] == 12
    assert max(metrics["staleness"] or 0 for metrics, _ in carried) > 0.5


def test_a_carried_group_is_shaped_by_the_limit_that_it_was_sampled_under(llama):
    rollout = {"carry": 4, "max_tokens": 6, "stages": {2: 60}}
    with trainer_for(llama, steps=2, rollout=rollout, shaping={"overlong": 0.5}, batch={"prompts": 2}) as trainer:
        trainer.step(1)
        _, groups = trainer.step(2)
        trainer.source.close()
        (group, *_) = groups
        cut = group.trajectories[0]
        short = replace(cut, tokens=cut.tokens[:3], loss_mask=cut.loss_mask[:3], columns={})
        (shaped,), _ = trainer.algorithm.advantages([group.with_trajectories([cut, short])], 2)
    assert cut.num_tokens == 6
    assert [each.columns["advantage"][0] for each in shaped.trajectories] == pytest.approx(
        [-(0.5**0.5), 0.5**0.5], 1e-4
    )


def test_a_stop_string_may_lie_across_two_steps(tmp_path):
    model = save_model(tmp_path, edit=favour(make_tokenizer().convert_tokens_to_ids("a"), 5))
    changes = STILL | {"rollout.stop": "aaa", "rows": 30, "batch.prompts": 2}
    carried = steps_of(model, 14, **changes, **{"rollout.carry": 1})
    assert drawn(steps_of(model, 2, **changes)) <= drawn(carried)
    assert any(each.text.endswith("aaa") for _, groups in carried for each in trajectories_of(groups))


@pytest.mark.parametrize("kind", ["images", "experts", "states"])
def test_other_kinds_of_model_go_on_from_a_checkpoint(tmp_path, kind):
    changes = {"rollout.carry": 5, "batch.prompts": 2}
    if kind == "images":
        model = save_vlm(tmp_path / "model", "qwen2_5_vl")
        changes["data"] = rows_with_images()
    else:
        model = save_family(tmp_path / "model", "qwen3_moe" if kind == "experts" else "nemotron_h")
    if kind == "experts":
        changes |= {"rollout.replay_experts": True, "rollout.top_k": 20}
    for steps in (2, 4):
        run = surefoot.train(**settings_for(model, **changes, steps=steps, output=tmp_path / "run"))
    assert all(line["updates"] and line["staleness"] and line["logprob_gap"] < 1e-4 for line in run.metrics[2:])


def test_a_limit_that_no_reply_reaches_changes_nothing(llama):
    carried = steps_of(llama, 3, **{"rollout.carry": 12})
    for (metrics, groups), (wanted, wanted_groups) in zip(carried, steps_of(llama, 3), strict=True):
        assert (metrics.pop("staleness"), metrics.pop("unfinished")) == (0, 0)
        assert_same_metrics([metrics], [wanted])
        assert tokens_of(groups) == tokens_of(wanted_groups)


@pytest.mark.parametrize("lag", [0, 1])
def test_each_token_keeps_the_log_prob_of_the_weights_that_drew_it(llama, lag):
    plain = load_plain(llama)
    versions = []
    with trainer_for(llama, steps=6, rollout={"carry": 5, "lag": lag}, batch={"prompts": 3}, rows=30) as trainer:
        for step in range(1, 7):
            versions.append(copy.deepcopy(trainer.policy.backbone.lm.state_dict()))
            metrics, groups = trainer.step(step)
        trainer.source.close()
    ages = np.concatenate([each.columns["age"] for each in trajectories_of(groups)])
    sampled = np.concatenate([each.columns["sampler"] for each in trajectories_of(groups)])
    assert set(ages) == {0, 1, 2} and metrics["staleness"] == pytest.approx(ages.mean() + lag)
    for age in range(3):
        plain.load_state_dict(versions[-1 - age - lag])
        logprobs = torch.cat(plain_logprobs(plain, groups)).detach()
        np.testing.assert_allclose(sampled[ages == age], logprobs[ages == age], atol=1e-4)
    assert metrics["engine_gap" if lag else "logprob_gap"] < 1e-5


def test_old_tokens_are_weighted_by_their_importance(llama):
    plain = load_plain(llama)
    with trainer_for(llama, "dr_grpo", steps=4, rollout={"carry": 5}, loss={"importance_cap": 1.05}) as trainer:
        for step in (1, 2, 3):
            trainer.step(step)
        plain.load_state_dict(trainer.policy.backbone.lm.state_dict())
        _, groups, gradients = take_step(trainer, 4)
    pairs = [(each, fmean(one.reward for one in group.trajectories)) for group in groups for each in group.trajectories]
    loss = 0
    weights = []
    for (each, mean), logprobs in zip(pairs, plain_logprobs(plain, groups), strict=True):
        weights.append((logprobs.detach() - torch.tensor(each.columns["sampler"])).exp().clamp(max=1.05))
        loss -= (weights[-1] * (each.reward - mean) * logprobs).sum() / (len(pairs) * 12)
    loss.backward()
    assert torch.cat(weights).min() < 0.95
    assert_same_tensors(gradients, plain_gradients(plain))


@pytest.mark.parametrize("changes", [NAGGING, AGENT | {"agent": "toy_agents:drops_reasoning"}], ids=["turns", "agent"])
def test_the_turns_of_a_conversation_share_the_limit(llama, changes):
    results = steps_of(llama, 5, **changes | {"rollout.carry": 8})
    ages = [each.columns["age"] for _, groups in results for each in trajectories_of(groups)]
    assert max(np.bincount(each).max() for each in ages) == 8
    assert all(len(set(each)) == -(-len(each) // 8) for each in ages)


def test_an_environment_takes_each_step_once(llama, tmp_path):
    rows = [row | {"folder": str(tmp_path)} for row in rows_for("grpo", 2)]
    changes = NAGGING | {"environment": "toy_environments:Counted", "data": rows, "rollout.carry": 7}
    with trainer_for(llama, **changes, steps=5) as trainer:
        ended = [group for step in range(1, 5) for group in trainer.step(step)[1]]
        trainer.source.carrier.carry = 100
        ended += trainer.step(5)[1]
    turns = sum(each.summary.num_turns or 1 for each in trajectories_of(ended))
    assert len(ended) == 10 and len((tmp_path / "steps").read_text()) == turns > 100


@pytest.mark.parametrize(
    "changes", [NAGGING, AGENT | {"data": TASKS[:1], "rollout.max_tokens": 4}], ids=["environment", "agent"]
)
def test_few_places_give_the_same_run(llama, tmp_path, changes, capfd):
    changes = changes | {"rollout.carry": 7, "rollout.samples": 2, "batch.prompts": 1, "steps": 3}
    changes["eval"] = {"data": changes.get("data", rows_for("grpo", 1)), "every": 2}
    roomy = surefoot.train(**settings_for(llama, **changes, output=tmp_path / "roomy"))
    assert "played back" not in capfd.readouterr().err
    tight = surefoot.train(**settings_for(llama, **changes, output=tmp_path / "tight", **{"turns.concurrency": 2}))
    assert "played back" in capfd.readouterr().err
    assert_same_metrics(tight.metrics, roomy.metrics)
    assert completions(tight) == completions(roomy)


def test_an_agent_that_cannot_be_played_back_still_ends(llama, tmp_path):
    changes = {"agent": "toy_agents:never_the_same", "rollout": {"carry": 3, "samples": 2}, "batch.prompts": 1}
    for steps in (1, 2):
        run = surefoot.train(**settings_for(llama, **changes, steps=steps, output=tmp_path))
    assert run.metrics[1]["sampled"] >= 2 and run.metrics[1]["logprob_gap"] < 1e-5


@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [
        ("grpo", {"optim.lr": "auto"}),
        ("ppo", {"rollout.lag": 1}),
        ("dapo", {"rewards": "toy_rewards:scrambled_if_marked", "rollout.refill": 1}),
        ("distill", {"teacher": "self", "distill.hint": "prompt"}),
        ("grpo", NAGGING | {"rollout.lag": 1}),
        ("grpo", AGENT | {"rollout.max_tokens": 4, "data": [*TASKS[:1], *TASKS[3:]], "batch.prompts": 1}),
    ],
    ids=["auto", "ppo with a lag", "refill", "distill", "environment with a lag", "agent"],
)
def test_a_run_that_is_given_more_steps_equals_an_unbroken_one(llama, tmp_path, algorithm, changes):
    rows = [row | {"marked": index % 3 > 0} for index, row in enumerate(rows_for("grpo", 7))]
    changes = {"data": rows, "batch.prompts": 3, "rollout.carry": 5} | changes
    settings = settings_for(llama, algorithm, eval={"data": changes["data"][:1], "every": 2}, **changes)
    unbroken = surefoot.train(**settings, steps=6, output=tmp_path / "unbroken")
    for steps in (1, 4, 6):
        resumed = surefoot.train(**settings, steps=steps, output=tmp_path / "resumed")
    assert_same_metrics(resumed.metrics, unbroken.metrics)
    assert sum(line["updates"] for line in resumed.metrics) >= 2
    assert completions(resumed).items() >= completions(unbroken).items()


def test_a_stop_while_sampling_saves_the_step_before(llama, tmp_path, monkeypatch):
    settings = settings_for(llama, steps=6, rollout={"carry": 5}, batch={"prompts": 3})
    unbroken = surefoot.train(**settings, output=tmp_path / "unbroken")
    with monkeypatch.context() as patch, pytest.raises(surefoot.RunError, match="after step 3"):
        patch.setattr(StopGuard, "check_undisturbed", lambda guard: guard.good.step == 3 and guard.stop())
        surefoot.train(**settings, output=tmp_path / "stopped")
    resumed = surefoot.train(**settings, output=tmp_path / "stopped")
    assert without_times(resumed.metrics) == without_times(unbroken.metrics)


def test_changed_settings_lose_no_prompt(llama, tmp_path, capfd):
    settings = settings_for(llama, output=tmp_path, batch={"prompts": 2}, rows=30, patience=1)
    run = surefoot.train(**settings, steps=2, **{"rollout.carry": 3})
    assert [line["skipped"] for line in run.metrics] == ["unfinished"] * 2
    said = capfd.readouterr().err
    assert "no group has ended" in said and "4 groups are unfinished" in said
    with pytest.raises(surefoot.InputError, match=r"4 unfinished groups.*rollout\.carry=12"):
        surefoot.train(**settings, steps=3)
    run = surefoot.train(**settings, steps=3, **{"rollout.carry": 12, "rollout.top_k": 9})
    assert (run.metrics[2]["groups"], run.metrics[2]["unfinished"], run.metrics[2]["staleness"]) == (6, 0, 0)
    assert len(surefoot.train(**settings, steps=4, **{"rollout.top_k": 9}).metrics) == 4


def test_an_engine_that_misses_an_update_is_caught(llama):
    with trainer_for(llama, steps=9, rollout={"carry": 5}, optim={"lr": 0.01}) as trainer:
        first = {name: weight.detach().clone() for name, weight in trainer.learner.policy_weights.items()}
        update = trainer.rollouts.engine.update_weights
        trainer.rollouts.engine.update_weights = lambda model, weight_overrides: update(model, first)
        with pytest.raises(surefoot.RunError, match="not running the same model"):
            for step in range(1, 5):
                trainer.step(step)


def test_a_step_takes_no_more_passes_than_its_limit(llama):
    changes = {"rollout.speculate": 0, "rollout.max_tokens": 40}
    assert [metrics["decode_passes"] for metrics, _ in steps_of(llama, 2, **changes)] == [40, 40]
    assert [metrics["decode_passes"] for metrics, _ in steps_of(llama, 2, **changes, **{"rollout.carry": 6})] == [6, 6]


def test_it_learns(llama, tmp_path):
    rollout = {"samples": 8, "max_tokens": 5, "carry": 2}
    settings = settings_for(llama, rewards="toy_rewards:share_of_a", rollout=rollout, **{"optim.lr": 1e-2})
    rewards = [line["reward"] for line in surefoot.train(**settings, steps=24, output=tmp_path).metrics[2:]]
    assert rewards[0] < 0.1 and fmean(rewards[-3:]) > 0.35
