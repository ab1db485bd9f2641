"""`surefoot compare`, and what a model and an evaluation keep."""

import io
import json
import re
import sys
from pathlib import Path

import numpy as np
import torch
from tiny import load_plain, plain_logprobs, rows_for, settings_for, trainer_for, write_jsonl

import surefoot


def table(out):
    """Each line's cells after the first, by that one. A difference goes under the line before it."""
    rows = {}
    for line in out.splitlines():
        title, *cells = re.split(r" {3,}", line)
        if title == "  difference":
            title = f"{list(rows)[-1]}, difference"
        rows[title] = cells
    return rows


def rewards_by_prompt(folder):
    (file,) = Path(folder, "samples").iterdir()
    by_prompt = {}
    for sample in map(json.loads, file.read_text().splitlines()):
        by_prompt.setdefault(sample["prompt"], []).append(sample["reward"])
    return {prompt: np.mean(rewards) for prompt, rewards in by_prompt.items()}


def test_each_evaluation_is_kept_and_rows_are_paired_by_what_they_say(command, llama):
    rows = [{"prompt": letter} for letter in "cdefghijklmn"]
    write_jsonl(Path("first.jsonl"), rows[:10])
    write_jsonl(Path("second.jsonl"), rows[:1:-1])
    words = f"eval model={llama} rewards=toy_rewards:scrambled eval.samples=2 rollout.max_tokens=4"
    results = [json.loads(command(f"{words} data={name}.jsonl")[1]) for name in ("first", "second")]
    folders = ["runs/eval", "runs/eval/eval-2"]
    assert [json.loads(Path(each, "evaluation.json").read_text())["result"] for each in folders] == results

    first, second = map(rewards_by_prompt, folders)
    gains = np.array([second[prompt] - first[prompt] for prompt in "efghijkl"])
    expected = f"{gains.mean():+.3f} ± {gains.std(ddof=1) / 8**0.5:.3f} vs eval (8 rows"
    status, out, _ = command(f"compare {' '.join(folders)}")
    assert status == 0 and gains.std() > 0.01
    assert table(out)["last score on second, difference"][0].startswith(expected)


def test_the_difference_of_two_losses_is_the_one_that_transformers_gives(command, llama):
    held_out = rows_for("sft", 9, seed=1)
    for name, rate in (("slow", 0.001), ("fast", 0.02)):
        changes = {"steps": 2, "optim.lr": rate, "eval.data": held_out}
        surefoot.train(**settings_for(llama, "sft", output=name, **changes))
    with trainer_for(llama, "sft", data=held_out) as trainer, torch.no_grad():
        groups = trainer.inputs.train[0].groups
        slow, fast = (plain_logprobs(load_plain(f"{name}/final"), groups) for name in ("slow", "fast"))
    tokens = np.array([len(row) for row in slow])
    rises = np.array([(old - new).sum() for old, new in zip(slow, fast, strict=True)])
    # The textbook's standard error of a ratio of two sums.
    mean = rises.sum() / tokens.sum()
    error = (rises - mean * tokens).std(ddof=1) / tokens.mean() / 3

    rows = table(command("compare slow fast")[1])
    assert rows["last loss on data, difference"][0].startswith(f"{mean:+.3f} ± {error:.3f} vs slow (9 rows")
    assert rows["optim.lr"] == ["0.001", "0.02"] and not {"output", "data", "eval.data", "steps"} & rows.keys()
    itself = table(command("compare fast fast")[1])
    differences = [cells for title, cells in itself.items() if title.endswith(", difference")]
    assert differences == [["+0.000 ± 0.000 vs fast (9 rows)"]] * 4
    assert "has no metrics.jsonl" in command("compare fast nowhere")[2]


def test_a_model_keeps_its_prompt_and_system_message(command, llama, monkeypatch):
    Path("mail.csv").write_text("Subject,Body,Answer\ncd,ef,g\n")
    task = "prompt={Subject}:{Body} system=hij"
    assert command(f"train model={llama} algorithm=sft data=mail.csv lora.rank=2 output=run {task}")[0] == 0
    assert command("export run --merge --to merged")[0] == 0
    turns = [{"role": "system", "content": "hij"}, {"role": "user", "content": "cd:ef"}]
    write_jsonl(Path("written.jsonl"), [{"messages": turns}])

    def response(words):
        return json.loads(command(f"sample model=merged rollout.max_tokens=8 {words}")[1])["response"]

    expected = response("data=written.jsonl prompt= system=")
    assert response("data=mail.csv") == expected != response("data=mail.csv system=")
    monkeypatch.setattr(sys, "stdin", io.StringIO("cd\nef\n"))
    assert command("chat merged rollout.top_k=1 rollout.max_tokens=8")[1].strip() == expected.strip()
