"""Models that need more than a config: own heads, routers, position encodings that change, and the probe."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tiny import (
    ALONE,
    assert_same_tensors,
    column,
    load_plain,
    make_tokenizer,
    plain_logprobs,
    save_model,
    settings_for,
    take_step,
    trainer_for,
)
from tiny_families import save_family

import surefoot
from surefoot import InputError
from surefoot.config import load_config
from surefoot.jobs.checks.check import check
from surefoot.jobs.checks.fit import check_fit
from surefoot.jobs.export import export
from surefoot.jobs.loading import load_options
from surefoot.memory import ModelSizes
from surefoot.models.loader import load_model
from surefoot.models.patches import attention
from surefoot.models.spec import HEAD_FILE, resolve_model
from surefoot.parallel.shard import Placement

pytestmark = pytest.mark.usefixtures("shared_graders")

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 16,
}


def router_weight_of(folder, asked):
    with trainer_for(folder, "sft", loss={"router": asked}) as trainer:
        return trainer.policy.router_weight


def policy_of(folder, dtype=torch.float32, **changes):
    config = load_config(settings_for(folder, "sft", **changes))
    return load_model(resolve_model(folder), Placement(ALONE, dtype), load_options(config, trainable=True, longest=32))


@pytest.mark.parametrize(
    ("family", "rank"), [("glm4_moe", 0), ("glm4_moe", 2), ("lfm2", 2), ("nemotron_h", 0), ("llama4_text", 0)]
)
def test_a_family_without_a_classifier_class_gets_our_head(tmp_path, family, rank):
    base = save_family(tmp_path / "base", family)
    changes = {"steps": 2, "optim.lr": 0.01, "lora.rank": rank}
    run = surefoot.train(**settings_for(base, "reward", rows=2, output=tmp_path / "run", **changes))
    export(run.path, tmp_path / "merged", merge=True)
    plain = load_plain(tmp_path / "merged")
    head = load_file(tmp_path / "merged" / HEAD_FILE)["score.weight"][0]
    with trainer_for(base, "ppo", rows=1, rewards=str(run.path), lora={"rank": rank}) as trainer:
        metrics, (group,) = trainer.step(1)
    assert metrics["critic_grad_norm"] > 0
    for each in group.trajectories:
        chat = [{"role": "user", "content": group.example.prompt}, {"role": "assistant", "content": each.text}]
        inputs = make_tokenizer().apply_chat_template(chat, return_tensors="pt")
        expected = (plain.model(inputs["input_ids"]).last_hidden_state[0, -1] @ head).item()
        assert each.reward == pytest.approx(expected, abs=1e-4) and expected != 0


@pytest.mark.parametrize(
    ("family", "reason"),
    [("llama", "no mixture of experts"), ("deepseek_v3", "not balanced by"), ("glm4_moe", "not balanced by")],
)
def test_a_router_loss_that_would_do_nothing_is_refused(tmp_path, family, reason):
    folder = save_family(tmp_path, family)
    assert router_weight_of(folder, 0) == 0
    with pytest.raises(InputError, match=rf"loss\.router=0\.1 would do nothing .* {reason}"):
        router_weight_of(folder, 0.1)


def test_a_config_with_a_router_weight_and_no_experts_is_a_dense_model(tmp_path):
    folder = save_model(tmp_path, "qwen3_moe", mlp_only_layers=[0, 1], router_aux_loss_coef=0.7)
    assert router_weight_of(folder, 0.7) == 0
    with pytest.raises(InputError, match="no mixture of experts"):
        router_weight_of(folder, 0.1)


def test_lora_on_a_router_that_cannot_take_it_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"cannot adapt .*router, because"):
        policy_of(save_family(tmp_path, "llama4_text"), lora={"rank": 2, "targets": ["router"]})


def test_rounding_does_not_cost_the_fast_path(tmp_path):
    folder = save_model(tmp_path, num_hidden_layers=12, initializer_range=1.0)  # It magnifies any rounding.
    backbone = policy_of(folder, torch.bfloat16, lora={"rank": 2}).backbone
    assert backbone.capabilities.packing
    assert {weight.dtype for weight in backbone.parameters() if not weight.requires_grad} == {torch.bfloat16}


def test_a_wrong_window_is_caught_in_bf16(tmp_path, monkeypatch):
    folder = save_model(tmp_path, "mistral", sliding_window=7, initializer_range=0.02)
    assert policy_of(folder, torch.bfloat16, lora={"rank": 2}).is_packed
    monkeypatch.setattr(attention, "_window", lambda module, options: 8)
    assert (
        "packed pass differs"
        in policy_of(folder, torch.bfloat16, lora={"rank": 2}).backbone.capabilities.packing_obstacle
    )


@pytest.mark.parametrize("family", ["gemma4_text", "gemma4"])
def test_layers_of_different_shapes_are_checked_and_counted(tmp_path, family):
    folder = save_family(tmp_path, family, num_kv_shared_layers=0, global_head_dim=32)
    keys = [layer.self_attn.k_proj.out_features for layer in load_plain(folder).get_decoder().layers]
    assert ModelSizes.of(resolve_model(folder)).key_width == np.mean(keys) == 24
    config = load_config(settings_for(folder, rows=2, precision="bf16", output=tmp_path / "run"))
    findings = [*check(config, ALONE), *check_fit(config, 1, 80)]
    assert [each for each in findings if each.verdict != "ok"] == []


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 16}),
        ("llama", {"rope_parameters": LONG_ROPE}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 24}),
    ],
)
def test_each_token_is_trained_with_the_position_encoding_that_drew_it(tmp_path, family, changes):
    folder = save_model(tmp_path, family, **changes)
    rows = [{"prompt": "c" * length} for length in (1, 8, 12, 14)]
    results = []
    for budget in (4000, 32):
        with trainer_for(folder, data=rows, batch={"tokens": budget}, rollout={"samples": 2}) as trainer:
            results.append(take_step(trainer))
        assert results[-1][0]["logprob_gap"] < 1e-5
    assert_same_tensors(results[0][2], results[1][2])
    plain = load_plain(folder)
    for group in results[0][1]:
        completion = group.trajectories[0]
        ids = torch.tensor([[*group.prompt, *completion.tokens]])
        for at, sampled in enumerate(completion.columns["sampler"], len(group.prompt)):
            expected = plain(ids[:, :at]).logits[0, -1].log_softmax(0)[ids[0, at]]
            assert sampled == pytest.approx(expected.item(), abs=1e-4)


def test_a_long_reply_does_not_change_the_position_encoding_of_its_pair(tmp_path):
    folder = save_model(tmp_path, rope_parameters=LONG_ROPE)
    rows = [{"prompt": "c", "chosen": "def", "rejected": "ghij" * 5}]
    with trainer_for(folder, "dpo", data=rows) as trainer:
        (group,) = trainer.inputs.train[0].groups
        got = torch.cat(list(map(torch.tensor, column(trainer, [group]).values())))
        (batch,) = trainer.learner.runner.schedule([group], trainer.policy.is_packed, paired=True).batches()
        torch.testing.assert_close(batch.join(list(map(trainer.policy.score, batch.inputs))).values, got)
    alone = [plain_logprobs(load_plain(folder), [group.with_trajectories([each])])[0] for each in group.trajectories]
    torch.testing.assert_close(got, torch.cat(alone), atol=1e-4, rtol=0)
