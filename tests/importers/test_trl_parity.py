"""One YAML file, trained by TRL's own script and, once imported, by surefoot."""

import importlib
import os
import sys
from pathlib import Path

import pytest
import yaml
from tiny import ALONE, END, TEMPLATE, favour, make_tokenizer, rows_for, save_model, write_jsonl

from surefoot.jobs.build import build_components, build_training_loop
from surefoot.jobs.setup import prepare

pytestmark = pytest.mark.skipif(not os.environ.get("SUREFOOT_TEST_TRL"), reason="`make test-trl` runs this against TRL")

COMMON = {
    "dataset_name": "rows",
    "output_dir": "out",
    "max_steps": 1,
    "bf16": False,
    "use_cpu": True,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "per_device_train_batch_size": 4,
}
REWARDS = """
import zlib

def scrambled(completion_ids, **_):
    return [zlib.crc32(bytes(ids)) % 10 for ids in completion_ids]

def short(completion_ids, **_):
    return [-len(ids) for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its replies have many lengths. Its template has the marks that TRL's `assistant_only_loss` needs."""
    marked = "{% if m.role == 'assistant' %}{% generation %}TURN{% endgeneration %}{% else %}TURN{% endif %}"
    turn = "{{ m.content }}<|end|>"
    tokenizer = make_tokenizer(TEMPLATE.replace(turn, marked.replace("TURN", turn)))
    tokenizer.eos_token = "<|end|>"
    return save_model(tmp_path_factory.mktemp("model"), tokenizer=tokenizer, edit=favour(END, 0.5), eos_token_id=END)


@pytest.fixture
def compare(imported, model, monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(sys, "path", list(sys.path))

    def check(method, rows, settings):
        Path("rows").mkdir()
        write_jsonl(Path("rows/train.jsonl"), rows)
        Path("parity_rewards.py").write_text(REWARDS)
        text = yaml.safe_dump(COMMON | {"model_name_or_path": model} | settings)
        config = imported(text, "job.yaml", method=method).config
        with prepare(config, ALONE) as setup:
            metrics, groups = build_training_loop(setup, build_components(setup)).step(1)
        theirs = first_step_of_trl(method, groups)
        assert theirs["grad_norm"] > 0.1
        # TRL adds 1e-4 to a group's deviation, and we add 1e-6.
        assert metrics["loss"] == pytest.approx(theirs["loss"], rel=1e-4, abs=1e-6)
        assert metrics["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)

    return check


def first_step_of_trl(method, groups):
    """GRPO is handed our completions for each of the prompts that it has tokenised itself."""
    waiting = {tuple(group.prompt): [each.tokens.tolist() for each in group.trajectories] for group in groups}
    logs = []

    def generate(trainer, prompts, *_):
        return [waiting[tuple(prompt)].pop() for prompt in prompts], None, None

    script = importlib.import_module(f"trl.scripts.{method}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trl.GRPOTrainer._generate_single_turn", generate)
        patch.setattr("transformers.Trainer.log", lambda trainer, line, *_: logs.append(line))
        script.main(*script.make_parser().parse_args_and_config(["--config", "job.yaml"]))
    return logs[0]


def turn(role, text):
    return [{"role": role, "content": text}]


def as_conversation(row):
    return {"messages": (turn("user", row["prompt"]) + turn("assistant", row["completion"])) * 2}


def as_turns(row):
    return {name: turn("user" if name == "prompt" else "assistant", text) for name, text in row.items()}


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        (as_conversation, {}),
        (as_conversation, {"assistant_only_loss": True}),
        (as_turns, {}),
        (as_turns, {"completion_only_loss": False}),
        (dict, {}),
        (lambda row: {"text": row["completion"]}, {"max_length": 8}),
    ],
)
def test_sft(compare, shape, settings):
    compare("sft", list(map(shape, rows_for("sft", 8))), {"gradient_accumulation_steps": 2} | settings)


def test_dpo(compare):
    compare("dpo", rows_for("dpo", 4), {"beta": 0.3})


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        (as_turns, {}),
        (dict, {"loss_type": "grpo", "beta": 0.1, "temperature": 0.7}),
        (as_turns, {"loss_type": "dr_grpo", "scale_rewards": "none", "reward_weights": [1.0, 0.5]}),
        (as_turns, {"importance_sampling_level": "sequence", "mask_truncated_completions": True}),
    ],
)
def test_grpo(compare, shape, settings):
    sampling = {
        "reward_funcs": ["parity_rewards.scrambled", "parity_rewards.short"],
        "num_generations": 4,
        "max_completion_length": 10,
        "gradient_accumulation_steps": 3,
    }
    compare("grpo", list(map(shape, rows_for("grpo", 3))), sampling | settings)
