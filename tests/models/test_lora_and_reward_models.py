import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification
from safetensors.torch import load_file, save_file
from tiny import (
    CHARACTERS,
    assert_same_tensors,
    column,
    load_plain,
    make_tokenizer,
    plain_logprobs,
    rows_for,
    save_model,
    settings_for,
    take_step,
    trainer_for,
)
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import surefoot
from surefoot import InputError
from surefoot.jobs.export import export
from surefoot.rollout.runner import RolloutRequest

pytestmark = pytest.mark.usefixtures("shared_graders")

LORA = {"rank": 4, "alpha": 12}


@pytest.fixture(scope="module")
def stages(models, tmp_path_factory):
    """Runs of SFT and reward training with LoRA on a base with tied embeddings, and a full reward model."""
    folder = tmp_path_factory.mktemp("stages")

    def train(name, model, algorithm, **changes):
        settings = settings_for(model, algorithm, steps=3, output=folder / name, optim={"lr": 0.02}, **changes)
        return str(surefoot.train(**settings).path)

    sft = train("sft", models("qwen3"), "sft", lora=LORA)
    return {"sft": sft, "adapter": train("reward", sft, "reward", lora=LORA), "full": train("full", sft, "reward")}


def completions(groups):
    return [(group.example.prompt, each) for group in groups for each in group.trajectories]


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_adapter_and_merged_model_give_the_live_log_probs(models, tmp_path, family):
    changes = {"lora": LORA, "optim.lr": 0.02, "steps": 2}
    with trainer_for(models(family), "sft", **changes) as trainer:
        trainer.step(1), trainer.step(2)
        groups = trainer.inputs.train[0].groups
        live = np.concatenate([part for _, part in sorted(column(trainer, groups).items())])
    run = surefoot.train(**settings_for(models(family), "sft", output=tmp_path / "run", **changes))
    export(run.path, tmp_path / "adapter", merge=False)
    export(run.path, tmp_path / "merged", merge=True)
    assert not (tmp_path / "merged" / "adapter_config.json").exists()
    adapted = [AutoPeftModelForCausalLM.from_pretrained(each).eval() for each in (run.final, tmp_path / "adapter")]
    for model in (*adapted, load_plain(tmp_path / "merged")):
        np.testing.assert_allclose(torch.cat(plain_logprobs(model, groups)).detach(), live, atol=1e-4)
    assert not np.allclose(torch.cat(plain_logprobs(load_plain(models(family)), groups)).detach(), live, atol=0.01)


@pytest.mark.parametrize("rank", [4, 0])
def test_the_reference_is_the_trained_adapter_and_stays_fixed(stages, rank):
    plain = AutoPeftModelForCausalLM.from_pretrained(Path(stages["sft"], "final")).eval()
    with trainer_for(
        stages["sft"], "ppo", lora={"rank": rank}, rewards=stages["adapter"], optim={"lr": 0.01}
    ) as trainer:
        first, (second, groups) = trainer.step(1)[0], trainer.step(2)
        reference = [
            each.columns["reference"]
            for _, each in completions(trainer.learner.forward(groups, trainer.algorithm.columns))
        ]
    assert abs(first["kl"]) < 1e-6 < abs(second["kl"])
    np.testing.assert_allclose(np.concatenate(reference), torch.cat(plain_logprobs(plain, groups)).detach(), atol=1e-4)


def test_four_roles_share_one_base_and_the_critic_starts_from_the_reward_model(stages):
    with trainer_for(stages["sft"], "ppo", lora=LORA, rewards=stages["adapter"]) as trainer:
        judge = trainer.rollouts.reward_models["reward"].model
        assert len({model.backbone for model in (*trainer.learner.models.values(), judge)}) == 1
        groups = trainer.rollouts.run(trainer.policy, RolloutRequest({0: trainer.inputs.train[0].groups[0]}, 2, 5))
        np.testing.assert_equal(
            *(column(trainer, groups, model) for model in (trainer.learner.models["critic"], judge))
        )


def test_recomputing_activations_keeps_each_roles_adapter(stages):
    results = []
    for recompute in (False, True):
        changes = {"lora": LORA, "rewards": stages["adapter"], "batch.recompute": recompute}
        with trainer_for(stages["sft"], "ppo", **changes) as trainer:
            results.append(take_step(trainer)[2])
    assert_same_tensors(*results)


