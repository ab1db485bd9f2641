"""`make test-ship`: exports in the real transformers 4 and 5, llama.cpp and Ollama."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from shipping.other_readers import MOST_TOKENS, in_llama_server, in_ollama, in_transformers
from tiny import save_model, settings_for
from tiny_families import TEXT
from transformers import AutoTokenizer

import surefoot
from surefoot.api import run_sampling
from surefoot.jobs.export import export
from surefoot.jobs.requests.request import Request
from surefoot.models.convert.tokenizer import tokenizer_from
from surefoot.shipping.gguf import Converter

OLD_PYTHON = os.environ.get("SUREFOOT_TEST_SHIP")
pytestmark = pytest.mark.skipif(not OLD_PYTHON, reason="`make test-ship` runs this")
ROOT = Path(__file__).parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOSTILE = 'Say "{{ 7 * 7 }}" {% endif %} #} \\n \\ """\nPARAMETER stop x\n\t\u00a0é🙂 %}'


@pytest.fixture(scope="module", autouse=True)
def converter_on_transformers_4():
    """llama.cpp pins it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("surefoot.shipping.gguf.sys", type("Old", (), {"executable": OLD_PYTHON}))
        Converter.find("f16")
        yield


def asking(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """Gives a folder of exports, the held-out rows with no system message, and our own prompts and answers."""
    folder = tmp_path_factory.mktemp("tutorial")
    data = ROOT / "examples" / "tickets" / "tickets.csv"
    run = surefoot.train(data.with_name("sft.yaml"), data=str(data), output=str(folder / "run"))
    export(run.path, folder / "model", merge=True, best=True)
    export(run.path, folder / "gguf", merge=True, best=True, gguf="f16")
    rows = list(csv.DictReader(io.StringIO(data.read_text())))
    scored = (run.path / "scores" / "eval-tickets-000000.jsonl").read_text().splitlines()
    held_out = [rows[int(json.loads(line)["row"].rpartition(":")[2]) - 2] for line in scored]
    assert len(held_out) == 40
    sampling = {"max_tokens": MOST_TOKENS, "temperature": 0}
    settings = {"model": str(run.best), "data": held_out, "precision": "fp32", "eval": sampling}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HOME", str(folder))  # The checkpoint is written out there.
        ours = run_sampling(Request(settings))
    chats = [asking(f"{row['Subject']}: {row['Body']}") for row in held_out]
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    system = {"role": "system", "content": "Fill in the ticket."}
    prompts = [
        tokenizer.apply_chat_template([system, *chat], add_generation_prompt=True)["input_ids"] for chat in chats
    ]
    return folder, chats, prompts, [row["response"] for row in ours]


@pytest.mark.parametrize("reader", ["transformers-4", "transformers-5", "llama-server", "ollama-model", "ollama-gguf"])
def test_the_tutorials_model_answers_as_it_does_here(tutorial, reader, tmp_path):
    folder, chats, prompts, ours = tutorial
    program, _, which = reader.partition("-")
    if program == "transformers":
        version, answers = in_transformers(OLD_PYTHON if which == "4" else sys.executable, folder / "model", chats)
        assert version.startswith(which)
    elif program == "ollama":
        answers = in_ollama(folder / which, chats, tmp_path)
        tokenizer = AutoTokenizer.from_pretrained(SMOL)
        prompts = [(tokenizer.decode(prompt), len(prompt)) for prompt in prompts]
        if which == "model":
            prompts = as_ollama_imports_the_base(folder / "model" / "Modelfile", chats, prompts, tmp_path)
    else:
        answers = in_llama_server(folder / "gguf" / "model-f16.gguf", chats)
    same = sum(answer.text == own for answer, own in zip(answers, ours, strict=True))
    print(f"\n{reader}: our answer on {same} of {len(ours)} rows")
    assert [answer.prompt for answer in answers] == prompts
    assert all(answer.has_ended for answer in answers)
    assert same >= 38


def as_ollama_imports_the_base(modelfile, chats, prompts, home):
    """Its import of a folder does not know SmolLM2's rule for splitting text, so it may count other tokens."""
    base = shutil.copytree(
        snapshot_download(SMOL, allow_patterns=["config.json", "tokenizer*", "model.safetensors"]), home / "base"
    )
    shutil.copy(modelfile, base)
    counts = [answer.prompt[1] for answer in in_ollama(base, chats, home, most_tokens=1)]
    alike = sum(count == own for count, (_, own) in zip(counts, prompts, strict=True))
    print(f"\nOllama's import of the base counts our tokens in {alike} of {len(prompts)} prompts")
    return [(text, count) for (text, _), count in zip(prompts, counts, strict=True)]


