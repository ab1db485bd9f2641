from pathlib import Path

import pytest

from surefoot import InputError

# A file's ending, then its model, first data set, prompts, samples, two lengths, learning rate and KL weight.
EXAMPLES = """
235b_256k_megatron                Qwen3-235B-A22B-Instruct-2507  gsm8k             4  4 1024 261120 1e-6 0.001
qwen3_32b_fsdp                    Qwen3-32B                      gsm8k          1024  4 2048   2048 1e-6 0.001
next_80b_fsdp                     Qwen3-Next-80B-A3B-Instruct    dapo-math-17k    16 16 2048  20480 1e-6 0.001
ppo_trainer_run_qwen3_8b_fsdp     Qwen/Qwen3-8B                  gsm8k            64  1 2000   2000 1e-6 0
dppo_*                            Qwen/Qwen3-30B-A3B-Base        dapo-math-17k   256 16 2048   8192 1e-6 0
v4_flash_megatron                 DeepSeek-V4-Flash              data              8  8 2048  10240 1e-6 0
glm4_1v_9b_fsdp                   zai-org/GLM-4.1V-9B-Thinking   geo3k           512  5 1024   2048 1e-6 0.01
hy_v3_megatron                    tencent/Hy3                    DAPO-Math-17k   128 16 2048   8192 1e-6 0
minicpm_o_2_6_fsdp                openbmb/MiniCPM-o-2_6          geo3k           128  8 1024   2048 1e-6 0.001
moonlight_*                       moonshotai/Moonlight-16B-A3B   gsm8k           192  5 1024   2048 1e-6 0.001
math_megatron_fsdp                Qwen/Qwen2.5-Math-7B           gsm8k            32  2  512    512 1e-6 0.001
trainer_run_qwen2_5_vl_7b_fsdp    Qwen/Qwen2.5-VL-7B-Instruct    geo3k           512  5 1024   2048 1e-6 0.01
qwen3_235b_a22b_megatron          Qwen/Qwen3-235B-A22B           gsm8k           128 16 8192   4096 1e-6 0.001
grpo_*qwen3_30b_a3b_megatron      Qwen/Qwen3-30B-A3B-Base        data            512  8 2048   8192 1e-5 0
qwen3_4b_fsdp                     Qwen/Qwen3-4B                  gsm8k           512  5 1024   1024 1e-6 0.001
122b_a10b_megatron                Qwen/Qwen3.5-122B-A10B         geo3k           128  6 3240   4096 1e-6 0
27b_fsdp_turbo                    Qwen3.5-27B                    geo3k            16  5 1024   2048 1e-6 0.01
video_fsdp                        Qwen3.5-2B            tinyllava-video-r1       128  5 2048   1024 1e-6 0.01
35b_fsdp                          Qwen3.5-35B-A3B                geo3k            64  5 1024   2048 1e-6 0.01
5_35b_megatron                    Qwen3.5-35B-A3B                geo3k            32  5 1024   2048 1e-6 0.01
397b_megatron                     Qwen/Qwen3.5-397B-A17B         geo3k            64  5 1024   2048 1e-6 0.01
grpo_*qwen3_8b_megatron           Qwen/Qwen3-8B                  gsm8k          1024  5 1024   2048 1e-6 0.001
vl_235b_a22b_megatron             Qwen3-VL-235B-A22B-Instruct    geo3k           512  5 1024   2048 1e-6 0.01
vl_30b_a3b_megatron               Qwen3-VL-30B-A3B-Instruct      geo3k           512  5 1024   2048 1e-6 0.01
vl_8b_fsdp                        Qwen/Qwen3-VL-8B-Instruct      geo3k           512  5 1024   2048 1e-6 0.01
seed_oss_36b_fsdp            ByteDance-Seed/Seed-OSS-36B-Base    gsm8k            64  2  512   1024 1e-6 0.001
gspo_*                            Qwen/Qwen3-8B                  gsm8k           512 16 2048   8192 1e-6 0
mtp_trainer_*                     XiaomiMiMo/MiMo-7B-RL          dapo-math-17k    32  8 2048   8192 1e-6 0
distillation_*4b_fsdp             Qwen/Qwen3.5-4B                geo3k           128  1 1024   2048 1e-6 0
distillation_*8b_megatron         Qwen/Qwen3-8B                  gsm8k           128  1 1024   2048 1e-6 0
ppo_trainer_run_qwen3_8b_megatron Qwen/Qwen3-8B                  gsm8k          1024  1 1024   2048 1e-6 0
torch_profile                     Qwen/Qwen2.5-7B-Instruct       gsm8k            32  4 1024   1024 1e-6 0.001
npu_profile_discrete              Qwen/Qwen3-8B                  gsm8k            32  4 1024   1024 5e-8 0.001
reinforce_plus_plus_*             Qwen/Qwen3-8B                  gsm8k          1024  8 1024   2048 3e-6 0.001
router_replay_*                   Qwen/Qwen3-30B-A3B             gsm8k             3  8  512    512 1e-6 0
lora_run_qwen2_5_vl_7b_fsdp       Qwen/Qwen2.5-VL-7B-Instruct    geo3k           512  5 1024   2048 3e-6 0.01
from_adapter_fsdp                 ${LORA_ADAPTER_PATH}           gsm8k          1024  5  512   1024 3e-6 0.001
merge_fsdp                        Qwen/Qwen3-8B                  gsm8k           128  8 1024   1024 1e-5 0.001
72b_fsdp                          Qwen/Qwen2.5-72B-Instruct      gsm8k          1024  5 1024   2048 1e-6 0.001
"""
COLUMNS = ("batch.prompts", "rollout.samples", "limits.prompt_tokens", "rollout.max_tokens", "optim.lr", "loss.kl")
LACKING = {
    "gmpo_*": "geo_mean",
    "gpg_*": "gpg",
    "mopd_veomni": "a teacher for each data source",
    "otb_*": "optimal_token_baseline",
    "remax_*": "remax",
    "rollout_correction_*": "reinforce",
    "sapo_*": "sapo",
}
ACTOR = "actor_rollout_ref.actor"
PPO = "python -m verl.trainer.main_ppo actor_rollout_ref.model.path=m data.train_files=d.parquet"
GRPO = f"{PPO} algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=4"


