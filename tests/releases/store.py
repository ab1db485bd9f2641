"""Stores tiny runs of the installed surefoot, stopped halfway, for later releases to open.

Run it once on a release that stores something new, as `PYTHONPATH=tests python tests/releases/store.py NAME RUN ...`,
and never change what it wrote. It uses only the public API.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from tiny import TEMPLATE, favour, make_tokenizer, rows_for, save_model, write_jsonl
from transformers import AutoModelForCausalLM

import surefoot

STORED_AT = Path("/tmp/surefoot-release")
"""The runs hold absolute paths, which the tests replace."""
STEPS = 4
STOPPED_AT = 2
PROBE = [4, 10, 11, 7, 5, 12]
"""Token ids after which an exported model's logits are kept."""

PLUGINS = """import json
import random
import urllib.request
import zlib


def scrambled(completion):
    return zlib.crc32(completion.encode()) % 1000 / 1000


class Nagging:
    def reset(self, row):
        self.asked = 0
        return str(random.randrange(10))

    def step(self, reply):
        self.asked += 1
        return f"{self.asked}?", reply.count("a"), self.asked == 3


def keyed(completion, api_key):
    assert api_key == "stored-secret"
    return scrambled(completion)


def asks_twice(prompt, base_url, api_key):
    messages = []
    for text in (prompt, "again"):
        messages.append({"role": "user", "content": text})
        body = json.dumps({"model": "any", "messages": messages}).encode()
        headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)) as response:
            messages.append(json.load(response)["choices"][0]["message"])
    return messages[-1]["content"]
"""


def write_inputs(root):
    root.mkdir()
    (root / "plugins.py").write_text(PLUGINS)
    save_model(root / "llama", edit=favour(7, 0.6), num_hidden_layers=1)
    save_model(root / "experts", "qwen3_moe", num_hidden_layers=1, router_aux_loss_coef=0.7)
    save_model(root / "teacher", edit=favour(10, 0.6), num_hidden_layers=1)
    opens_thinking = TEMPLATE.replace("%}<|assistant|>{% endif", "%}<|assistant|><think>{% endif")
    save_model(root / "thinker", tokenizer=make_tokenizer(opens_thinking), num_hidden_layers=1)
    for algorithm in ("grpo", "dpo", "sft"):
        write_jsonl(root / f"{algorithm}.jsonl", rows_for(algorithm, 9))
    chats = []
    for row in rows_for("sft", 9):
        question = {"role": "user", "content": row["prompt"]}
        wrong = {"role": "assistant", "content": "x", "weight": 0}
        right = {"role": "assistant", "content": row["completion"], "reasoning_content": "cd"}
        chats.append({"messages": [question, wrong, question, right]})
    write_jsonl(root / "chats.jsonl", chats)


def settings_by_run(root):
    """As the user gave them. `reencoded` has rows that a later release encodes differently."""
    shared = {
        "model": f"{root}/llama",
        "steps": STEPS,
        "device": "cpu",
        "precision": "fp32",
        "batch": {"prompts": 3},
        "optim": {"lr": 1e-3},
        "checkpoint": {"every": STOPPED_AT},
    }
    held_out = {"eval": {"holdout": 2, "every": STOPPED_AT}}
    sampled = {
        "data": f"{root}/grpo.jsonl",
        "rewards": f"{root}/plugins.py:scrambled",
        "rollout": {"samples": 3, "max_tokens": 10},
    }
    runs = {
        "grpo": {
            **sampled,
            **held_out,
            "rollout": {"samples": 3, "max_tokens": 40, "lag": 1},
            "environment": f"{root}/plugins.py:Nagging",
            "lora": {"rank": 2},
            "loss": {"kl": 0.1},
        },
        "ppo": {**sampled, "algorithm": "ppo", "optim": {"lr": 1e-3, "ema": 0.5}, "loss": {"kl_target": 0.01}},
        "dpo": {**held_out, "algorithm": "dpo", "data": f"{root}/dpo.jsonl"},
        "sft": {"algorithm": "sft", "data": f"{root}/sft.jsonl", "workers": 2, "parallel": {"shard": "full"}},
        "balanced": {**sampled, "model": f"{root}/experts"},
        "reencoded": {"algorithm": "sft", "model": f"{root}/thinker", "data": f"{root}/chats.jsonl"},
        "defaults": {**sampled, **held_out, "optim": {}},
        "defaults_lora": {
            **sampled,
            **held_out,
            "optim": {},
            "lora": {"rank": 2},
            "rollout": {"samples": 3},
            "environment": f"{root}/plugins.py:Nagging",
            "rewards": {"name": f"{root}/plugins.py:keyed", "options": {"api_key": "stored-secret"}},
        },
        "agent": {**sampled, "agent": f"{root}/plugins.py:asks_twice"},
        "distill": {**sampled, **held_out, "algorithm": "distill", "rewards": [], "teacher": f"{root}/teacher"},
    }
    settings = {name: shared | own | {"output": f"{root}/runs/{name}"} for name, own in runs.items()}
    branch = {"resume_from": f"{root}/runs/defaults", "optim": {"lr": 3e-3}, "steps": STEPS + STOPPED_AT}
    return settings | {"branch": branch | {"output": f"{root}/runs/branch"}}


