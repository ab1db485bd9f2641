"""New tokens, whole modules, LoRA on the head, and dropout."""

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from tiny import (
    assert_same_tensors,
    column,
    load_plain,
    plain_logprobs,
    save_model,
    settings_for,
    take_step,
    trainer_for,
)
from transformers import AutoTokenizer

import surefoot
from surefoot import InputError
from surefoot.jobs.export import export
from surefoot.models.lora import dropout

TOKENS = ["<yes>", "<no>"]
ROWS = [{"prompt": "cd", "completion": "<yes>e"}, {"prompt": "fg", "completion": "<no>h"}]
BASES = {
    "untied": {"family": "llama"},
    "tied": {"family": "qwen3"},
    "scaled, with spare rows": {"family": "gemma2", "vocab_size": 72},
}


def assert_loaded_as_live(settings, folder, *plain_models):
    """Our own loading of the result is compared too."""
    with trainer_for(**settings) as trainer:
        for step in range(1, settings["steps"] + 1):
            trainer.step(step)
        groups = trainer.inputs.train[0].groups
        expected = np.concatenate([part for _, part in sorted(column(trainer, groups).items())])
    for model in plain_models:
        np.testing.assert_allclose(torch.cat(plain_logprobs(model.eval(), groups)).detach(), expected, atol=1e-4)
    with trainer_for(str(folder), "sft", data=ROWS, lora={"rank": 4}) as trainer:
        again = np.concatenate([part for _, part in sorted(column(trainer, groups).items())])
    np.testing.assert_allclose(again, expected, atol=1e-4)


def trained(base, folder, **changes):
    """Returns the settings, the adapter under plain PEFT, and the merged model under plain transformers."""
    settings = settings_for(base, "sft", **{"data": ROWS, "lora.rank": 4, "optim.lr": 0.03, "steps": 2} | changes)
    run = surefoot.train(**settings, output=folder / "run")
    export(run.final, folder / "merged", merge=True)
    return settings, AutoPeftModelForCausalLM.from_pretrained(run.final), load_plain(folder / "merged")


@pytest.mark.parametrize("kind", BASES)
def test_new_tokens_are_learned_under_lora_and_no_other_row_moves(tmp_path, kind):
    base = save_model(tmp_path / "base", **BASES[kind])
    settings, adapted, merged = trained(base, tmp_path, add_tokens=TOKENS, steps=30)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert tokenizer.encode("<yes><no>") == [64, 65]
    for row in ROWS:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": row["prompt"]}], add_generation_prompt=True)
        written = merged.generate(torch.tensor([prompt["input_ids"]]), max_new_tokens=2, do_sample=False)
        assert tokenizer.decode(written[0, -2:]) == row["completion"]
    plain = load_plain(base)
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        assert torch.equal(getattr(merged, layer)().weight[:64], getattr(plain, layer)().weight[:64])
    assert merged.config.tie_word_embeddings == plain.config.tie_word_embeddings
    assert_loaded_as_live(settings, tmp_path / "run", adapted, merged)

    changes = {"data": ROWS, "lora.rank": 4, "loss.kl": 0.1, "rollout.temperature": 2.0, "optim.lr": 0.02}
    with trainer_for(str(tmp_path / "run"), **changes) as trainer:
        first, groups = trainer.step(1)
        second = trainer.step(2)[0]
    assert any(each.text.startswith(tuple(TOKENS)) for group in groups for each in group.trajectories)
    assert first["kl"] == 0 != second["kl"] and second["logprob_gap"] < 1e-5


def test_with_all_weights_a_new_token_begins_as_the_mean_of_its_pieces(llama, tmp_path):
    settings = settings_for(llama, "sft", data=ROWS, add_tokens=TOKENS, steps=1, **{"optim.lr": 1e-9})
    model = load_plain(surefoot.train(**settings, output=tmp_path).final)
    pieces = AutoTokenizer.from_pretrained(llama).encode("<no>")
    assert model.config.vocab_size == 66 and len(pieces) == 4
    torch.testing.assert_close(model.lm_head.weight[65], load_plain(llama).lm_head.weight[pieces].mean(0))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {"lora.targets": ["all-linear", "lm_head"]}),
        ("qwen3", {"lora.modules_to_save": ["embed_tokens", "lm_head"], "add_tokens": TOKENS}),
        ("llama", {"lora.targets": "all-linear", "lora.modules_to_save": ["norm", "mlp", "lm_head"]}),
    ],
)
def test_the_head_and_whole_modules_load_in_plain_peft(models, tmp_path, family, changes):
    settings, adapted, merged = trained(models(family), tmp_path, **changes)
    assert_loaded_as_live(settings, tmp_path / "run", adapted, merged)
    plain = load_plain(models(family))
    for name in ("lm_head.weight", "model.layers.0.self_attn.q_proj.weight"):
        assert (merged.get_parameter(name)[:64] - plain.get_parameter(name)).abs().max() > 1e-3


