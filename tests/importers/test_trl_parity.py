"""Seeded settings, trained by TRL's own scripts and, once imported, by surefoot. The weights must then agree."""

import dataclasses
import importlib
import os
import random
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from tiny import ALONE, END, TEMPLATE, favour, make_tokenizer, rows_for, save_model, write_jsonl

from surefoot import InputError
from surefoot.importers import import_script
from surefoot.jobs.build import build_components, build_training_loop
from surefoot.jobs.setup import prepare

METHODS = ("sft", "dpo", "reward", "kto", "grpo", "rloo")
SEEDS = range(50 if os.environ.get("SUREFOOT_TEST_TRL") else 2)
FAMILIES = ("llama", "qwen2", "qwen3", "gpt2")  # With biases, norms of heads, tied weights, and LayerNorm.
PADS = ("<pad>", "<|end|>")
ROWS = 4
"""Every step holds all of them, so that the order in which each side takes them cannot matter."""
COMMON = {
    "dataset_name": "rows",
    "output_dir": "out",
    "bf16": False,
    "use_cpu": True,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}
REWARDS = """
import zlib

def scrambled(completion_ids, **_):
    return [zlib.crc32(bytes(ids)) % 10 for ids in completion_ids]

def short(completion_ids, **_):
    return [-len(ids) for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Their replies have many lengths. Their template has the marks that TRL's `assistant_only_loss` needs."""
    marked = "{% if m.role == 'assistant' %}{% generation %}TURN{% endgeneration %}{% else %}TURN{% endif %}"
    turn = "{{ m.content }}<|end|>"
    tokenizer = make_tokenizer(TEMPLATE.replace(turn, marked.replace("TURN", turn)))
    tokenizer.eos_token = "<|end|>"

    def edit(model):
        for weight in model.parameters():  # A bias of 0 would not show its decay.
            weight += 0.05 * torch.randn_like(weight)
        if not model.config.tie_word_embeddings:
            favour(END, 0.5)(model)

    folders = {}
    for family in FAMILIES:
        changes = {"eos_token_id": END}
        if family == "gpt2":
            changes |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        for pad in PADS:
            tokenizer.pad_token = pad
            folders[family, pad] = save_model(tmp_path_factory.mktemp(family), family, tokenizer, edit, **changes)
    return folders


def turn(role, text):
    return [{"role": role, "content": text}]


def as_conversation(row):
    return {"messages": (turn("user", row["prompt"]) + turn("assistant", row["completion"])) * 2}


def as_text(row):
    return {"text": row["completion"]}


def as_turns(row):
    roles = {"prompt": "user", "completion": "assistant", "chosen": "assistant", "rejected": "assistant"}
    return row | {name: turn(role, row[name]) for name, role in roles.items() if name in row}


def some_of(rng, choices):
    """Each setting is left to its default half of the time."""
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.5}


def optimizer_settings(rng):
    settings = {"learning_rate": rng.choice([1e-3, 4e-3]), "max_steps": 3}
    choices = {
        "weight_decay": [0.5, 5.0],
        "warmup_steps": [1, 2, 0.4],
        "lr_scheduler_type": ["linear", "cosine", "constant", "constant_with_warmup"],
        "max_grad_norm": [0, 0.05, 20.0],
        "adam_beta1": [0.5],
        "adam_beta2": [0.8],
        "adam_epsilon": [1e-3],
        "optim": ["adamw_torch", "adamw_torch", "adafactor"],
        "gradient_checkpointing": [False, True],
        "seed": [1, 7],
    }
    return settings | some_of(rng, choices)


def lora_settings(rng, family):
    if family == "gpt2" or rng.random() < 0.7:
        return {}
    choices = {
        "lora_r": [2, 4],
        "lora_alpha": [3, 8],
        "use_rslora": [True],
        "lora_target_modules": ["all-linear", ["o_proj", "up_proj"]],
        "lora_modules_to_save": [["input_layernorm"]],
    }
    return {"use_peft": True, "lora_dropout": 0} | some_of(rng, choices)


