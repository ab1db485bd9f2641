import copyreg
import errno
import io
import json
import os
import pickle
import re

import pytest
import torch
from safetensors.torch import load_file
from tiny import ALONE, load_plain, rows_for, settings_for, without_times
from torch.distributed.checkpoint.metadata import _MEM_FORMAT_ENCODING

import surefoot
from surefoot import InputError, Run, RunError
from surefoot.config import load_config
from surefoot.jobs import train as jobs
from surefoot.jobs.export import export
from surefoot.runs import checkpoints
from surefoot.runs.checkpoint_index import SafeReader
from surefoot.runs.writer import RunWriter

pytestmark = pytest.mark.usefixtures("shared_graders")

CASES = {
    "sft": {"optim": {"schedule": "cosine", "warmup": 2, "ema": 0.5, "name": "adafactor"}},
    "ppo": {"loss": {"kl_target": 0.01, "kl_horizon": 10}, "lora.rank": 2, "pretrain.data": rows_for("sft", 4)},
    "dapo": {"entropy": {"target": 9.0, "delta": 0.001}, "loss.kl": 0.1},
}


def final_weights(run):
    return [load_file(path) for path in sorted(run.path.glob("final*/*.safetensors"))]


@pytest.mark.parametrize("algorithm", CASES)
def test_stopping_after_every_step_of_two_epochs_changes_nothing(llama, tmp_path, algorithm):
    settings = settings_for(llama, algorithm, rows=5, epochs=2, batch={"prompts": 2}, **CASES[algorithm])
    unbroken = surefoot.train(**settings, output=tmp_path / "unbroken")
    for step in range(1, 6):
        with pytest.raises(RunError, match=f"after step {step}, which is saved"):
            jobs.train(load_config(settings | {"output": tmp_path / "broken"}), ALONE, lambda: True)
    resumed = surefoot.train(**settings, output=tmp_path / "broken")
    assert len(resumed.metrics) == 6 and without_times(resumed.metrics) == without_times(unbroken.metrics)
    torch.testing.assert_close(final_weights(resumed), final_weights(unbroken), rtol=0, atol=0)


@pytest.fixture
def train(llama, tmp_path):
    return lambda **changes: surefoot.train(**settings_for(llama, "sft", output=tmp_path / "run", **changes))


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in run.path.glob("checkpoints/step-*"))


def test_more_steps_are_fine_but_another_run_is_refused(train, llama, models, tmp_path):
    train(steps=1)
    run = train(steps=3)
    assert [line["step"] for line in run.metrics] == [1, 2, 3]
    for changes, difference in [
        ({"data": rows_for("sft", 6)}, "data was 7 rows .* now 6 rows"),
        ({"seed": 4}, "seed was 0, and is now 4"),
        ({"lora.rank": 2}, "lora.rank was 0"),
    ]:
        with pytest.raises(InputError, match=difference):
            train(steps=4, **changes)
    for model, algorithm, difference in [(models("qwen3"), "sft", "model was"), (llama, "dpo", "algorithm was sft")]:
        with pytest.raises(InputError, match=difference):
            surefoot.train(**settings_for(model, algorithm, output=tmp_path / "run"))
    assert len(run.metrics) == 3


def test_the_newest_and_the_best_are_kept(train):
    held_out = [{"prompt": "c", "completion": "cdefghij" * 2}]
    run = train(steps=8, checkpoint={"every": 1, "keep": 2}, eval={"data": held_out, "every": 1}, optim={"lr": 0.03})
    scores = {line["step"]: line["score"] for line in run.evaluations if line["step"]}
    assert {7, 8} <= set(saved_steps(run)) and len(saved_steps(run)) <= 3
    assert max(scores[step] for step in saved_steps(run)) == max(scores.values())