def test_the_reference_keeps_the_base_where_the_policy_trains_whole_modules(llama):
    lora = {"rank": 2, "targets": ["q_proj", "lm_head"], "modules_to_save": ["norm", "embed_tokens"]}
    with trainer_for(llama, lora=lora, loss={"kl": 0.1}, optim={"lr": 0.05}) as trainer:
        trainer.step(1)
        metrics, groups = trainer.step(2)
        reference = column(trainer, groups, trainer.learner.models["reference"])
    assert metrics["logprob_gap"] < 1e-5 and abs(metrics["kl"]) > 1e-3
    expected = torch.cat(plain_logprobs(load_plain(llama), groups)).detach()
    np.testing.assert_allclose(np.concatenate([part for _, part in sorted(reference.items())]), expected, atol=1e-4)


def test_an_adapter_that_peft_wrote_with_whole_modules_is_trained_further(llama, tmp_path):
    config = LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    adapted = get_peft_model(load_plain(llama), config)
    with torch.no_grad():
        adapted.get_output_embeddings().weight.mul_(2)
    adapted.save_pretrained(tmp_path)
    with trainer_for(str(tmp_path), "sft", lora={"rank": 4}) as trainer:
        groups = trainer.inputs.train[0].groups
        got = np.concatenate([part for _, part in sorted(column(trainer, groups).items())])
    np.testing.assert_allclose(got, torch.cat(plain_logprobs(adapted, groups)).detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora.modules_to_save": ["nowhere"]}, "names nowhere, which is no module"),
        ({"lora.modules_to_save": ["layers"]}, "does not suit|list of modules"),
        ({"lora.modules_to_save": ["lm_head"], "add_tokens": TOKENS}, "both or neither of embed_tokens and lm_head"),
        ({"lora.targets": ["lm_head"], "add_tokens": TOKENS}, "Move it to lora.modules_to_save"),
        ({"algorithm": "grpo", "lora.dropout": 0.1}, "differ from the sampler's"),
        ({"algorithm": "grpo", "add_tokens": TOKENS, "rollout.engine": "vllm"}, "vllm cannot load add_tokens"),
    ],
)
def test_what_cannot_work_is_refused(models, tmp_path, changes, message):
    settings = settings_for(models("qwen3"), **{"algorithm": "sft", "lora.rank": 2} | changes)
    with pytest.raises(InputError, match=message):
        surefoot.train(**settings, output=tmp_path)


def test_dropout_gives_the_same_gradient_under_any_plan(llama):
    def gradients(rate=0.3, **changes):
        with trainer_for(llama, "dpo", lora={"rank": 4, "dropout": rate}, **changes) as trainer:
            trainer.step(1)
            return take_step(trainer, 2)[2]

    expected = gradients()
    assert_same_tensors(gradients(batch={"tokens": 48, "recompute": True}), expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("surefoot.models.probing.probe._packing_obstacle", lambda backbone: "the test says so")
        assert_same_tensors(gradients(), expected)
    with pytest.raises(AssertionError):
        assert_same_tensors(gradients(rate=0), expected, tolerance=0.1)


def test_dropout_drops_its_share_independently_and_keeps_the_mean():
    inputs = torch.ones(1, 500, 200)
    with dropout.lora_dropout(0.25, seed=3, device=inputs.device), dropout.at_positions(inputs, None):
        first = dropout._Dropout("q_proj")(inputs)[0]
        second = dropout._Dropout("k_proj")(inputs)[0]
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first == 0).float().mean() == pytest.approx(1 / 4, abs=0.01)
    for other in (second, first.roll(1, 0)):
        assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(1 / 16, abs=0.01)
    assert dropout._Dropout("q_proj")(inputs) is inputs
