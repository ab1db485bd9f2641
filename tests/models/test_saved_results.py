"""What a run writes loads in plain transformers or PEFT, gives the live log-probs, and stops."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import END, assert_same_tensors, column, load_plain, plain_logprobs, save_model, settings_for, trainer_for
from tiny_families import WRAPPED, save_family
from transformers import AutoModelForImageTextToText, AutoTokenizer, GenerationConfig

import surefoot
from surefoot import InputError
from surefoot.jobs.export import export
from surefoot.models.saving import save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def live_logprobs(model, updates, **changes):
    with trainer_for(model, "sft", rows=3, **changes) as trainer:
        for step in range(updates):
            trainer.step(step + 1)
        groups = trainer.inputs.train[0].groups
        scores = column(trainer, groups)
    return groups, np.concatenate([scores[key] for key in sorted(scores)])


def assert_gives(model, groups, expected):
    np.testing.assert_allclose(torch.cat(plain_logprobs(model.eval(), groups)).detach(), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", ["embed_tokens"]),
        ("qwen3", ["embed_tokens", "q_proj"]),
        ("qwen3_moe", []),
        ("nemotron_h", []),
        ("llama4", []),
        ("gemma4", []),
        ("qwen3_5", []),
        ("qwen3_5", ["embed_tokens", "q_proj"]),
        ("qwen3_5_moe", []),
    ],
)
def test_every_way_to_load_an_adapter_gives_the_live_model(tmp_path, family, targets):
    base = save_family(tmp_path / "base", family)
    changes = {"lora": {"rank": 2, "targets": targets}, "optim.lr": 0.02, "steps": 2}
    groups, live = live_logprobs(base, 2, **changes)
    run = surefoot.train(**settings_for(base, "sft", rows=3, output=tmp_path / "run", **changes))
    export(run.path, tmp_path / "adapter", merge=False)
    export(run.path, tmp_path / "merged", merge=True)
    assert not np.allclose(torch.cat(plain_logprobs(load_plain(base), groups)).detach(), live, atol=0.01)
    assert_gives(AutoPeftModelForCausalLM.from_pretrained(run.final), groups, live)
    assert_gives(load_plain(tmp_path / "adapter"), groups, live)
    assert_gives(load_plain(tmp_path / "merged"), groups, live)
    if family in WRAPPED:
        whole = AutoModelForImageTextToText.from_pretrained(base)
        assert_gives(PeftModel.from_pretrained(whole, run.final), groups, live)
    np.testing.assert_allclose(live_logprobs(str(run.path), 0, lora={"rank": 2})[1], live, atol=2e-4)


@pytest.fixture
def foreign_adapter(models, tmp_path):
    """One that PEFT itself wrote, which holds the embedding as well."""
    config = LoraConfig(r=2, target_modules=["embed_tokens", "q_proj"], init_lora_weights=False)
    model = get_peft_model(load_plain(models("qwen3")), config)
    model.save_pretrained(tmp_path / "adapter")
    return model, tmp_path / "adapter"


@pytest.mark.parametrize("rank", [2, 0])
def test_an_adapter_from_peft_is_read_whole_or_refused(foreign_adapter, rank):
    model, folder = foreign_adapter
    assert_gives(model, *live_logprobs(str(folder), 0, lora={"rank": rank}))
    file = folder / "adapter_model.safetensors"
    weights = {key: weight.clone() for key, weight in load_file(file).items()}
    save_file(weights | {"base_model.model.model.layers.7.mlp.up_proj.lora_A.weight": torch.ones(2, 24)}, file)
    with pytest.raises(InputError, match=r"does not fit its base model .*layers\.7"):
        live_logprobs(str(folder), 0, lora={"rank": rank})
    save_file({key: weight for key, weight in weights.items() if "lora_embedding_B" not in key}, file)
    with pytest.raises(InputError, match=r"does not fit its base model .*lora_embedding_B"):
        live_logprobs(str(folder), 0, lora={"rank": rank})


@pytest.mark.parametrize("rank", [0, 8])
def test_plain_generate_stops_where_the_model_was_trained_to(tmp_path, rank, capfd):
    base = save_model(tmp_path / "base", eos_token_id=[2, 3])
    changes = {"data": [{"prompt": "c", "completion": "de"}], "steps": 25, "optim.lr": 0.02, "lora.rank": rank}
    run = surefoot.train(**settings_for(base, "sft", output=tmp_path / "run", **changes))
    assert ("stop tokens from its base" in "".join(capfd.readouterr())) == bool(rank)
    export(run.path, tmp_path / "exported", merge=False)
    export(run.path, tmp_path / "merged", merge=True)
    folders = [run.final, tmp_path / "exported", tmp_path / "merged"]
    if rank:  # As the first release wrote it.
        (shutil.copytree(run.final, tmp_path / "old") / "generation_config.json").unlink()
        export(tmp_path / "old", tmp_path / "old-merged", merge=True)
        folders.append(tmp_path / "old-merged")
    for folder in folders:
        assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [2, 3, END]
        tokenizer = AutoTokenizer.from_pretrained(folder)
        chat = [{"role": "user", "content": "c"}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        if (folder / "adapter_config.json").exists():
            inputs["generation_config"] = GenerationConfig.from_pretrained(folder)
        output = load_plain(folder).generate(**inputs, max_new_tokens=9)
        assert tokenizer.decode(output[0]).endswith("<|assistant|>de<|end|>")


@pytest.mark.parametrize(
    ("family", "algorithm"), [("qwen3", "sft"), ("llama", "reward"), ("deepseek_v3", "sft"), ("glm4_moe", "reward")]
)
def test_a_sharded_model_is_written_in_parts(models, tmp_path, monkeypatch, family, algorithm):
    """With tied embeddings, a classifier's head, stored buffers, and a head of our own."""
    monkeypatch.setattr(save, "PART_BYTES", 1)
    with trainer_for(models(family), algorithm) as trainer:
        trainer.step(1)
        for name in ("whole", "parts"):
            trainer.policy.backbone.sharded = name == "parts"
            save.save_model(trainer.policy, {}, trainer.inputs.encoder.template, trainer.inputs.spec, tmp_path / name)
    whole, parts = (
        {key: tensor for file in tmp_path.glob(f"{name}/*.safetensors") for key, tensor in load_file(file).items()}
        for name in ("whole", "parts")
    )
    assert len(list(tmp_path.glob("parts/*.safetensors"))) > 10
    assert_same_tensors(parts, whole, 0)
    scores = [surefoot.evaluate(**settings_for(str(tmp_path / name), algorithm)) for name in ("whole", "parts")]
    assert scores[0]["loss"] == scores[1]["loss"]
