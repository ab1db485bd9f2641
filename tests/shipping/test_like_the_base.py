"""A result has its base's files, changed only where training changed them."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from tiny import END, load_plain, save_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import surefoot
from surefoot import InputError
from surefoot.jobs.export import export
from surefoot.models.saving.weight_files import mapped_tensors
from surefoot.shipping import weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def changes_in(name, base, result):
    before, after = (json.loads((Path(folder) / name).read_text()) for folder in (base, result))
    return {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}


def test_every_result_keeps_the_files_and_tensors_of_its_base(released, full, lora, tmp_path):
    export(full.path, tmp_path / "full", merge=False)
    export(lora.path, tmp_path / "adapter", merge=False)
    export(lora.path, tmp_path / "merged", merge=True)
    with surefoot.Trainer(model=str(released), device="cpu", system="hi") as trainer:
        trainer.save(tmp_path / "trainer")
    export(tmp_path / "trainer", tmp_path / "untrained", merge=False)
    assert not (tmp_path / "untrained" / "trainer_state").exists()
    for folder in (full.final, lora.final, *tmp_path.iterdir()):
        for name in ("tokenizer.json", "tokenizer.model", "LICENSE"):
            assert (folder / name).read_bytes() == (released / name).read_bytes()
        assert not {"notes.txt", "optimizer.pt"} & set(os.listdir(folder))
        assert changes_in("tokenizer_config.json", released, folder).keys() == {"chat_template"}
        assert changes_in("generation_config.json", released, folder) == {"eos_token_id": [2, END]}
        if (folder / "adapter_config.json").exists():
            continue
        is_export = (folder / "README.md").exists()
        expected = {"_name_or_path": None} if is_export else {"torch_dtype": "float32"}
        assert changes_in("config.json", released, folder) == expected
        base = mapped_tensors(released)
        tensors = mapped_tensors(folder)
        assert tensors.keys() == base.keys() - {"lm_head.weight"}
        assert tensors["mtp.fc.weight"].equal(base["mtp.fc.weight"])
        if is_export:
            assert all(tensor.dtype == base[name].dtype for name, tensor in tensors.items())


def test_new_tokens_and_a_reward_model_change_only_what_they_need(released, train, tmp_path):
    run = train("reward", add_tokens=["<new>"], lora={"rank": 2})
    export(run.path, tmp_path / "merged", merge=True)
    changed = changes_in("config.json", released, tmp_path / "merged")
    assert changed.keys() == {"architectures", "vocab_size", "pad_token_id", "id2label", "label2id", "_name_or_path"}
    assert AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged").score.weight.shape == (1, 24)
    assert not (tmp_path / "merged" / "Modelfile").exists()
    for folder in (run.final, tmp_path / "merged"):
        assert changes_in("tokenizer_config.json", released, folder).keys() == {"added_tokens_decoder", "pad_token"}
        assert changes_in("tokenizer.json", released, folder).keys() == {"added_tokens"}
        assert json.loads((folder / "added_tokens.json").read_text()) == {"<new>": 64}
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert (tokenizer.encode("<new>"), tokenizer.pad_token) == ([64], "</s>")


@pytest.mark.parametrize("processor", [{}, {"do_normalize": False}])
def test_a_vision_model_keeps_its_processor_unless_the_run_changed_it(models, train, tmp_path, processor):
    base = Path(models("idefics3"))
    export(train(model=base, steps=1, lora={"rank": 2}, images={"processor": processor}).final, tmp_path, merge=True)
    assert changes_in("preprocessor_config.json", base, tmp_path) == processor
    assert changes_in("config.json", base, tmp_path) == {}


def test_a_result_is_saved_though_its_base_has_gone(tmp_path):
    with surefoot.Trainer(model=save_model(tmp_path / "base"), device="cpu") as trainer:
        expected = load_plain(tmp_path / "base").lm_head.weight.clone()
        (tmp_path / "base").rename(tmp_path / "moved")
        trainer.save(tmp_path / "saved")
    assert load_plain(tmp_path / "saved").lm_head.weight.equal(expected)
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template


@pytest.mark.parametrize("rank", [0, 2])
def test_a_small_update_is_not_rounded_away(train, tmp_path, rank, caplog):
    run = train(**{"optim.lr": 1e-5, "lora.rank": rank})
    export(run.final, tmp_path / "chosen", merge=True)
    assert load_plain(tmp_path / "chosen").config.rope_parameters["rope_theta"] == 1234
    assert mapped_tensors(tmp_path / "chosen")["model.embed_tokens.weight"].dtype == torch.float32
    export(run.final, tmp_path / "asked", merge=True, dtype="bf16")
    assert mapped_tensors(tmp_path / "asked")["model.embed_tokens.weight"].dtype == torch.bfloat16
    assert "so the weights stay in fp32" in caplog.text and "loses some of the training" in caplog.text


def test_a_later_stage_knows_the_type_of_the_first_base(full, train, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "PART_BYTES", 5000)
    final = train(model=full.final).final
    export(final, tmp_path, merge=False)
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 2
    assert mapped_tensors(tmp_path)["model.embed_tokens.weight"].dtype == torch.bfloat16
    assert load_plain(tmp_path).lm_head.weight.equal(load_plain(final).lm_head.weight.bfloat16().float())


def test_weights_beyond_fp16_are_refused(tmp_path):
    base = save_model(tmp_path / "base", edit=lambda model: model.lm_head.weight.fill_(1e5))
    with pytest.raises(InputError, match=r"lm_head\.weight has weights that are too large for fp16"):
        export(Path(base), tmp_path / "out", merge=False, dtype="fp16")


def test_files_follow_the_umask(train, tmp_path):
    earlier = os.umask(0o027)
    try:
        run = train(lora={"rank": 2}, steps=1)
        private = shutil.copytree(run.final, tmp_path / "private")
        (private / "adapter_model.safetensors").chmod(0o600)
        export(private, tmp_path / "adapter", merge=False)
        export(private, tmp_path / "merged", merge=True)
    finally:
        os.umask(earlier)
    for folder in (run.final, tmp_path / "adapter", tmp_path / "merged"):
        assert folder.stat().st_mode & 0o777 == 0o750
        assert {file.stat().st_mode & 0o777 for file in folder.iterdir()} == {0o640}
