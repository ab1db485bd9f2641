"""Whole runs in one process: they learn, finish, or say why not."""

import json
from pathlib import Path
from statistics import fmean

import pytest
import torch
from tiny import (
    END,
    FULL_GRID,
    favour,
    load_plain,
    make_tokenizer,
    rows_for,
    save_model,
    settings_for,
    take_step,
    trainer_for,
    without_times,
)

import surefoot
from surefoot import InputError, RunError
from surefoot.algorithms import PolicyGradient
from surefoot.config import load_config
from surefoot.learner.optimizer import lr_scale_at
from surefoot.sampling.native.engine import NativeEngine

pytestmark = pytest.mark.usefixtures("shared_graders")


@pytest.fixture
def train(tmp_path, llama):
    def run(algorithm="grpo", model=llama, **changes):
        return surefoot.train(**settings_for(model, algorithm, **{"output": tmp_path / "run"} | changes))

    return run


def weights_of(trainer):
    return {name: tensor.clone() for name, tensor in trainer.learner.tensors().items()}


MORE_PRESETS = [pytest.param(name, marks=FULL_GRID) for name in ("dr_grpo", "rloo", "cispo", "reinforce_pp")]


@pytest.mark.parametrize("algorithm", ["grpo", "dapo", "gspo", "ppo", *MORE_PRESETS])
def test_each_preset_learns(train, algorithm, capsys):
    changes = {"rewards": "toy_rewards:share_of_a", "rollout": {"samples": 8, "max_tokens": 5}, "optim.lr": 1e-2}
    if algorithm == "dapo":
        changes["rewards"] += "@10"  # Its length penalty of 1 would otherwise be the larger part of the task.
    rewards = [line["reward/share_of_a"] for line in train(algorithm, steps=20, **changes).metrics]
    assert rewards[0] < 0.1 and fmean(rewards[-3:]) > 0.35
    assert "diverged" not in capsys.readouterr().err


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
@pytest.mark.parametrize("algorithm", ["sft", "dpo", "reward"])
def test_offline_methods_learn_what_holds_on_other_rows(train, algorithm, optimizer, capsys):
    rows = rows_for(algorithm, 80)
    if algorithm == "sft":
        rows = [row | {"completion": "xyz"} for row in rows]
    run = train(algorithm, data=rows, epochs=3, eval={"holdout": 16}, optim={"lr": 1e-2, "name": optimizer})
    before, after = (line["score"] for line in run.evaluations)
    assert before <= 0.5 and after >= 0.9
    assert "diverged" not in capsys.readouterr().err


def test_an_algorithm_from_a_file_learns(train):
    changes = {
        "algorithm_class": f"{Path(__file__).parents[2]}/examples/orpo.py:Orpo",
        "loss.beta": 2,
        "optim.lr": 1e-2,
    }
    run = train("dpo", rows=80, epochs=3, eval={"holdout": 16}, **changes)
    assert run.evaluations[0]["score"] < 0.8 < run.evaluations[1]["score"] and "margin" not in run.metrics[0]


@pytest.mark.parametrize("pad", [None, "</s>", "<past the embedding>"])
def test_learns_to_stop_whatever_the_pad_token(train, tmp_path, pad):
    model = save_model(tmp_path / "model", tokenizer=make_tokenizer(pad=pad))
    changes = {"rewards": "toy_rewards:ends", "rollout": {"samples": 8, "max_tokens": 4}, "optim.lr": 1e-2}
    rewards = [line["reward"] for line in train(model=model, steps=12, **changes).metrics]
    assert rewards[0] < 0.3 and rewards[-1] > 0.8


def test_the_run_folder(train, tmp_path):
    run = train(steps=3, eval={"data": rows_for("grpo", 3, seed=1), "every": 2}, loss={"kl": 0.1})
    names = "step loss grad_norm seconds reward entropy logprob_gap prompt_tokens completion_tokens seconds_rollout"
    assert all({*names.split(), "seconds_update"} <= set(line) for line in run.metrics)
    assert [line["step"] for line in run.evaluations] == [0, 2, 3]
    assert abs(run.metrics[0]["kl"]) < 1e-6 < abs(run.metrics[2]["kl"])
    samples = [json.loads(line) for line in (run.path / "samples" / "step-000001.jsonl").read_text().splitlines()]
    assert fmean(each["rewards"]["scrambled"]["value"] for each in samples) == pytest.approx(run.metrics[0]["reward"])
    again = surefoot.train(run.path / "config.yaml", output=tmp_path / "again")
    assert without_times(again.metrics) == without_times(run.metrics)
    torch.testing.assert_close(load_plain(again.final).state_dict(), load_plain(run.final).state_dict())


@pytest.mark.parametrize(("rows", "sizes"), [(3, [3]), (9, [8, 1])])
def test_no_row_is_dropped_to_fill_a_batch(train, rows, sizes):
    assert [line["groups"] for line in train(rows=rows).metrics] == sizes