@pytest.fixture
def example(public_data):
    def text_of(ending):
        (file,) = (public_data / "verl_scripts").glob(f"*{ending}.sh")
        return file.read_text()

    return text_of


@pytest.mark.parametrize("line", EXAMPLES.strip().splitlines(), ids=lambda line: line.split()[0])
def test_verls_own_examples(imported, example, line):
    ending, model, data, *numbers = line.split()
    job = imported(example(ending))
    assert job.config.model.endswith(model) and Path(job.config.data[0].name).parent.name == data
    job.assert_has(dict(zip(COLUMNS, map(float, numbers), strict=True)))


@pytest.mark.parametrize(("ending", "method"), LACKING.items())
def test_an_example_of_a_method_that_we_lack_is_refused(imported, example, ending, method):
    with pytest.raises(InputError, match=f"{method} is a method that surefoot lacks"):
        imported(example(ending))


def test_verls_defaults_are_written_out(imported):
    """The values are those of verl 0.9.1's ppo_trainer.yaml."""
    imported(PPO).assert_has(
        {
            "algorithm": "ppo",
            "epochs": 30,
            "batch.prompts": 1024,
            "batch.updates": 4,
            "batch.recompute": True,
            "rollout.samples": 1,
            "rollout.max_tokens": 512,
            "limits.prompt_tokens": 512,
            "optim.weight_decay": 0.01,
            "loss.kl": 0,
            "loss.importance": "none",
            "advantage.lam": 1,
            "critic.lr": 1e-5,
            "critic.clip": 0.5,
        }
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (f"{ACTOR}.use_kl_loss=True", {"loss.kl": 0.001, "loss.kl_in": "loss"}),
        (f"{ACTOR}.kl_loss_coef=0.5", {"loss.kl": 0}),
        ("algorithm.use_kl_in_reward=true algorithm.kl_ctrl.kl_coef=0.2", {"loss.kl": 0.2, "loss.kl_in": "reward"}),
        ("actor_rollout_ref.model.lora_rank=32", {"lora.rank": 32, "lora.alpha": 16, "optim.lr": 1e-6}),
        (f"{ACTOR}.policy_loss.loss_mode=gspo", {"algorithm": "gspo", "loss.clip_low": 0.2, "loss.average": "tokens"}),
        (
            f"{ACTOR}.policy_loss.loss_mode=cispo {ACTOR}.clip_ratio_low=10",
            {"loss.surrogate": "cispo", "loss.clip_high": 0.2},
        ),
        ("algorithm.adv_estimator=rloo", {"advantage.baseline": "others", "loss.average": "tokens"}),
        (
            f"algorithm.norm_adv_by_std_in_grpo=False {ACTOR}.loss_agg_mode=seq-mean-token-sum-norm",
            {"advantage.scale": "none", "loss.average": "limit"},
        ),
        (f"{ACTOR}.optim.lr_warmup_steps_ratio=0.1", {"optim.warmup": 0.1}),
        ("trainer.nnodes=2", {"workers": 16, "cluster": "auto"}),
        (
            "+reward.reward_kwargs.overlong_buffer_cfg.enable=True +reward.reward_kwargs.overlong_buffer_cfg.len=128",
            {"shaping.overlong": 0.25},
        ),
    ],
)
def test_flags(imported, flags, expected):
    job = imported(f"{GRPO} {flags}")
    job.assert_has(expected)
    assert not job.warnings


