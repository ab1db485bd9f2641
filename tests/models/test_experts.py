"""Routing replay, the experts' metrics, and LoRA on grouped experts."""

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from tiny import assert_same_tensors, column, load_plain, plain_logprobs, settings_for, take_step, trainer_for
from tiny_families import save_family

import surefoot
from surefoot import InputError
from surefoot.groups import trajectories_of

pytestmark = pytest.mark.usefixtures("shared_graders")

ROUTED = ["qwen3_moe", "gpt_oss", "deepseek_v3", "nemotron_h", "granitemoehybrid", "llama4_text"]


@pytest.mark.parametrize("family", ROUTED)
def test_the_trainer_uses_the_experts_that_it_is_given(models, family):
    with trainer_for(models(family), rows=2, rollout={"replay_experts": True}) as trainer:
        metrics, groups = trainer.step(1)
    assert metrics["expert_disagreement"] == 0 and metrics["logprob_gap"] < 1e-5

    def scores(replays, change):
        changed = [
            group.with_trajectories(
                each.with_columns(experts=change(each.columns["experts"])) for each in group.trajectories
            )
            for group in groups
        ]
        return np.concatenate(list(column(trainers[replays], changed).values()))

    with trainer_for(models(family), rollout={"replay_experts": True}) as on, trainer_for(models(family)) as off:
        trainers = {True: on, False: off}
        own = scores(False, lambda experts: (experts + 1) % 4)
        np.testing.assert_allclose(scores(True, lambda experts: experts), own, atol=1e-5)
        assert np.abs(scores(True, lambda experts: (experts + 1) % 4) - own).mean() > 1e-4


def test_recorded_experts_and_their_load_are_those_of_plain_transformers(models):
    with trainer_for(models("qwen3_moe"), rows=2, rollout={"replay_experts": True}, loss={"kl": 0.1}) as trainer:
        metrics, groups = trainer.step(1)
    plain = load_plain(models("qwen3_moe"))
    for group in groups:
        for each in group.trajectories:
            ids = torch.tensor([[*group.prompt, *each.tokens[:-1]]])
            logits = torch.stack(plain(ids, output_router_logits=True).router_logits, 1)[len(group.prompt) - 1 :]
            assert each.columns["experts"].tolist() == logits.topk(2).indices.tolist()
    chosen = np.concatenate([each.columns["experts"] for each in trajectories_of(groups)])
    loads = [np.bincount(chosen[:, layer].ravel()).max() / (2 * len(chosen) / 4) for layer in range(2)]
    assert metrics["expert_load"] == pytest.approx(np.mean(loads))


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next"])
def test_recomputation_replays_too(models, family):
    """In the second update the routers have moved, and disagree with the sampler."""
    results = []
    for recompute in (False, True):
        changes = {"batch": {"updates": 2, "recompute": recompute}, "rollout.replay_experts": True, "optim.lr": 0.03}
        with trainer_for(models(family), rows=4, **changes) as trainer:
            results.append(take_step(trainer))
    assert results[0][0]["expert_disagreement"] > 0
    assert_same_tensors(results[1][2], results[0][2])


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("llama", {"rollout.replay_experts": True}, "no mixture of experts"),
        ("llama", {"parallel.experts": 2}, "no grouped experts"),
        ("qwen3_moe", {"rollout.replay_experts": True, "rollout.engine": "transformers"}, "only the native engine"),
        ("qwen3_moe", {"parallel.experts": 2, "parallel.shard": "none"}, "needs sharded weights"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(models, tmp_path, family, changes, reason):
    with pytest.raises(InputError, match=reason):
        surefoot.train(**settings_for(models(family), output=tmp_path, **changes))


@pytest.mark.parametrize(
    ("family", "targets"),
    [("qwen3_moe", []), ("deepseek_v3", []), ("gpt_oss", ["experts"]), ("qwen3_5_moe_text", ["all-linear", "experts"])],
)
def test_lora_on_experts_equals_plain_peft(tmp_path, family, targets):
    base = save_family(tmp_path / "base", family)
    settings = {"lora": {"rank": 3, "targets": targets}, "optim.lr": 0.05, "loss.router": 0}
    run = surefoot.train(**settings_for(base, "sft", steps=2, output=tmp_path / "run", **settings))
    with trainer_for(str(run.final), rows=2, **settings) as trainer:
        metrics, groups = trainer.step(1)
    plain = AutoPeftModelForCausalLM.from_pretrained(run.final, dtype=torch.float32)
    trained = {name: weight.any() for name, weight in plain.named_parameters() if "lora_B" in name}
    assert all(trained.values()) and any("experts.lora_B" in name for name in trained)
    sampled = np.concatenate([each.columns["sampler"] for each in trajectories_of(groups)])
    np.testing.assert_allclose(sampled, torch.cat(plain_logprobs(plain, groups)).detach(), atol=1e-4)
    assert metrics["logprob_gap"] < 1e-5


def test_experts_that_compute_in_a_way_of_their_own_keep_it_under_lora(models, monkeypatch):
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    own_forward = Qwen3MoeExperts.forward
    monkeypatch.setattr(Qwen3MoeExperts, "forward", lambda *inputs: own_forward(*inputs).tanh() * 3)
    with trainer_for(models("qwen3_moe"), "sft", lora={"rank": 2, "targets": "experts"}, loss={"router": 0}) as trainer:
        expected = -torch.cat(plain_logprobs(load_plain(models("qwen3_moe")), trainer.inputs.train[0].groups)).mean()
        metrics, _ = trainer.step(1)
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-5) and metrics["grad_norm"] > 0