def test_a_full_disk_leaves_the_older_checkpoint(train, monkeypatch):
    run = train(steps=1, checkpoint={"keep": 1})

    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", full)
        with pytest.raises(RunError, match="Could not save step 2"):
            train(steps=2, checkpoint={"keep": 1})
    assert os.listdir(run.path / "checkpoints") == ["step-000001"]
    assert [line["step"] for line in train(steps=2).metrics] == [1, 2]


@pytest.mark.parametrize("pattern", ["*.distcp", "manifest.json", ".metadata"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, capsys, pattern):
    run = train(steps=2, checkpoint={"every": 1})
    expected, (file,) = final_weights(run), (run.path / "checkpoints" / "step-000002").glob(pattern)
    file.write_bytes(file.read_bytes()[:-9])
    train(steps=2)
    assert "is damaged" in (said := capsys.readouterr().err) and "Resuming after step 1" in said
    torch.testing.assert_close(final_weights(run), expected, rtol=0, atol=0)


def test_a_newer_format_is_refused(train):
    manifest = train(steps=1).path / "checkpoints" / "step-000001" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(InputError, match="format 99"):
        train(steps=2)


class Calls:
    """Unpickles as the result of a call."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_loading_runs_no_code(train, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_checksum", lambda path: 0)
    index = train(steps=1).path / "checkpoints" / "step-000001" / ".metadata"
    refused = {
        "mkdir": Calls(os.mkdir, str(tmp_path / "ran")),
        "attribute touch": Calls(getattr, tmp_path / "ran", "touch"),
        "attribute __init__": Calls(getattr, _MEM_FORMAT_ENCODING, "__init__"),
    }
    for message, content in refused.items():
        index.write_bytes(pickle.dumps(content))
        with pytest.raises(InputError, match=message):
            train(steps=2)
    assert not (tmp_path / "ran").exists()


def test_an_index_is_read_whichever_python_wrote_it(train, tmp_path):
    """3.11.2 pickles an enum's member by name, and 3.13 keeps its paths in another module."""
    index = SafeReader(train(steps=1).path / "checkpoints" / "step-000001").read_metadata()
    index.storage_meta.checkpoint_id = tmp_path
    forms = {
        False: lambda member: (type(member), (member.value,)),
        True: lambda member: (getattr, (type(member), member.name)),
    }
    for by_name, reduce in forms.items():
        file = io.BytesIO()
        pickler = pickle.Pickler(file, protocol=3)  # It writes the names of modules as lines.
        pickler.dispatch_table = copyreg.dispatch_table | {_MEM_FORMAT_ENCODING: reduce}
        pickler.dump(index)
        for module in (b"pathlib", b"pathlib._local"):
            written, count = re.subn(rb"pathlib[._a-z]*\n", module + b"\n", file.getvalue())
            (tmp_path / ".metadata").write_bytes(written)
            assert count == 1 and (b"getattr" in written) == by_name
            assert SafeReader(tmp_path).read_metadata() == index


def test_two_runs_cannot_share_a_folder(train, tmp_path):
    other = RunWriter(load_config({"output": tmp_path / "run"}), ALONE)
    other.claim()
    with pytest.raises(InputError, match="in use by another run"):
        train()
    other.close()


def test_files_that_we_did_not_write_are_left_alone(train, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "metrics.jsonl").write_text("mine")
    with pytest.raises(InputError, match="no run of ours"):
        train()
    assert (tmp_path / "run" / "metrics.jsonl").read_text() == "mine"


def test_an_unfinished_run_exports_its_checkpoint(train, llama, tmp_path):
    config = load_config(settings_for(llama, "sft", steps=9, output=tmp_path / "stopped"))
    with pytest.raises(RunError):
        jobs.train(config, ALONE, lambda: len(Run(tmp_path / "stopped").metrics) == 2)
    export(tmp_path / "stopped", tmp_path / "out", merge=False)
    torch.testing.assert_close(load_plain(tmp_path / "out").state_dict(), load_plain(train(steps=2).final).state_dict())
