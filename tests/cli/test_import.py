"""`surefoot import`, and four failures that users of those tools reported, each rebuilt small from its config."""

import pickle
import re
from pathlib import Path

import original_layouts
import pytest
import torch
import yaml
from servers import stand_in
from tiny import rows_for, save_model, settings_for, write_jsonl
from tiny_vlm import noise, save_vlm

import surefoot
from surefoot.config import load_config
from surefoot.importers import import_script

VERL = """#!/bin/bash
set -x
export BASE=${BASE:-models}  # Where they are.
SIZE=$((2 * (1 + 1) + 1))
touch was-run
LENGTHS=(
  data.max_prompt_length=40   # Tokens.
  data.max_response_length=8
)
python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo "${LENGTHS[@]}" \\
  data.train_files='["code.pkl","math.pkl"]' data.train_batch_size=$SIZE \\
  actor_rollout_ref.model.path="$BASE/tiny" actor_rollout_ref.actor.ppo_mini_batch_size=2 \\
  actor_rollout_ref.actor.ppo_max_token_len_per_gpu=48 actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1 \\
  actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=3 actor_rollout_ref.rollout.top_p=0.9 \\
  +actor_rollout_ref.actor.adaptive_entropy.enabled=True trainer.rejection_sample=True \\
  trainer.default_local_dir=runs/$(date +%s) trainer.n_gpus_per_node=2 trainer.total_epochs=2 trainer.mystery=1 \\
  trainer.logger=['console'] "$@" 2>&1 | tee log.txt
"""
SWIFT = """NPROC_PER_NODE=4 swift rlhf --rlhf_type grpo --model ovis --dataset charts.jsonl --lora_rank 2 \\
  --reward_funcs accuracy format --reward_weights 1.0 0.2 --torch_dtype bfloat16 --num_generations 8 \\
  --max_completion_length 6 --per_device_train_batch_size 4 --gradient_accumulation_steps=2 --deepspeed zero3
"""
TUNING = """CUDA_VISIBLE_DEVICES=0,1,2,3 python rl_training.py --base_model_name base \\
  --merged_sft_model_path sft/final \\
  --sft_model_lora_path sft/final --reward_model_lora_path reward --batch_size 2 --gradient_accumulation_steps 2 \\
  --output_max_length 6 --early_stopping True
"""
DEEPSPEED = """deepspeed --num_gpus 8 train_rlhf.py --actor_model_path sft --critic_model_path reward --data_dir . \\
  --train_filename train.jsonl --max_gen_length 6 --train_batch_size 4 --ppo_train_batch_size 4 \\
  --gradient_accumulation_steps 32 --actor_zero_stage 3 --offload_reference_model --enable_ema --do_train
"""


def imported(command, script):
    Path("launch.sh").write_text(script)
    status, out, err = command("import launch.sh")
    assert status == 0, err
    Path("job.yaml").write_text(out)
    return load_config(yaml.safe_load(out)), out, err


def test_every_flag_is_accounted_for_and_nothing_is_run(command):
    config, out, err = imported(command, VERL)
    assert (config.model, config.batch.prompts, config.batch.updates, config.workers) == ("models/tiny", 5, 3, 2)
    assert (config.limits.prompt_tokens, config.entropy.target, config.rollout.drop_constant) == (40, 0.2, True)
    listed = re.findall(r"^#   ([\w.]+)=", out, re.MULTILINE)
    assert sorted(listed) == sorted(re.findall(r"(\w+(?:\.\w+)+)=", VERL)) and not Path("was-run").exists()
    assert re.findall(r"warning: \S*?(\w+)=.* unsupported", err) == ["default_local_dir", "mystery"]
    assert config.rollout.top_p == 0.9


@pytest.mark.parametrize(("script", "prompts", "workers"), [(SWIFT, 4, 4), (TUNING, 2, 4), (DEEPSPEED, 1024, 8)])
def test_each_tools_batch_units(command, script, prompts, workers):
    config, _, err = imported(command, script)
    assert (config.batch.prompts, config.batch.updates, config.workers) == (prompts, 1, workers)
    assert "unsupported" not in err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_script_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "clean.sh").write_text(SWIFT)
    (tmp_path / "saved.sh").write_bytes(SWIFT.replace("\n", " \r\n").encode(encoding))
    assert import_script(tmp_path / "saved.sh") == import_script(tmp_path / "clean.sh")