def test_several_updates_per_rollout_and_the_early_stop(llama):
    with trainer_for(llama, batch={"updates": 3, "epochs": 2}) as trainer:
        metrics, _ = trainer.step(1)
    assert metrics["updates"] == 6 and metrics["update_kl"] > 0 and metrics["logprob_gap"] < 1e-5
    with trainer_for(llama, batch={"updates": 3, "epochs": 2}, loss={"stop_kl": 1e-7}) as trainer:
        assert trainer.step(1)[0]["updates"] == 1


def test_first_ratio_is_one_with_dropout_temperature_and_uneven_prompts(tmp_path):
    model = save_model(tmp_path, "gpt2", make_tokenizer(template=None), resid_pdrop=0.5, attn_pdrop=0.5)
    rows = [{"prompt": "c"}, {"prompt": "c" * 12}]
    with trainer_for(model, "reinforce_pp", data=rows, rollout={"temperature": 0.6}) as trainer:
        metrics, groups = trainer.step(1)
    assert sorted(len(group.prompt) for group in groups) == [1, 12]
    assert max(metrics["logprob_gap"], abs(metrics["kl"]), metrics["update_kl"], metrics["clipped"]) < 1e-5


def test_constant_rewards_are_a_counted_skip_and_then_a_stop(train, tmp_path, capsys):
    run = train(rewards="toy_rewards:constant", steps=2)
    assert [(line["skipped"], line["updates"]) for line in run.metrics] == [("no_signal", 0)] * 2
    assert run.metrics[0]["entropy"] > 0 and "made no update" in capsys.readouterr().err
    with pytest.raises(RunError, match="no reward signal for 4 steps"):
        train(rewards="toy_rewards:constant", steps=9, patience=4)
    assert (tmp_path / "run" / "checkpoints" / "step-000004").is_dir()


def test_all_completions_masked_is_a_counted_skip(train, tmp_path):
    model = save_model(tmp_path / "model", edit=favour([2, END], -9.0))
    (line,) = train(model=model, rollout={"mask_truncated": True, "max_tokens": 3}).metrics
    assert (line["truncated"], line["skipped"]) == (1, "no_signal")


def test_completions_that_are_only_the_end_token(train, tmp_path):
    model = save_model(tmp_path / "model", edit=favour(END, 9.0))
    (line,) = train("ppo", model=model, rewards="toy_rewards:ends").metrics
    assert (line["empty"], line["completion_tokens"]) == (1, 7 * 4)
    assert line["loss"] is not None and line["value_loss"] > 0


def test_refill_replaces_constant_groups_within_its_bound(llama):
    rows = [row | {"marked": index % 4 == 0} for index, row in enumerate(rows_for("grpo", 40))]
    for refill, sampled, kept in [(0, 4, 1), (1, 8, 2), (9, 16, 4)]:
        changes = {"rollout": {"drop_constant": True, "refill": refill}, "batch": {"prompts": 4, "shuffle": False}}
        with trainer_for(llama, data=rows, rewards="toy_rewards:scrambled_if_marked", **changes) as trainer:
            metrics, groups = trainer.step(1)
        assert (len(groups), metrics["groups"]) == (sampled, kept)
        assert metrics["reward"] == pytest.approx(fmean(c.reward for group in groups for c in group.trajectories))


def test_length_stages(llama):
    with trainer_for(llama, rollout={"max_tokens": 2, "stages": {2: 5}}) as trainer:
        longest = [
            max(c.num_loss_tokens for group in trainer.step(step)[1] for c in group.trajectories) for step in (1, 2, 3)
        ]
    assert longest == [2, 5, 5]


@pytest.mark.parametrize("algorithm", ["grpo", "sft"])
def test_a_model_that_is_never_finite_stops_with_the_layer(train, tmp_path, algorithm):
    model = save_model(tmp_path / "model", edit=lambda lm: lm.model.layers[1].mlp.up_proj.weight.fill_(torch.nan))
    with pytest.raises(RunError, match=r"first layer whose output is not finite is model\.layers\.1\.mlp\.up_proj"):
        train(algorithm, model=model, steps=9)


def test_one_row_that_is_not_finite_is_set_aside(tmp_path, caplog):
    model = save_model(tmp_path, edit=lambda lm: lm.get_input_embeddings().weight[33].fill_(torch.nan))  # z
    with trainer_for(model, data=[{"prompt": "cd"}, {"prompt": "z"}], rollout={"max_tokens": 1}) as trainer:
        metrics, _ = trainer.step(1)
    assert (metrics["nonfinite"], metrics["updates"]) == (4, 1) and ":2 got logits that are not finite" in caplog.text


def test_a_nan_gradient_leaves_weights_and_moments_untouched(llama):
    with trainer_for(llama, "sft") as trainer:
        trainer.step(1)
        before = weights_of(trainer)
        next(iter(trainer.learner.policy_weights.values())).register_hook(lambda grad: grad * torch.nan)
        assert trainer.step(2)[0]["skipped"] == "nonfinite"
    torch.testing.assert_close(weights_of(trainer), before, rtol=0, atol=0)