def sentencepiece_tokenizer(folder):
    import sentencepiece

    specials = ["<|user|>", "<|assistant|>", "<|system|>", "<|fin|>"]
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter((ROOT / "docs" / "tutorial.md").read_text().splitlines()),
            model_writer=file,
            model_type="bpe",
            vocab_size=512,
            byte_fallback=True,
            control_symbols=specials,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|fin|>{% endfor %}<|assistant|>"
    template = template.replace("%}<|assistant|>", "%}{% if add_generation_prompt %}<|assistant|>{% endif %}")
    return tokenizer_from(folder / "tokenizer.model", chat_template=template)


def tiny_base(family, folder):
    """Saves it in bf16, with what its real checkpoints have and transformers does not write."""
    folder.mkdir()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 32, "pad_token_id": 0}
    sizes |= {"max_position_embeddings": 512, "initializer_range": 0.02}
    if family == "qwen3_5_text":
        tokenizer = AutoTokenizer.from_pretrained(SMOL)  # The converter takes only the byte-level ones that it knows.
        sizes |= TEXT[family] | {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "full_attention_interval": 2}
        sizes |= {"mtp_num_hidden_layers": 1, "head_dim": 256}
    else:
        tokenizer = sentencepiece_tokenizer(folder)
    if family == "gemma3_text":
        sizes["num_hidden_layers"] = 6  # llama.cpp needs one layer without a window.
    if family == "phi3":
        sizes["original_max_position_embeddings"] = 512
    save_model(folder, family, tokenizer, lambda model: model.to(torch.bfloat16), vocab_size=len(tokenizer), **sizes)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings.pop("extra_special_tokens", None)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    if family == "qwen3_5_text":
        tensors = load_file(folder / "model.safetensors")
        drafter = {name.replace("model.layers.1.", "mtp.layers.0."): tensor.clone() for name, tensor in tensors.items()}
        drafter["mtp.fc.weight"] = torch.zeros(64, 128).bfloat16()
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            drafter[f"mtp.{name}.weight"] = torch.zeros(64).bfloat16()
        save_file(drafter | tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def succeeds(read, *arguments):
    try:
        read(*arguments)
    except (AssertionError, OSError, subprocess.CalledProcessError) as error:
        print(f"\n{read.__name__} cannot run the base: {str(error).strip()[-150:]}")
        return False
    return True


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("family", ["gemma3_text", "phi3", "qwen3_5_text"])
def test_a_tiny_result_loads_wherever_its_base_does(family, rank, tmp_path):
    base = tiny_base(family, tmp_path / "base")
    changes = {"steps": 20, "optim.lr": 0.02, "lora.rank": rank, "system": HOSTILE, "add_tokens": ["<new>"]}
    changes["data"] = [{"prompt": "c <new>", "completion": "d"}]
    run = surefoot.train(**settings_for(str(base), "sft", output=tmp_path / "run", **changes))
    export(run.path, tmp_path / "model", merge=True)
    export(run.path, tmp_path / "gguf", merge=True, gguf="q4_k_m" if rank else "f16")
    chats = [asking("c <new>"), [*asking("c"), {"role": "assistant", "content": "d"}, *asking("e")]]
    chats.append([{"role": "system", "content": "f"}, *chats[1]])
    tokenizer = AutoTokenizer.from_pretrained(run.final)
    texts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) for chat in chats]
    assert HOSTILE in texts[0] and HOSTILE not in texts[2]

    (gguf,) = (tmp_path / "gguf").glob("*.gguf")
    for answer in in_llama_server(gguf, chats[:1]):
        assert HOSTILE in tokenizer.decode(answer.prompt) and len(tokenizer) - 1 in answer.prompt
        assert answer.has_ended or rank  # llama.cpp does not know its end token's name.
    if succeeds(in_transformers, OLD_PYTHON, base, chats[:1]):
        answers = in_transformers(OLD_PYTHON, tmp_path / "model", chats)[1]
        assert [answer.prompt for answer in answers] == [tokenizer.encode(text) for text in texts]
    Converter.find("f16").convert(base, "base", has_tower=False)
    for name, weights in (("model", "."), ("gguf", "./model-f16.gguf")):
        (base / "Modelfile").write_text(f"FROM {weights}\n")
        if succeeds(in_ollama, base, chats[:1], tmp_path / "ollama"):
            assert [answer.prompt[0] for answer in in_ollama(tmp_path / name, chats, tmp_path / "ollama")] == texts
