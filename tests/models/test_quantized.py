"""Quantised checkpoints are dequantised or refused."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from tiny import load_plain, make_tokenizer, plain_logprobs, save_model, settings_for, trainer_for
from tiny_families import save_family
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import surefoot
from surefoot import InputError
from surefoot.jobs.export import export

BLOCKS = {"quant_method": "fp8", "weight_block_size": [16, 16], "activation_scheme": "dynamic"}
PER_ROW = {"quant_method": "compressed-tensors", "format": "float-quantized"}
PER_MATRIX = {"quant_method": "fp8", "weight_block_size": None}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HOME", str(tmp_path / "cache"))


def describe(folder, settings):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": settings}))


def quantize(folder, settings, block, suffix):
    """Rewrites the folder in FP8, and returns the model that it then stands for."""
    file = Path(folder, "model.safetensors")
    rounded = {name: weight.clone() for name, weight in load_file(file).items()}
    stored = dict(rounded)
    for name in [name for name in rounded if name.endswith("_proj.weight")]:
        weight = rounded[name]
        stored[name] = torch.empty(weight.shape)
        scales = torch.empty(-(-weight.shape[0] // block[0]), -(-weight.shape[1] // block[1]))
        for row, column in torch.ones_like(scales).nonzero().tolist():
            part = slice(row * block[0], (row + 1) * block[0]), slice(column * block[1], (column + 1) * block[1])
            scales[row, column] = weight[part].abs().max() / 448 * (1 + row + column)
            stored[name][part] = (weight[part] / scales[row, column]).to(torch.float8_e4m3fn).float()
            weight[part] = stored[name][part] * scales[row, column]
        stored[name] = stored[name].to(torch.float8_e4m3fn)
        stored[name + suffix] = scales
    save_file(rounded, file, {"format": "pt"})
    plain = load_plain(folder)
    file.unlink()  # `plain` maps it.
    save_file(stored, file, {"format": "pt"})
    describe(folder, settings)
    return plain


def loss_of(model, groups):
    return -torch.cat(plain_logprobs(model, groups)).mean().item()


def assert_trains_from(folder, plain, tolerance=1e-5, **changes):
    with trainer_for(folder, "sft", **changes | {"loss.router": 0}) as trainer:
        groups = trainer.inputs.train[0].groups
        assert trainer.step(1)[0]["loss"] == pytest.approx(loss_of(plain, groups), rel=tolerance)
    return groups


@pytest.mark.parametrize(
    ("family", "settings", "block", "suffix"),
    [
        ("llama", BLOCKS, (16, 16), "_scale_inv"),
        ("qwen3_moe", BLOCKS, (16, 16), "_scale_inv"),
        ("llama", PER_ROW, (1, 99), "_scale"),
        ("llama", PER_MATRIX, (99, 99), "_scale_inv"),
    ],
)
def test_fp8_is_dequantised(tmp_path, family, settings, block, suffix):
    folder = save_model(tmp_path / "model", family)
    assert_trains_from(folder, quantize(folder, settings, block, suffix))


@pytest.mark.parametrize("rank", [0, 2])
def test_what_is_trained_from_fp8_loads_as_a_plain_model(tmp_path, rank):
    folder = save_model(tmp_path / "model")
    quantize(folder, BLOCKS, (16, 16), "_scale_inv")
    run = surefoot.train(**settings_for(folder, "sft", output=tmp_path / "run", lora={"rank": rank}))
    export(run.path, tmp_path / "merged", merge=True)
    assert "quantization_config" not in (tmp_path / "merged" / "config.json").read_text()
    plain = AutoPeftModelForCausalLM.from_pretrained(run.final) if rank else load_plain(run.final)
    groups = assert_trains_from(str(run.path), plain, lora={"rank": rank})
    assert loss_of(load_plain(tmp_path / "merged"), groups) == pytest.approx(loss_of(plain, groups), rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quantised with gptq"),
        ({"quant_method": "novel"}, "quantised with novel"),
        (PER_ROW | {"format": "pack-quantized"}, "quantised with compressed-tensors"),
        (BLOCKS | {"weight_block_size": [4, 4]}, "do not fit its shape"),
        (None, "config.json does not describe"),
    ],
)
def test_other_schemes_are_refused(tmp_path, settings, message):
    folder = save_model(tmp_path / "model")
    quantize(folder, settings, (16, 16), "_scale_inv")
    with pytest.raises(InputError, match=message):
        surefoot.train(**settings_for(folder, "sft", output=tmp_path / "run"))


def test_mxfp4_is_dequantised(tmp_path):
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
    folder = save_model(tmp_path / "model", "gpt_oss", **sizes)
    plain = load_plain(save_model(tmp_path / "plain", "gpt_oss", **sizes))
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    stored = {name: weight.clone() for name, weight in load_file(Path(folder, "model.safetensors")).items()}
    for name in [name for name in stored if name.endswith("_proj")]:
        codes = torch.randint(16, stored.pop(name).mT.shape)  # [experts, outputs, 32 inputs]
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)[:, :, None].contiguous()
        stored[f"{name}_scales"] = torch.full((*codes.shape[:2], 1), 127 - 4, dtype=torch.uint8)
        plain.get_parameter(name).data = (values[codes] / 16).mT.contiguous()
    save_file(stored, Path(folder, "model.safetensors"), {"format": "pt"})
    describe(folder, {"quant_method": "mxfp4"})
    assert_trains_from(folder, plain)
    run = surefoot.train(**settings_for(folder, "sft", output=tmp_path / "run"))
    assert "quantization_config" not in (run.final / "config.json").read_text()
    assert_trains_from(str(run.path), load_plain(run.final))


@pytest.mark.parametrize("rank", [0, 2])
def test_a_checkpoint_from_bitsandbytes_trains(tmp_path, rank):
    pytest.importorskip("bitsandbytes")
    full = save_model(tmp_path / "full", hidden_size=192, head_dim=64, intermediate_size=64, initializer_range=0.05)
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    packed = AutoModelForCausalLM.from_pretrained(full, quantization_config=settings, device_map="cpu")
    packed.save_pretrained(tmp_path / "packed")
    make_tokenizer().save_pretrained(tmp_path / "packed")
    assert_trains_from(str(tmp_path / "packed"), packed, 1e-3, lora={"rank": rank})
    run = surefoot.train(**settings_for(tmp_path / "packed", "sft", output=tmp_path / "run", lora={"rank": rank}))
    export(run.path, tmp_path / "merged", merge=True)
    assert "quantization_config" not in (tmp_path / "merged" / "config.json").read_text()
    assert_trains_from(str(run.path), load_plain(tmp_path / "merged"), 1e-3, lora={"rank": rank})


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_qlora_on_fused_experts_is_refused_with_their_size(tmp_path, family):
    folder = save_family(tmp_path / "model", family)
    experts = sum(each.nbytes for name, each in load_plain(folder).named_parameters() if ".experts." in name)
    with pytest.raises(InputError, match=f"fused experts .* still take {experts / 1e9:.3g} GB"):
        surefoot.train(**settings_for(folder, "sft", output=tmp_path / "run", lora={"rank": 2, "base_bits": 4}))