def test_small_updates_survive_bf16(llama):
    with trainer_for(llama, "sft", precision="bf16", optim={"lr": 1e-6}) as trainer:
        optimizer = trainer.learner.optimizers["policy"]
    weight = optimizer.weights["lm.model.norm.weight"]
    for _ in range(100):
        for each in optimizer.weights.values():
            each.grad = torch.full_like(each, 1e-3)
        optimizer.step(optimizer.reduce(), 1.0)
    assert 1 - weight[0].item() == pytest.approx(1e-4, rel=0.05)


@pytest.mark.parametrize("name", ["adamw", "adafactor"])
def test_optimizers_equal_the_libraries(llama, name):
    from transformers.optimization import Adafactor

    plain = load_plain(llama)
    rates = {"lr": 1e-3, "weight_decay": 0.1}
    if name == "adamw":
        theirs = torch.optim.AdamW(plain.parameters(), **rates)
    else:
        theirs = Adafactor(plain.parameters(), scale_parameter=False, relative_step=False, **rates)
    with trainer_for(llama, "sft", optim={"name": name, "clip": 0.5, **rates}) as trainer:
        for step in (1, 2, 3):
            gradients = take_step(trainer, step)[2]
            for key, weight in plain.named_parameters():
                weight.grad = gradients[f"policy/lm.{key}"]
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
            theirs.step()
    torch.testing.assert_close(trainer.policy.backbone.lm.state_dict(), plain.state_dict())


def test_schedules():
    def shares(name):
        return [
            lr_scale_at(load_config({"optim": {"warmup": 2, "schedule": name}}).optim, step, 6) for step in range(1, 7)
        ]

    assert shares("linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert shares("cosine") == pytest.approx([0.5, 1, 1, 0.8536, 0.5, 0.1464], abs=1e-4)
    share = load_config({"optim.warmup": 0.3}).optim  # transformers rounds 2.1 steps up.
    assert [lr_scale_at(share, step, 7) for step in range(1, 5)] == [1 / 3, 2 / 3, 1, 1]


def test_an_engine_that_misses_an_update_is_caught_before_the_optimizer(llama, monkeypatch):
    with trainer_for(llama, "sft") as other:
        stale = other.policy
    update = NativeEngine.update_weights
    monkeypatch.setattr(NativeEngine, "update_weights", lambda self, *_: update(self, stale))
    with trainer_for(llama) as trainer:
        trainer.step(1)
        before = weights_of(trainer)
        with pytest.raises(RunError, match="not running the same model"):
            trainer.step(2)
    torch.testing.assert_close(weights_of(trainer), before, rtol=0, atol=0)


def test_sampled_ids_are_trained_as_they_are(tmp_path, monkeypatch):
    def edit(model):
        favour(8, 0.8)(model)
        model.lm_head.weight[9, 0] = 0.8

    trained, loss = [], PolicyGradient._policy_loss
    monkeypatch.setattr(PolicyGradient, "_policy_loss", lambda *given: trained.append(given[1].targets) or loss(*given))
    with trainer_for(save_model(tmp_path, edit=edit)) as trainer:
        _, groups = trainer.step(1)
    completions = [each for group in groups for each in group.trajectories]
    assert any("ab" in each.text and 63 not in each.tokens for each in completions)  # Its text would tokenise to 63.
    assert sorted(torch.cat(trained).tolist()) == sorted(token for each in completions for token in each.tokens)


def test_critic_warm_up_pretraining_mix_and_average(train, llama):
    changes = {"critic.warmup": 1, "pretrain.data": [{"text": "cdefg"}], "optim.ema": 0.75, "shaping.unfinished": 1}
    run = train("ppo", steps=2, **changes)
    first, second = run.metrics
    assert first["grad_norm"] == 0 < first["critic_grad_norm"] and "pretrain_loss" not in first
    assert second["grad_norm"] > 0 and second["pretrain_loss"] > 0
    start, final, average = (load_plain(each).lm_head.weight for each in (llama, run.final, run.path / "final-ema"))
    torch.testing.assert_close(average, 0.75 * start + 0.25 * final)
    assert not torch.equal(start, final)


def test_a_reward_that_always_raises_stops_the_run_with_its_error(train):
    with pytest.raises(RunError, match="no such thing"):
        train(rewards="toy_rewards:broken")


def test_unreadable_golds_are_reported_before_training(train, capsys):
    rows = [{"prompt": "c", "answer": answer} for answer in [0, *"123456789", "}{"]]
    assert train(data=rows, rewards="math", batch={"prompts": 20}).metrics[0]["groups"] == 10
    assert "skipped 1 of 11 rows: math" in capsys.readouterr().err


def test_what_the_trainer_could_not_score_is_refused(train):
    with pytest.raises(InputError, match="could not score"):
        train(rollout={"repetition_penalty": 1.1})