def trainer_step(trainer):
    groups = trainer.sample(rows_for("grpo", 3))
    advantages = [[trajectory.reward - 0.5 for trajectory in group.trajectories] for group in groups]
    return trainer.forward_backward(groups, advantages) | trainer.optim_step()


def store_trainer(root):
    """Saves a `Trainer` halfway, and returns what it went on to do."""
    settings = {"model": f"{root}/llama", "device": "cpu", "precision": "fp32", "optim": {"lr": 1e-3}}
    settings |= {"rewards": f"{root}/plugins.py:scrambled", "rollout": {"samples": 3, "max_tokens": 10}}
    with surefoot.Trainer(**settings) as trainer:
        for _ in range(STOPPED_AT):
            trainer_step(trainer)
        trainer.save(root / "runs" / "trainer")
        metrics = [trainer_step(trainer) for _ in range(STEPS - STOPPED_AT)]
    return {"settings": settings, "metrics": metrics, "stopped_logits": logits_of(root / "runs" / "trainer")}


def logits_of(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([PROBE])).logits[0, -1].tolist()


def cut_back(run):
    """Leaves what a kill just after the last checkpoint but one would."""
    last = max(run.checkpoints)
    for folder in [*run.path.glob("final*"), run.checkpoints[last]]:
        shutil.rmtree(folder)
    for file in [*run.path.glob("samples/*.jsonl"), *run.path.glob("scores/*.jsonl")]:
        if int(file.stem[-6:]) > last - STOPPED_AT:
            file.unlink()
    for file in (run.path / "metrics.jsonl", run.path / "eval.jsonl"):
        lines = file.read_text().splitlines(keepends=True)
        file.write_text("".join(line for line in lines if json.loads(line)["step"] <= last - STOPPED_AT))
    (run.path / "report.html").unlink()


def store_run(settings):
    """Leaves a run that was stopped, and returns what it went on to do."""
    run = surefoot.train(**settings)
    expected = {"settings": settings, "metrics": run.metrics, "evaluations": run.evaluations}
    expected["final_logits"] = logits_of(run.final)
    cut_back(run)
    exported = STORED_AT / "exported"
    subprocess.run([sys.executable, "-m", "surefoot", "export", run.path, "--to", exported], check=True)
    expected["stopped_logits"] = logits_of(exported)
    shutil.rmtree(exported)
    return expected


def store(name, *runs):
    write_inputs(STORED_AT)
    for run in runs:
        expected = store_trainer(STORED_AT) if run == "trainer" else store_run(settings_by_run(STORED_AT)[run])
        (STORED_AT / f"{run}.json").write_text(json.dumps(expected) + "\n")
    used = "".join(file.read_text() for file in STORED_AT.glob("*.json"))
    for path in STORED_AT.iterdir():
        if path.suffix != ".json" and str(path) not in used:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.move(STORED_AT, Path(__file__).with_name(name))


if __name__ == "__main__":
    store(*sys.argv[1:])
