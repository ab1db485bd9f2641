"""The expected defaults are those of TRL 1.20."""

from pathlib import Path

import pytest

from surefoot import InputError

BASE = "--model_name_or_path m --dataset_name owner/rows"
YAML = "model_name_or_path: m\ndataset_name: owner/rows\nlearning_rate: 5e-6\n"
GRPO = f"trl grpo {BASE} --reward_funcs accuracy_reward"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            "trl sft",
            {
                "algorithm": "sft",
                "optim.lr": 2e-5,
                "optim.schedule": "linear",
                "loss.tokens": "conversations",
                "limits.tokens": 1024,
                "batch.prompts": 8,
                "epochs": 3,
            },
        ),
        ("trl sft --assistant_only_loss --use_peft", {"loss.tokens": "replies", "lora.rank": 16, "optim.lr": 2e-5}),
        ("trl sft --no_gradient_checkpointing --warmup_steps 0.1", {"batch.recompute": False, "optim.warmup": 0.1}),
        ("trl sft --model_revision v2 --max_length None", {"revisions": ["m@v2"], "limits.tokens": None}),
        ("trl sft --nproc_per_node 2 --gradient_accumulation_steps 3", {"workers": 2, "batch.prompts": 48}),
        ("trl dpo --loss_type ipo --beta 0.5", {"loss.preference": "ipo", "loss.beta": 0.5, "optim.lr": 1e-6}),
        ("trl kto", {"algorithm": "kto", "batch.shuffle": True}),
        ("trl reward", {"algorithm": "reward", "optim.lr": 1e-4}),
        ("trl distillation --teacher_model_name_or_path t", {"teacher": "t", "distill.divergence": "reverse"}),
        ("trl rloo --reward_funcs accuracy_reward", {"rollout.samples": 2, "loss.kl": 0.05, "batch.prompts": 4}),
        (
            "accelerate launch --num_processes 4 --config_file zero3.yaml trl/scripts/dpo.py",
            {"algorithm": "dpo", "workers": 4, "batch.prompts": 32, "parallel.shard": "full"},
        ),
    ],
)
def test_methods_and_their_defaults(imported, command, expected):
    imported(f"{command} {BASE}").assert_has(expected)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"batch.prompts": 1, "rollout.samples": 8, "rollout.max_tokens": 512, "loss.kl": 0}),
        ("--loss_type cispo --epsilon_high 5", {"loss.surrogate": "cispo", "loss.clip_high": 4}),
        ("--use_vllm", {"rollout.engine": "vllm", "loss.importance": "sequence", "loss.importance_band": [0, 3]}),
        (  # TRL counts updates, and a step of ours holds 4 x 2 of them.
            "--steps_per_generation 4 --num_iterations 2 --max_steps 80",
            {"batch.prompts": 4, "batch.updates": 4, "batch.epochs": 2, "steps": 10},
        ),
    ],
)
def test_grpo(imported, flags, expected):
    imported(f"{GRPO} {flags}").assert_has(expected)


def test_rewards_keep_their_weights(imported):
    Path("mine").mkdir()
    Path("mine/rewards.py").touch()
    names = "mine.rewards.brief installed.score trl.rewards.accuracy_reward"
    job = imported(f"trl grpo {BASE} --reward_funcs {names} --reward_weights 0.5 2 1")
    assert job.settings["rewards"] == ["mine/rewards.py:brief@0.5", "installed:score@2", "math"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("grpo --reward_funcs get_soft_overlong_punishment", "set shaping.overlong"),
        ("grpo --reward_funcs code", "reward code cannot be found"),
        ("grpo --loss_type cispo", "a cap below 1"),
        ("grpo --loss_type dr_grpo --entropy_coef 0.1", "entropy bonus"),
        ("rloo --num_iterations 2", "one ratio for a whole completion"),
        ("sft --packing", "counts rows"),
        ("sft --lr_scheduler_type cosine_with_min_lr", "surefoot lacks"),
        ("sft --optim sgd", "surefoot lacks"),
        ("dpo --label_smoothing 0.1", "take it out"),
        ("sft --learning_rate $RATE", "--env RATE=VALUE"),
        ("sft --gradient_accumulation_steps $(cat size)", "only running the script"),
    ],
)
def test_what_would_be_trained_in_another_way_is_refused(imported, command, message):
    with pytest.raises(InputError, match=message):
        imported(f"trl {command} {BASE}")


def test_the_method_of_a_yaml_file_is_given_or_told_from_its_keys_and_name(imported):
    assert imported(YAML + "beta: 0.2", "job.yaml").config.algorithm == "dpo"
    assert imported(YAML + "beta: 0.2", "sft-kto.yaml").config.algorithm == "kto"
    with pytest.raises(InputError, match="--method sft"):
        imported(YAML, "job.yaml")
    imported(YAML, "job.yaml", method="sft").assert_has({"algorithm": "sft", "optim.lr": 5e-6})
    imported("trl dpo --config job.yaml --seed 1").assert_has({"algorithm": "dpo", "optim.lr": 5e-6, "seed": 1})


def test_data_sets_and_their_splits(imported):
    job = imported(f"trl sft {BASE} --dataset_config main --eval_strategy steps --eval_steps 5")
    assert [(spec.subset, spec.split) for spec in (*job.config.data, *job.config.eval.data)] == [
        ("main", None),
        ("main", "test"),
    ]
    mixture = "model_name_or_path: m\ndatasets:\n- {path: json, data_files: a.jsonl}\n- {path: o/b, columns: [text]}"
    job = imported(mixture, "sft.yaml")
    assert job.settings["data"] == ["a.jsonl", "o/b"] and "`columns` of the data set o/b" in job.warnings


@pytest.mark.parametrize(
    "command",
    ["trl dpo --loss_type sigmoid sft", "trl sft --loss_type dft", "trl grpo --loss_type sapo", "python xpo.py"],
)
def test_a_method_that_we_lack_is_refused(imported, command):
    with pytest.raises(InputError, match="is a method that surefoot lacks"):
        imported(f"{command} {BASE}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model_name_or_path: [m", "cannot be read as settings"),
        ("- m", "`key: value` lines"),
        ("name: m", "holds no settings"),
        ("model_name_or_path: m\nstage: sft", "holds no settings"),
        (YAML + "per_device_train_batch_size: many", "not a number"),
        (YAML + "num_train_epochs: -1", "not valid"),
        ("a: &a [*a]", "cannot be read as settings"),
    ],
)
def test_yaml_that_cannot_be_used(imported, text, message):
    with pytest.raises(InputError, match=message):
        imported(text, "sft.yaml")