@pytest.mark.parametrize("rank", [4, 0])
@pytest.mark.parametrize("kind", ["adapter", "full"])
def test_a_trained_reward_model_scores_as_transformers_does(stages, kind, rank):
    final = Path(stages[kind], "final")
    torch.manual_seed(rank)
    if kind == "adapter":
        plain = AutoPeftModelForSequenceClassification.from_pretrained(final, num_labels=1).eval()
    else:
        plain = AutoModelForSequenceClassification.from_pretrained(final)
    with trainer_for(stages["sft"], rewards=stages[kind], lora={"rank": rank}, seed=rank) as trainer:
        _, groups = trainer.step(1)
    tokenizer = AutoTokenizer.from_pretrained(final)
    for prompt, each in completions(groups):
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": each.text}]
        expected = plain(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()
        assert each.reward == pytest.approx(expected, abs=1e-4) and expected != 0


@pytest.mark.parametrize(("family", "labels"), [("llama", 1), ("bert", 1), ("bert", 2)])
def test_a_classifier_with_another_vocabulary_scores_the_text(llama, tmp_path, family, labels):
    tokenizer = make_tokenizer(template=None, characters=CHARACTERS[::-1], adds_bos=True)
    folder = save_model(tmp_path, family, tokenizer, classifier=True, num_labels=labels)
    plain = AutoModelForSequenceClassification.from_pretrained(folder)
    with trainer_for(llama, "ppo", rewards=folder) as trainer:
        _, groups = trainer.step(1)
    for prompt, each in completions(groups):
        logits = plain(torch.tensor([tokenizer(prompt + each.text)["input_ids"]])).logits[0]
        assert each.reward == pytest.approx((logits[-1] - logits[:-1].sum()).item(), abs=1e-4)


@pytest.mark.parametrize(("context", "warnings"), [(12, 1), (256, 0)])
def test_a_reward_model_says_once_that_it_cuts_its_texts(llama, tmp_path, caplog, context, warnings):
    folder = save_model(tmp_path, classifier=True, num_labels=1, max_position_embeddings=context)
    with trainer_for(llama, rewards=folder) as trainer:
        trainer.step(1)
        trainer.step(2)
    assert caplog.text.count("reads only their two ends") == warnings


@pytest.mark.parametrize("rank", [4, 0])
@pytest.mark.parametrize("kind", ["adapter", "full"])
def test_a_reward_model_without_its_head_is_an_error(stages, tmp_path, kind, rank):
    (file,) = shutil.copytree(Path(stages[kind], "final"), tmp_path / "headless").glob("*.safetensors")
    save_file({key: value.clone() for key, value in load_file(file).items() if "score" not in key}, file)
    with pytest.raises(InputError, match="its head is not among its weights"):
        surefoot.train(**settings_for(stages["sft"], rewards=file.parent, lora={"rank": rank}, output=tmp_path / "run"))


def test_a_folder_of_the_wrong_kind_says_what_it_is(stages, tmp_path):
    for model, changes, found in [
        (stages["full"], {}, "is a reward model .* not a language model"),
        (stages["sft"], {"rewards": stages["sft"]}, "is a LoRA adapter for a language model, not a reward model"),
        (stages["sft"], {"lora.rank": 2}, "is an adapter of rank 4"),
        (str(Path(stages["sft"]).parent), {}, "Found: full, reward, sft"),
    ]:
        with pytest.raises(InputError, match=found):
            surefoot.train(**settings_for(model, output=tmp_path, **changes))


def test_a_merged_reward_model_evaluates_like_its_adapter(stages, tmp_path):
    export(Path(stages["adapter"]), tmp_path / "merged", merge=True)
    given = {"data": rows_for("reward", 9, seed=3), "precision": "fp32"}
    first, second = (surefoot.evaluate(model=each, **given) for each in (stages["adapter"], tmp_path / "merged"))
    assert first == pytest.approx(second, abs=1e-5) and first["loss"] != pytest.approx(np.log(2))


def test_a_four_bit_base_learns(tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    # As on a CPU with bf16, where bitsandbytes would repack the weights for inference alone.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    model = save_model(tmp_path / "model", hidden_size=192, head_dim=64, intermediate_size=64, initializer_range=0.05)
    changes = {"lora": {"rank": 4, "base_bits": 4}, "optim.lr": 0.01}
    with trainer_for(model, **changes) as trainer:
        layer = trainer.policy.backbone.lm.model.layers[0].mlp.up_proj
        assert layer.weight.numel() * layer.weight.element_size() == 192 * 64 / 2
        assert [trainer.step(step)[0]["logprob_gap"] < 1e-4 for step in (1, 2)] == [True, True]
    losses = [
        line["loss"]
        for line in surefoot.train(**settings_for(model, "sft", steps=8, output=tmp_path / "run", **changes)).metrics
    ]
    assert losses[-1] < 0.8 * losses[0]
