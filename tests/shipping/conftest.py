import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import save_model, settings_for

import surefoot


@pytest.fixture(scope="package")
def released(tmp_path_factory):
    """A base as the Hub has them: in bf16, in transformers 4's layout, and with more than transformers reads."""
    folder = Path(save_model(tmp_path_factory.mktemp("released"), "qwen3"))
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["dtype"]
    config |= {"rope_theta": 1234, "torch_dtype": "bfloat16", "mtp_num_hidden_layers": 1, "_name_or_path": str(folder)}
    (folder / "config.json").write_text(json.dumps(config))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    settings["chat_template"] = (folder / "chat_template.jinja").read_text()
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": None}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").unlink()
    (folder / "generation_config.json").write_text('{"eos_token_id": 2, "top_k": 5}')
    for name in ("tokenizer.model", "LICENSE", "README.md", "notes.txt", "optimizer.pt"):
        (folder / name).write_text(f"the base's {name}")
    tensors = {name: tensor.bfloat16() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.norm.weight"] = tensors["model.norm.weight"].float()
    tensors["mtp.fc.weight"] = torch.rand(3, 3).bfloat16()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()  # Tied, and stored all the same.
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="package")
def train(released, tmp_path_factory):
    def run(algorithm="sft", model=released, **changes):
        changes = {"steps": 2, "optim.lr": 0.01, "output": tmp_path_factory.mktemp("run")} | changes
        return surefoot.train(**settings_for(str(model), algorithm, **changes))

    return run


@pytest.fixture(scope="package")
def full(train):
    return train(system="hi", eval={"holdout": 2, "every": 1, "metric": "loss"})


@pytest.fixture(scope="package")
def lora(train):
    return train(system="hi", lora={"rank": 2})