def offline_case(method, rng):
    shape = rng.choice([dict, as_turns])
    settings = {}
    if method == "sft":
        shape = rng.choice([dict, as_turns, as_conversation, as_text])
        settings = some_of(rng, {"max_length": [18, 30]})
        if shape is as_conversation:
            settings |= some_of(rng, {"assistant_only_loss": [True]})
        elif shape is not as_text:
            settings |= some_of(rng, {"completion_only_loss": [False, True]})
    elif method == "dpo":
        choices = {"beta": [0.05, 0.5], "loss_type": ["sigmoid", "ipo"], "max_length": [20]}
        settings = some_of(rng, choices | {"precompute_ref_log_probs": [True]})
    elif method == "kto":
        settings = some_of(rng, {"beta": [0.3], "desirable_weight": [0.5, 3.0], "undesirable_weight": [2.0]})
        # Its reference point comes from replies that are paired at random, and is 0 only until the weights move.
        settings |= {"max_steps": 1, "warmup_steps": 0}
    accumulation = rng.choice([1, 2])
    settings |= {"per_device_train_batch_size": ROWS // accumulation, "gradient_accumulation_steps": accumulation}
    return shape, settings


def online_case(method, rng):
    samples = rng.choice([3, 4])
    accumulation = rng.choice([1, 2])
    settings = {
        "reward_funcs": ["parity_rewards.scrambled", "parity_rewards.short"],
        "num_generations": samples,
        "max_completion_length": 10,
    }
    choices = {"reward_weights": [[1.0, 0.5]], "temperature": [0.7, 1.3], "mask_truncated_completions": [True]}
    if method == "rloo":
        # The two sides estimate the KL penalty's gradient in different ways, which agree only on average.
        settings |= {"beta": 0} | some_of(rng, choices | {"normalize_advantages": [True]})
    else:
        choices |= {
            "beta": [0.1, 2.0],
            "use_bias_correction_kl": [False],
            "loss_type": ["grpo", "dapo", "dr_grpo", "bnpo", "cispo"],
            "scale_rewards": ["none", "batch", "group"],
            "multi_objective_aggregation": ["sum_then_normalize", "normalize_then_sum"],
            "importance_sampling_level": ["sequence"],
            "epsilon": [0.02],
            "epsilon_high": [0.03],
            "num_iterations": [2],
        }
        settings |= some_of(rng, choices)
        if settings.get("loss_type", "dapo") == "dapo":
            settings |= some_of(rng, {"entropy_coef": [0.2]})
    if settings.get("loss_type") == "cispo":
        settings["epsilon_high"] = 1.02
    if settings.get("loss_type") == "bnpo" or "entropy_coef" in settings:  # TRL averages these by micro-batch.
        accumulation = 1
    if "num_iterations" in settings:  # Its learning rate moves with each update, and ours with each step.
        settings |= {"lr_scheduler_type": "constant", "max_steps": 4}
    size = ROWS * samples // accumulation
    settings |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    return rng.choice([dict, as_turns]), settings


def tensor_name(name):
    """Returns a name without the prefixes and adapters that each side adds."""
    if name.startswith("heads.") or ".score." in f".{name}":
        return "score." + name.rpartition(".")[2]
    added = ("lm", "base_model", "model", "default", "policy", "modules_to_save", "own_weights")
    return ".".join(part for part in name.split(".") if part not in added)


def train_here(config):
    """Returns the weights before and after, and each step's groups."""
    with prepare(config, ALONE) as setup:
        loop = build_training_loop(setup, build_components(setup))
        weights = {tensor_name(name): weight for name, weight in loop.learner.policy_weights.items()}
        start = {name: weight.detach().clone() for name, weight in weights.items()}
        steps = [loop.step(step) for step in range(1, loop.steps + 1)]
    if any("skipped" in metrics for metrics, _ in steps):
        pytest.skip("A step had no signal. We make no update then, and TRL makes one from its momentum and decay.")
    return start, weights, [groups for _, groups in steps]


def train_in_trl(method, start, steps):
    """TRL starts from our new adapters and heads, and is handed our completions for the prompts that it tokenises."""
    weights = {}
    train = transformers.Trainer.train

    def train_from_our_start(trainer, **options):
        for name, weight in trainer.model.named_parameters():
            if weight.requires_grad:
                weights[tensor_name(name)] = weight
                weight.data.copy_(start[tensor_name(name)])
        return train(trainer, **options)

    def generate(trainer, prompts, *_):
        waiting = {tuple(group.prompt): [each.tokens.tolist() for each in group.trajectories] for group in steps.pop(0)}
        completions = [waiting[tuple(prompt)].pop() for prompt in prompts]
        return (completions, None, None) if method == "grpo" else completions

    script = importlib.import_module(f"trl.scripts.{method}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trl.GRPOTrainer._generate_single_turn", generate)
        patch.setattr("trl.RLOOTrainer._generate_single_turn", generate)
        patch.setattr("transformers.Trainer.train", train_from_our_start)
        patch.setattr("transformers.Trainer.save_model", lambda *_: None)
        script.main(*script.make_parser().parse_args_and_config(["--config", "job.yaml"]))
    return weights


@pytest.fixture
def compare(imported, monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(sys, "path", list(sys.path))

    def check(method, rows, settings):
        Path("rows").mkdir()
        write_jsonl(Path("rows/train.jsonl"), rows)
        Path("parity_rewards.py").write_text(REWARDS)
        print(settings, rows[0])
        job = imported(yaml.safe_dump(COMMON | settings), "job.yaml", method=method)
        assert "unsupported" not in job.warnings
        start, ours, steps = train_here(job.config)
        theirs = train_in_trl(method, start, steps)
        gaps = {}
        for name, weight in theirs.items():
            # A key's bias has no gradient but rounding noise, which Adam scales up to a full step.
            if not name.endswith(("k_proj.bias", "c_attn.bias", "ln_f.bias")):
                moved = (weight - start[name]).norm().item()
                # Adam also does that to any one number whose gradient happens to be near 0.
                differences = (ours[name] - weight).abs().flatten().sort().values[:-1]
                gaps[name] = differences.norm().item() / (moved + 1e-5)
        print("The largest gap, as a share of how far the tensor moved:", max(gaps.values()))
        assert not {name: round(gap, 3) for name, gap in gaps.items() if gap > 0.003}
        assert ours.keys() == theirs.keys()
        assert any(not torch.equal(weight, start[name]) for name, weight in theirs.items())

    return check


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("method", METHODS)
def test_the_weights_are_those_of_trl(compare, models, method, seed):
    rng = random.Random(f"{method} {seed}")
    family = rng.choice(FAMILIES)
    pad = rng.choice(PADS)
    if family == "qwen2":  # Its tokenizer class drops this vocabulary's line break, and a text would end in a pad.
        pad = "<pad>"
    if method in ("grpo", "rloo"):
        family = family.replace("gpt2", "llama")  # TRL pads prompts on the left, which moves GPT-2's positions.
        pad = "<|end|>"  # TRL takes a reply for finished if it happens to end in a pad token.
    settings = {"model_name_or_path": models[family, pad]} | optimizer_settings(rng) | lora_settings(rng, family)
    if method == "reward":
        settings["lora_task_type"] = "SEQ_CLS"
    if method in ("grpo", "rloo"):
        shape, own = online_case(method, rng)
        own["optim"] = "adamw_torch"  # Adafactor would scale up the rounding noise in TRL's advantages of 0.
    else:
        shape, own = offline_case(method, rng)
    rows = rows_for(method, ROWS, seed)
    for number, row in enumerate(rows):  # No two prompts are alike.
        row["prompt"] += str(number)
    compare(method, list(map(shape, rows)), settings | own)


HARMLESS = re.compile(
    r"(hub|trackio|eval|save|ddp|dataloader|vllm|sapo|vespo|ref_model|torch|fp16|bf16|include|logging)_\w+|\w+_dropout"
    r"|accelerator_config|auto_find_batch_size|average_tokens_across_devices|batch_eval_metrics|cache_implementation"
    r"|cast_lm_head_to_fp32|data_seed|debug|discopop_tau|do_predict|enable_jit_checkpoint|f_alpha_divergence_coef|fp16"
    r"|full_determinism|greater_is_better|ignore_data_skip|label_names|length_column_name|liger_kernel_config|project"
    r"|max_tool_calling_iterations|metric_for_best_model|optim_target_modules|packing_strategy|parallelism_config"
    r"|prediction_loss_only|push_to_hub|restore_callback_states_from_checkpoint|skip_memory_metrics|use_cache"
    r"|\w*transformers_\w+|dataset_kwargs|model_init_kwargs|load_in_8bit|deepspeed|fsdp_config|dataset_\w+|report_to"
    r"|bf16|train_sampling_strategy|num_generations_eval|datasets"
)
"""Flags that only say how TRL computes or reports, or that belong to a method which is refused."""


@pytest.mark.parametrize("method", METHODS)
def test_no_flag_that_changes_what_is_learned_is_only_warned_of(imported, method):
    """A new flag of TRL fails this until it is mapped, refused or listed as harmless."""
    parser = importlib.import_module(f"trl.scripts.{method}").make_parser()
    base = {"model_name_or_path": "m", "dataset_name": "o/d", "use_peft": True}
    if method in ("grpo", "rloo"):
        base["reward_funcs"] = ["accuracy_reward"]
    passed_over = []
    for field in (field for kind in parser.dataclass_types for field in dataclasses.fields(kind)):
        value = 3
        if isinstance(field.default, bool):
            value = not field.default
        try:
            _, warnings = import_script(write_settings({field.name: value} | base), method=method)
        except InputError:
            continue
        if any(warning.startswith(f"{field.name}=") for warning in warnings) and not HARMLESS.fullmatch(field.name):
            passed_over.append(field.name)
    assert not passed_over


def write_settings(settings):
    Path("job.yaml").write_text(yaml.safe_dump(settings))
    return Path("job.yaml")
