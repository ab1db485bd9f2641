import inspect
import io
import json
import os
import pty
import subprocess
import sys
from functools import reduce
from pathlib import Path
from statistics import fmean

import pytest
import typer
from tiny import END, favour, load_plain, save_model, write_jsonl

import surefoot
from surefoot.cli.main import app
from surefoot.cli.problems import make_problems
from surefoot.config import Config
from surefoot.config.parse import setting_names
from surefoot.reporting.metrics import pass_at


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rollout.sample=4", "Did you mean rollout.samples?"),
        ("--learning_rate=1", "Did you mean optim.lr?"),
        ("steps=many", "steps='many'"),
        ("model=./nowhere", "no such folder"),
        ("rewards=nowhere.py:score", "there is no file nowhere.py"),
        ("rewards=maths", "Did you mean math?"),
        ("rewards=", "rewards is missing"),
        ("algorithm=sft", "would ignore `rewards`"),
        ("rollout.samples=1", "nothing to compare"),
        ("data=nowhere.jsonl", "nowhere.jsonl"),
        ("data=empty.jsonl", "empty.jsonl"),
        ("data=cut.jsonl", "cut.jsonl:2"),
        ("batch.tokens=8", "can never fit batch.tokens=8"),
        ("output=rows.jsonl/run", "cannot be written"),
    ],
)
def test_wrong_input_is_one_message_and_status_two(command, llama, words, message):
    Path("empty.jsonl").touch()
    Path("cut.jsonl").write_text('{"prompt": "c", "answer": "c"}\n{"prompt": "c", "ans')
    status, out, err = command(f"train model={llama} data=rows.jsonl rewards=exact rollout.max_tokens=4 {words}")
    assert (status, out) == (2, "") and message in err and len(err.splitlines()) == 1
    assert not Path("runs").exists()


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "surefoot", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "train" in done.stdout
    assert not {"torch", "transformers", "numpy", "pydantic"} & set(done.stderr.split())


def test_the_public_names():
    assert (
        " ".join(surefoot.__all__) == "Algorithm Group InputError Run RunError Term Trainer Trajectory evaluate train"
    )
    assert all(callable(getattr(surefoot, name)) for name in surefoot.__all__)


def test_what_was_released_stays():
    """released.json is the last release's, and changes only with a release. The changelog must name any break."""
    released = json.loads(Path(__file__).with_name("released.json").read_text())
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    defaults = Config().model_dump(mode="json")
    settings = {name: reduce(dict.get, name.split("."), defaults) for name in setting_names()}
    assert set(released["commands"]) <= set(typer.main.get_command(app).commands)
    for name, default in released["settings"].items():
        assert settings.get(name, "removed") == default or f"`{name}" in changelog, name
    for name, parameters in released["functions"].items():
        assert list(inspect.signature(getattr(surefoot, name)).parameters)[: len(parameters)] == parameters
    assert {"path", "final", "metrics", "evaluations"} <= set(dir(surefoot.Run(Path())))


def test_sample_and_then_grade_give_the_score_of_eval(command, tmp_path):
    model = save_model(tmp_path / "model", edit=favour(END, 0.5))
    write_jsonl(Path("asked.jsonl"), [{"question": text, "response": "c"} for text in ("c", "de", "fgh")])
    words = f"model={model} data=asked.jsonl rollout.max_tokens=4 rollout.samples=5"
    rewards = "rewards=[toy_rewards:scrambled,toy_rewards:ends,exact]"
    status, out, _ = command(f"sample {words}")
    Path("out.jsonl").write_text(out)
    rows = [json.loads(line) for line in out.splitlines()]
    assert status == 0 and [(row["question"], row["answer"]) for row in rows[4:6]] == [("c", "c"), ("de", "c")]
    assert {row["finished"] for row in rows} == {True, False} and not Path("runs").exists()
    graded = [json.loads(line)["reward"] for line in command(f"grade out.jsonl {rewards}")[1].splitlines()]
    assert fmean(graded) == pytest.approx(json.loads(command(f"eval {words} {rewards}")[1])["score"])


def test_chat_keeps_the_conversation_until_it_is_told_not_to(command, llama, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"cd\ncd\n{'c' * 300}\n/new\ncd\n/system e\ncd\n/quit\ncd\n"))
    status, out, err = command(f"chat {llama} rollout.top_k=1 rollout.max_tokens=6")
    first, second, anew, instructed = out.splitlines()
    assert status == 0 and first == anew and first not in (second, instructed)
    assert "maximum context length is 256" in err
    assert "optim.lr would be ignored" in command(f"chat {llama} optim.lr=1")[2]


