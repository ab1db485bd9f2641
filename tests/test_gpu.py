"""`make test-gpu`: what only a GPU can show. It needs no network."""

import pytest
import torch
from tiny import ALONE, assert_same_tensors, save_model, settings_for, take_step, tokens_of, trainer_for
from tiny_vlm import rows_with_images

import surefoot
from surefoot.parallel.world import World

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
GPU = World(torch.device("cuda", 0))


@pytest.mark.parametrize("algorithm", ["sft", "reward", "dpo", "ppo", "grpo"])
@pytest.mark.parametrize("family", ["qwen3", "qwen2_5_vl"])
def test_a_gpu_gives_the_cpus_step(models, family, algorithm, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    results = []
    for world in (ALONE, GPU):
        with trainer_for(
            models(family),
            algorithm,
            world,
            data=rows_with_images(algorithm)[family == "qwen3" :: 1 + (family == "qwen3")],
        ) as trainer:
            _, groups, gradients = take_step(trainer)
        results.append((tokens_of(groups), {name: each.cpu() for name, each in gradients.items()}))
    assert results[0][0] == results[1][0]
    assert_same_tensors(results[0][1], results[1][1], 1e-3)


def test_a_whole_run_with_a_lag_resumes(tmp_path):
    settings = settings_for(save_model(tmp_path / "model"), device="cuda", precision="bf16", rollout={"lag": 1})
    for steps in (2, 3):
        run = surefoot.train(**settings, steps=steps, output=tmp_path / "run")
    assert [line["updates"] for line in run.metrics] == [1, 1, 1]


@pytest.mark.parametrize("shape", ["0.5b", "7b"])
def test_real_shapes_take_the_cuda_forms(shape):
    import shapes

    if shape == "7b" and torch.cuda.mem_get_info()[1] < 30e9:
        pytest.skip("the 7B shape needs 30 GB")
    with shapes.trainer_for(shape, {"batch.prompts": 4, "rollout.max_tokens": 80}) as trainer:
        metrics, capabilities = trainer.step(1)[0], trainer.learner.models["policy"].backbone.capabilities
    assert capabilities.flex_attention and capabilities.cuda_graphs
    assert metrics["updates"] == 1 and metrics["logprob_gap"] < 0.05
