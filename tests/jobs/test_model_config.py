import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import column, group_of, plain_logprobs, rows_for, save_model, settings_for, trainer_for
from tiny_vlm import save_vlm
from transformers import AutoConfig, AutoModelForCausalLM

import surefoot
from surefoot.config import load_config, read_settings
from surefoot.jobs.checks.fit import check_fit
from surefoot.jobs.export import export
from surefoot.jobs.loading import policy_spec
from surefoot.sampling.vllm.server import server_command

pytestmark = pytest.mark.usefixtures("shared_graders")

YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4}}
ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "rope_theta": 10000.0}
GROUP = group_of(range(30, 40), list(range(20, 50)))


@pytest.fixture(scope="module")
def old_style(tmp_path_factory):
    """Its config is as transformers 4 wrote it."""
    file = Path(save_model(tmp_path_factory.mktemp("model")), "config.json")
    content = json.loads(file.read_text())
    del content["rope_parameters"]
    file.write_text(json.dumps(content | {"rope_theta": 10000.0, "rope_scaling": None}))
    return str(file.parent)


def spec_of(model, overrides):
    return policy_spec(load_config({"model_config": overrides}), model)


def test_sampler_trainer_and_reference_are_transformers_model_with_yarn(llama):
    plain = AutoModelForCausalLM.from_pretrained(llama, rope_parameters=ROPE, max_position_embeddings=1024)
    (wanted,) = plain_logprobs(plain, [GROUP])
    (before,) = plain_logprobs(AutoModelForCausalLM.from_pretrained(llama), [GROUP])
    assert (wanted - before).abs().max() > 0.05
    with trainer_for(llama, model_config=YARN, loss={"kl": 0.1}) as trainer:
        np.testing.assert_allclose(column(trainer, [GROUP])[0, 0], wanted.detach(), atol=1e-4)
        metrics, _ = trainer.step(1)
        assert trainer.inputs.encoder.limit == 1024 and trainer.policy.is_packed
    assert metrics["logprob_gap"] < 1e-5 and metrics["kl"] == 0


@pytest.mark.parametrize(
    "words",
    [
        ["model_config.rope_scaling={type: yarn, factor: 4.0, original_max_position_embeddings: 256}"],
        ["model_config.rope_parameters.rope_type=yarn", "model_config.rope_parameters.factor=4"],
        ["model_config={rope_theta: 1e4, max_position_embeddings: 1024, rope_scaling: {rope_type: yarn, factor: 4}}"],
    ],
)
def test_the_words_of_either_version_mean_the_same(llama, old_style, words):
    for model in (llama, old_style):
        spec = spec_of(model, read_settings(words)["model_config"])
        assert spec.overrides == {"rope_parameters": ROPE, "max_position_embeddings": 1024}


def test_a_vision_models_decoder_is_changed(tmp_path):
    spec = spec_of(save_vlm(tmp_path, "qwen2_5_vl"), YARN)
    rope = spec.config.text_config.rope_parameters
    assert rope["rope_type"] == "yarn" and "mrope_section" in rope and list(spec.overrides) == ["text_config"]


@pytest.mark.parametrize("rank", [0, 2])
def test_a_run_turns_it_on_and_every_saved_form_has_it(old_style, tmp_path, monkeypatch, rank):
    monkeypatch.chdir(tmp_path)
    settings = settings_for(old_style, "sft", output="run", lora={"rank": rank}, checkpoint={"every": 1})
    surefoot.train(**settings, steps=1)
    run = surefoot.train(**settings, steps=2, model_config=YARN)
    assert "model_config" in [change["name"] for change in run.changes]
    assert policy_spec(load_config({}), "run").context == 1024

    export(run.checkpoints[1], Path("before"), merge=True)
    assert AutoConfig.from_pretrained("before").rope_parameters["rope_type"] == "default"
    export(run.path, Path("merged"), merge=True)
    written = json.loads(Path("merged/config.json").read_text())
    assert "rope_parameters" not in written and written["max_position_embeddings"] == 1024
    assert written["rope_scaling"] | {"rope_theta": written["rope_theta"]} == ROPE

    export(run.path, Path("alone"), merge=False)
    program = re.search(r"```python\n(.*?)```", Path("alone/README.md").read_text(), re.DOTALL)[1]
    names = {}
    exec(program.replace("=256", "=2"), names)
    merged = AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(*(plain_logprobs(model, [GROUP])[0] for model in (names["model"], merged)))

    # The same setting again changes nothing, and a larger factor counts from the original context.
    assert not spec_of("run", YARN).is_changed
    longer = {"rope_scaling": {"factor": 8}}
    further = surefoot.train(**settings | {"model": "run", "output": "further"}, steps=1, model_config=longer)
    assert policy_spec(load_config({}), str(further.path)).context == 2048


def test_an_adapter_on_the_plain_base_does_not_share_the_changed_one(llama, tmp_path):
    scorer = surefoot.train(**settings_for(llama, "reward", lora={"rank": 2}, steps=1, output=tmp_path))
    with trainer_for(llama, model_config=YARN, lora={"rank": 2}, rewards=str(scorer.final)) as trainer:
        assert trainer.step(1)[0]["reward"] is not None  # Loading has checked its proof.


def test_a_reward_model_and_a_pair_score_load_with_it(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for algorithm in ("reward", "dpo"):
        rows = rows_for(algorithm, 3, seed=1)
        settings = settings_for(llama, algorithm, model_config=YARN, steps=1, output=tmp_path / algorithm)
        run = surefoot.train(**settings, eval={"data": rows})
        again = surefoot.evaluate(run.path / "config.yaml", model=str(run.path), output=tmp_path / "eval")
        assert again["loss"] == pytest.approx(run.evaluations[-1]["loss"], abs=1e-4)


def test_vllm_is_told(llama):
    command = server_command(load_config({"precision": "bf16"}), spec_of(llama, YARN), 9, 0.5, False, True)
    (told,) = [word.partition("=")[2] for word in command if word.startswith("--hf-overrides=")]
    assert json.loads(told) == {"rope_parameters": ROPE, "max_position_embeddings": 1024}


def test_check_fails_on_sequences_beyond_the_context(llama):
    settings = {"model": llama, "rollout.max_tokens": 700, "limits.prompt_tokens": 100}
    (failed,) = [each for each in check_fit(load_config(settings), 1, 80) if each.verdict == "failed"]
    assert "800 tokens" in failed.text and "model_config.rope_scaling={rope_type: yarn, factor: 4}" in failed.text
    assert all(each.verdict == "ok" for each in check_fit(load_config(settings | {"model_config": YARN}), 1, 80))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"max_positions": 9}, "no such setting. Did you mean max_position_embeddings"),
        ({"rope_scaling": {"rope_type": "yam"}}, "not one of default"),
        ({"rope_scaling": {"factor": 4}}, "Add rope_type"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": "four"}}, "not a number"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "factor"),
        ({"rope_scaling": "yarn"}, "rope_type: yarn"),
        ({"num_hidden_layers": "many"}, "transformers refuses it"),
    ],
)
def test_a_mistake_is_named(llama, overrides, message):
    with pytest.raises(surefoot.InputError, match=message):
        spec_of(llama, overrides)
