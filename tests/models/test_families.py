"""Every family that the docs list, against plain transformers."""

import pytest
import torch
from tiny import (
    assert_same_tensors,
    load_plain,
    plain_gradients,
    plain_logprobs,
    rows_for,
    save_model,
    settings_for,
    take_step,
    tokens_of,
    trainer_for,
)
from tiny_families import HYBRIDS, TEXT
from tiny_vlm import VISION_FAMILIES, load_plain_vlm, plain_vlm_logprobs, rows_with_images, save_vlm
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

import surefoot
from surefoot.models.patches.fuse import FusedOps, fuse

pytestmark = pytest.mark.usefixtures("shared_graders")

WINDOW = {"sliding_window": 6}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
FAST = {
    "llama": {},
    "qwen2": ALTERNATING | {"use_sliding_window": True},
    "qwen3": {},
    "qwen3_moe": {},
    "mistral": WINDOW,
    "gemma2": ALTERNATING | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": ALTERNATING,
    "glm": {},
    "glm4": {},
    "phi3": WINDOW,
    "granite": {"logits_scaling": 0.5},
    "gpt2": {},
} | {family: TEXT[family] for family in ["glm4_moe", "gemma4_text", "gpt_oss", "deepseek_v3", "llama4_text", *HYBRIDS]}
GENERAL = {
    "bloom": ({}, "it does not use transformers' attention interface"),
    "jamba": (TEXT["jamba"], "sequences packed into one row affect each other"),
}


@pytest.mark.parametrize("family", [*FAST, *GENERAL, *VISION_FAMILIES])
def test_log_probs_and_gradients_equal_plain_transformers(tmp_path, family, caplog):
    has_images, changes = family in VISION_FAMILIES, {"loss.router": 0, "rollout.temperature": 0.6}
    rows = rows_with_images() if has_images else rows_for("grpo", 3)
    changes["data"] = [row | {"prompt": "in common:" + row["prompt"]} for row in rows]
    if has_images:
        folder, changes = save_vlm(tmp_path, family), changes | {"images.train_tower": True}
    else:
        folder = save_model(tmp_path, family, **FAST[family] if family in FAST else GENERAL[family][0])
    with trainer_for(folder, **changes) as trainer:
        policy = trainer.policy
        metrics, groups, gradients = take_step(trainer)
    assert policy.is_packed == (family not in GENERAL)
    assert family not in GENERAL or ("general path, because" in caplog.text and GENERAL[family][1] in caplog.text)
    plain = load_plain_vlm(folder) if has_images else load_plain(folder)
    plain.set_attn_implementation("eager")
    if has_images:
        logprobs = plain_vlm_logprobs(
            plain, policy.backbone.vision.image_processor.processor, groups, 0.6, policy.banned
        )
    else:
        logprobs = plain_logprobs(plain, groups, 0.6)
    completions = [each for group in groups for each in group.trajectories]
    assert max(len(each.tokens) for each in completions) > WINDOW["sliding_window"]
    sampled = torch.cat([torch.tensor(each.columns["sampler"]) for each in completions])
    torch.testing.assert_close(sampled, torch.cat(logprobs), atol=1e-4, rtol=0)
    rewards = torch.tensor([[each.reward for each in group.trajectories] for group in groups])
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    loss = -sum(a * own.sum() for a, own in zip(advantages.flatten(), logprobs, strict=True)) / len(sampled)
    loss.backward()
    assert_same_tensors(gradients, plain_gradients(plain))
    norm = torch.cat([each.flatten() for each in plain_gradients(plain).values()]).norm().item()
    assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4) and metrics["logprob_gap"] < 1e-5


@pytest.mark.parametrize(
    ("activation", "limit", "fused"), [("silu", None, True), ("gelu", None, False), ("silu", 50, False)]
)
def test_only_a_plain_swiglu_is_replaced(activation, limit, fused):
    mlp = LlamaMLP(LlamaConfig(hidden_size=8, intermediate_size=8, num_attention_heads=1, hidden_act=activation))
    if limit:
        mlp.act_fn.register_forward_hook(lambda _, __, output: output.clamp(max=limit))
    inputs = 1000 * torch.randn(1, 4, 8)
    expected = mlp(inputs)
    fuse(mlp, FusedOps())
    torch.testing.assert_close(mlp(inputs), expected)
    assert ("forward" in vars(mlp)) == fused