def test_train_from_yaml_then_export(command, llama):
    Path("job.yaml").write_text(f"model: {llama}\ndata: rows.jsonl\nrewards: toy_rewards:scrambled\nsteps: 9\n")
    status, out, err = command("train job.yaml steps=2 rollout.max_tokens=4")
    assert (status, Path(out.strip())) == (0, Path("runs/grpo/final").absolute())
    assert "step 2/2  reward" in err and "\x1b" not in err
    assert command("export runs/grpo --to out")[0] == 0
    assert load_plain("out").lm_head.weight.equal(load_plain(out.strip()).lm_head.weight)
    assert command("export runs/grpo --to out")[0] == command("export runs/grpo")[0] == 2


def test_eval_reports_pass_rates_per_source_and_filters(command, tmp_path):
    model = save_model(tmp_path / "model", edit=favour(10, 0.85))  # c, about half of the time
    rows = [{"prompt": "q", "answer": answer, "data_source": answer} for answer in ("c", "c", "never")]
    write_jsonl(Path("mixed.jsonl"), rows)
    words = "rewards=exact rollout.max_tokens=1 eval.samples=16 eval.filter_to=kept.jsonl"
    status, out, _ = command(f"eval model={model} data=mixed.jsonl {words}")
    result = json.loads(out.splitlines()[-1])
    samples = [json.loads(line) for line in Path("runs/eval/samples/eval-mixed.jsonl").read_text().splitlines()]
    right = sum(each["completion"] == each["answer"] for each in samples)
    assert status == 0 and result["score"] == pytest.approx(right / 48)
    assert result["pass@16"] == pytest.approx(2 / 3) and result["pass@16_stderr"] == pytest.approx(1 / 3)
    assert result["sources"]["never"]["score"] == 0
    assert [json.loads(line) for line in Path("kept.jsonl").read_text().splitlines()] == rows[:2]


def test_pass_at_k_counts_subsets():
    assert pass_at(2, 4, 1) == 3 / 6 and pass_at(2, 5, 2) == pytest.approx(7 / 10)


def test_grade(command):
    rows = [{"answer": 0, "response": "It is 0."}, {"solution": "4", "response": "\\boxed{5}"}]
    write_jsonl(Path("saved.jsonl"), [*rows, {"reward_model": {"ground_truth": "}{"}, "response": "1"}])
    status, out, _ = command("grade saved.jsonl rewards=math")
    right, wrong, unreadable = map(json.loads, out.splitlines())
    assert (status, right, wrong) == (0, {"reward": 1.0, "status": "ok"}, {"reward": 0.0, "status": "ok"})
    assert (unreadable["reward"], unreadable["status"]) == (None, "error")
    assert "columns.response" in command("grade rows.jsonl rewards=exact")[2]


def test_inspect_shows_trained_tokens_and_no_control_characters(command, llama):
    write_jsonl(Path("pairs.jsonl"), [{"q": "c\x9b\x1b[2J", "a": "de"}])
    status, out, _ = command(f"inspect pairs.jsonl columns.prompt=q columns.response=a model={llama}")
    record = json.loads(out)
    assert status == 0 and out.strip().isprintable() and record["prompt"] == "c\x9b\x1b[2J"
    assert [span["text"] for span in record["sequences"][0] if span["trained"]] == ["de<|end|>"]


def test_the_demo_reports_what_it_measured(command, llama):
    status, out, _ = command(f"demo model={llama} steps=1 eval.rows=5 rollout.max_tokens=3")
    before, after = (line["score"] for line in surefoot.Run(Path("runs/demo-0")).evaluations)
    assert status == 0 and f"5 held-out problems: {before:.0%} before, {after:.0%} after" in out


@pytest.mark.parametrize("seed", range(3))
def test_the_demo_holds_out_whole_sums(seed):
    def sums(rows):
        return {tuple(sorted(row["sum"].split())) for row in rows}

    train, held_out = make_problems(seed, 1200, 100)
    assert not sums(train) & sums(held_out)
    assert all(str(eval(row["sum"])) == row["answer"] for row in train + held_out)


def test_a_script_with_no_guard_closures_two_workers_and_a_terminal(llama, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import surefoot\nbonus = 3\n"
        f"run = surefoot.train(model={llama!r}, data=[{{'prompt': 'c', 'size': 2}}], workers=2, device='cpu',\n"
        "    steps=2, rewards=[lambda completion, size: bonus + size + len(completion) / 1000],\n"
        "    rollout={'max_tokens': 4})\n"
        "print(int(run.metrics[0]['reward']))\n"
    )
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, stdout=subprocess.PIPE, stderr=terminal, env=environment
    )
    os.close(terminal)
    shown = os.read(screen, 2**16).decode()
    os.close(screen)
    assert (done.returncode, done.stdout) == (0, b"5\n") and "━" in shown and "step 2/2  reward 5.0" in shown


def test_the_version_is_the_newest_in_the_changelog(command):
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    assert command("--version")[:2] == (0, f"surefoot {changelog.split('## ')[1].split()[0]}\n")
