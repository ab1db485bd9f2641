"""The expected defaults are those of ms-swift 4.6."""

from pathlib import Path

import pytest

from surefoot import InputError

BASE = "--model m --dataset d.jsonl"
YAML = """
ENV: {NPROC_PER_NODE: 2}
model: m
dataset: ['owner/name#500']
tuner_type: full
learning_rate: 3e-5
warmup_ratio: 0.05
save_strategy: no
"""


def test_parts_of_data_sets(imported):
    job = imported("swift sft --model m --dataset owner/name#500 'HF::owner/two:a/b#10' d.jsonl --val_dataset e.csv#3")
    assert [(spec.name, spec.subset, spec.sample) for spec in (*job.config.data, *job.config.eval.data)] == [
        ("owner/name", None, 500),
        ("owner/two", "a", 5),
        ("owner/two", "b", 5),
        ("d.jsonl", None, None),
        ("e.csv", None, 3),
    ]


def test_the_system_message_new_tokens_and_lora_options(imported):
    flags = "--system 'Be brief, and kind.' --new_special_tokens '<a>' '<b>' --modules_to_save norm --lora_dropout 0.1"
    expected = {"system": "Be brief, and kind.", "add_tokens": ["<a>", "<b>"], "lora.modules_to_save": ["norm"]}
    imported(f"swift sft {BASE} {flags}").assert_has(expected | {"lora.dropout": 0.1})
    with pytest.raises(InputError, match=r"prompt\.txt is not here"):
        imported(f"swift rlhf {BASE} --system prompt.txt")
    Path("prompt.txt").write_text("Be brief.")
    imported(f"swift rlhf {BASE} --system prompt.txt --lora_dropout 0.1").assert_has(
        {"system": "Be brief.", "lora.dropout": 0}
    )


def test_yaml_alone_or_under_a_command_whose_flags_win(imported):
    expected = {"algorithm": "sft", "workers": 2, "optim.lr": 3e-5, "optim.warmup": 0.05, "checkpoint.every": 0}
    job = imported(YAML, "sft.yaml")
    job.assert_has(expected)
    assert job.config.data[0].sample == 500 and not job.warnings
    assert imported("swift sft sft.yaml").settings == job.settings
    imported("swift sft sft.yaml --learning_rate 1e-4").assert_has(expected | {"optim.lr": 1e-4})
    with pytest.raises(InputError, match=r"other\.yaml is not here"):
        imported("swift sft other.yaml")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            "sft",
            {
                "lora.rank": 8,
                "lora.alpha": 32,
                "optim.lr": 1e-4,
                "optim.weight_decay": 0.1,
                "lora.dropout": 0.05,
                "optim.schedule": "cosine",
                "batch.prompts": 16,
                "epochs": 3,
                "seed": 42,
            },
        ),
        ("pt --tuner_type full", {"loss.tokens": "all", "template": "{prompt}{response}", "optim.lr": 1e-5}),
        ("rlhf", {"algorithm": "dpo", "loss.beta": 0.1}),
        ("rlhf --rlhf_type kto --undesirable_weight 1.5", {"algorithm": "kto", "loss.unwanted_weight": 1.5}),
        ("rlhf --rlhf_type simpo --cpo_alpha 0", {"loss.preference": "simpo", "loss.beta": 2, "loss.margin": 1}),
        ("rlhf --rlhf_type orpo", {"loss.preference": "orpo", "loss.beta": 0.1}),
        ("rlhf --rlhf_type rm", {"algorithm": "reward"}),
        ("rlhf --rlhf_type ppo --reward_model o/r", {"algorithm": "ppo", "loss.kl": 0.05, "batch.epochs": 4}),
        ("rlhf --rlhf_type gkd --teacher_model t", {"teacher": "t", "distill.divergence": "js"}),
        (
            "rlhf --rlhf_type grpo --reward_funcs accuracy --per_device_train_batch_size 16",
            {"batch.prompts": 2, "rollout.temperature": 0.9, "loss.kl": 0.04, "loss.average": "sequence_means"},
        ),
    ],
)
def test_methods_and_their_defaults(imported, command, expected):
    imported(f"swift {command} {BASE}").assert_has(expected)


def test_the_part_of_simpo_that_we_lack_is_refused(imported):
    with pytest.raises(InputError, match="add --cpo_alpha 0"):
        imported(f"swift rlhf --rlhf_type simpo {BASE}")


@pytest.mark.parametrize(
    "command",
    [
        "rlhf --rlhf_type cpo",
        "rlhf --loss_type hinge",
        "rlhf --rlhf_type grpo --loss_type sapo",
        "sft --task_type seq_cls",
        "sft --tuner_type adalora",
        "sft --enable_dft_loss true",
    ],
)
def test_a_method_that_we_lack_is_refused(imported, command):
    with pytest.raises(InputError, match=f"{command.split()[-2][2:]}=.* is a method that surefoot lacks"):
        imported(f"swift {command} {BASE}")
