"""However a model was trained and however it is used, it is the model that the run scored, or it is refused."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import load_plain, make_tokenizer, plain_logprobs, rows_for, save_model, settings_for, trainer_for

import surefoot
from surefoot import InputError, Trainer
from surefoot.jobs.export import export
from surefoot.models.quantized import keep_four_bit_layout

pytestmark = pytest.mark.usefixtures("shared_graders")

ROWS = rows_for("sft", 6, seed=1)
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "head_dim": 16, "num_hidden_layers": 1}
WAYS = {
    "full": {},
    "lora": {"lora.rank": 2},
    "four bits": {"lora": {"rank": 2, "base_bits": 4}},
    "new tokens": {"lora.rank": 2, "add_tokens": ["cd"]},
    "new tokens in full": {"add_tokens": ["cd"]},
    "an adapter as the start": {"lora.rank": 2},
    "a four-bit adapter as the start": {"lora.rank": 2},
    "ema": {"optim.ema": 0.5},
}
STARTS = {"an adapter as the start": "lora", "a four-bit adapter as the start": "four bits"}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HOME", str(tmp_path / "cache"))


def sft(model, output, **changes):
    changes = {"steps": 2, "optim.lr": 0.02, "eval.data": ROWS} | changes
    return surefoot.train(**settings_for(model, "sft", output=output, **changes))


def loss_of(model, scratch, precision="fp32"):
    return surefoot.evaluate(model=model, algorithm="sft", data=ROWS, precision=precision, output=scratch / "eval")[
        "loss"
    ]


def first_loss(model, **changes):
    """The loss from which a next stage begins."""
    with trainer_for(model, "sft", data=ROWS, **changes) as trainer:
        return trainer.step(1)[0]["loss"]


def plain_loss(folder, tokens_of):
    model = AutoPeftModelForCausalLM if Path(folder, "adapter_config.json").exists() else None
    model = model.from_pretrained(folder, dtype=torch.float32).eval() if model else load_plain(folder)
    keep_four_bit_layout(model)  # Or bitsandbytes computes in bf16 where the CPU has it.
    with trainer_for(tokens_of, "sft", data=ROWS) as trainer:
        return -torch.cat(plain_logprobs(model, trainer.inputs.train[0].groups)).mean().item()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("ways")
    base = save_model(root / "base", **SIZES)

    @cache
    def run(way):
        if "four" in way:
            pytest.importorskip("bitsandbytes")
        return sft(run(STARTS[way]).path if way in STARTS else base, root / way, **WAYS[way])

    return run


@pytest.mark.parametrize("way", WAYS)
def test_each_use_gives_the_runs_last_score(runs, way, tmp_path):
    run = runs(way)
    before, expected = (line["loss"] for line in run.evaluations)
    assert abs(expected - before) > 0.05
    export(run.path, tmp_path / "merged", merge=True)
    export(run.path, tmp_path / "exported", merge=False)
    rank = 2 * (run.final / "adapter_config.json").exists()
    losses = {
        "final/, plainly": plain_loss(run.final, run.path),
        "a checkpoint": loss_of(run.checkpoints[2], tmp_path),
        "a merge, plainly": plain_loss(tmp_path / "merged", run.path),
        "an export, plainly": plain_loss(tmp_path / "exported", run.path),
        "a merge": loss_of(tmp_path / "merged", tmp_path),
        "eval": loss_of(run.path, tmp_path),
        "the next stage": first_loss(run.path, lora={"rank": rank}),
        "the next stage in full": first_loss(run.checkpoints[2]),
    }
    assert losses == pytest.approx(dict.fromkeys(losses, expected), abs=2e-4)
    assert loss_of(run.path, tmp_path, "bf16") == pytest.approx(expected, abs=0.05)
    if way == "ema":
        assert before > loss_of(run.path / "final-ema", tmp_path) != pytest.approx(expected, abs=0.01)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def spoil_weights(folder):
    (file,) = folder.glob("*model.safetensors")
    tensors = load_file(file)
    spoiled = {name: 1.05 * tensor if "down_proj" in name else tensor.clone() for name, tensor in tensors.items()}
    file.unlink()
    save_file(spoiled, file, {"format": "pt"})


def spoil_config(folder):
    if (folder / "adapter_config.json").exists():
        edit_json(folder / "adapter_config.json", lora_alpha=2)
    else:
        edit_json(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e5})


@pytest.mark.parametrize("spoil", [spoil_weights, spoil_config])
@pytest.mark.parametrize("way", WAYS)
def test_a_planted_fault_is_caught_by_each_use(runs, way, spoil, tmp_path):
    folder = shutil.copytree(runs(way).path / ("final-ema" if way == "ema" else "final"), tmp_path / "model")
    spoil(folder)
    uses = [
        lambda: loss_of(folder, tmp_path),
        lambda: first_loss(folder, lora={"rank": 2}),
        lambda: export(folder, tmp_path / "merged", merge=True),
    ]
    for use in uses:
        with pytest.raises(InputError, match="is not the model that was trained"):
            use()
    assert not (tmp_path / "merged").exists()
    (folder / "proof.json").unlink()
    assert loss_of(folder, tmp_path) > 0


@pytest.mark.parametrize("rank", [0, 2])
def test_a_reward_model_and_a_teacher_are_checked_too(llama, tmp_path, rank):
    changes = {"steps": 2, "optim.lr": 0.05, "lora.rank": rank}
    scorer = surefoot.train(**settings_for(llama, "reward", output=tmp_path / "scorer", **changes))
    teacher = sft(llama, tmp_path / "teacher", **changes)
    for run, role in ((scorer, "rewards"), (teacher, "teacher")):
        with trainer_for(llama, lora={"rank": rank}, **{role: run.path}):
            spoil_weights(run.final)
        with (
            pytest.raises(InputError, match="not the model that was"),
            trainer_for(llama, lora={"rank": rank}, **{role: run.path}),
        ):
            pass


@pytest.mark.parametrize("bits", [None, 4])
def test_an_exported_adapter_outlives_its_runs_and_may_be_moved(tmp_path, bits):
    if bits:
        pytest.importorskip("bitsandbytes")
    first = sft(save_model(tmp_path / "base", **SIZES), tmp_path / "runs" / "first")
    (first.final / "notes.txt").write_text("private")
    second = sft(first.path, tmp_path / "runs" / "second", lora={"rank": 2, "base_bits": bits})
    expected = pytest.approx(second.evaluations[-1]["loss"], abs=2e-4)
    export(second.path, tmp_path / "adapter", merge=False)
    assert not list((tmp_path / "adapter").rglob("notes.txt"))
    shutil.rmtree(tmp_path / "runs")
    assert plain_loss(tmp_path / "adapter", tmp_path / "base") == expected
    export((tmp_path / "adapter").rename(tmp_path / "moved"), tmp_path / "merged", merge=True)
    assert plain_loss(tmp_path / "merged", tmp_path / "base") == expected
    assert (
        load_file(tmp_path / "merged/model.safetensors").keys() == load_file(tmp_path / "base/model.safetensors").keys()
    )


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_export_checks_what_it_has_written(runs, dtype, tmp_path, monkeypatch):
    export(runs("lora").path, tmp_path / "right", merge=True, dtype=dtype)
    assert loss_of(tmp_path / "right", tmp_path) == pytest.approx(runs("lora").evaluations[-1]["loss"], abs=0.02)
    monkeypatch.setattr("peft.tuners.lora.Linear.get_delta_weight", lambda layer, name: 0 * layer.weight)
    with pytest.raises(InputError, match=r"The export of .* is not the model that was trained"):
        export(runs("lora").path, tmp_path / "wrong", merge=True, dtype=dtype)
    assert not (tmp_path / "wrong").exists()


def test_an_adapter_refuses_another_base(tmp_path):
    run = sft(save_model(tmp_path / "base"), tmp_path / "run", lora={"rank": 2})
    spoil_weights(tmp_path / "base")
    with pytest.raises(InputError, match="no longer holds the base that it was trained on"):
        loss_of(run.path, tmp_path)


def test_an_adapter_outlives_changes_to_the_run_that_it_began_from(llama, tmp_path, capsys):
    first = sft(llama, tmp_path / "first")
    second = sft(first.path, tmp_path / "second", lora={"rank": 2})
    expected = second.evaluations[-1]["loss"]
    unbroken = sft(first.path, tmp_path / "unbroken", lora={"rank": 2}, steps=3)
    with Trainer(model=first.path, lora={"rank": 2}, precision="fp32") as trainer:
        trainer.save(tmp_path / "saved")
    sft(llama, tmp_path / "first", steps=4)
    export(second.path, tmp_path / "merged", merge=True)
    for loss in (
        plain_loss(second.final, llama),
        loss_of(second.path, tmp_path),
        loss_of(tmp_path / "merged", tmp_path),
    ):
        assert loss == pytest.approx(expected, abs=2e-4)
    assert plain_loss(tmp_path / "saved", llama) == pytest.approx(second.evaluations[0]["loss"], abs=2e-4)
    with pytest.raises(InputError, match="from an earlier state of"):
        sft(first.path, tmp_path / "second", lora={"rank": 2})
    assert sft(first.path, tmp_path / "second", lora={"rank": 2}, steps=3).evaluations[-1] == unbroken.evaluations[-1]
    assert "The run's own copy of it is used" in capsys.readouterr().err


@pytest.mark.parametrize("rank", [0, 2])
def test_a_run_needs_nothing_of_other_runs_and_may_be_moved(llama, tmp_path, rank):
    runs = tmp_path / "runs"
    first = sft(llama, runs / "first", lora={"rank": rank})
    scorer = surefoot.train(**settings_for(llama, "reward", output=runs / "scorer", steps=1))
    changes = {"lora.rank": rank, "rewards": scorer.path, "teacher": first.path, "loss.kl": 0.1}
    settings = settings_for(first.checkpoints[2], steps=1, output=runs / "second", **changes)
    surefoot.train(**settings)
    unbroken = surefoot.train(**settings | {"steps": 3, "output": tmp_path / "unbroken"})
    for gone in (first.path, scorer.path, tmp_path / "cache"):
        shutil.rmtree(gone)
    surefoot.train(**settings | {"steps": 2})
    moved = runs.rename(tmp_path / "moved") / "second"
    export(moved, tmp_path / "exported", merge=True)
    assert loss_of(tmp_path / "exported", tmp_path) == pytest.approx(loss_of(moved, tmp_path), abs=2e-4)
    branch = surefoot.train(resume_from=moved, steps=3, output=tmp_path / "branch")
    resumed = surefoot.train(moved / "config.yaml", steps=3)
    assert resumed.metrics[-1]["loss"] == branch.metrics[-1]["loss"] == pytest.approx(unbroken.metrics[-1]["loss"])
    shutil.rmtree(moved)
    assert len(surefoot.train(branch.path / "config.yaml", steps=4).metrics) == 4


@pytest.mark.parametrize("method", ["pissa", "olora"])
def test_an_adapter_that_changes_its_base_is_pefts_model(llama, tmp_path, method):
    adapted = get_peft_model(load_plain(llama), LoraConfig(r=2, init_lora_weights=method, target_modules="all-linear"))
    for weight in adapted.parameters():
        weight.data += 0.05 * weight.requires_grad
    adapted.save_pretrained(tmp_path / "adapter")
    make_tokenizer().save_pretrained(tmp_path / "adapter")
    sft(tmp_path / "adapter", tmp_path / "run", lora={"rank": 2}, steps=1)
    run = sft(tmp_path / "adapter", tmp_path / "run", lora={"rank": 2})
    shutil.rmtree(tmp_path / "cache")
    assert run.evaluations[0]["loss"] == pytest.approx(plain_loss(tmp_path / "adapter", llama), abs=1e-4)
    for loss in (plain_loss(run.final, llama), loss_of(run.checkpoints[2], tmp_path)):
        assert loss == pytest.approx(run.evaluations[-1]["loss"], abs=1e-4)


def test_saving_again_replaces_only_our_own_files(llama, tmp_path):
    with Trainer(model=llama, lora={"rank": 2}) as trainer:
        trainer.save(tmp_path / "out")
        trainer.save(tmp_path / "out" / "best")
    (tmp_path / "out" / "link").symlink_to("best")
    with Trainer(model=llama) as trainer:
        trainer.save(tmp_path / "out")
    assert (tmp_path / "out" / "link" / "adapter_config.json").exists() and not list(tmp_path.glob("out/adapter*"))
    run = sft(llama, tmp_path / "run", checkpoint={"keep": 1}, eval={"data": []})
    for folder in (run.final, run.checkpoints[2]):
        (folder / "README.md").write_text("mine")
    sft(llama, tmp_path / "run", checkpoint={"keep": 1}, eval={"data": []}, steps=3)
    assert list(run.checkpoints) == [3] and [file.read_text() for file in run.path.rglob("README.md")] == ["mine"] * 2