def test_a_value_cannot_leave_its_comment(command):
    config, out, _ = imported(command, SWIFT.strip() + " --system 'a\nsteps: 7\x1b[2J'")
    assert config.steps is None and "\x1b" not in out


@pytest.mark.parametrize(
    ("script", "message"), [("ls -l", "no training command"), ("swift sft --model 'a", "never closed")]
)
def test_what_cannot_be_read(command, script, message):
    Path("launch.sh").write_text(script)
    status, out, err = command("import launch.sh")
    assert (status, out) == (2, "") and message in err


def test_fewer_sequences_than_micro_batches_and_a_set_in_an_equation(command):
    imported(command, VERL)
    folder = save_model("models/tiny")
    truths = {"math": ['["x = \\\\{1, 2\\\\}"]', '["3"]'], "code": ['{"inputs": ["1"], "outputs": ["2"]}']}
    for kind, golds in truths.items():
        rows = [
            {
                "data_source": kind,
                "ability": kind,
                "prompt": [{"role": "user", "content": "c" * 30}],
                "reward_model": {"ground_truth": gold},
            }
            for gold in golds
        ]
        Path(f"{kind}.pkl").write_bytes(pickle.dumps(rows))
    with stand_in(folder) as (server, _):
        status, _, err = command(
            f"train job.yaml workers=1 vllm.urls={server.url} rewards=[math,code,toy_rewards:ends]"
        )
    assert status == 0 and "Traceback" not in err and len(surefoot.Run(Path("runs/grpo")).metrics) == 2, err


def earlier_stages(make, rank, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(Path("cache").absolute()))
    Path("base").mkdir()
    make(Path("base"))
    original_layouts.save_pieces(Path("base"), dummy_prefix=True)
    for algorithm, model in (("sft", "base"), ("reward", "sft")):
        surefoot.train(**settings_for(model, algorithm, lora={"rank": rank}, output=algorithm))


def test_lora_ppo_on_baichuan_with_an_adapter_given_as_the_merged_model(command, monkeypatch):
    earlier_stages(lambda folder: original_layouts.baichuan(folder, second=False), 2, monkeypatch)
    config, _, err = imported(command, TUNING)
    assert config.lora.rank == 2 and "sft/final is a LoRA adapter's folder, not a merged model" in err
    status, _, err = command("train job.yaml data=rows.jsonl workers=1")
    assert status == 0 and "The critic starts from rewards=reward" in err and "new head" not in err, err


def test_zero_three_ppo_on_chatglm_with_a_batch_that_divides_nothing(command, monkeypatch):
    earlier_stages(lambda folder: original_layouts.chatglm(folder, 2, 1), 0, monkeypatch)
    imported(command, DEEPSPEED)
    answers = [{"answer": "d", "score": 1}, {"answer": "e", "score": 0}]
    write_jsonl(Path("train.jsonl"), [row | {"answers": answers} for row in rows_for("ppo", 7)])
    status, _, err = command("train job.yaml workers=2")
    assert status == 0 and Path("runs/ppo/final-ema").is_dir(), err


def test_a_vision_model_whose_first_draw_is_not_finite(command):
    imported(command, SWIFT)
    save_vlm("ovis", "ovis2", lambda model: model.model.vision_tower.head_linear.weight.fill_(torch.inf))
    noise(0).save("chart.png")
    write_jsonl(
        Path("charts.jsonl"),
        [{"messages": [{"role": "user", "content": "<image>c"}], "images": ["chart.png"], "solution": "4"}],
    )
    status, _, err = command("train job.yaml workers=1")
    assert status == 1 and re.search(
        r"sample 1 of charts.jsonl:1 .* is model\.vision_tower\.head_linear\. Try precision=fp32", err
    ), err


def test_variables_arguments_and_the_method_come_from_the_command_line(command):
    Path("launch.sh").write_text('trl sft --model_name_or_path $ROOT/m --dataset_name rows.jsonl "$@"')
    status, out, _ = command("import launch.sh --env ROOT=models -- --seed 7")
    settings = yaml.safe_load(out)
    assert (status, settings["model"], settings["seed"]) == (0, "models/m", 7)
    Path("job.yaml").write_text("model_name_or_path: m")
    status, out, err = command("import job.yaml --method dpo")
    assert yaml.safe_load(out)["algorithm"] == "dpo" and "cannot be trained as it is" in err
    assert "NAME=VALUE" in command("import launch.sh --env ROOT")[2]
