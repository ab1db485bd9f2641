"""`check`, the watch's warnings, and `replay`."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from tiny import rows_for, save_model, write_jsonl

from surefoot.config import load_config
from surefoot.training.health import HealthMonitor

JOB = "data=rows.jsonl rollout.max_tokens=6 precision=fp32"


def verdicts(out):
    return {name: verdict for verdict, name in re.findall(r"^(ok|warning|failed) +([\w ]+):", out, re.MULTILINE)}


def test_check_tries_everything_and_writes_no_run(command, llama):
    status, out, _ = command(f"check model={llama} {JOB} rewards=[exact,toy_rewards:scrambled]")
    names = "data,lengths,template,special tokens,gold answers,memory,disk,probe,rewards,sampler,backward pass,time"
    assert status == 0 and verdicts(out) == dict.fromkeys(names.split(","), "ok") and not Path("runs").exists()


def test_check_tells_held_out_rows_from_the_others(command, llama):
    write_jsonl(Path("sft.jsonl"), rows_for("sft", 5))
    _, out, _ = command(f"check model={llama} algorithm=sft data=sft.jsonl eval.holdout=2")
    assert "data: sft: 3 rows, sft: 2 held-out rows" in out


def test_check_says_what_is_wrong_and_how_to_mend_it(command, models, tmp_path):
    status, out, _ = command(f"check model={models('bloom')} {JOB} rewards=toy_rewards:constant")
    assert status == 0 and [name for name, each in verdicts(out).items() if each != "ok"] == ["probe", "rewards"]
    assert "do not vary" in out and float(re.search(r"gradient norm (\S+)", out)[1]) > 0
    status, out, _ = command(f"check model={models('llama')} {JOB} rewards=exact batch.tokens=5")
    assert status == 2 and verdicts(out) == {"data": "failed"} and "Set batch.tokens=" in out
    broken = save_model(tmp_path / "broken", edit=lambda lm: lm.model.norm.weight.fill_(torch.nan))
    write_jsonl(Path("sft.jsonl"), rows_for("sft", 2))
    status, out, _ = command(f"check model={broken} algorithm=sft data=sft.jsonl")
    assert (
        status == 1 and verdicts(out)["backward pass"] == "failed" and "model.norm" in out and "trained tokens" in out
    )


def test_a_checkpoint_can_be_the_teacher_when_only_the_fit_is_checked(command, llama):
    assert command(f"train model={llama} {JOB} rewards=toy_rewards:scrambled steps=1 output=run")[0] == 0
    line = f"check model={llama} {JOB} algorithm=distill teacher=run/checkpoints/step-000001 limits.tokens=64"
    status, out, _ = command(f"{line} device=cpu --gb 80")
    assert status == 0 and "It fits" in out


def test_a_reward_model_counts_in_the_fit_whatever_its_folder_is_called(command):
    transformers.LlamaConfig().save_pretrained("7b")
    line = "check model=7b --devices 8 --gb 80 rewards="
    local, on_the_hub, function = (command(line + name)[1] for name in ("7b", "owner/judge", "math"))
    assert local == on_the_hub != function


def test_check_says_from_a_config_alone_what_would_fit(command):
    transformers.LlamaConfig().save_pretrained("7b")
    line = "check model=7b algorithm=ppo rewards=runs/reward --devices {} --gb {} {}"
    status, out, _ = command(line.format(4, 24, ""))
    assert status == 2 and "6.74 billion weights" in out and "It does not fit" in out
    # Policy and critic have 12 bytes per weight each, over four workers, with a tenth to spare.
    assert float(re.search(r"weights and optimizer ([\d.]+)", out)[1]) == pytest.approx(
        1.1 * 2 * 12 * 6.74 / 4, abs=0.1
    )
    assert command(line.format(4, 24, out.split(" GB with ")[-1]))[0] == command(line.format(8, 80, ""))[0] == 0
    assert "no setting mends that" in command(line.format(1, 2, ""))[1]


HEALTHY = {"signal": 5, "entropy": 1.5, "logprob_gap": 1e-6, "kl": 0.0, "empty": 0.0, "truncated": 0.1, "sampled": 20}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, None),
        ({"signal": 0}, "no reward signal"),
        ({"entropy": 0.02}, "Entropy has collapsed from 1.5 to 0.02"),
        ({"kl": 3.0}, "KL from the starting model has exploded"),
        ({"empty": 0.8}, "80% of the answers are empty"),
        ({"truncated": 0.9}, "90% of the answers are truncated at 64 tokens"),
        ({"truncated": 0.9, "length": 30}, "truncated before they reach rollout.max_tokens"),
        ({"logprob_gap": 0.002}, "gap between sampler and trainer has grown"),
        ({"grader_timeouts": 2, "grader_errors": 3}, "on 5 of 20 completions"),
    ],
)
def test_the_watch_warns_once(caplog, change, words):
    watch = HealthMonitor(load_config({"precision": "fp32"}), {})
    for step in range(1, 10):
        watch.observe(HEALTHY | {"step": step, "max_tokens": 64} | (change if step > 2 else {}))
    assert [words in message for message in caplog.messages] == [True] * bool(words)


def test_a_stop_leaves_its_batch_and_one_command_replays_it(command, tmp_path):
    model = save_model(tmp_path / "model", edit=lambda lm: lm.get_input_embeddings().weight[33].fill_(torch.nan))  # z
    write_jsonl(Path("late.jsonl"), [{"prompt": prompt} for prompt in ("c", "d", "e", "z")])
    settings = (
        "batch.prompts=1 batch.shuffle=false checkpoint.every=2 rollout.max_tokens=1 rewards=toy_rewards:scrambled"
    )
    status, _, err = command(f"train model={model} data=late.jsonl {settings}")
    assert status == 1 and "surefoot replay runs/grpo" in err
    (stop,), (row,) = (
        list(map(json.loads, Path("runs/grpo/stopped", name).read_text().splitlines()))
        for name in ("diagnosis.json", "batch.jsonl")
    )
    assert (stop["step"], row["prompt"]) == (4, "z") and "late.jsonl:4" in stop["message"]
    assert "No completion could be sampled" in Path("runs/grpo/report.html").read_text()
    before = Path("runs/grpo/metrics.jsonl").read_text()
    status, _, err = command("replay runs/grpo")
    assert status == 1 and "late.jsonl:4 got logits that are not finite" in err
    assert Path("runs/grpo/metrics.jsonl").read_text() == before


def test_a_replay_shows_whether_another_setting_cures_it(command, tmp_path):
    def edit(model):  # Finite in fp32, and past the largest bf16.
        model.model.layers[1].mlp.down_proj.weight[0, 0] = 3.4e38
        model.model.layers[1].mlp.up_proj.weight[0] = 0.0

    save_model(tmp_path / "model", edit=edit)
    assert command(f"train model={tmp_path / 'model'} {JOB} rewards=toy_rewards:constant patience=2 steps=5")[0] == 1
    assert "no reward signal" in command("replay runs/grpo")[2]
    assert command(f"train model={tmp_path / 'model'} {JOB} rewards=exact precision=bf16 output=half")[0] == 1
    status, out, _ = command("replay half precision=fp32")
    assert status == 0 and json.loads(out)["nonfinite"] == 0
    assert command("replay nowhere")[0] == 2


@pytest.mark.parametrize("line", ["inspect boats.jsonl", "check data=boats.jsonl", "train data=boats.jsonl"])
def test_each_command_names_unseen_text_once(command, llama, line):
    rows = [{"prompt": prompt, "context": "it is the bakers", "response": "c", "id": "row 1 of 4"} for prompt in "cdef"]
    write_jsonl(Path("boats.jsonl"), rows)
    status, out, err = command(f"{line} model={llama} algorithm=sft eval.holdout=1")
    assert status == 0 and (out + err).count("never sees") == 1 and "`context` in 4 rows" in err
    assert ("a turn ends with '<|end|>'; it has no place for reasoning" in out + err) == ("train" not in line)
