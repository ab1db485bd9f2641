"""Runs from before 0.2.0 go on, although their rows are now encoded otherwise or their adapter would now be larger."""

import json
import re

import pytest
import torch
from tiny import END, assert_same_metrics, rows_for, save_model, settings_for

import surefoot
from surefoot import InputError
from surefoot.jobs.export import export
from surefoot.jobs.loading import WRITTEN_TOKENS
from surefoot.runs.checkpoints import _record_checksum

USER = {"role": "user", "content": "c"}
REPLY = {"role": "assistant", "content": "d"}
CALLS = [{"id": name, "function": {"name": name, "arguments": {"c": 1}}} for name in "ef"]
RESULTS = [{"role": "tool", "tool_call_id": name, "content": name} for name in "fe"]
CORRECTED = {
    "spelt": ("sft", {"prompt": "c", "completion": "d </s> e"}),
    "results": ("sft", {"messages": [USER, REPLY | {"tool_calls": CALLS}, *RESULTS, REPLY]}),
    "margin": ("reward", {"prompt": "c", "chosen": "d", "rejected": "e", "margin": 2}),
}


def as_released(folder, other_tokens=False):
    """Makes the manifests those of a release that wrote no version, and perhaps had another checksum of the data."""
    for file in folder.rglob("manifest.json"):
        record = json.loads(file.read_text())
        del record["format"], record["checksum"], record["state"]["version"], record["identity"][WRITTEN_TOKENS]
        if other_tokens:
            record["identity"]["data"] = re.sub(r"\w+$", "00000000", record["identity"]["data"])
        file.write_text(json.dumps({"format": 1, **record, "checksum": _record_checksum(record)}))


@pytest.mark.parametrize("name", CORRECTED)
def test_a_run_with_a_corrected_row_goes_on(name, llama, tmp_path, capsys):
    algorithm, row = CORRECTED[name]
    settings = settings_for(llama, algorithm, data=[*rows_for(algorithm, 3), row], output=tmp_path)
    surefoot.train(**settings, steps=1)
    as_released(tmp_path, other_tokens=True)
    for steps in (2, 3):
        assert len(surefoot.train(**settings, steps=steps).metrics) == steps
    assert capsys.readouterr().err.count("encoded some of its rows differently") == 1
    with pytest.raises(InputError, match="holds another run"):
        surefoot.train(**settings | {"data": [*rows_for(algorithm, 3, seed=1), row]}, steps=4)


def test_other_data_is_refused_where_no_row_was_corrected(llama, tmp_path):
    in_order = {"messages": [USER, REPLY | {"tool_calls": CALLS}, *RESULTS[::-1], REPLY]}
    settings = settings_for(llama, "sft", data=[in_order], output=tmp_path)
    surefoot.train(**settings, steps=1)
    as_released(tmp_path, other_tokens=True)
    with pytest.raises(InputError, match="holds another run"):
        surefoot.train(**settings, steps=2)


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    def edit(model):
        model.lm_head.weight[30:40] = model.lm_head.weight[END]

    return save_model(tmp_path_factory.mktemp("twins"), edit=edit)


def test_a_run_keeps_the_adapter_that_it_began_with(twins, tmp_path, monkeypatch):
    settings = settings_for(twins, "sft", lora={"rank": 2})
    with monkeypatch.context() as release:
        release.setattr("surefoot.models.loader.tokens_with_twins", lambda *_: [])
        unbroken = surefoot.train(**settings, steps=3, output=tmp_path / "unbroken")
        surefoot.train(**settings, steps=1, output=tmp_path / "run")
    as_released(tmp_path / "run")
    export(tmp_path / "run", tmp_path / "exported", merge=False)
    branch = surefoot.train(**settings, steps=3, resume_from=tmp_path / "run", output=tmp_path / "branch")
    for steps in (2, 3):
        resumed = surefoot.train(**settings, steps=steps, output=tmp_path / "run")
    assert_same_metrics(resumed.metrics, unbroken.metrics)
    assert_same_metrics(branch.metrics, unbroken.metrics)


@pytest.mark.parametrize("changes", [{}, {"add_tokens": ["cd"]}, {"add_tokens": ["cd"], "optim.name": "adafactor"}])
def test_a_trainer_loads_a_folder_that_lacks_the_rows(twins, changes, tmp_path, monkeypatch):
    def step(trainer):
        groups = trainer.encode([{"prompt": "c", "completion": "cde"}])
        trainer.forward_backward(groups, [[1.0]])
        trainer.optim_step(lr=0.01)
        return groups

    settings = {"model": twins, "lora.rank": 2, "device": "cpu", "precision": "fp32", **changes}
    with monkeypatch.context() as release:
        release.setattr("surefoot.models.loader.tokens_with_twins", lambda *_: [])
        with surefoot.Trainer(**settings) as trainer:
            groups = step(trainer)
            expected = trainer.log_probs(groups)
            trainer.save(tmp_path / "saved")
    as_released(tmp_path / "saved")
    with surefoot.Trainer(**settings) as trainer:
        step(trainer)
        trainer.load(tmp_path / "saved")
        torch.testing.assert_close(trainer.log_probs(groups), expected)
        step(trainer)
        assert trainer.log_probs(groups)[0][0][-1] > expected[0][0][-1]
