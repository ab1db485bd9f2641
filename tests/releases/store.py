"""Stores tiny runs of the installed surefoot, stopped halfway, for later releases to open.

Run it once on each release that has a new format, as `PYTHONPATH=tests python tests/releases/store.py NAME`, and never
change what it wrote. It uses only the public API.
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

PLUGINS = """import random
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
"""


def write_inputs(root):
    root.mkdir()
    (root / "plugins.py").write_text(PLUGINS)
    save_model(root / "llama", edit=favour(7, 0.6), num_hidden_layers=1)
    save_model(root / "experts", "qwen3_moe", num_hidden_layers=1, router_aux_loss_coef=0.7)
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
    }
    return {name: shared | own | {"output": f"{root}/runs/{name}"} for name, own in runs.items()}


def logits_of(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([PROBE])).logits[0, -1].tolist()


def cut_back(run):
    """Leaves what a kill just after the checkpoint of `STOPPED_AT` would."""
    for folder in [*run.glob("final*"), run / "checkpoints" / f"step-{STEPS:06d}"]:
        shutil.rmtree(folder)
    for file in run.glob("samples/*.jsonl"):
        if int(file.stem[-6:]) > STOPPED_AT:
            file.unlink()
    for file in (run / "metrics.jsonl", run / "eval.jsonl"):
        lines = file.read_text().splitlines(keepends=True)
        file.write_text("".join(line for line in lines if json.loads(line)["step"] <= STOPPED_AT))
    (run / "report.html").unlink()


def store(name):
    write_inputs(STORED_AT)
    for run_name, settings in settings_by_run(STORED_AT).items():
        run = surefoot.train(**settings)
        expected = {"settings": settings, "metrics": run.metrics, "evaluations": run.evaluations}
        expected["final_logits"] = logits_of(run.final)
        cut_back(run.path)
        exported = STORED_AT / "exported"
        subprocess.run([sys.executable, "-m", "surefoot", "export", run.path, "--to", exported], check=True)
        expected["stopped_logits"] = logits_of(exported)
        shutil.rmtree(exported)
        (STORED_AT / f"{run_name}.json").write_text(json.dumps(expected) + "\n")
    shutil.rmtree(STORED_AT / "__pycache__", ignore_errors=True)
    shutil.move(STORED_AT, Path(__file__).with_name(name))


if __name__ == "__main__":
    store(sys.argv[1])