def test_the_router_loss_is_that_of_each_completion_and_layer(tmp_path):
    from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

    folder = save_model(tmp_path, "qwen3_moe", router_aux_loss_coef=0.7)
    with trainer_for(folder, "sft") as trainer:
        metrics, _, gradients = take_step(trainer)
    plain, groups, losses = load_plain(folder), trainer.inputs.train[0].groups, []
    for group in groups:
        ids = torch.tensor([[*group.prompt, *group.trajectories[0].tokens[:-1]]])
        for layer in plain(ids, output_router_logits=True).router_logits:
            losses.append(load_balancing_loss_func((layer[len(group.prompt) - 1 :],), 4, 2))
    balance = torch.stack(losses).mean()
    (0.7 * balance - torch.cat(plain_logprobs(plain, groups)).mean()).backward()
    assert metrics["router_loss"] == pytest.approx(balance.item(), rel=1e-5)
    assert_same_tensors(gradients, plain_gradients(plain))


@pytest.mark.parametrize("algorithm", ["grpo", "dpo"])
def test_no_token_budget_changes_the_router_loss(tmp_path, algorithm):
    folder, results = save_model(tmp_path, "qwen3_moe", router_aux_loss_coef=0.7), []
    ranked = [{"instruction": row["prompt"], "output": ["cde" * 3, "fg" * 4, "hijk"]} for row in rows_for("grpo", 3)]
    for budget in (4000, 36):
        changes = {"data": ranked} if algorithm == "dpo" else {}
        with trainer_for(folder, algorithm, batch={"tokens": budget}, **changes) as trainer:
            results.append(take_step(trainer))
    assert tokens_of(results[0][1]) == tokens_of(results[1][1])
    assert_same_tensors(results[0][2], results[1][2])


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma3_text", "qwen2_5_vl", "ovis2"])
def test_bf16_with_lora(tmp_path, family):
    has_images = family in VISION_FAMILIES
    folder = save_vlm(tmp_path, family) if has_images else save_model(tmp_path, family, **FAST[family])
    for rank in (0, 2):
        changes = {"precision": "bf16", "lora.rank": rank} | ({"data": rows_with_images()} if has_images else {})
        with trainer_for(folder, **changes) as trainer:
            metrics, _ = trainer.step(1)
        assert trainer.policy.is_packed and metrics["logprob_gap"] < 0.05 and metrics["grad_norm"] > 0


def test_an_overflow_in_half_precision_names_the_sample_the_layer_and_the_cure(tmp_path):
    def edit(model):  # Finite in fp32, and past the largest bf16.
        model.model.layers[1].mlp.down_proj.weight[0, 0] = 3.4e38

    settings = settings_for(save_model(tmp_path / "model", edit=edit), precision="bf16", output=tmp_path / "run")
    with pytest.raises(
        surefoot.RunError, match=r"sample 1 of .*:\d .* model\.layers\.1\.mlp\.down_proj\. Try precision=fp32"
    ):
        surefoot.train(**settings)


def test_a_models_own_code_runs_only_on_request(tmp_path):
    folder = tmp_path / "model"
    save_model(folder)
    config = (folder / "config.json").read_text()
    own = '"model_type": "mine", "auto_map": {"AutoConfig": "mine.Settings", "AutoModelForCausalLM": "mine.Mine"}'
    (folder / "config.json").write_text(config.replace('"model_type": "llama"', own))
    (folder / "mine.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Settings(transformers.LlamaConfig):\n    model_type = 'mine'\n"
        "class Mine(transformers.LlamaForCausalLM):\n    config_class = Settings\n"
    )
    settings = settings_for(folder, "sft", output=tmp_path / "run")
    with pytest.raises(surefoot.InputError, match="set remote_code=true"):
        surefoot.train(**settings)
    assert not (tmp_path / "ran").exists()
    assert surefoot.train(**settings, remote_code=True).metrics[0]["updates"] == 1 and (tmp_path / "ran").exists()
