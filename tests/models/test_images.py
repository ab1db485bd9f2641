"""Runs whose rows have images."""

import gc
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from tiny import assert_same_tensors, column, plain_gradients, settings_for, take_step, tokens_of, trainer_for
from tiny_vlm import as_bytes, load_plain_vlm, noise, plain_vlm_logprobs, rows_with_images, save_vlm

import surefoot
from surefoot.data.image_processor import ImageProcessor
from surefoot.jobs.export import export
from surefoot.sampling.base import SamplingParams, run_to_completion

pytestmark = pytest.mark.usefixtures("shared_graders")


def count_encodings(monkeypatch):
    calls, process = [], ImageProcessor.model_inputs
    monkeypatch.setattr(ImageProcessor, "model_inputs", lambda *given: calls.append(1) or process(*given))
    return calls


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
def test_any_engine_or_budget_gives_the_same_step(models, family):
    results = []
    for changes in ({}, {"rollout.engine": "transformers"}, {"batch.tokens": 90, "batch.recompute": True}):
        with trainer_for(models(family), data=rows_with_images(), **changes) as trainer:
            results.append([take_step(trainer, step) for step in (1, 2)][1])
    for metrics, groups, gradients in results:
        assert tokens_of(groups) == tokens_of(results[0][1]) and metrics["logprob_gap"] < 1e-5
        assert_same_tensors(gradients, results[0][2])


def test_a_frozen_tower_sees_each_image_once_for_all_roles(models, monkeypatch):
    calls = count_encodings(monkeypatch)
    with trainer_for(models("glm4v"), "ppo", data=rows_with_images()) as trainer:
        assert not calls
        _, _, gradients = take_step(trainer)
    assert len(calls) == 3 and not any("visual" in name for name in gradients)


def test_a_trained_tower_sees_each_image_once_per_group_and_pass(models, monkeypatch):
    calls = count_encodings(monkeypatch)
    with trainer_for(models("glm4v"), data=rows_with_images(), images={"train_tower": True}) as trainer:
        trainer.step(1)
    assert len(calls) == 2 * 3


@pytest.mark.parametrize("kind", ["object", "file"])
def test_a_new_image_in_the_place_of_an_old_one_is_seen(models, tmp_path, kind):
    """A new object often gets a freed one's address. Painting over one is the same case, without the chance."""
    canvas, file = noise(0), tmp_path / "frame.png"
    with surefoot.Trainer(model=models("idefics3"), device="cpu", precision="fp32") as trainer:

        def scored(image):
            return trainer.log_probs(trainer.encode([{"prompt": "cd", "completion": "xyz", "image": image}]))[0][0]

        found = []
        for seed in (1, 2):
            canvas.paste(noise(seed))
            canvas.save(file)
            found.append(scored(canvas if kind == "object" else str(file)))
            torch.testing.assert_close(found[-1], scored(as_bytes(noise(seed))))
    assert not torch.allclose(*found)


def test_a_serving_engine_keeps_no_image_that_it_has_answered(models):
    with trainer_for(models("idefics3"), data=rows_with_images()) as trainer:
        policy, engine = trainer.policy, trainer.rollouts.engine
        with engine.serving(policy):
            picture = noise(7)
            span = policy.backbone.vision.image_processor.describe(picture)
            run_to_completion(engine.generate(span.tokens, SamplingParams(0, 2), [span]))
            kept = weakref.ref(picture)
            del picture, span
            gc.collect()
            assert kept() is None


def test_scoring_after_generating_gives_a_fresh_models_log_probs(models):
    folder = models("qwen2_5_vl")
    with trainer_for(folder, data=rows_with_images(), rollout={"engine": "transformers"}, optim={"lr": 0}) as trainer:
        policy, (_, groups) = trainer.policy, trainer.step(1)
        for group in groups:
            got = column(trainer, [group])[0, 0]
            processor = policy.backbone.vision.image_processor.processor
            expected = plain_vlm_logprobs(load_plain_vlm(folder), processor, [group], banned=policy.banned)[0]
            np.testing.assert_allclose(got, expected.detach(), atol=1e-4)


def test_an_image_in_a_later_turn_is_trained_as_transformers_would(models):
    folder, images = models("qwen2_5_vl"), [noise(0), noise(1, 16, 32)]
    turns = [("user", "<image>c"), ("assistant", "de"), ("user", "f<image>"), ("assistant", "gh")]
    row = {"messages": [{"role": role, "content": text} for role, text in turns], "images": images}
    with trainer_for(folder, "sft", data=[row], images={"train_tower": True}) as trainer:
        gradients = take_step(trainer)[2]
    tag, plain = "<|vision_start|><|image_pad|><|vision_end|>", load_plain_vlm(folder)
    text = "".join(f"<|{role}|>{said.replace('<image>', tag)}<|end|>" for role, said in turns)
    inputs = trainer.policy.backbone.vision.image_processor.processor(text=[text], images=images, return_tensors="pt")
    ids, labels = inputs["input_ids"], torch.full_like(inputs["input_ids"], -100)
    for start in (ids[0] == 5).nonzero()[:, 0] + 1:  # After <|assistant|>: two letters and the end token.
        labels[0, start : start + 3] = ids[0, start : start + 3]
    plain(**inputs, labels=labels).loss.backward()
    assert_same_tensors(gradients, plain_gradients(plain))


