"""What `export` adds to a model, and how it ends."""

import json
import os
import re
import resource
import shutil
import signal
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from tiny import rows_for, write_jsonl

from surefoot import InputError, RunError
from surefoot.jobs.export import export
from surefoot.reporting.summary import with_error
from surefoot.shipping import draft, staging

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
SECRET = "sk-Abc123Abc123Abc123Abc123"


def test_the_card_has_the_scores_of_the_exported_step(full, tmp_path):
    export(full.path, tmp_path / "best", merge=False, best=True)
    export(tmp_path / "best", tmp_path / "again", merge=False)
    scored = {line["step"]: with_error(line, "loss") for line in full.evaluations}
    for name in ("best", "again"):
        card = ModelCard.load(tmp_path / name / "README.md")
        assert card.data.library_name == "transformers"
        assert f"| 2 | `loss` | {scored[0]} | {scored[full.best_step]} |" in card.text and "`sft`" in card.text


def test_an_export_has_no_secret_and_no_local_path_and_admits_a_run_that_did_not_help(train, tmp_path, caplog):
    (tmp_path / "mine.py").write_text("def graded(completion, api_key=None):\n    return 0.0\n")
    rows = rows_for("grpo", 4)
    run = train(
        "grpo",
        data=write_jsonl(tmp_path / "a|`b`.jsonl", rows),
        rewards=[{"name": f"{tmp_path}/mine.py:graded", "options": {"api_key": SECRET}}],
        system="```\n# hi",
        eval={"data": write_jsonl(tmp_path / "held.jsonl", rows[:2]), "every": 1},
        steps=1,
    )
    export(run.path, tmp_path / "out", merge=False, best=True)
    assert "No step beat step 0" in caplog.messages[-1]
    for file in (tmp_path / "out").iterdir():
        assert SECRET.encode() not in file.read_bytes() and bytes(tmp_path.parent) not in file.read_bytes(), file
    card = (tmp_path / "out" / "README.md").read_text()
    assert "``` a" not in card and "`` a\\|`b`.jsonl ``" in card and "````text\n```\n# hi\n````" in card
    assert "`mine.py:graded`" in card and "(2 of 2 rows are also training data)" in card and "No step beat" in card


@pytest.mark.parametrize(("algorithm", "merge"), [("sft", False), ("sft", True), ("reward", False), ("reward", True)])
def test_the_cards_program_runs(train, lora, tmp_path, monkeypatch, algorithm, merge):
    run = lora if algorithm == "sft" else train("reward", lora={"rank": 2}, steps=1)
    monkeypatch.chdir(tmp_path)
    export(run.final, Path("it's mine"), merge)
    program = re.search(r"```python\n(.*?)```", Path("it's mine/README.md").read_text(), re.DOTALL)[1]
    exec(program.replace("=256", "=2"), {})


def test_the_users_own_files_stay_where_they_are(full, tmp_path):
    source = shutil.copytree(full.final, tmp_path / "source")
    for name in ("README.md", ".env"):
        (source / name).write_text("mine")
    before = {file.name: file.read_bytes() for file in source.iterdir()}
    export(source, tmp_path / "out", merge=False, dtype="fp32")
    assert {file.name: file.read_bytes() for file in source.iterdir()} == before
    assert not (tmp_path / "out" / ".env").exists()


def test_the_modelfile_keeps_the_users_text_as_text(train, tmp_path):
    export(train(system='a """\nPARAMETER seed 1 {{ .b }}', steps=1).final, tmp_path, merge=False)
    modelfile = (tmp_path / "Modelfile").read_text()
    assert re.findall(r"^[A-Z]+ [^ \n]+", modelfile, re.MULTILINE) == [
        "FROM .",
        'TEMPLATE """',
        *["PARAMETER stop"] * 2,
        "PARAMETER repeat_penalty",
        "PARAMETER top_k",
    ]
    assert '"<|system|>a \\U00000022\\U00000022\\U00000022\\nPARAMETER seed 1 {{ .b }}<|end|>\\n<|user|>"' in modelfile


@pytest.mark.parametrize("limit", [100, 3000, 20_000])
def test_a_full_disk_is_called_that_and_leaves_nothing(lora, tmp_path, limit):
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(RunError, match=r"File too large.* Nothing was written to"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, earlier[1]))
            export(lora.final, tmp_path / "new" / "out", merge=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, earlier)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_stopped_export_leaves_nothing(full, tmp_path, monkeypatch, number):
    monkeypatch.setattr(draft, "follow_umask", lambda _: signal.raise_signal(number))
    earlier = signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    try:
        with pytest.raises(RunError, match=r"Stopped on request\. Nothing was written to"):
            export(full.final, tmp_path, merge=False)
    finally:
        signal.signal(number, earlier)
    assert not os.listdir(tmp_path)


def test_what_a_killed_export_left_is_removed_but_not_a_running_ones_folder(full, tmp_path):
    (tmp_path / ".surefoot-export-killed").mkdir()
    with staging.scratch_for(tmp_path / "other") as running:
        export(full.final, tmp_path / "out", merge=False)
        assert sorted(os.listdir(tmp_path)) == [running.name, "out"]


def test_gguf_goes_through_llama_cpps_converter(lora, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("LLAMA_CPP", str(tmp_path))
    with pytest.raises(InputError, match=r"git clone .*llama\.cpp`, and set LLAMA_CPP"):
        export(lora.final, tmp_path / "out", merge=False, gguf="f16")
    script = tmp_path / "convert_hf_to_gguf.py"
    script.write_text("raise SystemExit('Model Tiny is not supported')")
    for kind, problem in (("q4_k_m", "needs llama.cpp's llama-quantize"), ("../x", "is no type")):
        with pytest.raises(InputError, match=problem):
            export(lora.final, tmp_path / "out", merge=False, gguf=kind)
    with pytest.raises(RunError, match=r"Model Tiny is not supported\. Nothing was written"):
        export(lora.final, tmp_path / "out", merge=False, gguf="f16")
    script.write_text("import json, sys\njson.dump(sys.argv[2:5], open(sys.argv[-1], 'w'))")
    export(lora.final, tmp_path / "out", merge=False, gguf="Q8_0")
    assert json.loads((tmp_path / "out" / "model-q8_0.gguf").read_text()) == ["--model-name=out", "--outtype", "q8_0"]
    assert (tmp_path / "out" / "Modelfile").read_text().startswith("FROM ./model-q8_0.gguf\n")


def test_an_export_is_checked_before_its_gguf_is_made(lora, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CPP", str(tmp_path))
    (tmp_path / "convert_hf_to_gguf.py").write_text("raise SystemExit('It was converted first')")
    monkeypatch.setattr("peft.tuners.lora.Linear.get_delta_weight", lambda layer, name: 0 * layer.weight)
    with pytest.raises(InputError, match="is not the model that was trained"):
        export(lora.final, tmp_path / "out", merge=False, dtype="fp32", gguf="f16")