@pytest.mark.parametrize("prefix", ["", "reward."])
def test_a_reward_function_under_its_old_and_new_keys(imported, prefix):
    function = f"{prefix}custom_reward_function"
    (reward,) = imported(f"{GRPO} {function}.path=mine.py +{function}.reward_kwargs.level=2").config.rewards
    assert (reward.name, reward.options) == ("mine.py:compute_score", {"level": 2})


def test_a_variable_or_argument_that_the_script_expects_is_asked_for(imported):
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text('{"r": 4}')
    script = f'{GRPO} actor_rollout_ref.model.lora_adapter_path=${{START:?}} "$@"'
    assert "--env START=VALUE" in imported(script).warnings
    job = imported(script, environment={"START": "adapter"}, arguments=["trainer.total_epochs=2"])
    job.assert_has({"model": "adapter", "lora.rank": 4, "epochs": 2})
    with pytest.raises(InputError, match="decides the method"):
        imported(f"{PPO} algorithm.adv_estimator=$(cat method)")


def test_a_hydra_config_of_ones_own(imported):
    text = "defaults: [ppo_trainer]\nactor_rollout_ref: {actor: {optim: {lr: 2e-6}}, model: {path: m}}\n"
    job = imported(text + "data: {train_files: d.parquet, train_batch_size: 64}", "mine.yaml")
    job.assert_has({"model": "m", "optim.lr": 2e-6, "batch.prompts": 64})
    imported(f"{PPO} --config-name mine data.train_batch_size=8").assert_has({"optim.lr": 2e-6, "batch.prompts": 8})
    with pytest.raises(InputError, match="other is not here"):
        imported(f"{PPO} --config-name other")


def test_sft(imported):
    job = imported(
        "torchrun --standalone --nproc-per-node=4 -m verl.trainer.sft_trainer model.path=m data.train_files=d.parquet "
        "engine=fsdp engine.ulysses_sequence_parallel_size=2 optim.lr=1e-4 optim.betas=[0.9,0.95] data.max_length=99"
    )
    job.assert_has({"algorithm": "sft", "workers": 4, "parallel.sequence": 2, "limits.tokens": 99, "epochs": 4})
    assert (job.config.batch.prompts, job.config.optim.lr, job.warnings) == (256, 1e-4, "")