def test_placeholders_are_never_sampled(tmp_path):
    def edit(model):
        model.get_input_embeddings().weight[:, 0] = 8.0
        model.lm_head.weight[64:70, 0] = 50.0

    with trainer_for(save_vlm(tmp_path, "ovis2", edit), data=rows_with_images()) as trainer:
        metrics, groups = trainer.step(1)
    assert max(each.tokens.max() for group in groups for each in group.trajectories) < 64
    assert metrics["logprob_gap"] < 1e-4


@pytest.mark.parametrize("rank", [0, 2])
def test_stages_chain_and_the_result_loads(models, tmp_path, rank):
    def train(algorithm, model, **changes):
        changes |= {"data": rows_with_images(algorithm), "lora.rank": rank, "steps": 2, "output": tmp_path / algorithm}
        return surefoot.train(**settings_for(model, algorithm, **changes))

    base = models("qwen2_5_vl")
    sft = train("sft", base)
    reward, dpo = train("reward", sft), train("dpo", sft)
    assert all(run.metrics[1]["loss"] < run.metrics[0]["loss"] for run in (sft, reward, dpo))
    ppo = train("ppo", sft, rewards=str(reward.path))
    assert ppo.metrics[0]["reward"] != 0 and abs(ppo.metrics[0]["kl"]) < 1e-6
    pair = {"prompt": "c", "chosen": "xx", "rejected": "yyy"}
    rows = [[pair | {"image": noise(seed)}] for seed in (0, 1)]
    assert len({surefoot.evaluate(model=reward, data=each, precision="fp32")["loss"] for each in rows}) == 2

    export(sft.path, tmp_path / "merged", merge=True)
    with trainer_for(str(sft.path), "sft", data=rows_with_images("sft")) as trainer:
        groups, processor = (
            trainer.inputs.train[0].groups,
            trainer.policy.backbone.vision.image_processor.processor,
        )
        loss = trainer.step(1)[0]["loss"]
    final = PeftModel.from_pretrained(load_plain_vlm(base), sft.final) if rank else load_plain_vlm(sft.final)
    for plain in (final, load_plain_vlm(tmp_path / "merged")):
        assert -torch.cat(plain_vlm_logprobs(plain, processor, groups)).mean().item() == pytest.approx(loss, abs=1e-4)
    assert (tmp_path / "merged" / "preprocessor_config.json").exists()


@pytest.mark.parametrize(
    ("row", "changes", "reason"),
    [
        ({"prompt": "<image>c<image>", "image": noise(0)}, {}, "2 <image> tags for 1 images"),
        ({"prompt": "c", "image": "nowhere.png"}, {}, "nowhere.png does not exist"),
        ({"prompt": "c", "image": as_bytes(noise(0))[:-60]}, {}, "cannot be read"),
        ({"prompt": "c", "image": b"text"}, {}, "is damaged"),
        ({"prompt": "c", "image": "http://127.0.0.1:1/a.png"}, {}, "images.urls=true"),
        ({"prompt": "c<|image_pad|>", "image": noise(0)}, {}, "own image marker"),
        ({"prompt": "c", "image": noise(0)}, {"images.max_pixels": 100}, "more than images.max_pixels=100"),
        ({"prompt": "c", "image": noise(0)}, {"limits.tokens": 5}, "no reply token is within its first 5"),
    ],
)
def test_a_bad_image_is_refused_by_row_before_training(models, tmp_path, row, changes, reason):
    settings = settings_for(models("qwen2_5_vl"), "sft", data=[row | {"completion": "d"}], output=tmp_path, **changes)
    with pytest.raises(surefoot.InputError, match=reason):
        surefoot.train(**settings)


def test_a_limit_inside_a_later_image_keeps_the_turns_before_it(models):
    turns = [("user", "c"), ("assistant", "de"), ("user", "<image>"), ("assistant", "gh")]
    row = {"messages": [{"role": role, "content": text} for role, text in turns], "image": noise(0)}
    with trainer_for(models("qwen2_5_vl"), "sft", data=[row], limits={"tokens": 12}) as trainer:
        assert trainer.step(1)[0]["trained_tokens"] == 3
    assert trainer.inputs.train[0].groups[0].trajectories[0].tokens.max() < 64


def test_a_text_model_says_that_it_cannot_see(llama, tmp_path):
    with pytest.raises(surefoot.InputError, match="this model cannot take"):
        surefoot.train(**settings_for(llama, data=rows_with_images(), output=tmp_path))


@pytest.mark.parametrize("family", ["idefics3", "ovis2", "ovis2_5", "qwen2_5_vl", "glm4v"])
def test_tokens_foreseen_from_the_size_are_the_processors(models, family):
    with trainer_for(models(family), "sft") as trainer:
        pictures = trainer.inputs.encoder.template.image_processor
    for width, height in np.random.default_rng(0).integers(8, 70, (25, 2)):
        picture = pictures.describe(noise(0, width, height))
        assert pictures.model_inputs(picture)["input_ids"][0].tolist() == picture.tokens.tolist()


def test_public_files_train_as_they_are(models, public_data, tmp_path):
    for algorithm, name in (("sft", "llama_factory/mllm_demo.json"), ("grpo", "puzzlevqa/color_grid.json")):
        changes = {"data": Path(public_data, name), "output": tmp_path / algorithm, "steps": 1}
        assert surefoot.train(**settings_for(models("qwen2_5_vl"), algorithm, **changes)).metrics[0]["updates"] == 1
